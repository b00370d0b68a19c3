"""The table of operators that run in Python.

An entry takes the types of a node's inputs by position and its attributes by keyword. It is called at compile time,
where it checks the attributes, and again before the first run. It gives None for a use that it leaves to others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx

from gearline.graph.core import ShapeError

STRING = np.dtype(object)
ML, MICROSOFT = "ai.onnx.ml", "com.microsoft"
OWN = "gearline.strings"  # the domain of the nodes that the importer itself writes, in place of some on strings


@dataclass(frozen=True)
class Prepared:
    run: Callable[..., Any]  # from the inputs to the output, or to a tuple of several
    types: Sequence[onnx.TypeProto] | None = None  # of the outputs, where ONNX's inference does not know them


Entry = Callable[..., Prepared | None]
EntryT = TypeVar("EntryT", bound=Entry)

OPERATORS: dict[tuple[str, str], Entry] = {}


def prepares(op_type: str, domain: str = "") -> Callable[[EntryT], EntryT]:
    def register(entry: EntryT) -> EntryT:
        OPERATORS[domain, op_type] = entry
        return entry

    return register


def check_strings(x: onnx.TypeProto) -> None:
    if x.ByteSize() and x.tensor_type.elem_type != onnx.TensorProto.STRING:
        raise ShapeError("the input must be a tensor of strings")


def padded(rows: Sequence[Sequence[str]], shape: Sequence[int], fill: str) -> Any:
    """The rows as an array of this shape, with one more axis that is as long as the longest."""
    table = np.full((len(rows), max(map(len, rows), default=0)), None, STRING)
    table.fill(fill)
    for row, strings in zip(table, rows, strict=True):
        row[: len(strings)] = strings
    return table.reshape(*shape, table.shape[1])
