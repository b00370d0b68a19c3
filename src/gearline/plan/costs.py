"""How much work a job is, for profiles and for the choice of streams."""

from __future__ import annotations

from dataclasses import dataclass

from gearline.graph import dims
from gearline.graph.core import Value
from gearline.graph.dims import Dim
from gearline.ops.base import Anchor, Indexed
from gearline.ops.gather import Gather, Pick
from gearline.schedule.jobs import Job
from gearline.schedule.views import View


@dataclass(frozen=True)
class Work:
    flops: Dim
    traffic: Dim  # in bytes

    @classmethod
    def of(cls, job: Job) -> Work:
        written = sum((dims.product(view.type.shape) for _, view in job.results), 0)
        op, lookups = job.anchor.op if job.anchor else None, tables(job)
        flops = op.flops(*job.anchor.inputs) if job.anchor and isinstance(op, Anchor) else written * len(job.nodes)
        traffic: Dim = 0
        for value, view in (*job.operands.items(), *job.results):
            size = _elements(view)
            limit = lookups.get(value, size if job.anchor else written)
            traffic += dims.minimum(size, limit) * view.type.dtype.itemsize
        return cls(flops, traffic)


def tables(job: Job) -> dict[Value, Dim]:
    """The values that a job only looks elements up in, and how many it looks up."""
    lookups: dict[Value, Dim] = {}
    whole: set[Value] = set()
    for node in reversed(job.nodes):
        result = node.outputs[0]
        sparse = isinstance(node.op, Indexed) and result in lookups and result not in whole
        for position, value in enumerate(node.inputs):
            if sparse or (position == 0 and isinstance(node.op, Gather | Pick)):
                lookups[value] = lookups.get(value, 0) + (lookups[result] if sparse else result.size)
            else:
                whole.add(value)
    return {value: count for value, count in lookups.items() if value not in whole}


def _elements(view: View) -> Dim:
    return dims.product(length for length, stride in zip(view.type.shape, view.strides, strict=True) if stride != 0)
