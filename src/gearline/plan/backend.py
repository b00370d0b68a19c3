"""What the compiler needs to know of the hardware that runs a program's tasks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from gearline.codegen.builder import Builder, Kernel
from gearline.codegen.tensors import Sink, Source, Stored
from gearline.errors import Unsupported
from gearline.passes.rewrite import Pass
from gearline.plan.assembler import Assembler
from gearline.plan.costs import Work
from gearline.plan.places import Places
from gearline.plan.streams import Cost
from gearline.plan.tasks import Tasks
from gearline.plan.weights import Weights
from gearline.program.record import Image
from gearline.schedule.jobs import Job
from gearline.schedule.wiring import Wiring, kind_of, views_of
from gearline.target import Target

# For each type of anchor, a function of the operator, the builder, the sources and the sinks, which writes its kernel.
Lowerings = Mapping[type, Callable[[Any, Builder, Sequence[Any], Sequence[Any]], None]]


class Backend(ABC):
    """The hardware's part in a compile: its passes, its kernels, its cost model and its linker.

    The passes must leave only indexed operators, control flow, and anchors that have lowerings.
    """

    passes: ClassVar[Sequence[Pass]]
    lowerings: ClassVar[Lowerings]

    def __init__(self, target: Target) -> None:
        self.target = target  # the processor that interprets the plan

    @abstractmethod
    def copy(self, k: Builder, source: Source, sink: Sink, cost: int) -> None:
        """Writes the kernel of a job without an anchor. `cost` is about its instructions for one vector."""

    @abstractmethod
    def cost(self, work: Work, kernel: Kernel) -> Cost:
        """Estimates a task's time at typical lengths, for the choice of streams."""

    @abstractmethod
    def image(self, kernels: Sequence[Kernel], progress: Callable[[int, int], None], *, forks: bool) -> Image:
        """Compiles and links the kernels and a task loop, which must handle streams if the plan has `forks`."""

    @contextmanager
    def working_ahead(self) -> Iterator[None]:
        """Within this block, a backend may start to compile each kernel as it is written, for `image` to find."""
        yield

    def prefetch_kernel(self) -> Kernel:
        """The kernel that fills a weight pool."""
        raise Unsupported("This engine has no weight pool.")

    def new_plan(self, weights: Weights) -> tuple[Assembler, Places, Tasks]:
        """The writers of a plan's steps. A device with memory of its own gives subclasses."""
        places = Places(asm := Assembler(), weights)
        return asm, places, Tasks(asm, places, self)

    def kernel(self, job: Job) -> Kernel:
        k = Builder(self.target)
        tensors = [
            Stored(k.operand(n, view.type.dtype), view.type.shape, view.strides, read_only=n < len(job.operands))
            for n, view in enumerate(views_of(job))
        ]
        wiring = Wiring.of(k, job, tensors)
        if job.anchor:
            lower = next(self.lowerings[kind] for kind in type(job.anchor.op).__mro__ if kind in self.lowerings)
            lower(job.anchor.op, k, wiring.sources, wiring.sinks)
        else:
            self.copy(k, wiring.sources[0], wiring.sinks[0], wiring.cost)
        return k.finish(kind_of(job))
