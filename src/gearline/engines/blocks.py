"""Writes the plan of one graph, segment by segment.

A segment is a run of tasks whose sizes follow from the symbols bound so far, so it ends at a node that binds more.
Its first steps check its guards, work out its buffers' offsets and ask for memory. Buffers that die within their
segment lie in one region that all segments share. Those that outlive it lie in a region of the segment's own.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gearline.codegen.builder import Argument, Kernel
from gearline.engines.lowering import kind_of, views_of
from gearline.engines.schedule import Call, Job, Schedule
from gearline.errors import InvalidInput, Unsupported
from gearline.graph import dims
from gearline.graph.core import Node
from gearline.graph.dims import Dim
from gearline.ops.base import Anchor
from gearline.ops.control import If, Loop
from gearline.ops.symbols import Require
from gearline.plan.assembler import Register
from gearline.plan.memory import Buffer, Use, lay_out
from gearline.program.abi import Context, Status
from gearline.program.record import Fault, Results, Task
from gearline.program.steps import MOST_ARGUMENTS, Private, Step, TaskField

if TYPE_CHECKING:
    from gearline.engines.native import Emitter


@dataclass(frozen=True)
class Segment:
    guards: tuple[Node, ...]
    jobs: tuple[Job, ...]
    end: Call | None
    uses: tuple[Use, ...]
    local: frozenset[Buffer]
    lasting: tuple[Buffer, ...]  # first written here, and needed later


def segments(schedule: Schedule, given: Collection[Buffer]) -> list[Segment]:
    """`given` are buffers that the plan does not own."""
    runs: list[list[Job | Call]] = [[]]
    for step in schedule.steps:
        runs[-1].append(step)
        if isinstance(step, Call) and not isinstance(step.node.op, Require):
            runs.append([])
    uses = [[step.use for step in run] for run in runs]
    uses[-1].append(Use(tuple(view.buffer for view in schedule.outputs if view)))
    last = {buffer: n for n, run in enumerate(uses) for use in run for buffer in (*use.reads, *use.writes)}
    result, seen = [], {*given, *(view.buffer for view in schedule.inputs if view)}  # jobs may write to inputs
    for n, run in enumerate(runs):
        calls = [step for step in run if isinstance(step, Call)]
        end = calls.pop() if n + 1 < len(runs) else None
        # The segments of a subgraph use the shared region too, and its results may be views of its inputs.
        passed = end.use.reads if end and isinstance(end.node.op, If | Loop) else ()
        born = list(dict.fromkeys(buffer for use in uses[n] for buffer in use.writes if buffer not in seen))
        seen.update(born)
        lasting = tuple(buffer for buffer in born if last[buffer] > n or buffer in passed)
        jobs, guards = tuple(step for step in run if isinstance(step, Job)), tuple(call.node for call in calls)
        result.append(Segment(guards, jobs, end, tuple(uses[n]), frozenset(born).difference(lasting), lasting))
    return result


def emit_segment(e: Emitter, segment: Segment, outputs: dict[Buffer, int], *, at_entry: bool) -> None:
    """All but the segment's end. Takes the outputs that it asks the runtime for out of `outputs`."""
    asm = e.asm
    for node in segment.guards:
        assert isinstance(node.op, Require)
        message = _message(e, node, node.op.message, [node.op.test])
        asm.require(asm.dim(node.op.test), InvalidInput.code, message)
    _place_buffers(e, segment)
    kernels = [e.lowering.kernel(job) for job in segment.jobs]
    scratch = [asm.dim(kernel.scratch_bytes) for kernel in kernels if kernel.scratch_bytes != 0]
    stride = asm.largest(scratch)
    if scratch:
        size = asm.fresh()
        asm.emit(Step.MUL, size, stride, Context.THREADS)
        asm.reserve(e.scratch, size)
    tasks = [_task(e, job, kernel) for job, kernel in zip(segment.jobs, kernels, strict=True)]
    wanted = [outputs.pop(buffer) for use in segment.uses for buffer in (*use.reads, *use.writes) if buffer in outputs]
    if wanted or at_entry:
        for number in wanted:
            e.describe_output(number)
        e.results.append(Results(tuple(wanted), at_entry))
        asm.emit(Step.PAUSE, Status.NEED_RESULTS, len(e.results) - 1)
    # A run with the last run's shapes starts here, so a register that later segments change is set only now.
    if scratch:
        asm.set(Register(Private.SCRATCH_STRIDE), stride)
    _count_work(e, segment.jobs)
    for task, kernel in zip(tasks, kernels, strict=True):
        e.kernel_at[len(asm.steps) + TaskField.KERNEL] = kernel
        asm.emit(Step.TASK, *task)


