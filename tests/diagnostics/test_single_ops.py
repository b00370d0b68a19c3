import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gearline
from gearline.diagnostics import op_dumps, op_profiles

X = np.float32([[1, -2, 3]])


def test_calls_of_op_are_dumped_by_operator_and_step(tmp_path):
    gearline.op("Neg", X)  # compiled before the block
    with op_dumps(tmp_path, steps="1-2", mode="all") as dumps, ThreadPoolExecutor(1) as pool:
        for length in 1, 2, 3, 3:
            pool.submit(gearline.op, "Neg", X[:, :length]).result()
            gearline.op("Neg", X[0])
    gearline.op("Abs", X)
    assert list(dumps) == ["Neg", "Neg-2"] == sorted(path.name for path in tmp_path.iterdir())
    found = [(file.step, file.role, np.load(file.path).tolist()) for file in dumps["Neg"].files]
    assert found == [
        (1, "input", [[1, -2]]),
        (1, "output", [[-1, 2]]),
        (2, "input", [[1, -2, 3]]),
        (2, "output", [[-1, 2, -3]]),
    ]
    assert len(json.loads((tmp_path / "Neg-2" / "index.json").read_text())["files"]) == 4


def test_calls_of_op_are_profiled():
    with op_profiles() as profiles:
        for _ in range(3):
            gearline.op("MatMul", gearline.op("Neg", X), X.T)
        with pytest.raises(gearline.Error, match="already"), op_profiles():
            pass
        gearline.op("Neg", X)
    gearline.op("Neg", X)
    assert {name: len(profile.runs) for name, profile in profiles.items()} == {"Neg": 4, "MatMul": 3}
    assert any("MatMul" in row.nodes for row in profiles["MatMul"].rows)


@pytest.mark.parametrize("mistake", [{"mode": "both"}, {"steps": "3-1"}])
def test_mistakes_raise_at_the_start_of_the_block(tmp_path, mistake):
    with pytest.raises(gearline.InvalidOption), op_dumps(tmp_path, **mistake):
        pass
