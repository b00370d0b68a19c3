"""Checks of attributes, for converters and for host operators, which must not import the compiler."""

from __future__ import annotations

from gearline.graph.core import ShapeError


def check_choice(name: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise ShapeError(f"{name} must be one of {', '.join(map(repr, allowed))}, but is {value!r}")
