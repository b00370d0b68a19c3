"""Lets a package import its public names on first use, and say what must be installed."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from gearline.errors import Unsupported

# The distribution gearline-runtime leaves out these packages, and the compiler's own subpackages.
_COMPILER = ("gearline", "google", "llvmlite", "onnx", "re2", "safetensors")


def export_lazily(namespace: dict[str, Any], modules: Mapping[str, str]) -> None:
    """Gives a package `__getattr__` and `__dir__`. `modules` lists each submodule's public names, between spaces."""
    package, homes = namespace["__name__"], {name: home for home, names in modules.items() for name in names.split()}

    def find(name: str) -> object:
        if name not in homes and name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with needs_compiler(f"{package}.{name}"):
            module = importlib.import_module(f"{package}.{homes.get(name, name)}")
        namespace[name] = value = getattr(module, name) if name in homes else module
        return value

    namespace.update(__getattr__=find, __dir__=lambda: sorted({*namespace, *namespace["__all__"]}))


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around imports: if another project's package is missing, the error says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"This needs the package {error.name}. Install Gearline with the extra {extra!r}."
        raise ModuleNotFoundError(message, name=error.name) from error


@contextmanager
def needs_compiler(subject: str) -> Iterator[None]:
    """Around work that may import the compiler: if that is missing, the error says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _COMPILER:
            raise
        raise _without_compiler(subject, error.name) from error


def require_compiler(subject: str, **parameters: Any) -> None:
    """Fails now if later work would miss the compiler. It imports nothing."""
    if importlib.util.find_spec(module := "gearline.fallback") is None:
        raise _without_compiler(subject, module, **parameters)


def _without_compiler(subject: str, module: str | None, **parameters: Any) -> Unsupported:
    problem = f"{subject} needs Gearline's compiler, but there is no module {module}."
    return Unsupported(f"{problem} Install gearline in place of gearline-runtime.", missing=[module], **parameters)
