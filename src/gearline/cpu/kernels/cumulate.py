"""Running sums and products along one axis."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.codegen.builder import Builder
from gearline.codegen.narrow import rounded_to
from gearline.codegen.tensors import Sink, Source
from gearline.codegen.values import Val
from gearline.cpu.kernels import loops
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import working
from gearline.ops.cumulate import NEUTRALS, Cumulate, carried_type
from gearline.ops.elementwise import FUNCTIONS
from gearline.ops.movement import replaced

_STRIP = 64  # vectors of totals. Lines far apart may share cache sets, so each is read in long runs.


def cumulate(op: Cumulate, k: Builder, inputs: Sequence[Source], outputs: Sequence[Sink]) -> None:
    (x,), (y,), function = inputs, outputs, FUNCTIONS[op.function]
    length, others, wide = x.shape[op.axis], replaced(x.shape, op.axis, 1), carried_type(x.dtype)
    cost = length * (function.cost + 4)
    nothing = k.constant(NEUTRALS[op.function], wide)

    def step(total: Val, line: Shape, i: Dim) -> Val:
        total = function.kernel(total, x.load(index := replaced(line, op.axis, i)).to(wide))
        y.store(index, rounded_to(total, x.dtype))
        return total

    if all(n == 1 for n in others[op.axis :]):  # lanes run side by side only where they are neighbours in memory
        for line in k.grid(others, cost):
            total = k.variable(nothing)
            for i in k.loop(length):
                total.set(step(total.get(), line, i))
        return
    totals = k.scratch(working(wide), loops.strip_room(k, others, _STRIP))
    for strip in loops.strips(k, others, [x, y], cost, _STRIP):
        for place, _ in strip:
            totals[place] = nothing
        for i in k.loop(length):
            for place, line in strip:
                totals[place] = step(totals[place], line, i)
