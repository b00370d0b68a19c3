"""Makes the graph of a training loop from that of a model.

The loop's body is one step: forward, backward, the check that all is finite, and then the updates, which overwrite
the variables in tasks that cannot fail. The loop is put around it after the passes, which would take the variables
for values that never change.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gearline.compiler.options import Options
from gearline.compiler.stages import Given, generate, read
from gearline.cpu.pipeline import AFTER_GRADIENTS, BEFORE_GRADIENTS
from gearline.errors import InvalidOption, Overflow, Unsupported
from gearline.graph.core import Graph, Type, Value
from gearline.graph.dims import Symbol
from gearline.graph.dtypes import F32, F64, I64, is_float
from gearline.onnx_io.importer import Imported
from gearline.ops.build import GraphBuilder
from gearline.ops.check import Checked
from gearline.ops.control import Host, Loop
from gearline.ops.differentiate import gradients
from gearline.ops.in_place import Overwrite, Strided, Write
from gearline.ops.multi_output import MultiOutput
from gearline.ops.random import RandomBits
from gearline.ops.symbols import RUN_SEED
from gearline.passes.pipeline import optimise
from gearline.passes.rewrite import Settings
from gearline.program.record import Program
from gearline.system import budget
from gearline.train.buckets import as_stored, hastened, summed_over_ranks
from gearline.train.losses import Loss
from gearline.train.modes import Statistic
from gearline.train.optimizers import Optimizer
from gearline.train.summaries import GRADIENT, hand_over

# The loop's own inputs. The last two have a row for each step, as the batches do.
COUNTERS = "gearline/counters"  # the steps done, the seed and the rank
FACTORS = "gearline/factors"  # the optimiser's
HISTORY = "gearline/history"  # receives the loss and the gradient's norm

UPDATE = " (update)"  # ends the origin of the nodes that follow the backward pass

_CLIP_EPSILON = 1e-6  # as in PyTorch


def slot_name(slot: str, weight: str) -> str:
    return f"gearline/{slot}/{weight}"


@dataclass(frozen=True)
class Recipe:
    weights: Sequence[str]
    statistics: Sequence[Statistic]
    loss: Loss
    optimizer: Optimizer
    clip_norm: float | None
    ranks: int
    summaries: Sequence[str]  # weights, their gradients, and those in `computed`
    computed: Sequence[str]


def build_training(source: Given, options: Options, recipe: Recipe) -> Program:
    """Compiles a loop of training steps."""
    with budget.reported("The compile"):
        unit = read(source, options)
        return generate(replace(unit, imported=_training_loop(recipe, unit.imported, unit.settings)), options.backend)


def _training_loop(recipe: Recipe, imported: Imported, settings: Settings) -> Imported:
    """Builds the loop from a graph whose outputs are what the loss reads, `computed`, and the batch's statistics."""
    graph, index = imported.graph, Symbol("step in the loop")
    _check_boundary(graph, imported.output_names[0])
    optimise(graph, settings, BEFORE_GRADIENTS)
    step = _Step(graph, recipe, index)
    optimise(graph, settings, AFTER_GRADIENTS)
    return replace(imported, graph=_looped(graph, step.stacked, index, step.rounds), output_names=())


def _check_boundary(graph: Graph, name: str) -> None:
    if opaque := [x for x in graph.inputs if x.opaque]:
        raise Unsupported(f"Training needs numeric inputs of known rank, but {opaque[0].name!r} is a {opaque[0].type}.")
    for node in graph.nodes:
        if isinstance(node.op, Host) and node.op.mode == "specialise":
            raise Unsupported(f"These nodes have no gradient, since their shapes depend on data: {list(node.origin)}.")
    if (y := graph.outputs[0]).opaque or not is_float(y.dtype):
        raise InvalidOption(f"A loss needs floats, but {name!r} is a {y.type}. `output` can name another value.")


