"""Lets a package import its public names on first use, and say which extra it needs."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


def export_lazily(namespace: dict[str, Any], modules: Mapping[str, str]) -> None:
    """Gives a package `__getattr__` and `__dir__`. `modules` lists each submodule's public names, between spaces."""
    package, homes = namespace["__name__"], {name: home for home, names in modules.items() for name in names.split()}

    def find(name: str) -> object:
        if name not in homes and name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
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
