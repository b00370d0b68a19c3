"""Walks decision trees, several vectors of rows at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Sink, Stored
from gearline.codegen.values import Pointer, Val
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, I32, I64
from gearline.ops.elementwise import FUNCTIONS
from gearline.ops.forest import STEPS, Forest
from gearline.ops.reduce import neutral

_IN_FLIGHT = 4  # vectors of walks: each step waits for two gathers in a row, and the others fill that time


def forest(op: Forest, k: Builder, inputs: Sequence[Stored], outputs: Sequence[Sink]) -> None:
    (keys, nodes, weights, starts), (y,), lanes = inputs, outputs, k.target.lanes
    (rows, groups, width), block = y.shape, _IN_FLIGHT * lanes
    height = dims.minimum(rows, block)
    leaves = k.scratch(I32, op.trees * height + block)

    for (number,) in k.grid([dims.ceildiv(rows, block)], height * op.trees * STEPS):
        top = number * block
        count = dims.minimum(rows - top, block)
        _walk(op, k, keys.at((top, 0)), keys.shape[1], count, nodes.pointer, leaves)
        for group in k.loop(groups):
            first, stop = (k.index(starts.load((group + end,)), 0) for end in (0, 1))
            for row, column in _places(k, count, width):
                start = neutral(op.function, weights.dtype)
                total = k.variable(k.constant(start, weights.dtype, lanes if k.varies(row + column) else 1))
                for tree in k.loop(first, stop):
                    weight = weights.load((k.index(leaves[tree * count + row], 0), column))
                    total.set(FUNCTIONS[op.function].kernel(*k.alike(total.get(), weight)))
                y.store((top + row, group, column), total.get())


def _walk(op: Forest, k: Builder, keys: Pointer, columns: Dim, count: Dim, nodes: Pointer, leaves: Pointer) -> None:
    """Sets `leaves[tree * count + row]` for `count` rows.

    The lanes take these pairs in order. So they lie along the trees for one row, and along the rows for a whole
    block, which then has one tree in the cache at a time.
    """
    lanes, height = k.target.lanes, k.integer(count).to(I32)
    block = _IN_FLIGHT * lanes
    for start in k.loop(0, op.trees * count, block):
        first_tree = k.floordiv(k.integer(start), k.integer(count), signed=False)
        first_row = (k.integer(start) - first_tree * k.integer(count)).to(I32)
        walks = []
        for offset in range(0, block, lanes):
            place = first_row + k.vector(range(offset, offset + lanes), I32)
            later = ((place.to(F32) + 0.5) / height.to(F32)).to(I32)  # vectors have no integer division
            tree, row = first_tree.to(I32) + later, place - later * height
            root = _node(k, nodes, tree, tree < op.trees, k.constant(-1, nodes.dtype))
            walks.append((row * k.integer(columns).to(I32), k.variable(root[0]), k.variable(root[1])))
        with k.forever() as stop:
            links = [link.get() for _, link, _ in walks]
            with k.when(~k.any(functools.reduce(Val.__and__, links) >= 0)):
                stop()
            for (row, link, cut), old in zip(walks, links, strict=True):
                with k.masked(old >= 0):
                    key = keys[k.index(row + (old & ((1 << op.bits) - 1)).to(I32), 0)]
                child = (old >> op.bits).to(I32) + (key > cut.get()).to(I32)
                for variable, value in zip((link, cut), _node(k, nodes, child, old >= 0, old), strict=True):
                    variable.set(value)
        for position, (_, link, _) in enumerate(walks):
            leaves[start + position * lanes + k.lane] = (~link.get()).to(I32)


def _places(k: Builder, rows: Dim, width: Dim) -> Iterator[tuple[Dim, Dim]]:
    """A loop over a matrix, with vectors along its rows, or down its column if it has only one."""
    lanes = k.target.lanes
    if width == 1:
        yield from ((vector * lanes + k.lane, 0) for vector in k.loop(rows // lanes))
        yield from ((row, 0) for row in k.loop(rows // lanes * lanes, rows))
    else:
        yield from ((row, column) for row in k.loop(rows) for column in k.vectors(width))


def _node(k: Builder, nodes: Pointer, at: Val, wanted: Val, other_link: Val) -> tuple[Val, Val]:
    """The link and the cut of a node in each lane. Only the `wanted` lanes read memory."""
    with k.masked(wanted):
        index = k.index(at, 0)
        if nodes.dtype == I32:  # a gather costs by the element, so both are fetched as one
            pair = nodes.view(I64)[index]
            link, cut = pair.to(I32), (pair >> 32).to(I32)
        else:
            link, cut = nodes[2 * index], nodes[2 * index + 1]
    return k.select(wanted, link, other_link), cut
