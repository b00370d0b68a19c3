"""Writes the steps that start tasks, on one stream or between a fork and its join."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gearline.codegen.builder import Argument, Kernel
from gearline.errors import InvalidInput, Unsupported
from gearline.graph import dims
from gearline.graph.core import Node
from gearline.graph.dims import Dim, Symbol
from gearline.ops.check import Checked
from gearline.plan.assembler import Assembler, Register
from gearline.plan.costs import Work
from gearline.plan.overlap import Arrangement, Entry, nodes_of, phases
from gearline.plan.places import Address, Places
from gearline.plan.streams import Cost
from gearline.plan.weight_pool import Fetch
from gearline.program.abi import PREFETCH, Context, Status
from gearline.program.opcodes import MOST_ARGUMENTS, Opcode, Private, StreamState, TaskField
from gearline.program.record import Fault, Image, Task
from gearline.schedule.jobs import Job
from gearline.schedule.uses import Buffer
from gearline.schedule.wiring import key_of, kind_of, views_of

if TYPE_CHECKING:
    from gearline.plan.backend import Backend


@dataclass(frozen=True)
class Ready:
    """A task for which all registers have been computed."""

    number: int
    kernel: Kernel
    operands: Sequence[int]
    work: Work


@dataclass(frozen=True)
class Batch:
    """The tasks of a segment, ready to be started."""

    tasks: Sequence[Ready]
    joins: frozenset[int]
    commit: int | None  # the first task of the run's last phase
    scratch_stride: Register | None


class Tasks:
    """All tasks of a plan, and their kernels."""

    def __init__(self, asm: Assembler, places: Places, backend: Backend) -> None:
        self._asm, self._places, self._backend = asm, places, backend
        self._input_symbols: Sequence[Symbol] = ()
        self._kernels: dict[Hashable, Kernel] = {}  # equal layers share theirs
        self._records: list[Task] = []
        self._kernel_at: dict[int, Kernel] = {}  # by the place in the plan that takes its offset
        self._lowered: dict[int, tuple[Job, Kernel]] = {}  # by the job's id
        self._works: dict[int, Work] = {}  # by the kernel's id, since equal jobs share theirs
        self._costs: dict[int, Cost] = {}
        self._scratch = asm.region(address=Register(Private.SCRATCH))
        self._pool, self._pool_bytes = asm.region(), asm.fresh()
        self.fetches: list[Fetch] = []
        self._states = 1
        self._stages: list[int] = []
        self.stage_count = 1

    def begin(self, input_symbols: Sequence[Symbol]) -> None:
        """Starts the steps of a whole run. A plan with gears has one for each."""
        self._input_symbols, self._stages = input_symbols, []

    @property
    def stage(self) -> int:
        """The stage that the plan has reached."""
        return self._stages[-1] if self._stages else 0

    def enter_stage(self, stage: int) -> None:
        """Pauses for admission to a later stage. A run never goes back to an earlier one."""
        if stage > self.stage:
            self._asm.emit(Opcode.PAUSE, Status.STAGE, stage)
        if stage > self.stage or not self._stages:
            self._stages.append(stage)
            self.stage_count = max(self.stage_count, len(self._stages))

    def reserve_pool(self) -> None:
        """Reserves the weight pool. Its size is filled in as the plan's copies are written."""
        self._asm.reserve(self._pool, self._pool_bytes)

    def cost(self, job: Job) -> Cost:
        kernel = self._kernel(job)
        if id(kernel) not in self._costs:
            self._costs[id(kernel)] = self._backend.cost(self._works[id(kernel)], kernel)
        return self._costs[id(kernel)]

    def message(self, node: Node, parts: Sequence[str | Dim | None], about: Sequence[Dim] = ()) -> list[str | int]:
        """An error's text. It ends with the values of those dims of the inputs that `about` depends on."""
        message: list[str | int] = [f"Node {node.origin[0]!r}: " if node.origin else ""]
        for part in parts:
            culprit = StreamState.ARGUMENTS + Argument.VALUE
            message.append(culprit if part is None else part if isinstance(part, str) else self._asm.dim(part))
        for n, symbol in enumerate(self.causes(*about)):
            message += [f"{' and' if n else ', with'} {symbol.name} = ", self._asm.symbols[symbol]]
        return [*message, "."]

    def causes(self, *about: Dim) -> list[Symbol]:
        """The dims of the inputs that these depend on."""
        symbols = dims.symbols_of(*about)
        return [symbol for symbol in self._input_symbols if symbol in symbols]

    def scratch_bytes(self, job: Job) -> Dim:
        return self._kernel(job).scratch_bytes

    def prepare(self, arrangement: Arrangement, later: Sequence[Register] = ()) -> Batch:
        """Computes the tasks' arguments, and asks for their scratch memory, with room for the `later` sizes too."""
        asm, order, first, stride = self._asm, arrangement.order, len(self._records), None
        signalling, ready = set(itertools.chain(*order.waits)), []
        for n, entry in enumerate(arrangement.entries):
            ready.append(self._fetch(entry.fetch) if entry.fetch else self._job(entry))
            kind = PREFETCH if entry.fetch else kind_of(entry.job)
            origins = tuple(dict.fromkeys(name for node in nodes_of(entry.job) for name in node.origin))
            waits = tuple(first + other for other in order.waits[n])
            placement = order.streams[n], waits, n in signalling, entry.stage
            self._records.append(Task(kind, origins, ready[n].kernel.name, asm.fresh(), asm.fresh(), *placement))
        scratch = [asm.dim(task.kernel.scratch_bytes) for task in ready if task.kernel.scratch_bytes != 0]
        if scratch or later:
            stride, size = asm.largest([*scratch, *later]), asm.fresh()
            asm.emit(Opcode.MUL, size, stride, Context.THREADS)
            asm.reserve(self._scratch, size)
        commit = next((n for n, entry in enumerate(arrangement.entries) if entry.commits), None)
        return Batch(ready, order.joins, commit, stride)

    def start(self, batch: Batch) -> None:
        # A run with the last run's shapes starts here, so a register that later segments change is set only now.
        if batch.scratch_stride is not None:
            self._asm.set(Register(Private.SCRATCH_STRIDE), batch.scratch_stride)
        self._count_work(batch.tasks)
        for phase in phases(len(batch.tasks), batch.joins):
            tasks = batch.tasks[phase.start : phase.stop]
            self.enter_stage(self._records[tasks[0].number].stage)
            if phase.start == batch.commit:
                self._asm.emit(Opcode.COMMIT)
            self._start_phase(tasks)

    def _start_phase(self, tasks: Sequence[Ready]) -> None:
        streams = sorted({self._records[task.number].stream for task in tasks})
        if len(streams) > 1:
            self._fork(tasks, {stream: state for state, stream in enumerate(streams)})
        else:
            for task in tasks:
                self._start(task)

    def finish(self) -> tuple[Task, ...]:
        """Makes room for the streams' states, and gives the tasks' records, with their streams numbered from 0."""
        if self._states > 1:
            self._asm.context[Private.MORE_STREAMS] = self._asm.room((self._states - 1) * StreamState.WORDS)
        streams = sorted({task.stream for task in self._records})
        return tuple(replace(task, stream=streams.index(task.stream)) for task in self._records)

    def link(self, progress: Callable[[int, int], None]) -> Image:
        """Makes the image, and writes each kernel's place in it into the plan."""
        image = self._backend.image(list(self._kernel_at.values()), progress, forks=self._states > 1)
        for place, kernel in self._kernel_at.items():
            self._asm.steps[place] = image.symbols[kernel.name]
        return image

    def _kernel(self, job: Job) -> Kernel:
        if id(job) not in self._lowered:
            if (kernel := self._kernels.get(key := key_of(job))) is None:
                kernel = self._kernels[key] = self._backend.kernel(job)
            self._lowered[id(job)] = job, kernel
            if id(kernel) not in self._works:
                self._works[id(kernel)] = Work.of(job)
        return self._lowered[id(job)][1]

    def _job(self, entry: Entry) -> Ready:
        return self._native_job(entry.job, {buffer: self._in_pool(offset) for buffer, offset in entry.pooled.items()})

    def _native_job(self, job: Job, copies: Mapping[Buffer, Address]) -> Ready:
        """Prepares a job's task. Its kernel reads the buffers in `copies` there, and not in their own places."""
        kernel = self._kernel(job)
        if len(kernel.arguments) > MOST_ARGUMENTS:
            raise Unsupported(
                f"Node {job.nodes[-1].origin[0]!r} has more than {MOST_ARGUMENTS} inputs and dims.",
                node=job.nodes[-1].origin[0],
                limit=MOST_ARGUMENTS,
            )
        addresses = [self._places.address(view, copies.get(view.buffer)) for view in views_of(job)]
        ready = self._ready(kernel, addresses, self._works[id(kernel)])
        self._add_faults(job, kernel)
        return ready

    def _add_faults(self, job: Job, kernel: Kernel) -> None:
        for check in kernel.checks:
            node = job.nodes[check.blame]
            error = node.op.error if isinstance(node.op, Checked) else InvalidInput
            message = tuple(self.message(node, check.message))
            self._asm.faults.append(Fault(error.code, message, next(iter(node.origin), None)))

    def _fetch(self, fetch: Fetch) -> Ready:
        asm, size = self._asm, dims.static(fetch.buffer.size)
        asm.context[self._pool_bytes] = max(asm.context[self._pool_bytes], fetch.target + size)
        self.fetches.append(fetch)
        addresses = self._in_pool(fetch.target), (Register(Context.WEIGHTS), asm.constant(fetch.source))
        words = asm.constant(size), *map(Register, (Context.RELEASE, Context.MAPPING, Context.MAPPING_END))
        operands = [*addresses, *((word, asm.constant(0)) for word in words)]
        return self._ready(self._backend.prefetch_kernel(), operands, Work(0, 2 * size))

    def _in_pool(self, offset: int) -> Address:
        return Register(self._pool.address), self._asm.constant(offset)

    def _ready(self, kernel: Kernel, addresses: Sequence[Address], work: Work) -> Ready:
        """Computes the operands of the next task. The caller must list the faults of its checks next."""
        asm, number = self._asm, len(self._records)
        pairs = [addresses[x] if isinstance(x, int) else (asm.dim(x.dim), asm.constant(0)) for x in kernel.arguments]
        operands = [0, number, len(asm.faults), asm.dim(kernel.chunks), len(pairs), *itertools.chain(*pairs)]
        return Ready(number, kernel, operands, work)

    def _start(self, task: Ready) -> None:
        self._kernel_at[len(self._asm.steps) + TaskField.KERNEL] = task.kernel
        self._asm.emit(Opcode.TASK, *task.operands)

    def _fork(self, tasks: Sequence[Ready], states: Mapping[int, int]) -> None:
        """`states` gives the number of each stream's `StreamState`."""
        asm, self._states = self._asm, max(self._states, len(states))
        asm.emit(Opcode.FORK, len(states), *[0] * len(states))
        starts = len(asm.steps) - len(states)
        asm.emit(Opcode.JOIN, len(states), 0)
        end = len(asm.steps) - 1
        for stream, state in states.items():
            asm.steps[starts + state] = len(asm.steps)
            for task in tasks:
                if (record := self._records[task.number]).stream == stream:
                    for other in record.waits:
                        asm.emit(Opcode.WAIT, states[self._records[other].stream], task.number, other)
                    self._start(task)
                    if record.signals:
                        asm.emit(Opcode.SIGNAL, 0, task.number, 0)
            asm.emit(Opcode.END, 0, 0, 0)
        asm.steps[end] = len(asm.steps)

    def _count_work(self, tasks: Sequence[Ready]) -> None:
        """Works out what profiles report, in runs that are traced."""
        asm = self._asm
        if tasks:
            with asm.when(asm.set(asm.fresh(), Register(Context.TRACE), asm.constant(-1))):
                for task in tasks:
                    asm.set(Register(self._records[task.number].flops), asm.dim(task.work.flops))
                    asm.set(Register(self._records[task.number].traffic), asm.dim(task.work.traffic))
