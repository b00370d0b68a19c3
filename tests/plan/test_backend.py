"""A second backend, which shows all that one must provide. Its kernels are plain loops over single elements."""

from dataclasses import dataclass

import numpy as np

from gearline.api.model import Model
from gearline.codegen.cache import cached_objects
from gearline.codegen.tensors import broadcast_index
from gearline.compiler.options import Options
from gearline.compiler.stages import build
from gearline.cpu.link.linker import link
from gearline.cpu.primitives import ieee_mode
from gearline.cpu.threads import task_loop
from gearline.ops.base import Access, Anchor
from gearline.ops.products import MatMul
from gearline.passes.pipeline import FINISH, SIMPLIFY
from gearline.passes.rewrite import rewrite
from gearline.plan.backend import Backend
from gearline.plan.streams import Cost
from gearline.program.opcodes import Private
from gearline.target import find_target
from tests.api.models import assert_computes_dense, dense


@dataclass(frozen=True)
class Dot(Anchor):
    infer, evaluate = MatMul.infer, MatMul.evaluate

    def access(self, position):
        return Access.OFTEN


def select_dots(graph, settings):
    rewrite(graph, lambda b, node: b.emit(Dot(), *node.inputs) if isinstance(node.op, MatMul) else None)


def dot(op, k, inputs, outputs):
    (a, b), (y,) = inputs, outputs
    for *batch, i, j in k.grid(y.shape, a.shape[-1]):
        total = k.variable(k.constant(0, np.dtype(np.float32)))
        for n in k.loop(a.shape[-1]):
            total += a.load(broadcast_index((*batch, i, n), a.shape)) * b.load(broadcast_index((*batch, n, j), b.shape))
        y.store((*batch, i, j), total.get())


class Scalar(Backend):
    """It has kernels of its own, and borrows the CPU's task loop and linker to start them."""

    passes = (*SIMPLIFY, select_dots, *FINISH)
    lowerings = {Dot: dot}  # noqa: RUF012

    def copy(self, k, source, sink, cost):
        for index in k.grid(sink.shape, cost):
            sink.store(index, source.load(index))

    def cost(self, work, kernel):
        return Cost(nanoseconds=1, chunks=1)

    def image(self, kernels, progress, *, forks):
        modules = [*task_loop.modules(self.target, forks=forks), *{kernel.text for kernel in kernels}]
        return link(cached_objects(modules, self.target, progress), self.target)

    def new_plan(self, weights):
        asm, places, tasks = super().new_plan(weights)
        asm.context[Private.FLOAT_MODE] = ieee_mode(self.target)
        return asm, places, tasks


def test_a_backend_that_is_defined_outside_the_source_runs_a_graph():
    model = Model(build(dense(), Options(), Scalar(find_target("host"))))
    assert [(task.kind, task.nodes) for task in model.info.tasks] == [("dot", ("product", "activation"))]
    for count in 1, 5, 300:
        assert_computes_dense(model, count)
