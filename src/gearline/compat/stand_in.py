"""Makes `import onnxruntime` give this package's names, in one process and with nothing written to disk."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from gearline.compat import exceptions

API_VERSION = "1.32.0"  # the release of ONNX Runtime whose API this follows; programs compare it with their needs
_NAME = "onnxruntime"


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {API_VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _Finder:
    """Answers `importlib.metadata.version`, by which some programs tell whether ONNX Runtime is there."""

    def find_spec(self, *_: object) -> None:
        return None

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context | None = None
    ) -> list[importlib.metadata.Distribution]:
        return [_Distribution()] if context and context.name == _NAME else []


def install() -> None:
    """Call it before anything imports `onnxruntime`. Calling it again does nothing."""
    if (present := sys.modules.get(_NAME)) is not None:
        if getattr(present, "install", None) is install:
            return
        raise RuntimeError(
            "onnxruntime is already imported, and whatever imported it would go on using it. "
            "Call gearline.compat.install() first, or start the program with python -m gearline.compat."
        )
    package = importlib.import_module("gearline.compat")
    names = {name: getattr(package, name) for name in (*package.__all__, "__version__")}
    errors: dict[str, object] = {name: value for name, value in vars(exceptions).items() if isinstance(value, type)}
    real = importlib.util.find_spec(_NAME)
    folders = list(real.submodule_search_locations or ()) if real else []
    capi = [str(Path(folder, "capi")) for folder in folders]
    errors["__getattr__"] = functools.partial(_native_tool, tuple(capi))
    _add_module(_NAME, names, folders)
    _add_module(f"{_NAME}.capi", {}, capi)
    _add_module(f"{_NAME}.capi.onnxruntime_inference_collection", names)
    _add_module(f"{_NAME}.capi.onnxruntime_pybind11_state", names | errors)
    _add_module(f"{_NAME}.capi._pybind_state", names | errors)
    sys.meta_path.insert(0, _Finder())


def _native_tool(folders: tuple[str, ...], name: str) -> object:
    """A function of the real package's library that its tools call, such as its 4-bit quantiser. None runs a model."""
    if not name.startswith(("quantize_", "get_all_op", "get_shape_")) or (library := _library(folders)) is None:
        raise AttributeError(f"Gearline's stand-in for onnxruntime has no {name!r}.")
    return getattr(library, name)


@functools.cache
def _library(folders: tuple[str, ...]) -> ModuleType | None:
    spec = PathFinder.find_spec("onnxruntime_pybind11_state", folders)
    if spec is None or spec.loader is None:
        return None
    spec.loader.exec_module(library := importlib.util.module_from_spec(spec))
    return library


def _add_module(name: str, contents: Mapping[str, object], folders: Sequence[str] = ()) -> None:
    """`folders` are those of the real package, where Python finds the parts that the stand-in does not replace."""
    module = importlib.util.module_from_spec(ModuleSpec(name, None, origin=__file__, is_package=True))
    module.__path__.extend(folders)
    vars(module).update(contents, __file__=__file__)
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
