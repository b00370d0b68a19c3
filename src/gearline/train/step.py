"""Makes the graph of a training loop from that of a model.

The loop's body is one step: forward, backward, the check that all is finite, and then the updates, which overwrite
the variables in tasks that cannot fail. The loop is put around it after the passes, which would take the variables
for values that never change.

Where a step accumulates several batches, there are two loops. The first adds each batch's gradients to sums that
outlast the run. The second, which has one round or none, updates the variables from those sums.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from gearline.compiler.options import Options
from gearline.compiler.stages import Given, generate, read
from gearline.cpu.passes.coded_base import coded_base
from gearline.cpu.pipeline import AFTER_GRADIENTS, BEFORE_GRADIENTS
from gearline.errors import InvalidOption, Overflow, Unsupported
from gearline.graph.core import Graph, Type, Value, hastened
from gearline.graph.dims import Symbol, dense_strides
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
from gearline.passes.training import fused_for_gradients
from gearline.program.record import Program
from gearline.system import budget
from gearline.train.buckets import as_stored, summed_over_ranks
from gearline.train.losses import Loss
from gearline.train.modes import Statistic
from gearline.train.optimizers import Optimizer
from gearline.train.summaries import GRADIENT, hand_over

# The loop's own inputs. FACTORS and HISTORY have a row for each step, and POSITIONS one for each batch.
COUNTERS = "gearline/counters"  # the steps done, the seed and the rank
FACTORS = "gearline/factors"  # the optimiser's
HISTORY = "gearline/history"  # receives the loss and the gradient's norm
POSITIONS = "gearline/positions"  # how many batches of its step precede each batch
SUMS = "gearline/sums/"  # begins the names of what a step's batches are added to
TOTAL, COUNT = SUMS + "loss", SUMS + "terms"

UPDATE = " (update)"  # ends the origin of the nodes that follow the backward pass

_CLIP_EPSILON = 1e-6  # as in PyTorch
_COUNTERS, _POSITION = Type(I64, (3,)), Type(I64, ())


def slot_name(slot: str, weight: str) -> str:
    return f"gearline/{slot}/{weight}"


def _sum_name(variable: str) -> str:
    return f"{SUMS}variables/{variable}"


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
    accumulates: bool

    @property
    def running(self) -> list[str]:
        """The running statistics. A layer that is called twice has two entries in `statistics` for each."""
        return list(dict.fromkeys(x.name for x in self.statistics))


def build_training(source: Given, options: Options, recipe: Recipe, release: Callable[[], None]) -> Program:
    """Compiles a loop of training steps. It calls `release` when the passes have read the source's weights."""
    with budget.reported("The compile"):
        unit = read(source, options)
        loop = _training_loop(recipe, unit.imported, unit.settings)
        release()
        return generate(replace(unit, imported=loop), options.backend)


def _training_loop(recipe: Recipe, imported: Imported, settings: Settings) -> Imported:
    """Builds the loop from a graph whose outputs are what the loss reads, `computed`, and the batch's statistics."""
    graph = imported.graph
    _check_boundary(graph, imported.output_names[0])
    optimise(graph, settings, BEFORE_GRADIENTS)
    batch = _Body(graph, recipe, "batches" if recipe.accumulates else "steps")
    step = _Body(Graph([]), recipe, "steps") if recipe.accumulates else batch
    sums = batch.differentiate(settings)
    step.update(batch.accumulate(sums, step) if recipe.accumulates else sums)
    optimise(graph, settings, [coded_base])  # the only rounding to blocks, so that both passes read the same values
    settings = replace(settings, precision=replace(settings.precision, weight_bits=None))
    bodies = dict.fromkeys((batch, step))
    for body in bodies:
        optimise(body.graph, settings, AFTER_GRADIENTS)
    return replace(imported, graph=_in_turn([body.looped() for body in bodies]), output_names=())


