"""Lets a package import its public names on first use."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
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
