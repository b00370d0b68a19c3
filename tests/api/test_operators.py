import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gearline
from gearline.api import single_ops
from tests.support import assert_same, one_node, onnxruntime_outputs, run

X = np.float32([[1, -2, 3], [4, 5, -6]])


@pytest.fixture
def compiles(monkeypatch):
    """The models that `op` compiles from now on."""
    models = []

    def compile(*arguments, **options):
        models.append(gearline.compile(*arguments, **options))
        return models[-1]

    monkeypatch.setattr(single_ops, "compile", compile)
    single_ops.compiled_ops.clear()
    return models


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_op_compiles_once_for_a_rank(compiles):
    for a, b in ((2, 3), (2, 3)), ((1, 40), (7, 1)), ((0, 5), (1, 5)):
        assert_same(gearline.op("Sub", normal(*a), 2 * normal(*b)), normal(*a) - 2 * normal(*b))
    assert len(compiles) == 1
    with pytest.raises(gearline.InvalidInput, match="broadcast"):
        gearline.op("Sub", X, X.T)


@pytest.mark.parametrize(
    ("op_type", "calls", "count"),
    [
        ("MatMul", [(normal(2, 3), normal(3, 4)), (normal(9, 20), normal(20, 33))], 1),
        ("Reshape", [(X, np.int64([3, 2])), (normal(4, 5), np.int64([-1, 2]))], 1),
        ("ReduceSum", [(X, np.int64([0])), (normal(4, 5), np.int64([0])), (X, np.int64([1]))], 2),
        ("Squeeze", [(normal(1, 3),), (normal(3, 1),)], 2),
        ("Conv", [(normal(n, 2, side, 7), normal(4, 2, k, k)) for n, side, k in ((1, 5, 3), (2, 9, 3), (1, 5, 2))], 2),
    ],
)
def test_op_compiles_again_only_for_what_decides_the_form_of_the_work(op_type, calls, count, compiles):
    for inputs in calls:
        (want,) = onnxruntime_outputs(*one_node(op_type, *inputs))
        assert_same(gearline.op(op_type, *inputs), want, atol=1e-5)
    assert [model.program.host_calls for model in compiles] == [()] * count


def test_constants_are_packed_once_and_never_stale(compiles):
    w = normal(64, 64)
    for rows, weights in (1, w), (9, w.copy()), (3, np.asfortranarray(w)):
        assert_same(gearline.op("MatMul", normal(rows, 64), weights, constants=[1]), normal(rows, 64) @ w, atol=1e-4)
    assert [[x.name for x in model.inputs] for model in compiles] == [["x0"]]
    w[5, 7] += 100  # where the hash does not look
    assert_same(gearline.op("MatMul", normal(2, 64), w, constants=[1]), normal(2, 64) @ w, atol=1e-4)
    for wrong in [2], [-1], 1, ["w"]:
        with pytest.raises(gearline.InvalidOption, match="positions"):
            gearline.op("MatMul", w, w, constants=wrong)


def test_the_models_that_op_keeps_are_bounded(compiles, monkeypatch):
    monkeypatch.setattr(single_ops, "_MOST_CONSTANT_BYTES", 2 * X.nbytes)
    for n in 1, 2, 1, 3, 1, 2:
        assert_same(gearline.op("Add", X, n * X, constants=[1]), X + n * X)
    assert len(compiles) == 4


def test_an_operator_becomes_a_file(tmp_path):
    w, options = normal(3, 16), {"dims": {"x0[0]": (1, 8)}}
    gearline.compile_op("Gemm", X, w, constants=[1], alpha=2, options=options).save(tmp_path / "gemm.gear")
    model = gearline.load(tmp_path / "gemm.gear")
    assert_same(model.run({"x0": normal(8, 3)})["y0"], 2 * normal(8, 3) @ w, atol=1e-5)
    with pytest.raises(gearline.InvalidInput, match="at most 8"):
        model.run({"x0": normal(9, 3)})
    with pytest.raises(gearline.InvalidOption, match="options must"):
        gearline.compile_op("Relu", X, options={"alpha": 1})
    total = gearline.compile_op("ReduceSum", X, np.int64([0]), keepdims=0)  # its axes stay an input
    assert_same(total.run({"x0": X, "x1": [1]})["y0"], X.sum(1))


