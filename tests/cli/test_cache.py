import onnx

import gearline
import gearline.compat
from tests.api.models import dense


def test_info_counts_and_clear_removes_only_gearlines_entries(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("GEARLINE_CACHE_DIR", str(tmp_path))
    assert {cache["entries"] for cache in cli("cache info --json").values()} == {0}
    gearline.compile(dense(), cache=tmp_path / "models").save(mine := tmp_path / "models" / "mine.gear")
    report = cli("cache info --json")
    assert (report["models"]["entries"], report["kernels"]["entries"] > 0) == (1, True)
    assert str(tmp_path / "kernels") in cli("cache info")
    assert cli("cache clear --json") == report
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [mine]
    assert "Removed 0 entries" in cli("cache clear")


def test_add_makes_the_entry_that_a_session_looks_for(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("GEARLINE_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(dense(), path := tmp_path / "model.onnx")
    assert "Added" in cli(f"cache add {path}")
    monkeypatch.setattr("gearline.compiler.stages.build", None)
    assert gearline.compat.InferenceSession(path).get_inputs()
