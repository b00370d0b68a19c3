"""Cuts up the sums that are long and too few for the threads to share: of reductions, softmax and products.

The pieces follow from the length of a sum alone, and are added up in order. So the bits depend neither on the number of
threads nor on that of rows. `select_kernels` applies these rules.
"""

from __future__ import annotations

from gearline.cpu.ops.long_softmax import JoinSoftmax, SoftmaxPieces
from gearline.cpu.ops.panels import padded
from gearline.graph import dims
from gearline.graph.core import Node, Value
from gearline.graph.dtypes import BF16, F16, F32, F64
from gearline.ops.block_transpose import is_transposed_view
from gearline.ops.movement import replaced
from gearline.ops.reduce import Combiner, Reduce, Softmax
from gearline.passes.rewrite import Rewriter, Settings

_MANY = 64  # sums that keep all threads busy
_HEAVY = 1 << 16  # elements
_PIECE = 1024  # elements
_SHORTEST_PIECE = 64  # terms
_WIDEST = 2048  # neighbouring sums, with more of which the threads share those

_FEW_RESULTS = 8
_LONG_ROW = 128
_LARGE_INPUT = 1 << 17
_NARROW = 16

_DEEP = 8192
_FEW_PANELS = 8
_SHALLOWEST_PIECE = 1024  # then adding up the pieces takes about a hundredth of the product's time


def reduction(b: Rewriter, node: Node, op: Reduce, settings: Settings) -> Value | None:
    (x,) = node.inputs
    if x.dtype in (F16, BF16) or not (axes := [axis for axis in op.axes if x.shape[axis] != 1]):
        return None
    *outer, last = axes
    if not outer:
        return _in_pieces(b, node, op.function, last, settings)
    if last != x.rank - 1:  # the lanes lie along the results, and each pass over a row should find it in the cache
        wanted = dims.typical(x.size) >= _LARGE_INPUT and dims.typical(x.shape[last]) >= _NARROW
    else:
        wanted = dims.typical(node.output.size) < _FEW_RESULTS and dims.typical(x.shape[last]) >= _LONG_ROW
    if not settings.choices.alike_in_all_gears(("stages", node.origin, *x.shape[outer[0] :]), wanted):
        return None
    rows = _in_pieces(b, node, op.function, last, settings) or b.reduce(op.function, x, [last])
    return b.reduce(op.function, rows, outer)


def _in_pieces(b: Rewriter, node: Node, function: Combiner, axis: int, settings: Settings) -> Value | None:
    """Reduces one axis in two steps, if it is long. With few results, it is enough that it may be."""
    (x,) = node.inputs
    length, width = x.shape[axis], dims.product(x.shape[axis + 1 :])
    if not isinstance(width, int) or not 0 < width <= _WIDEST:
        return None
    piece = max(_PIECE // width, _SHORTEST_PIECE)
    shortest = max(_HEAVY // width, 8 * piece)
    alone = dims.at_most(dims.product(x.shape[:axis]) * width, _MANY) and not dims.at_most(length, shortest - 1)
    wanted = alone or dims.typical(length) >= shortest
    if not settings.choices.alike_in_all_gears(("pieces", node.origin, str(length), width), wanted):
        return None
    count, rest = length // piece, length % piece
    pieces = b.reshape(b.slice(x, axis, 0, count * piece), replaced(x.shape, axis, count, piece))
    parts = [b.reduce(function, pieces, [axis + 1], keep=False)]
    if rest != 0:  # one that varies is a piece like the others, so that padding the axis changes no bit
        last = b.slice(x, axis, count * piece, rest)
        parts.append(last if isinstance(rest, int) else b.reduce(function, last, [axis]))
    wide = F64 if (function, x.dtype) == ("add", F32) else x.dtype
    return b.cast(b.reduce(function, b.cast(b.concat(parts, axis), wide), [axis]), x.dtype)


def softmax(b: Rewriter, node: Node, op: Softmax, settings: Settings) -> Value | None:
    """The second pass over memory pays only if there are sure to be few rows."""
    (x,) = node.inputs
    length, few = x.shape[-1], dims.at_most(dims.product(x.shape[:-1]), _FEW_RESULTS)
    if x.dtype not in (F32, F64) or not isinstance(length, int) or length < _HEAVY:
        return None
    if not settings.choices.alike_in_all_gears(("softmax", node.origin, length), few):
        return None
    piece = max(2 * _PIECE, dims.static(dims.round_up(length // (4 * _MANY), _SHORTEST_PIECE)))
    return b.emit(JoinSoftmax(op, piece, length), *b.emit_all(SoftmaxPieces(op, piece), x))


def deep_product(b: Rewriter, x: Value, w: Value, settings: Settings) -> tuple[Value, Value] | None:
    """For a deep product with few columns: operands with a new first axis, along which the result is to be summed."""
    depth, columns = w.shape[-2:]
    if x.dtype != w.dtype or x.dtype not in (F32, F64) or w.rank != 2 or is_transposed_view(w):
        return None
    narrow = dims.at_most(columns, _FEW_PANELS * settings.target.panel)
    if not isinstance(depth, int) or depth < _DEEP or not narrow or settings.precision.lowers:
        return None
    most = min(depth // _SHALLOWEST_PIECE, 2 * _MANY)
    count = next((n for n in range(most, most // 2, -1) if depth % n == 0), most)  # padding costs a copy
    x, w, piece = padded(b, x, -1, count), padded(b, w, -2, count), dims.ceildiv(depth, count)
    x = b.move_axis(b.reshape(x, (*x.shape[:-1], count, piece)), -2, 0)
    return x, b.reshape(w, (count, *[1] * (x.rank - 3), piece, columns))
