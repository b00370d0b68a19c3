"""Finds the first task that makes an infinity or a NaN of finite inputs."""

from __future__ import annotations

import numpy as np

from gearline.errors import Overflow
from gearline.observe.stepper import Probe, Sight, Stepper
from gearline.runtime.arrays import Array, has_floats


class OverflowCheck(Probe):
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    def ran(self, sight: Sight) -> None:
        spoilt = next((number for number, array in sight.writes.items() if not _is_finite(array)), None)
        if spoilt is None or not sight.step.work.finite or not all(map(_is_finite, sight.reads.values())):
            return
        name, array = self._stepper.named_tensor(sight, spoilt, sight.writes[spoilt])
        with np.errstate(invalid="ignore"):
            bad, nans = ~np.isfinite(array), int(np.isnan(array).sum())
        first = [int(i) for i in np.unravel_index(bad.argmax(), bad.shape)]
        largest = max((float(abs(x).max()) for x in sight.reads.values() if has_floats(x) and x.size), default=0)
        order = {layer.name: number for number, layer in enumerate(self._stepper.debug_info.layers)}
        nodes = sorted(sight.step.nodes, key=lambda node: order.get(node, -1))
        culprit = f"Node {nodes[0]!r}" if nodes else "A task"
        if nodes[1:]:
            culprit += f", or one of those fused with it ({', '.join(map(repr, nodes[1:]))}),"
        raise Overflow(
            f"{culprit} overflows. Its inputs are finite, and at most {largest:.4g} in size, but "
            f"{repr(name) if name else 'its result'} has {int(bad.sum()) - nans} infinite and {nans} NaN elements of "
            f"{array.size}, the first at {first}."
            + (' Compile with disable=["fusion"] to tell the nodes apart.' if nodes[1:] else ""),
            node=next(iter(nodes), None),
            nodes=nodes,
            value=name,
            index=first,
        )


def _is_finite(array: Array) -> bool:
    with np.errstate(invalid="ignore"):
        return not has_floats(array) or bool(np.isfinite(array).all())