def _place_buffers(e: Emitter, segment: Segment) -> None:
    asm = e.asm
    for buffer in segment.lasting if e.reuse_memory else (*segment.lasting, *segment.local):
        e.addresses[buffer] = asm.reserve(asm.region(), asm.dim(buffer.size)), asm.constant(0)
    if e.reuse_memory and segment.local:
        offsets, size = lay_out(segment.uses, segment.local).offsets(asm.dim, asm.add, asm.largest)
        base = asm.reserve(e.arena, size)
        e.addresses.update({buffer: (base, offset) for buffer, offset in offsets.items()})


def _message(e: Emitter, node: Node, parts: Sequence[str | Dim | None], about: Sequence[Dim] = ()) -> list[str | int]:
    """An error's text. It ends with the values of those dims of the inputs that `about` depends on."""
    message: list[str | int] = [f"Node {node.origin[0]!r}: " if node.origin else ""]
    for part in parts:
        culprit = Private.ARGUMENTS + Argument.VALUE
        message.append(culprit if part is None else part if isinstance(part, str) else e.asm.dim(part))
    causes = dims.symbols_of(*about)
    for n, symbol in enumerate(symbol for symbol in e.input_symbols if symbol in causes):
        message += [f"{' and' if n else ', with'} {symbol.name} = ", e.asm.symbols[symbol]]
    return [*message, "."]


def _task(e: Emitter, job: Job, kernel: Kernel) -> list[int]:
    """The operands of a job's step, for which all registers have been computed."""
    asm, views, first_fault = e.asm, views_of(job), len(e.asm.faults)
    if len(kernel.arguments) > MOST_ARGUMENTS:
        raise Unsupported(f"Node {job.nodes[-1].origin[0]!r} has more than {MOST_ARGUMENTS} inputs and dims.")
    for check in kernel.checks:
        asm.faults.append(Fault(InvalidInput.code, tuple(_message(e, job.nodes[check.blame], check.message))))
    pairs = [
        e.address(views[argument]) if isinstance(argument, int) else (asm.dim(argument.dim), asm.constant(0))
        for argument in kernel.arguments
    ]
    # The anchor comes first, since reports name a task after its first node.
    nodes = [job.anchor, *job.nodes] if job.anchor else job.nodes or [v.producer for v, _ in job.results]
    origins = tuple(dict.fromkeys(name for node in nodes if node for name in node.origin))
    e.tasks.append(Task(kind_of(job), origins, kernel.name, asm.fresh(), asm.fresh()))
    return [0, len(e.tasks) - 1, first_fault, asm.dim(kernel.chunks), len(pairs), *itertools.chain(*pairs)]


def _count_work(e: Emitter, jobs: Sequence[Job]) -> None:
    """Works out what profiles report, in runs that are traced."""
    if not jobs:
        return
    asm = e.asm
    with asm.when(asm.set(asm.fresh(), Register(Context.TRACE), asm.constant(-1))):
        for job, task in zip(jobs, e.tasks[-len(jobs) :], strict=True):
            written = sum((dims.product(view.type.shape) for _, view in job.results), 0)
            op = job.anchor.op if job.anchor else None
            flops = op.flops(*job.anchor.inputs) if job.anchor and isinstance(op, Anchor) else written * len(job.nodes)
            # A gather touches no more of its table than it writes.
            traffic = [
                (size if job.anchor else dims.minimum(size, written)) * view.type.dtype.itemsize
                for view in views_of(job)
                for size in [
                    dims.product(n for n, step in zip(view.type.shape, view.strides, strict=True) if step != 0)
                ]
            ]
            asm.set(Register(task.flops), asm.dim(flops))
            asm.set(Register(task.traffic), asm.dim(sum(traffic, 0)))
