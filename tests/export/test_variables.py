"""Exported models that have variables: in a C program, and step by step beside the Python runtime."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest

import gearline
from gearline.export import export
from gearline.export.interface import Code
from gearline.graph.core import MAX_RANK
from tests.compiler.test_variables import GROUPED, KV, qkv
from tests.export.test_export import ARM, STRICT, needs, needs_arm, normal
from tests.support import assert_same, parse, with_weights

pytestmark = needs("cc")

CHAT = """g (float[batch, new] x, int64[1] at, float[batch, seen] past, int64 runs) => (y, present, later)
<int64 one = {1}, int64 runs = {7}> {
    present = Concat<axis = 1>(past, x)  y = Gather<axis = 1>(present, at)  later = Add(runs, one)
}"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("arm", [False, pytest.param(True, marks=needs_arm)], ids=["here", "arm"])
def test_a_c_program_holds_two_conversations(arm):
    state, target = {"past": "present", "runs": "later"}, "aarch64" if arm else "host"
    export(gearline.compile(parse(CHAT), state=state, target=target).program, Path(), "chat")
    sources = Path(__file__).with_name("conversation.c"), "chat.o"
    subprocess.run([ARM["cc"] if arm else "cc", "-std=c11", *STRICT, "-I.", *sources, "-lm", "-pthread"], check=True)
    subprocess.run([*ARM["emulator"] * arm, "./a.out"], check=True, timeout=60)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("capacity", ctypes.c_size_t),
        ("shape", ctypes.c_int64 * MAX_RANK),
        ("bytes", ctypes.c_size_t),
    )


def tensors(arrays):
    return (Tensor * len(arrays))(*(Tensor(x.ctypes.data, x.nbytes, x.shape) for x in arrays))


def aligned(size):
    block = np.zeros(size + 64, np.uint8)
    return block[-block.ctypes.data % 64 :][:size]


class Twins:
    """A model in Python and its export, which must agree bit for bit after every call."""

    def __init__(self, source, **options):
        self.model = gearline.compile(source, threads=1, **options)
        export(self.model.program, Path(), "m")
        subprocess.run(["cc", "-shared", "m.o", "-lm", "-o", "m.so"], check=True)
        self.c, self.handle = ctypes.CDLL(str(Path("m.so").absolute())), ctypes.c_void_p()
        self.c.m_error.restype = ctypes.c_char_p
        self.stored = np.fromfile("m.weights", np.uint8)
        self.weights = aligned(self.stored.size)
        self.weights[:] = self.stored
        assert self.c.m_open(ctypes.byref(self.handle), self.weights.ctypes, ctypes.c_size_t(self.stored.size), 1) == 0

    def __enter__(self):
        self.agree()
        return self

    def __exit__(self, *_):
        self.c.m_close(self.handle)
        assert np.array_equal(self.weights, self.stored)

    def agree(self):
        for number, x in enumerate(self.model.program.state.variables):
            want = self.model.variables[x.name]
            described = tensors([got := np.ones_like(want)])
            assert self.c.m_get_variable(self.handle, number, described) == 0
            assert (described[0].shape[: want.ndim], got.tobytes()) == (list(want.shape), want.tobytes())

    def run(self, feeds):
        inputs = [np.asarray(feeds[x.name], x.dtype) for x in self.model.inputs]
        wanted = list(self.model.run(feeds).values())
        outputs, size = tensors(got := list(map(np.ones_like, wanted))), ctypes.c_size_t()
        assert self.c.m_plan(self.handle, tensors(inputs), outputs, ctypes.byref(size)) == 0, self.error
        assert self.c.m_run(self.handle, tensors(inputs), outputs, aligned(size.value).ctypes, size) == 0, self.error
        assert_same(got, wanted, rtol=0, atol=0)
        self.agree()

    def fail(self, feeds, code=Code.INVALID_INPUT, room=1000):
        inputs = [np.asarray(feeds[x.name], x.dtype) for x in self.model.inputs]
        outputs = [aligned(room) for _ in self.model.outputs]
        assert self.c.m_run(self.handle, tensors(inputs), tensors(outputs), None, ctypes.c_size_t()) == code
        message = self.error
        self.agree()
        return message

    def truncate(self, length):
        self.model.variables.truncate(length)
        assert self.c.m_truncate(self.handle, ctypes.c_int64(length)) == 0
        self.agree()

    def assign(self, name, value):
        self.model.variables[name] = value
        assert self.c.m_set_variable(self.handle, list(self.model.variables).index(name), tensors([value])) == 0
        self.agree()

    @property
    def error(self):
        return self.c.m_error(self.handle).decode()


def test_a_key_value_cache_grows_and_is_written_over():
    def step(new, lengths):
        return qkv(2, new) | {"last": np.int32(lengths) - 1, "total": max(lengths)}

    with Twins(parse(GROUPED, com_microsoft=1), state=KV) as twins:
        twins.run(step(5, [5, 3]))
        for total in range(6, 20):  # the second row's keys go over rows that are in use
            twins.fail(step(1, [total, total - 2]), Code.SMALL_OUTPUT, room=4)
            twins.run(step(1, [total, total - 2]))
        twins.truncate(4)
        twins.run(step(1, [5, 5]))
        twins.assign("past.k", normal(2, 2, 3, 16))
        assert "equally long" in twins.fail(step(1, [4, 4]))
        twins.assign("past.v", normal(2, 2, 3, 16) + 1)
        twins.run(step(1, [4, 4]))


def test_first_values_and_next_values_of_every_kind():
    text = """g (float[b, n] x, float[2, p] log, float[2, q] back, float[b, 3] h, float[3] table, float[k] kept)
    => (y, longer, front, next, positive) <int64[1] last = {1}, float zero = {0}, int64[1] flat = {-1}> {
        longer = Concat<axis = 1>(log, x)  front = Concat<axis = 1>(x, back)
        sum = ReduceSum(x, last)  more = Add(h, sum)  next = Add(more, table)  y = Neg(next)
        all = Reshape(x, flat)  test = Greater(all, zero)  some = Compress(all, test)
        twice = Add(kept, kept)  positive = Concat<axis = 0>(some, twice)
    }"""
    state = {"log": "longer", "back": "front", "h": "next", "table": "table", "kept": "positive"}
    source = with_weights(text, log=normal(2, 4), back=normal(2, 5), table=normal(3), kept=normal(6))
    with Twins(source, state=state) as twins:
        twins.truncate(3)
        twins.fail({"x": normal(3, 1)})  # which must not fix the batch
        for new in 1, 30, 0, 2:
            twins.run({"x": normal(2, new)})
        twins.truncate(2)
        twins.run({"x": normal(2, 3)})


def test_a_length_that_no_input_gives_and_a_next_value_that_does_not_fit():
    text = "g (float[n] x, float[m] free, float[2] h) => (a, b) { a = Neg(free) b = Neg(x) }"
    with Twins(parse(text), state={"free": "a", "h": "b"}) as twins:
        assert "no input gives its dim 'm'" in twins.fail({"x": normal(2)})
        twins.assign("free", normal(5))
        twins.run({"x": normal(2)})
        assert "variable 'h' has length 3 on axis 0, and must have 2" in twins.fail({"x": normal(3)})
        twins.run({"x": normal(2) + 1})
