"""Random graphs give the same results compiled, interpreted without passes, and in ONNX Runtime.

For a long run, give a range of seeds: `GEARLINE_FUZZ=0:5000 pytest tests/fuzz`.
"""

import random

import numpy as np
import onnx
import pytest
from onnx import helper

import gearline
from gearline.cpu.pipeline import PIPELINE
from gearline.fallback import interpreter
from gearline.graph import dims
from gearline.passes.pipeline import optimise
from gearline.passes.rewrite import Settings
from gearline.plan.memory import lay_out
from gearline.schedule.jobs import schedule
from gearline.schedule.segments import segments
from gearline.schedule.views import View
from gearline.target import find_target
from tests.fuzz.drafts import SIZES, Draft, Tensor, make_model
from tests.fuzz.guards import guarded_runs, seeds
from tests.fuzz.moves import DTYPES, MOVES
from tests.plan.checker import check_memory
from tests.support import assert_same, imported

_LENGTHS = [1, 1, 2, 3, 4, 5, 8, 16, 17, 32, 35]


def random_graph(seed):
    """A model, and its inputs and outputs with their arrays."""
    rng = random.Random(seed)
    d, dtype = Draft(rng), rng.choice(DTYPES[:-2])
    sizes = {name: [rng.choice(_LENGTHS) for _ in range(SIZES)] for name in "abc"}
    if d.chance(0.4):
        sizes[rng.choice("abc")][-1] = 0
    # These broadcast with a and b, in some runs by being equal and in others by being 1.
    sizes |= {name.upper(): [rng.choice([n, 1]) for n in sizes[name]] for name in "ab"}
    axes = [*"abc", *rng.choices(_LENGTHS, k=3)] if d.chance(0.85) else rng.choices([0, *_LENGTHS * 3], k=4)
    declared, shape = [], rng.choices(axes, k=rng.choice([1, 2, 2, 3, 3, 4]))
    for _ in range(rng.randint(1, 3)):
        shapes = [[sizes[n][size] if n in sizes else n for n in shape] for size in range(SIZES)]
        if not d.pool or max(map(np.prod, shapes)) < 40_000:
            d.pool.append(Tensor(d.name(), [d.integers(lengths, dtype) for lengths in shapes]))
            declared.append(d.pool[-1].declared(shape))
        shape = [rng.choice([n, n, n.upper() if n in ("a", "b") else n, 1, rng.choice(axes)]) for n in shape]
        shape = shape[rng.choice([0, 0, 1]) :]
    inputs = list(d.pool)
    d.grow(MOVES, rng.choice([3, 6, 10, 16]))
    read = {name for node in d.nodes for name in node.input}
    outputs = [x for x in d.pool if d.chance(0.06) or x is d.pool[-1] or (x.name not in read and x not in inputs)]
    if d.chance(0.1):
        twin = Tensor(d.name(), outputs[-1].arrays, outputs[-1].exact)
        d.nodes.append(helper.make_node("Identity", [outputs[-1].name], [twin.name]))
        outputs.append(twin)
    return make_model(helper.make_graph(d.nodes, "g", declared, [y.declared() for y in outputs])), inputs, outputs


def compare(results, outputs, size):
    for got, y in zip(results, outputs, strict=True):
        tolerance = 0 if y.exact else 1e-3
        assert_same(np.asarray(got), y.arrays[size], tolerance, tolerance)


def check_plans(graph, symbols):
    """Plays through the memory plan of each segment. Symbols of a branch that did not run get typical values."""

    def number(dim):
        return max(dims.typical(dims.substitute(dim, symbols)), 0)

    for part in graph.walk():
        steps = schedule(part, lambda value: View.dense(value.tensor), fused=True, own_outputs=part is graph)
        for segment in segments(steps, [view.buffer for view in steps.outputs if part is graph]):
            layout = lay_out(segment.uses, segment.local)
            starts, total = layout.offsets(number, int.__add__, lambda ends: max(ends, default=0))
            places = {buffer: range(start, start + number(buffer.size)) for buffer, start in starts.items()}
            assert places.keys() == segment.local
            assert all(place.stop <= total for place in places.values())
            check_memory(segment.uses, places)


def check_passes(model, inputs, outputs):
    plain, optimised = imported(model), imported(model)
    optimise(optimised, Settings(find_target("host")), PIPELINE)
    for size in range(SIZES):
        arrays = [x.arrays[size] for x in inputs]
        compare(interpreter.interpret(plain, arrays), outputs, size)
        walk = interpreter._Interpreter({}, None)
        walk.bind(optimised.inputs, arrays, dims.symbols_of(*(n for x in optimised.inputs for n in x.shape)))
        compare(walk.run(optimised, arrays), outputs, size)
        check_plans(optimised, walk.symbols)


def check_compiled(model, inputs, outputs, options, monkeypatch):
    with gearline.compile(model, engines=["native"], **options) as compiled:
        for size in range(SIZES):
            feeds, like = ({x.name: x.arrays[size] for x in values} for values in (inputs, outputs))
            for results in guarded_runs(compiled, 1 + size % 2, feeds, like, monkeypatch, at_end=size != 1):
                compare(results, outputs, size)


def options_for(seed):
    portable = seed % 3 == 0 and find_target("host").architecture == find_target("x86-64-v2").architecture
    disable = [[], ["reuse_memory"], [], ["reuse_memory"], ["fusion"], [], ["layout", "movements"]][seed % 7]
    return {"target": "x86-64-v2" if portable else "host", "disable": disable}


@pytest.mark.parametrize("seed", seeds(120))
def test_all_engines_agree(seed, monkeypatch):
    model, inputs, outputs = random_graph(seed)
    print(onnx.printer.to_text(model), options_for(seed))
    check_passes(model, inputs, outputs)
    check_compiled(model, inputs, outputs, options_for(seed), monkeypatch)
