"""The tuned kernels, between guard pages, and their own NumPy meanings agree with the graph before any pass.

Tiles, the cache's size and the number of threads vary.

For a long run, give a range of seeds: `GEARLINE_FUZZ=0:5000 pytest tests/fuzz`.
"""

import random
from dataclasses import replace

import numpy as np
import pytest

import gearline
from gearline import target
from gearline.cpu.pipeline import PIPELINE
from gearline.fallback.interpreter import interpret
from gearline.passes.pipeline import optimise
from gearline.passes.rewrite import Settings
from gearline.runtime import executor
from gearline.runtime.thread_pool import pool
from tests.fuzz.guards import guarded_runs, seeds
from tests.fuzz.layers import LAYERS, Case, group_norm, suppression
from tests.support import assert_same, imported, interpreted, onnxruntime_outputs

_PROCESSORS = ["host", "x86-64-v2", "x86-64-v3", "alderlake", "znver4", "neoverse-n1", "neoverse-v2", "x86-64-v4-amx"]


def like_another_processor(case):
    """Its own instructions if this one has them, or else its choices in the instructions that this one has."""
    host, other = target.find_target("host"), target.find_target(case.pick(*_PROCESSORS))
    if other.architecture != host.architecture or not other.features <= target.host_features() or other.matrices:
        choices = "lanes", "tile_rows", "tile_vectors", "dots", "matrices", "long_steps"
        other = replace(host, **{name: getattr(other, name) for name in choices})
    return replace(other, l2_bytes=case.pick(8 << 10, 64 << 10, 256 << 10, 2 << 20))


def assert_near(results, wanted, bound):
    for got, want in zip(results, wanted, strict=True):
        assert_same(np.asarray(got), want, 0, bound * abs(want[np.isfinite(want)]).max(initial=0).item())


@pytest.mark.parametrize("seed", seeds(3 * len(LAYERS)))
def test_kernels_agree_with_numpy(seed, monkeypatch):
    case, layer = Case(random.Random(seed)), LAYERS[seed % len(LAYERS)]
    model, processor = case.model(layer(case)), like_another_processor(case)
    monkeypatch.setattr(target, "_host_target", lambda: processor)
    monkeypatch.setattr(executor, "usable_cpus", lambda: 64)
    # The chunks are cut for all the threads, but a pool that large would outlast the test.
    monkeypatch.setattr(pool, "grow", lambda size, image: type(pool).grow(pool, min(size, 2), image))
    print(layer.__name__, processor, case.options)
    # These two have their logic in the converter, which the interpreter shares.
    reference = onnxruntime_outputs if layer in (suppression, group_norm) else interpreted
    optimise(optimised := imported(model), Settings(processor, frozenset(case.options.get("disable", ()))), PIPELINE)
    gears = case.gears() if seed % 5 == 4 else None
    with gearline.compile(model, engines=["native"], gears=gears, **case.options) as compiled:
        for run, feeds in enumerate(case.feeds):
            with np.errstate(all="ignore"):
                wanted = reference(model, feeds)
            like = dict(zip((y.name for y in model.graph.output), wanted, strict=True))
            alone, shared = (
                guarded_runs(compiled, threads, feeds, like, monkeypatch, at_end=run != 1)
                for threads in (1, case.pick(3, 8, 64))
            )
            assert_near(alone[0], wanted, case.bound)
            with np.errstate(all="ignore"):
                assert_near(interpret(optimised, list(feeds.values())), wanted, case.bound)
            for results in alone + shared:
                assert_same(results, alone[0], 0, 0)
