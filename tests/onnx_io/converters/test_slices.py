import itertools

import numpy as np
import pytest

import gearline
from tests.support import check, imported, interpreted, one_node, parse, run

FAR = (1 << 63) - 1


def sliced(x, start, stop, step):
    """Unlike Python, ONNX moves a backward start that lies before the axis to its first element."""
    return x[max(start, -len(x)) if step < 0 else start : stop : step]


def test_slice_with_bounds_from_data():
    model = parse(
        "g (int64[n] x, int64[1] s, int64[1] e, int64[1] by) => (y) <int64[1] a = {0}> { y = Slice(x, s, e, a, by) }"
    )
    ends = [-FAR - 1, -6, -5, -2, -1, 0, 1, 4, 5, FAR]
    with gearline.compile(model, engines=["native"]) as compiled:
        for n, *bounds in itertools.product([0, 1, 5], ends, ends, [1, 2, -1, -3, FAR, -FAR - 1]):
            feeds = {"x": np.arange(n), **dict(zip(["s", "e", "by"], np.array(bounds)[:, None], strict=True))}
            assert compiled.run(feeds)["y"].tolist() == sliced(feeds["x"], *bounds).tolist(), (n, bounds)
        with pytest.raises(gearline.InvalidInput, match="step must not be 0"):
            compiled.run({**feeds, "by": np.array([0])})


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slice_with_constant_bounds_on_a_symbolic_axis(step):
    ends = [-FAR - 1, -(1 << 31), -6, -1, 0, 2, (1 << 31) - 1, FAR]
    for n, start, stop in itertools.product([0, 1, 5], ends, ends):
        x = np.arange(n)
        model = one_node("Slice", x, [start], [stop], [0], [step], constants=[1, 2, 3, 4], symbolic=True)
        assert interpreted(*model)[0].tolist() == sliced(x, start, stop, step).tolist(), (n, start, stop)


@pytest.mark.parametrize("stop", [(1 << 31) - 1, FAR])
def test_slice_to_the_end_keeps_the_symbol(stop):
    graph = imported(one_node("Slice", np.arange(3), [0], [stop], constants=[1, 2], symbolic=True)[0])
    assert graph.outputs[0].shape == graph.inputs[0].shape


def test_slice_uses_what_guards_have_shown():
    model = parse("""g (float[n] x) => (y) <int64[1] one = {1}, int64[1] zero = {0}> {
        n = Shape(x)  less = Sub(n, one)  pads = Concat<axis = 0>(zero, less)  padded = Pad(x, pads)
        end = Shape(padded)  y = Slice(padded, less, end)
    }""")
    graph = imported(model)
    assert graph.outputs[0].shape == graph.inputs[0].shape
    check(model, {"x": np.float32([1, 2, 3])})


def test_old_opsets_take_attributes():
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    check(*one_node("Slice", x, opset=9, starts=[1], ends=[-1], axes=[1]))
    check(*one_node("Pad", x, opset=7, pads=[1, 0, 0, 2], value=1.5))
    check(*one_node("Split", x, opset=7, outputs=2, split=[1, 3], axis=1))


def test_split_of_a_symbolic_axis():
    x = np.arange(7)
    check(*one_node("Split", x, outputs=3, num_outputs=3, symbolic=True), [x[:3], x[3:6], x[6:]])
    with pytest.raises(gearline.InvalidInput, match="3 equal parts"):
        run(*one_node("Split", x, outputs=3, opset=13, symbolic=True))
    with pytest.raises(gearline.InvalidInput, match="must not be negative"):
        run(*one_node("Split", x, np.array([8, -1]), outputs=2))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_from_data(mode):
    model = parse(f'g (float[n] x, int64[2] pads) => (y) {{ y = Pad<mode = "{mode}">(x, pads) }}')
    with gearline.compile(model, engines=["native"]) as compiled:
        for n, before, after in itertools.product([3, 5, 20], [-1, 0, 2, 23], [-1, 0, 9]):
            x = np.arange(1, n + 1, dtype=np.float32)
            want = np.pad(x[max(-before, 0) : n + min(after, 0)], (max(before, 0), max(after, 0)), mode)
            np.testing.assert_array_equal(compiled.run({"x": x, "pads": np.array([before, after])})["y"], want)
        with pytest.raises(gearline.InvalidInput, match="must not be negative"):
            compiled.run({"x": x, "pads": np.array([-15, -6])})


def test_an_empty_axis_has_no_edge():
    with pytest.raises(gearline.InvalidInput, match="empty axis"):
        run(*one_node("Pad", np.float32([]), [1, 1], mode="edge", constants=[1], symbolic=True))


def test_trilu_selects_rather_than_multiplies():
    x = np.full((3, 4), np.nan, np.float32)
    check(*one_node("Trilu", x, np.array(1), symbolic=True), [np.triu(x, 1)])


@pytest.mark.parametrize(("length", "message"), [(-1, "negative, but is -1"), (4, "out of range")])
def test_reverse_sequence_checks_its_lengths(length, message):
    with pytest.raises(gearline.InvalidInput, match=message):
        run(*one_node("ReverseSequence", np.zeros((3, 2), np.float32), np.array([2, length])))


def test_a_length_that_nests_deeper_with_each_node_does_not_exhaust_the_stack():
    chain = " ".join(f"v{i + 1} = Slice(v{i}, start, end)" for i in range(1500))
    model = parse(
        f"g (float[n] v0) => (float[m] v1500) <int64[1] start = {{1}}, int64[1] end = {{1900}}> {{ {chain} }}"
    )
    x = np.arange(2000, dtype=np.float32)
    np.testing.assert_array_equal(run(model, {"v0": x})[0], x[1500:1900])
