"""Fuses `softmax(f(q @ k)) @ v`, where `f` is any chain of elementwise steps: a scale, a mask, a cap."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator

import numpy as np

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Type, Value
from gearline.graph.dims import Shape, Symbol
from gearline.graph.dtypes import BOOL
from gearline.graph.listeners import decline
from gearline.ops.attention import Attention, VisibleKeys
from gearline.ops.base import Movement
from gearline.ops.chain import Chain
from gearline.ops.differentiate import varied_values
from gearline.ops.elementwise import Map, broadcast_shapes
from gearline.ops.movement import Expand, Slice, replaced
from gearline.ops.products import MatMul
from gearline.ops.reduce import Softmax
from gearline.passes.chains import Found, chain_from, obstacle
from gearline.passes.rewrite import Rewriter, Settings, number, operands, rewrite

_NO_GAIN = ("add", "sub", "neg", "max", "min", "where", "tanh", "identity")
_FEW = 16  # with no more queries or keys than this, skipping some does not repay the search for them
_FURTHEST = 16  # operators through which a search goes back


def attention(graph: Graph, settings: Settings, trained: Collection[Value] = ()) -> None:
    """With `trained`, the graph is yet to be differentiated by those values. Dropout of the weights then fuses too."""
    stretches = {x.producer for node in graph.nodes if isinstance(node.op, Softmax) for x in _stretches(node.inputs[0])}
    if stretches:
        rewrite(graph, lambda b, node: _stretch_operands(b, node) if node in stretches else None)
    varied = varied_values(graph.nodes, trained)

    def rule(b: Rewriter, node: Node) -> Value | None:
        if (fused := _rule(b, node, varied)) and node.output in varied:
            varied.add(fused)
        return fused

    rewrite(graph, rule)


def _stretches(scores: Value) -> Iterator[Value]:
    """The broadcasts before a softmax that only a run can tell from nothing, as where a mask has dims of its own."""
    pending, seen = [scores], set[Value]()
    for x in pending:
        if x in seen or len(seen) > _FURTHEST or not x.producer:
            continue
        seen.add(x)
        if isinstance(x.producer.op, Map):
            pending += [y for y in x.producer.inputs if y.shape == x.shape]
        elif isinstance(x.producer.op, Expand):
            (source,) = x.producer.inputs
            if source.rank == x.rank and all(a != 1 or c == 1 for a, c in zip(source.shape, x.shape, strict=True)):
                yield x
                pending.append(source)


def _stretch_operands(b: Rewriter, node: Node) -> Value | None:
    """Broadcasts the queries, keys and masks in place of the scores."""
    if not (found := chain_from(b, MatMul, node.inputs[0])):
        return None
    (q, k), shape = found.start.inputs, node.output.shape

    def stretched(x: Value, whole: Shape) -> Value:
        wanted = tuple(1 if have == 1 else want for have, want in zip(x.shape[::-1], whole[::-1], strict=False))[::-1]
        return x if wanted == x.shape else b.emit(Expand(wanted), x)

    b.absorb(*found.values)
    q, k = (
        stretched(q, replaced(shape, len(shape) - 1, q.shape[-1])),
        stretched(k, (*shape[:-2], q.shape[-1], shape[-1])),
    )
    extras = [stretched(x, shape) for x in found.extras]
    return found.chain.apply(b.emit(MatMul(), q, k), extras, lambda op, inputs: b.emit(op, *inputs))


def _rule(b: Rewriter, node: Node, varied: set[Value]) -> Value | None:
    if not isinstance(node.op, MatMul):
        return None
    weights, v = node.inputs
    # Where only a guard makes the keys as many as the values, a slice stands for that. Zeros in `v` do the same.
    if (cut := weights.made_by(Slice)) and b.uses[weights] == 1 and _cuts_only_keys(cut[0], cut[1][0].shape):
        (weights,) = cut[1]
    weights, *dropout = (varied and _before_dropout(b, weights)) or [weights]
    whole = weights
    # Exporters guard against rows that are masked entirely with where(isnan(p), 0, p).
    guard = operands(weights, "where")
    guarded = bool(guard) and operands(guard[0], "isnan") == [guard[2]] and number(guard[1]) == 0
    if guarded:
        weights = guard[2]
    softmax = weights.made_by(Softmax)
    if not softmax or softmax[0].log:
        return None
    if b.uses[whole] != 1 or (guarded and (b.uses[guard[0]], b.uses[weights]) != (1, 2)):
        reason = "its result is needed elsewhere too, so the whole matrix of weights must be stored"
    elif weights.type != whole.type or weights.shape[:-1] != node.output.shape[:-1]:
        reason = "its result is broadcast on the way to the product with the values"
    elif not (found := chain_from(b, MatMul, softmax[1][0])):
        reason = obstacle(b, MatMul, softmax[1][0], "a matrix product")
    elif not varied.isdisjoint(found.extras):
        reason = "a term of its scores is trained, and needs their gradient stored"
    else:
        q, k = found.start.inputs
        b.absorb(*found.values, weights)
        k, v = b.cast(b.move_axis(k, -1, -2), q.dtype), b.cast(v, q.dtype)
        group, nothing = _group(weights.shape[:-2], k, v), (0,) * v.rank
        v = b.pad(v, nothing, replaced(nothing, v.rank - 2, weights.shape[-1] - v.shape[-2]))
        gain = _gain(found) if _may_hide_keys(b, found, weights.shape) else None
        visible = [] if gain is None else [b.emit(VisibleKeys(found.chain), *found.extras)]
        op = Attention(found.chain, guarded, group, gain, bool(dropout))
        y = b.emit(op, q, k, v, *found.extras, *dropout[:1], *visible)
        return b.mul(y, dropout[1]) if dropout else y
    decline("attention", weights.producer, reason)
    return None


def _before_dropout(b: Rewriter, x: Value) -> list[Value]:
    """`[p, kept, scale]`, if `x` is `p * kept * scale` as the importer writes dropout."""
    masked, scale = operands(x, "mul") or (x, x)
    p, factors = operands(masked, "mul") or (x, x)
    kept = [mask for mask in operands(factors, "cast") if mask.type == Type(BOOL, x.shape)]
    return [p, *kept, scale] if kept and number(scale) is not None and b.uses[x] == b.uses[masked] == 1 else []


def _cuts_only_keys(op: Slice, shape: Shape) -> bool:
    plain = all(start == 0 for start in op.starts) and all(step == 1 for step in op.steps)
    return plain and op.shape[:-1] == shape[:-1] and not dims.is_static(op.shape[-1] - shape[-1])


def _may_hide_keys(b: Rewriter, found: Found[Chain], scores: Shape) -> bool:
    """Whether the chain has something like a mask. A term that each layer computes for each score is none."""
    by_key = broadcast_shapes((1,), *(x.shape for x in found.extras))[-1] != 1
    terms = [x for x in found.extras if x.shape == scores and x.producer and not x.made_by(Expand)]
    own_term = dims.typical(dims.product(scores[:-2])) > 1 and any(b.uses[x] == 1 for x in terms)
    return by_key and not own_term and not any(dims.at_most(length, _FEW) for length in scores[-2:])


def _gain(found: Found[Chain]) -> float | None:
    """The most by which the chain, or a first part of it, magnifies a change of a score. None if that is not known."""
    extras, gains = iter(found.extras), [1.0]
    for op, position, count in found.chain.steps:
        others = [x.data for x in itertools.islice(extras, count)]
        if op.function in _NO_GAIN:
            continue
        if (op.function, position) not in (("mul", 0), ("mul", 1), ("div", 0)) or others[0] is None:
            return None
        with np.errstate(all="ignore"):
            factors = others[0].astype(float) ** (1 if op.function == "mul" else -1)
        gains.append(gains[-1] * float(abs(factors).max(initial=0)))
    return max(gains) if np.isfinite(gains).all() else None


def _group(batch: Shape, k: Value, v: Value) -> int:
    """How many neighbouring heads have the same keys and values, as in grouped-query attention."""
    heads = batch[-1] if batch else 1
    if not isinstance(heads, int):
        return 1
    for group in (n for n in range(heads, 1, -1) if heads % n == 0):
        member = Symbol("member", below=group)
        head = Symbol("group", below=heads // group).dim * group + member.dim
        for x in k, v:
            index = replaced([Symbol("i", below=n).dim for n in (*batch, *x.shape[-2:])], len(batch) - 1, head)
            if _depends(x, Expand((*batch, *x.shape[-2:])).source(index, x.shape), member, _FURTHEST):
                break
        else:
            return group
    return 1


def _depends(x: Value, index: Shape, symbol: Symbol, room: int) -> bool:
    """Whether the element at an index may change with one of the index's symbols."""
    if symbol not in dims.symbols_of(*index):
        return False
    if room and (moved := x.made_by(Movement)):
        op, (source,) = moved
        return _depends(source, op.source(index, source.shape), symbol, room - 1)
    if room and (mapped := x.made_by(Map)):
        return any(_depends(y, Expand(x.shape).source(index, y.shape), symbol, room - 1) for y in mapped[1])
    return True