def _check_boundary(graph: Graph, name: str) -> None:
    if opaque := [x for x in graph.inputs if x.opaque]:
        raise Unsupported(f"Training needs numeric inputs of known rank, but {opaque[0].name!r} is a {opaque[0].type}.")
    for node in graph.nodes:
        if isinstance(node.op, Host) and node.op.mode == "specialise":
            raise Unsupported(f"These nodes have no gradient, since their shapes depend on data: {list(node.origin)}.")
    if (y := graph.outputs[0]).opaque or not is_float(y.dtype):
        raise InvalidOption(f"A loss needs floats, but {name!r} is a {y.type}. `output` can name another value.")


class _Body:
    """Extends a graph to the body of a loop, which has one of `rounds` for each row of its stacked inputs."""

    def __init__(self, graph: Graph, recipe: Recipe, rounds: str) -> None:
        self.graph, self._b, self._recipe = graph, GraphBuilder(graph), recipe
        self._rounds = Symbol(rounds, 0 if recipe.accumulates else 1)
        self._index, self._stacked = Symbol("round of the loop"), set[Value]()
        self._computed: dict[str, Value] = {}

    def differentiate(self, settings: Settings) -> list[Value]:
        """Gives the sum of the loss's terms, their count, that sum's gradients, and the next running statistics."""
        b, recipe, graph = self._b, self._recipe, self.graph
        names = {*recipe.weights, *recipe.running}
        variables = {x.name: x for x in graph.inputs if x.name in names}
        (y, *others), graph.outputs = graph.outputs, []
        weights = [variables[name] for name in recipe.weights]

        b.origin = ("loss",)
        total, count = recipe.loss(b, y if y.dtype == F64 else b.cast(y, F32))
        total, count, *others = fused_for_gradients(graph, settings, [total, count, *others], weights)
        self._computed.update(zip(recipe.computed, others, strict=False))
        self._stacked = {*graph.inputs} - {*variables.values()}
        key = [self._input(COUNTERS, _COUNTERS)]
        if recipe.accumulates:
            key.append(self._input(POSITIONS, _POSITION, stacked=True))
        self._key_random_bits(key)
        sums = gradients(b, [(total, b.constant(1, total.dtype))], weights)

        running = {name: self._carried(variables[name]) for name in recipe.running}
        for statistic, new in zip(recipe.statistics, others[len(recipe.computed) :], strict=True):
            b.origin, old = (statistic.node + UPDATE,), running[statistic.name]
            running[statistic.name] = b.add(b.mul(old, statistic.momentum), b.mul(new, 1 - statistic.momentum))
        return [total, count, *sums, *running.values()]

    def _carried(self, statistic: Value) -> Value:
        """A running statistic, as the step's earlier batches have left it."""
        if not self._recipe.accumulates:
            return statistic
        return self._b.where(self._is_first(), statistic, self._input(_sum_name(statistic.name), statistic.tensor))

    def _is_first(self) -> Value:
        return self._b.equal(self._input(POSITIONS, _POSITION), 0)

    def accumulate(self, values: Sequence[Value], reader: _Body) -> list[Value]:
        """Adds what `differentiate` gave to the step's sums, and gives those as `reader` sees them.

        A gradient is added as it lies in memory, by the kernel that computes it, so it needs no memory of its own.
        """
        b, recipe, totals = self._b, self._recipe, []
        names, running = (TOTAL, COUNT, *map(_sum_name, recipe.weights)), [*map(_sum_name, recipe.running)]
        with hastened(self.graph):
            b.origin = ("accumulation" + UPDATE,)
            first = self._is_first()
            for name, value in zip((*names, *running), values, strict=True):
                x, moves = (value, []) if name in running else as_stored(value)
                buffer = self._input(name, x.tensor)
                x = x if name in running else b.where(first, x, b.add(buffer, x))
                b.emit(Write(Strided(0, dense_strides(x.shape), x.shape)), buffer, x)
                totals.append(
                    functools.reduce(lambda y, op: reader._b.emit(op, y), moves, reader._input(name, x.tensor))
                )
        self._summarise({}, {})
        return totals

    def update(self, values: Sequence[Value]) -> None:
        """Checks what `differentiate` gave, writes the history, and overwrites the variables."""
        b, recipe = self._b, self._recipe
        total, count, *values = summed_over_ranks(b, values) if recipe.ranks > 1 else values
        sums = dict(zip(recipe.weights, values, strict=False))
        weights = {name: self._input(name, x.tensor) for name, x in sums.items()}
        factors = self._input(FACTORS, Type(F64, (len(recipe.optimizer.factors(0)),)), stacked=True)

        b.origin = ("loss" + UPDATE,)
        count = b.cast(count, F64)
        loss, norm = b.div(b.cast(total, F64), count), b.div(self._norm([*sums.values()]), count)
        history, place = (
            self._input(HISTORY, Type(F64, (self._rounds.dim, 2))),
            Strided(2 * self._index.dim, (1,), (2,)),
        )
        b.emit(Write(place), history, b.concat([b.reshape(x, [1]) for x in (loss, norm)], 0))
        known = weights | {name + GRADIENT: x for name, x in sums.items()}
        shown = [name for name in recipe.summaries if name not in recipe.computed]
        self._summarise({name: known[name] for name in shown}, {name: count for name in shown if name not in weights})

        b.origin = ("loss" + UPDATE,)
        scale = self._scale(count, loss, norm)
        numbers = [b.reshape(x, ()) for x in b.split(factors, 0, [1] * len(recipe.optimizer.factors(0)))]
        for name, gradient in sums.items():
            self._update(weights[name], gradient, scale, numbers)
        for name, new in zip(recipe.running, values[len(sums) :], strict=True):
            b.origin = (name + UPDATE,)
            b.emit_all(Overwrite(), self._input(name, new.tensor), b.div(new, recipe.ranks))
        b.origin, counters = ("global step" + UPDATE,), self._input(COUNTERS, _COUNTERS)
        b.emit_all(Overwrite(), counters, b.add(counters, b.constant([1, 0, 0], I64)))

    def _summarise(self, values: Mapping[str, Value], divisors: Mapping[str, Value]) -> None:
        """Hands these values to Python in the loop's last round, with those that the forward pass has computed."""
        if values := {**self._computed, **values}:
            self._b.origin = ("summaries" + UPDATE,)
            hand_over(self._b, self._index.dim + 1 - self._rounds.dim, values, divisors)

    def looped(self) -> Loop:
        """The loop around the finished body. Its stacked inputs get one more axis."""
        graph, rounds = self.graph, self._rounds.dim
        body = Graph(
            [Value(Type(x.dtype, (rounds, *x.shape)), x.name) if x in self._stacked else x for x in graph.inputs]
        )
        b = GraphBuilder(body)
        b.origin = ("batch",)
        rows = {
            x: b.reshape(b.slice(whole, 0, self._index.dim, 1), x.shape)
            for x, whole in zip(graph.inputs, body.inputs, strict=True)
            if x in self._stacked
        }
        for node in graph.nodes:
            node.inputs = [rows.get(x, x) for x in node.inputs]
        body.nodes += graph.nodes
        return Loop((), (), self._index, rounds, 0, 0, body)

    def _input(self, name: str, type_: Type, *, stacked: bool = False) -> Value:
        """The input of this name, which is added if need be."""
        if (x := next((x for x in self.graph.inputs if x.name == name), None)) is None:
            self.graph.inputs.append(x := Value(type_, name))
        if stacked:
            self._stacked.add(x)
        return x

    def _key_random_bits(self, key: Sequence[Value]) -> None:
        """Seeds random operators from the counters and not the run, so that a checkpoint has all random state."""
        graph = self._b.graph
        nodes = [node for part in graph.walk() for node in part.nodes if isinstance(node.op, RandomBits)]
        if nodes:
            rest, graph.nodes = graph.nodes, []
            words = [word for x in key for word in self._b.dims(x)]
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


def _in_turn(loops: Sequence[Loop]) -> Graph:
    """A graph that runs these loops one after another. Their inputs of equal names are the same memory."""
    inputs = {x.name: Value(x.type, x.name) for loop in loops for x in loop.body.inputs}
    b = GraphBuilder(Graph([*inputs.values()]))
    for loop in loops:
        b.emit_all(loop, *(inputs[x.name] for x in loop.body.inputs))
    return b.graph
