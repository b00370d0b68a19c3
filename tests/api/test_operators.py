import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gearline
from gearline.api import operators
from tests.support import assert_same, one_node, run

X = np.float32([[1, -2, 3], [4, 5, -6]])


def test_op_runs_one_operator_and_compiles_it_once():
    assert_same(gearline.op("LeakyRelu", X, alpha=2), np.where(X < 0, 2 * X, X))
    before = operators._compiled.cache_info().misses
    gearline.op("LeakyRelu", -X, alpha=2)
    assert operators._compiled.cache_info().misses == before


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
