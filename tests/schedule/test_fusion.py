"""Fusion, views and memory, by the tasks and the work memory that they leave."""

import numpy as np
import pytest

import gearline
from tests.support import check, parse

X = {"x": np.random.default_rng(0).standard_normal((64, 64), np.float32)}
CONSTANTS = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] end = {9223372036854775807}"


def model_of(body):
    return parse(f"g (float[n, 64] x) => (float[] y) <{CONSTANTS}> {{ {body} }}")


@pytest.mark.parametrize(
    ("body", "tasks", "buffers"),
    [
        pytest.param("a = Neg(x) b = Abs(a) y = Add(a, b)", 1, 0, id="maps fuse"),
        pytest.param("a = Neg(x) b = Softmax(a) y = Add(b, x)", 1, 0, id="around an anchor"),
        pytest.param("a = Transpose(x) b = Slice(a, one, end, zero) y = Neg(b)", 1, 0, id="views"),
        pytest.param("a = Softmax(x) b = Neg(x) y = Concat<axis = 0>(a, b)", 2, 0, id="parts go into the output"),
        pytest.param("y = Identity(x)", 1, 0, id="an input is copied out"),
        pytest.param("a = Softmax(x) y = Softmax(a)", 2, 1, id="anchors stay apart"),
        pytest.param("a = Softmax(x) b = LogSoftmax(x) c = Add(a, b) y = Softmax(c)", 3, 2, id="both are live"),
    ],
)
def test_tasks_and_work_memory(body, tasks, buffers):
    check(model_of(body), X, atol=1e-5)
    with gearline.compile(model_of(body), threads=1) as model:
        assert len(model.program.tasks) == tasks
        assert model.info.arena_bytes(n=64) // X["x"].nbytes == buffers


def test_a_map_overwrites_its_dead_input():
    model = model_of("a = Softmax(x) b = Neg(a) c = Abs(b) y = Softmax(c)")
    with gearline.compile(model, threads=1, disable=["fusion"]) as compiled:
        assert len(compiled.program.tasks) == 4
        assert compiled.info.arena_bytes(n=64) // X["x"].nbytes == 1


def test_a_tree_of_wide_concatenations_is_cut_into_kernels_that_fit():
    names = [f"x{i}" for i in range(512)]
    level, body = names, ""
    while len(level) > 1:
        groups = [level[i : i + 8] for i in range(0, len(level), 8)]
        level = [f"c{group[0]}" for group in groups]
        body += "".join(f"c{group[0]} = Concat<axis = 0>({', '.join(group)})\n" for group in groups)
    model = parse(f"g ({', '.join(f'float[1] {x}' for x in names)}) => (float[] y) {{ {body} y = Neg({level[0]}) }}")
    check(model, {name: np.float32([i]) for i, name in enumerate(names)})


@pytest.mark.parametrize(
    ("steps", "length"),
    [
        (["Neg({})", "Abs({})"], 2000),
        (["Transpose({})", "Softmax({})", "Transpose({})", "Add({}, x)"], 2000),
        (["Slice({}, one, end, zero)"], 400),
    ],
)
def test_long_chains_compile(steps, length):
    body = "\n".join(f"v{i + 1} = {steps[i % len(steps)].format(f'v{i}')}" for i in range(length))
    check(model_of(f"v0 = Identity(x) {body} y = Identity(v{length})"), {"x": np.ones((402, 64), np.float32)})
