"""Passes sequences through branches and round loops, which take only tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gearline.graph import dims
from gearline.graph.core import Graph, ShapeError, Value
from gearline.graph.dims import Dim, Symbol
from gearline.graph.dtypes import DType
from gearline.onnx_io import packed_sequences
from gearline.onnx_io.containers import Container, PackedSequence, as_packed, known_sequence, packed_sequence
from gearline.onnx_io.packed_sequences import Lengths, Packed
from gearline.onnx_io.registry import Context, NotNative
from gearline.onnx_io.subgraphs import Body, Round, branch, loop
from gearline.ops.movement import joined_parts


@dataclass(frozen=True)
class _Form:
    """What is known of a sequence's items. Without `lengths`, it has none."""

    dtype: DType
    lengths: Lengths | None


def _form(x: Value, since: Symbol) -> _Form | None:
    """None for what is passed as it is. Symbols that are newer than `since` mean nothing outside the subgraph."""
    if not isinstance(x, Container) or not x.onnx_type.HasField("sequence_type"):
        return None
    if not x.items:
        return _Form(x.item_dtype, None)
    lengths: Lengths = x.lengths if isinstance(x, PackedSequence) else x.items[0].shape
    for item in () if isinstance(x, PackedSequence) else x.items:
        lengths = packed_sequences.common(lengths, item.shape)
    outer = [n is not None and all(s.serial < since.serial for s in dims.symbols_of(n)) for n in lengths]
    return _Form(x.item_dtype, tuple(n if is_outer else None for n, is_outer in zip(lengths, outer, strict=True)))


def _either(one: _Form | None, other: _Form | None) -> _Form | None:
    if one is None or other is None:
        if one != other:
            raise NotNative("it passes a sequence that machine code cannot hold")
        return None
    if one.dtype != other.dtype:
        raise ShapeError(f"a sequence of {one.dtype.name} cannot become one of {other.dtype.name}")
    if one.lengths is None or other.lengths is None:
        return other if one.lengths is None else one
    return _Form(one.dtype, packed_sequences.common(one.lengths, other.lengths))


def _tensors(b: Context, x: Value, form: _Form | None) -> list[Value]:
    if form is None:
        return [x]
    if form.lengths is None:
        return []
    assert isinstance(x, Container)
    packed = as_packed(b, x) if x.items else packed_sequences.empty(b, form.dtype, form.lengths)
    return [packed.data, packed.table]


def _flat(b: Context, values: Sequence[Value], forms: Sequence[_Form | None]) -> list[Value]:
    return [tensor for x, form in zip(values, forms, strict=True) for tensor in _tensors(b, x, form)]


def _restored(tensors: Sequence[Value], forms: Sequence[_Form | None]) -> list[Value]:
    left = iter(tensors)

    def take(form: _Form | None) -> Value:
        if form is None:
            return next(left)
        if form.lengths is None:
            return known_sequence([], form.dtype)
        return packed_sequence(Packed(next(left), next(left), form.lengths))

    return list(map(take, forms))


@dataclass
class _Wider(Exception):
    """A round gives a sequence of which less is known than of the one that it took."""

    forms: list[_Form | None]


def loop_with_sequences(
    b: Context, trips: Dim, initial: Sequence[Value], body: Body
) -> tuple[list[Value], list[Value]]:
    """As `subgraphs.loop`. The body is converted again until the forms of the sequences hold for every round."""
    start = Symbol("start")
    forms = [_form(x, start) for x in initial]

    def step(inner: Context, index: Dim, carried: list[Value]) -> Round:
        result = body(inner, index, _restored(carried, forms))
        if (wider := [_either(form, _form(x, start)) for form, x in zip(forms, result.carried, strict=True)]) != forms:
            raise _Wider(wider)
        return Round(_flat(inner, result.carried, forms), result.stacked, result.again)

    while True:
        try:
            with b.attempt():
                last, stacked = loop(b, trips, _flat(b, initial, forms), step)
            return _restored(last, forms), stacked
        except _Wider as found:
            forms = found.forms


def branch_with_sequences(b: Context, test: Dim, then: Context, otherwise: Context, start: Symbol) -> list[Value]:
    """As `subgraphs.branch`, for the graphs of two children of `b`. `start` was made just before them.

    Where both branches append to one sequence, they give only what they add, so that the rest is not copied.
    """
    pairs = list(zip(then.graph.outputs, otherwise.graph.outputs, strict=True))
    forms = [_either(_form(x, start), _form(y, start)) for x, y in pairs]
    heads: list[Value | None] = []
    then.graph.outputs, otherwise.graph.outputs = [], []
    for (x, y), form in zip(pairs, forms, strict=True):
        for both in zip(_tensors(then, x, form), _tensors(otherwise, y, form), strict=True):
            one, other = (_parts(side.graph, z) for side, z in zip((then, otherwise), both, strict=True))
            head = one[0] if form is not None and one[0] is other[0] else None
            heads.append(head)
            for side, whole, parts in zip((then, otherwise), both, (one, other), strict=True):
                if head is not None:
                    whole = side.concat(parts[1:] or [side.full([0, *head.shape[1:]], 0, head.dtype)], 0)
                side.graph.outputs.append(whole)
    tails = branch(b, test, then.graph, otherwise.graph)
    return _restored(
        [x if head is None else b.concat([head, x], 0) for head, x in zip(heads, tails, strict=True)], forms
    )


def _parts(graph: Graph, x: Value) -> list[Value]:
    """What the graph's own nodes join to make `x`."""
    return joined_parts(x, 0, set(graph.nodes))
