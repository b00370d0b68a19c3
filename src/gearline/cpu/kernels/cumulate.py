"""Running sums and products along one axis."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.codegen.builder import Builder
from gearline.codegen.narrow import rounded_to
from gearline.codegen.tensors import Sink, Source
from gearline.codegen.values import Val
from gearline.cpu.kernels import loops
from gearline.graph import dims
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

    def one_line(line: Shape) -> None:
        total = k.variable(nothing)
        for i in k.loop(length):
            total.set(step(total.get(), line, i))

    def squares(lines: Sequence[Shape]) -> None:
        """Gives each line a lane, by transposing a vector of each."""
        total = k.variable(k.spread(nothing))
        for i in k.vectors(length):
            places, results = [replaced(line, op.axis, i) for line in lines], []
            for column in k.transpose([k.spread(x.load(place)) for place in places]):
                total.set(function.kernel(total.get(), column.to(wide)))
                results.append(rounded_to(total.get(), x.dtype))
            for place, row in zip(places, k.transpose(results), strict=True):
                y.store(place, row)

    if all(n == 1 for n in others[op.axis :]):
        lanes, count = k.target.lanes, dims.product(others)
        if op.function == "logaddexp" or dims.typical(count) < 2 * lanes or dims.typical(length) < lanes // 2:
            for line in k.grid(others, cost):
                one_line(line)
            return
        for (group,) in k.grid((dims.ceildiv(count, lanes),), cost):
            first = group * lanes
            for _ in k.where(whole := k.less(first + lanes - 1, count)):
                squares([dims.unravel(first + j, others) for j in range(lanes)])
            for _ in k.where(k.negated(whole)):
                for number in k.loop(first, count):
                    one_line(dims.unravel(number, others))
        return
    totals = k.scratch(working(wide), loops.strip_room(k, others, _STRIP))
    for strip in loops.strips(k, others, [x, y], cost, _STRIP):
        for place, _ in strip:
            totals[place] = nothing
        for i in k.loop(length):
            for place, line in strip:
                totals[place] = step(totals[place], line, i)
