"""What operators on *halves*, which are float16 and bfloat16, mean when their results are kept in float32.

A cast to a half is *explicit* if the model asks for it. Any other only restores a type after arithmetic in float32, so
an operator that reads its result may as well read what it was cast from.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gearline.casting import astype
from gearline.graph.core import Op, Opaque, Type, Value, constant
from gearline.graph.dtypes import BF16, F16, F32, Array
from gearline.ops.base import Movement
from gearline.ops.block_transpose import BlockTranspose
from gearline.ops.check import Checked
from gearline.ops.custom import Custom
from gearline.ops.elementwise import Map
from gearline.ops.gather import Gather, Pick
from gearline.ops.in_place import Overwrite, Write
from gearline.ops.movement import Concat, Pad
from gearline.ops.scatter import Scatter


def is_half(type_: Type | Opaque) -> bool:
    return isinstance(type_, Type) and type_.dtype in (F16, BF16)


def only_moves(op: Op) -> bool:
    """Whether each element of its result is an element of an input."""
    if isinstance(op, Map):
        return op.function in ("where", "identity")
    if isinstance(op, Scatter):
        return op.function is None
    return isinstance(op, Movement | Gather | Pick | Concat | Pad | BlockTranspose | Checked)


def needs_halves(op: Op) -> bool:
    """Whether it depends on the 16 bits themselves."""
    return isinstance(op, Custom | Write | Overwrite) or (isinstance(op, Map) and op.function == "bitcast")


def in_float32(op: Op) -> Op:
    """The operator for inputs that are float32 in place of halves. Only an explicit cast still gives a half."""
    return replace(op, dtype=F32) if isinstance(op, Map) and op.dtype in (F16, BF16) and not op.explicit else op


def fold(op: Op, inputs: Sequence[Value], types: Sequence[Type | Opaque]) -> list[Value]:
    """The results for constant inputs. A half that had to be rounded keeps its float32 value as `unrounded`."""
    computes = any(map(is_half, types)) and not only_moves(op)
    if needs_halves(op) or not (computes or any(x.unrounded is not None for x in inputs)):
        return [constant(data) for data in op.evaluate(*(x.data for x in inputs))]
    results = in_float32(op).evaluate(*map(_widest, inputs))
    return [_as_type(data, type_) for data, type_ in zip(results, types, strict=True)]


def _widest(x: Value) -> Array | None:
    if x.unrounded is not None:
        return x.unrounded
    return astype(x.data, F32) if is_half(x.type) else x.data


def _as_type(data: Array, type_: Type | Opaque) -> Value:
    if not is_half(type_) or type_.dtype is None:
        return constant(data)
    with np.errstate(over="ignore"):
        result = constant(astype(data, type_.dtype))
    if not np.array_equal(astype(result.data, F32), astype(data, F32), equal_nan=True):
        result.unrounded = data
    return result
