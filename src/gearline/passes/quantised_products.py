"""Recognises products of dequantised tensors, before folding turns their weights into floats.

If both operands are dequantised bytes, as in a QDQ file, the product is one of integers. If only the weights are, as
with MatMulNBits, they stay in their blocks, to which the backend gives a form. Either way the result is the file's own,
but for the rounding of sums. A dequantised table stays as bytes too; only the rows that are looked up become floats.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gearline.errors import InvalidInput
from gearline.graph.core import Graph, Node, Op, Value, constant
from gearline.graph.dtypes import BF16, F16, F32, I8, I16, U8, Array
from gearline.ops.base import Movement
from gearline.ops.elementwise import Map
from gearline.ops.gather import Gather
from gearline.ops.movement import replaced
from gearline.ops.products import Conv, MatMul
from gearline.passes.rewrite import Rewriter, operands, rewrite
from gearline.passes.rounding import BLOCK_LENGTHS, Coded, in_blocks

_DEEPEST = 32  # operators between a product and the constants that its weights come from
_LONGEST_SUM = (1 << 31) // 255**2  # that is sure to fit int32
_SORTED_COLUMNS = 8  # whose scales tell the blocks of shuffled rows apart

CodedProduct = Callable[[Rewriter, Node, Value, Coded], Value]  # a backend's form of a node that is `x @ weights`


class _Weights(NamedTuple):
    """Dequantised weights: `(steps - offsets) * scales`, in one shape. Steps are int16; offsets are fractions."""

    steps: Array
    scales: Array
    offsets: Array | None = None


def find_quantised_products(graph: Graph, coded_product: CodedProduct) -> None:
    def rule(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, MatMul | Conv | Gather) or node.output.dtype not in (F32, F16, BF16):
            return None
        if isinstance(node.op, Gather):
            return _look_up(b, node.op, *node.inputs)
        x, w = node.inputs
        if (isinstance(node.op, MatMul) and w.rank != 2) or not (weights := _weights(w)):
            return None
        steps, scales, offsets = weights
        per_column = scales[(0,) * (w.rank - 1)]
        integral = offsets is None and steps[..., 0].size <= _LONGEST_SUM
        if integral and (scales == per_column).all() and (found := _activations(b, x)):
            sums = b.emit(node.op, found[0], constant(steps))
            return b.cast(b.mul(b.cast(sums, F32), b.mul(found[1], constant(per_column.copy()))), x.dtype)
        return _block_product(b, node, weights, coded_product) if isinstance(node.op, MatMul) else None

    rewrite(graph, rule)


def _scaled(value: Value) -> tuple[list[Value], list[Op]]:
    """The operands of the float32 multiplication that a value comes from, and the movements after that.

    A 16-bit model rounds the result to its own type, which may be left out. A cast back to float32 asks for rounding.
    """
    moves: list[Op] = []
    for _ in range(_DEEPEST):
        if moved := value.made_by(Movement):
            moves.insert(0, moved[0])
            value = moved[1][0]
        elif (source := operands(value, "cast")) and source[0].dtype == F32 and value.dtype in (F16, BF16):
            value = source[0]
    return operands(value, "mul") if value.dtype == F32 else [], moves


def _constant(value: Value, known: dict[Value, Array], room: int = _DEEPEST) -> Array | None:
    """Evaluates a value that depends only on constants. `known` keeps each step, so none is computed twice."""
    if (data := known.get(value, value.data)) is not None:
        return data
    node = value.producer
    if not node or not room or not isinstance(node.op, Movement | Map | Gather) or not node.op.is_static:
        return None
    arrays = []
    for x in node.inputs:
        if (array := _constant(x, known, room - 1)) is None:
            return None
        arrays.append(array)
    try:
        known[value] = node.op.evaluate(*arrays)[0]
    except InvalidInput:  # an index out of range, which is for the run to report
        return None
    return known[value]


def _are_steps(x: Array) -> bool:
    return bool(abs(x).max() < 256 and (x == np.rint(x)).all())


def _weights(w: Value) -> _Weights | None:
    pair, moves = _scaled(w)
    if not pair or not all(op.is_static for op in moves) or w.size == 0:
        return None
    if (steps := _constant(pair[0], {})) is None or (scales := _constant(pair[1], {})) is None:
        return None
    floats = [scales]
    if not _are_steps(steps):
        terms = [data for term in operands(pair[0], "sub") if (data := _constant(term, {})) is not None]
        if not terms or not _are_steps(terms[0]):
            return None
        steps, floats = terms[0], [scales, terms[1]]
    if not all(np.isfinite(x).all() for x in floats):
        return None
    parts: Sequence[Array] = np.broadcast_arrays(steps.astype(I16), *floats)
    for op in moves:
        parts = [op.evaluate(array)[0] for array in parts]
    return _Weights(*parts)


def _look_up(b: Rewriter, op: Gather, table: Value, indices: Value) -> Value | None:
    """Gathers bytes from a quantised matrix with no other reader, and one scale in all, by row or by column."""
    if table.rank != 2 or b.uses[table] > 1 or not (w := _weights(table)) or w.offsets is not None:
        return None
    low = int(w.steps.min())
    scales = next((s for s in (w.scales[:1, :1], w.scales[:1], w.scales[:, :1]) if (w.scales == s).all()), None)
    if scales is None or w.steps.max() - low > 255:
        return None
    steps = b.add(b.cast(b.emit(op, constant((w.steps - low).astype(U8)), indices), F32), low)
    if scales.shape[op.axis] > 1:
        factor = b.emit(op, constant(scales.copy()), indices)
    else:
        factor = b.reshape(constant(scales.copy()), replaced(scales.shape, op.axis, *[1] * indices.rank))
    return b.cast(b.mul(steps, factor), table.dtype)


def _activations(b: Rewriter, x: Value) -> tuple[Value, Value] | None:
    """Splits dequantised activations into int16 steps in the shape of `x`, and their one scale."""
    pair, moves = _scaled(x)
    if not pair or pair[1].size != 1:
        return None
    wide, *zeros = operands(pair[0], "sub") or [pair[0]]
    if (codes := byte_source(wide)) is None or any(z.size != 1 or z.rank > codes.rank for z in zeros):
        return None
    zero = next((as_code(z, codes) for z in zeros), constant(np.zeros((), codes.dtype)))
    if zero is None or pair[1].rank > codes.rank:
        return None
    for op in moves:
        codes = b.emit(op, codes)
    return b.sub(b.cast(codes, I16), b.cast(b.reshape(zero, ()), I16)), b.reshape(pair[1], ())


def byte_source(x: Value) -> Value | None:
    """The bytes that `x` is a cast of."""
    return next((source for source in operands(x, "cast") if source.dtype in (U8, I8)), None)


def as_code(zero: Value, codes: Value) -> Value | None:
    """A zero point in the type of the codes, if it is a value of that type."""
    if zero.data is None:
        return next((source for source in operands(zero, "cast") if source.dtype == codes.dtype), None)
    limits = np.iinfo(codes.dtype)
    fits = (zero.data == np.clip(np.rint(zero.data), limits.min, limits.max)).all()
    return constant(zero.data.astype(codes.dtype)) if fits else None


def _block_product(b: Rewriter, node: Node, w: _Weights, coded_product: CodedProduct) -> Value | None:
    """Multiplies by weights in blocks. Rows that share scales may be scattered, as by GPTQ, and are then sorted."""
    x = node.inputs[0]
    if coded := _coded(w):
        return coded_product(b, node, x, coded)
    order = np.lexsort(w.scales[:, :_SORTED_COLUMNS].T)
    if coded := _coded(_Weights(*(part[order] for part in w if part is not None))):
        return coded_product(b, node, b.gather(x, constant(order), -1), coded)
    return None


def _per_block(parameter: Array, length: int) -> Array | None:
    by_block = in_blocks(parameter, length, "edge")
    return by_block[:, :1].copy() if (by_block == by_block[:, :1]).all() else None


def _coded(w: _Weights) -> Coded | None:
    """Cuts weights into the longest blocks that have one scale and need the fewest bits, without padding if it can."""
    found = []
    for length in sorted(BLOCK_LENGTHS, key=lambda n: len(w.steps) % n != 0):
        scales, offsets = _per_block(w.scales, length), 0 if w.offsets is None else _per_block(w.offsets, length)
        if scales is not None and offsets is not None:
            blocks = in_blocks(w.steps, length, "edge")
            low = blocks.min(1, keepdims=True)
            if (span := (blocks.max(1, keepdims=True) - low).max()) < 256:
                found.append(Coded((blocks - low).astype(U8), offsets - low.astype(F32), scales))
                if span < 16 or span > 30:  # else shorter blocks, each with its own zero, may fit 4 bits
                    return found[-1]
    return next(iter(found), None)
