"""The memory of one variable."""

from __future__ import annotations

from typing import NamedTuple

from gearline.runtime.arrays import Array, copy_of


class Cell(NamedTuple):
    """A variable's value, and the buffer at whose start it lies, which may have spare rows. No state shares it."""

    value: Array
    buffer: Array

    @classmethod
    def copy_of(cls, value: Array) -> Cell:
        return cls(copy := copy_of(value), copy)
