"""The CPU as a `Backend`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from gearline.codegen.builder import Builder, Kernel
from gearline.codegen.tensors import Sink, Source
from gearline.cpu.kernels import loops
from gearline.cpu.kernels.prefetch import prefetch_kernel
from gearline.cpu.link.linker import link
from gearline.cpu.lowering import LOWERINGS
from gearline.cpu.pipeline import PIPELINE
from gearline.cpu.primitives import ieee_mode
from gearline.cpu.threads import task_loop
from gearline.graph import dims
from gearline.plan.assembler import Assembler
from gearline.plan.backend import Backend
from gearline.plan.costs import Work
from gearline.plan.places import Places
from gearline.plan.streams import Cost
from gearline.plan.tasks import Tasks
from gearline.plan.weights import Weights
from gearline.program.opcodes import Private
from gearline.program.record import Image
from gearline.schedule.jobs import Job

if TYPE_CHECKING:
    from gearline.codegen.cache import Compilation

# What one core does in a nanosecond, roughly, and the nanoseconds that it takes to start a task.
_FLOPS, _BYTES, _START = 64, 32, 50


class CpuBackend(Backend):
    passes = PIPELINE
    lowerings = LOWERINGS

    _compilation: Compilation | None = None

    @contextmanager
    def working_ahead(self) -> Iterator[None]:
        from gearline.codegen.cache import Compilation  # it loads LLVM, which checking the options must not

        with closing(Compilation(self.target)) as self._compilation:
            try:
                for text in task_loop.modules(self.target, forks=False):  # most of which a plan with forks has too
                    self._compilation.begin(text)
                yield
            finally:
                self._compilation = None

    def kernel(self, job: Job) -> Kernel:
        kernel = super().kernel(job)
        if self._compilation:
            for text in *(routine.text for routine in kernel.routines), kernel.text:
                self._compilation.begin(text)
        return kernel

    def copy(self, k: Builder, source: Source, sink: Sink, cost: int) -> None:
        loops.copy(k, source, sink, cost)

    def cost(self, work: Work, kernel: Kernel) -> Cost:
        nanoseconds = _START + dims.typical(work.flops) // _FLOPS + dims.typical(work.traffic) // _BYTES
        return Cost(nanoseconds, dims.typical(kernel.chunks))

    def image(self, kernels: Sequence[Kernel], progress: Callable[[int, int], None], *, forks: bool) -> Image:
        from gearline.codegen.cache import cached_objects

        functions: dict[str, str] = {}
        for kernel in kernels:
            functions |= {kernel.name: kernel.text} | {routine.name: routine.text for routine in kernel.routines}
        modules = [*task_loop.modules(self.target, forks=forks), *functions.values()]
        if self._compilation:
            return link(self._compilation.objects(modules, progress), self.target)
        return link(cached_objects(modules, self.target, progress), self.target)

    def prefetch_kernel(self) -> Kernel:
        return prefetch_kernel(self.target)

    def new_plan(self, weights: Weights) -> tuple[Assembler, Places, Tasks]:
        asm, places, tasks = super().new_plan(weights)
        asm.context[Private.FLOAT_MODE] = ieee_mode(self.target)
        return asm, places, tasks