class _Step:
    """Extends the model's graph to a step."""

    def __init__(self, graph: Graph, recipe: Recipe, index: Symbol) -> None:
        self._b = b = GraphBuilder(graph)
        self._recipe, self.rounds = recipe, Symbol("steps", 1)
        variables = {x.name: x for x in graph.inputs}
        weights = [variables[name] for name in recipe.weights]
        running = [variables[x.name] for x in recipe.statistics]
        (y, *others), graph.outputs = graph.outputs, []
        computed, observed = dict(zip(recipe.computed, others, strict=False)), others[len(recipe.computed) :]

        b.origin = ("loss",)
        total, count = recipe.loss(b, y if y.dtype == F64 else b.cast(y, F32))
        self.stacked = {*graph.inputs} - {*weights, *running}
        self.stacked.add(factors := self._input(FACTORS, Type(F64, (len(recipe.optimizer.factors(0)),))))
        counters, history = (
            self._input(COUNTERS, Type(I64, (3,))),
            self._input(HISTORY, Type(F64, (self.rounds.dim, 2))),
        )
        self._key_random_bits(counters)
        sums = gradients(b, [(total, b.constant(1, total.dtype))], weights)
        if recipe.ranks > 1:
            total, count, *shared = summed_over_ranks(b, [total, count, *sums, *observed])
            sums, observed = shared[: len(sums)], shared[len(sums) :]

        b.origin = ("loss" + UPDATE,)
        count = b.cast(count, F64)
        loss, norm = b.div(b.cast(total, F64), count), b.div(self._norm(sums), count)
        b.emit(
            Write(Strided(2 * index.dim, (1,), (2,))), history, b.concat([b.reshape(x, [1]) for x in (loss, norm)], 0)
        )
        if recipe.summaries:
            b.origin = ("summaries" + UPDATE,)
            summed = {w.name + GRADIENT: x for w, x in zip(weights, sums, strict=True)}
            known = variables | summed | computed
            divisors = {name: count for name in recipe.summaries if name in summed and name not in computed}
            hand_over(b, index.dim + 1 - self.rounds.dim, {name: known[name] for name in recipe.summaries}, divisors)
            b.origin = ("loss" + UPDATE,)
        scale = self._scale(count, loss, norm)
        numbers = [b.reshape(x, ()) for x in b.split(factors, 0, [1] * len(recipe.optimizer.factors(0)))]
        for w, gradient in zip(weights, sums, strict=True):
            self._update(w, gradient, scale, numbers)
        for statistic, old, new in zip(recipe.statistics, running, observed, strict=True):
            b.origin, share = (statistic.node + UPDATE,), (1 - statistic.momentum) / recipe.ranks
            b.emit_all(Overwrite(), old, b.add(b.mul(old, statistic.momentum), b.mul(new, share)))
        b.origin = ("global step" + UPDATE,)
        b.emit_all(Overwrite(), counters, b.add(counters, b.constant([1, 0, 0], I64)))

    def _input(self, name: str, type_: Type) -> Value:
        self._b.graph.inputs.append(x := Value(type_, name))
        return x

    def _key_random_bits(self, counters: Value) -> None:
        """Seeds random operators from the counters and not the run, so that a checkpoint has all random state."""
        graph = self._b.graph
        nodes = [node for part in graph.walk() for node in part.nodes if isinstance(node.op, RandomBits)]
        if nodes:
            rest, graph.nodes = graph.nodes, []
            words = self._b.dims(counters)
            graph.nodes += rest
        for node in nodes:
            assert isinstance(node.op, RandomBits)
            if node.op.key[0] == RUN_SEED.dim:
                node.op = replace(node.op, key=(*words, *node.op.key[1:]))

    def _norm(self, tensors: Sequence[Value]) -> Value:
        """The tensors' joint L2 norm. Each is read as it lies in memory, and while it is still in the cache."""
        b, squares = self._b, []
        with hastened(b.graph):
            for x, _ in map(as_stored, tensors):
                squares.append(b.reduce("add", b.mul(x, x), range(x.rank), keep=False))
        return b.map("sqrt", functools.reduce(b.add, (b.cast(x, F64) for x in squares)))

    def _scale(self, count: Value, loss: Value, norm: Value) -> Value:
        """The factor that averages and clips a summed gradient. Computing it fails unless all is finite."""
        b, limit = self._b, self._recipe.clip_norm
        scale = b.div(1 if limit is None else b.map("min", b.div(limit, b.add(norm, _CLIP_EPSILON)), 1), count)
        for name, x in (("loss", loss), ("gradient", norm)):
            scale = b.emit(Checked((f"the {name} is not finite",), Overflow), scale, b.less(b.map("abs", x), math.inf))
        return scale

    def _update(self, w: Value, gradient: Value, scale: Value, factors: Sequence[Value]) -> None:
        b, optimizer = self._b, self._recipe.optimizer
        scale, *factors = (b.cast(x, w.dtype) for x in (scale, *factors))
        b.origin = (w.name + UPDATE,)
        slots = [self._input(slot_name(slot, w.name), w.tensor) for slot in optimizer.slots]
        following = b.emit_all(MultiOutput(), *optimizer.update(b, w, b.mul(gradient, scale), slots, factors))
        for old, new in zip((w, *slots), following, strict=True):
            b.emit_all(Overwrite(), old, new)


def _looped(step: Graph, stacked: set[Value], index: Symbol, rounds: Symbol) -> Graph:
    """A graph that runs `step` for each row of the inputs in `stacked`."""
    body = Graph([Value(Type(x.dtype, (rounds.dim, *x.shape)), x.name) if x in stacked else x for x in step.inputs])
    b = GraphBuilder(body)
    b.origin = ("batch",)
    rows = {
        x: b.reshape(b.slice(whole, 0, index.dim, 1), x.shape)
        for x, whole in zip(step.inputs, body.inputs, strict=True)
        if x in stacked
    }
    for node in step.nodes:
        node.inputs = [rows.get(x, x) for x in node.inputs]
    body.nodes += step.nodes
    graph = Graph([Value(x.type, x.name) for x in body.inputs])
    GraphBuilder(graph).emit_all(Loop((), (), index, rounds.dim, 0, 0, body), *graph.inputs)
    return graph
