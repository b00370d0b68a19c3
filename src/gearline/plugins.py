"""Loads plug-ins: Python modules that call `gearline.register_op`.

Only the user chooses what is imported, by installing a package or by naming a path. No name in a model leads to one.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from gearline.errors import InvalidOption
from gearline.system.fork import after_fork

GROUP = "gearline.plugins"  # of entry points


@dataclass(frozen=True)
class Plugin:
    name: str
    installed: bool  # found by its entry point, and not named by the user


loading: ContextVar[Plugin | None] = ContextVar("loading", default=None)  # the one whose code is running
replaced: set[tuple[str, str]] = set()  # the built-in operators that registered ones stand in for


class _Loaded:
    def __init__(self) -> None:
        self.paths: set[Path] = set()
        self.installed = False
        self.restart()

    def restart(self) -> None:
        self.lock = threading.RLock()


_loaded = _Loaded()
after_fork(_loaded.restart)


def load_installed() -> None:
    """Loads every plug-in that has an entry point, once. One that fails costs a warning, and only its operators."""
    from importlib.metadata import entry_points  # slow to import

    with _loaded.lock:
        if _loaded.installed:
            return
        _loaded.installed = True  # first, since a plug-in may itself compile
        for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name):
            try:
                with _running(Plugin(entry.name, installed=True)):
                    if callable(found := entry.load()):
                        found()
            except Exception as error:
                warnings.warn(f"The plug-in {entry.name!r} cannot be loaded: {error!r}", RuntimeWarning, stacklevel=2)


def load_path(path: str | os.PathLike[str]) -> None:
    """Imports a Python file or the folder of a package, once. The plug-in has its name."""
    whole = Path(os.path.realpath(path))
    file = whole / "__init__.py" if os.path.isdir(whole) else whole  # noqa: PTH112
    with _loaded.lock:
        if whole in _loaded.paths:
            return
        name = f"gearline_plugin_{len(_loaded.paths)}"  # its own name could hide another module
        spec = importlib.util.spec_from_file_location(name, file) if file.suffix == ".py" else None
        if not (spec and spec.loader and os.path.isfile(file)):  # noqa: PTH113
            message = f"The plug-in {path} is not a .py file, nor a folder with an __init__.py."
            raise InvalidOption(message, option="--plugin", path=path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            with _running(Plugin(whole.stem, installed=False)):
                spec.loader.exec_module(module)
        except Exception as error:
            for part in [part for part in sys.modules if part.partition(".")[0] == name]:
                del sys.modules[part]
            message = f"The plug-in {path} cannot be loaded: {error!r}"
            raise InvalidOption(message, option="--plugin", path=path) from error
        _loaded.paths.add(whole)


@contextmanager
def _running(plugin: Plugin) -> Iterator[None]:
    token = loading.set(plugin)
    try:
        yield
    finally:
        loading.reset(token)