def test_a_shape_rule_that_needs_numbers_gets_them():
    gearline.register_op(
        "Top", domain="test", shapes=lambda x: (x.dtype, [min(x.shape[0], 2)]), function=lambda x: x[:2]
    )
    assert [gearline.op("Top", np.arange(n), domain="test").tolist() for n in (1, 5)] == [[0], [0, 1]]


def test_op_takes_gaps_dtypes_opsets_and_a_number_of_outputs():
    assert_same(gearline.op("Clip", X, None, np.float32(0)), np.minimum(X, 0))
    assert_same(gearline.op("Cast", X, to=np.int32), X.astype(np.int32))
    assert_same(gearline.op("Split", X, opset=11, outputs=2, split=[1, 1]), np.split(X, 2))


def test_op_refuses_what_it_cannot_run():
    with pytest.raises(gearline.Unsupported, match="Nothing"):
        gearline.op("Nothing", X)
    with pytest.raises(gearline.InvalidModel, match="no attribute 'beta'"):
        gearline.op("Relu", X, beta=1)
    with pytest.raises(gearline.InvalidOption, match="'alpha'"):
        gearline.op("Elu", X, alpha="much")


def like_input(x, **_):
    return x.dtype, x.shape


def scale_kernel(k, x, y, *, factor):
    for (row,) in k.grid(x.shape[:1], cost=x.shape[1]):
        for column in k.vectors(x.shape[1]):
            y.store((row, column), x.load((row, column)) * factor)


def run_elsewhere(path):
    code = f"import gearline; print(gearline.load({str(path)!r}).run({{'x0': [[1.0, 2.0]]}})['y0'])"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_a_numpy_function_must_be_registered_wherever_the_file_is_loaded(tmp_path):
    gearline.register_op("Scale", domain="test.host", shapes=like_input, function=lambda x, factor: x * factor)
    model, feeds = one_node("Scale", X, domain="test.host", symbolic=True, factor=2.0)
    gearline.compile(model).save(tmp_path / "model.gear")
    assert_same(gearline.load(tmp_path / "model.gear").run(feeds)["y0"], 2 * X)
    assert "not registered: test.host::Scale" in run_elsewhere(tmp_path / "model.gear").stderr


def test_a_kernel_is_stored_in_the_file(tmp_path):
    gearline.register_op("Scale", domain="test.kernel", shapes=like_input, kernel=scale_kernel)
    model, feeds = one_node("Scale", X, domain="test.kernel", symbolic=True, factor=2.0)
    assert_same(run(model, feeds), [2 * X])
    gearline.compile(model).save(tmp_path / "model.gear")
    assert run_elsewhere(tmp_path / "model.gear").stdout.strip() == "[[2. 4.]]"


def test_a_function_is_held_to_its_shape_rule():
    gearline.register_op("Short", domain="test", shapes=like_input, function=lambda x: x[:1])
    with pytest.raises(gearline.InvalidInput, match=r"'Short'.*shape rule.*1 and 2"):
        gearline.op("Short", X, domain="test")


def test_a_length_may_depend_on_values():
    gearline.register_op("Positive", domain="test", shapes=lambda x: (x.dtype, [None]), function=lambda x: x[x > 0])
    assert_same(gearline.op("Positive", X, domain="test"), X[X > 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"domain": "", "function": abs}, "built in"), ({"domain": "test"}, "a function, a kernel, or both")],
)
def test_bad_registrations(options, message):
    with pytest.raises(gearline.InvalidOption, match=message):
        gearline.register_op("Relu", shapes=like_input, **options)


def test_the_examples_in_the_docs_run():
    text = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    assert_same(names["sorted_rows"], np.sort(names["x"]))
    assert_same(names["scaled"], names["x"] * 2 + 1)
