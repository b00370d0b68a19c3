"""Running sums and products along one axis."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.codegen.builder import Builder
from gearline.codegen.narrow import rounded_to
from gearline.codegen.tensors import Sink, Source
from gearline.cpu.kernels import loops
from gearline.ops.cumulate import NEUTRALS, Cumulate, carried_type
from gearline.ops.elementwise import FUNCTIONS
from gearline.ops.movement import replaced


def cumulate(op: Cumulate, k: Builder, inputs: Sequence[Source], outputs: Sequence[Sink]) -> None:
    (x,), (y,), function = inputs, outputs, FUNCTIONS[op.function]
    length, others, wide = x.shape[op.axis], replaced(x.shape, op.axis, 1), carried_type(x.dtype)
    cost = length * (function.cost + 4)
    # Lanes run side by side only where they are neighbours in memory.
    last = all(n == 1 for n in others[op.axis :])
    for line in k.grid(others, cost) if last else loops.elements(k, others, [x, y], cost):
        lanes = k.target.lanes if any(map(k.varies, line)) else 1
        total = k.variable(k.constant(NEUTRALS[op.function], wide, lanes))
        for i in k.loop(length):
            index = replaced(line, op.axis, i)
            total.set(function.kernel(total.get(), x.load(index).to(wide)))
            y.store(index, rounded_to(total.get(), x.dtype))
