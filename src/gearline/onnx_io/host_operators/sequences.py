"""Sequences that machine code cannot hold, and optionals.

A sequence is a list that nothing changes, so sequences share their items. An optional is its element or None.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from gearline.graph.dtypes import I64, Array
from gearline.onnx_io.containers import UNPACK
from gearline.onnx_io.host_operators.table import Prepared, prepares


def _position(position: Array, length: int, last: int) -> int:
    if not -length <= (given := int(position.item())) <= last:
        raise ValueError(f"position {given} is out of range for a sequence of length {length}")
    return given + length if given < 0 else given


def _at(sequence: list[Any], position: Array) -> Any:
    return sequence[_position(position, len(sequence), len(sequence) - 1)]


def _insert(sequence: list[Any], item: Any, position: Array | None = None) -> Any:
    longer = sequence.copy()
    longer.insert(len(sequence) if position is None else _position(position, len(sequence), len(sequence)), item)
    return longer


def _erase(sequence: list[Any], position: Array | None = None) -> Any:
    shorter = sequence.copy()
    del shorter[_position(np.array(-1) if position is None else position, len(sequence), len(sequence) - 1)]
    return shorter


def _element(x: Any) -> Any:
    if x is None:
        raise ValueError("the optional is empty")
    return x


def _unpack(data: Array, table: Array) -> Any:
    return [data[start : start + math.prod(shape)].reshape(shape) for start, *shape in table.tolist()]


def _register(key: tuple[str, str], run: Callable[..., Any]) -> None:
    """For an operator whose attributes only say what its types are."""
    prepares(key[1], key[0])(lambda *types, **attributes: Prepared(run))


_register(("", "Identity"), lambda x: x)
_register(("", "Optional"), lambda x=None: x)
_register(("", "OptionalGetElement"), _element)
_register(("", "OptionalHasElement"), lambda x=None: np.array(x is not None))
_register(("", "SequenceAt"), _at)
_register(("", "SequenceConstruct"), lambda *items: list(items))
_register(("", "SequenceEmpty"), list)
_register(("", "SequenceErase"), _erase)
_register(("", "SequenceInsert"), _insert)
_register(("", "SequenceLength"), lambda sequence: np.array(len(sequence), I64))
_register(UNPACK, _unpack)


@prepares("ConcatFromSequence")
def concat_from_sequence(sequence: onnx.TypeProto, *, axis: int, new_axis: int = 0) -> Prepared:
    return Prepared(lambda items: np.stack(items, axis) if new_axis else np.concatenate(items, axis))
