import numpy as np
import pytest

import gearline
from tests.api.models import with_host_node
from tests.runtime.toy import feeds, in_new_process, toy_program


@pytest.fixture
def saved(tmp_path):
    gearline.Model(toy_program()).save(tmp_path / "toy.gear")
    return tmp_path / "toy.gear"


def test_a_saved_model_runs_from_a_path_or_a_buffer(saved):
    for source in saved, str(saved), saved.read_bytes():
        with gearline.load(source, threads=1) as model:
            assert model.run(feeds())["y"].tolist() == [1, 2, 3, 4]
        with pytest.raises(gearline.Error, match="closed"):
            model.run(feeds())


def test_a_model_describes_itself(saved):
    model = gearline.load(saved, threads=1)
    assert model.inputs[0] == gearline.ValueInfo("a", np.dtype(np.float32), ("n",))
    assert [(value.name, value.shape) for value in model.outputs] == [("y", ("n",)), ("notes", (3,))]
    assert model.metadata == {"author": "toy"}
    info = model.info
    assert (info.engines, info.host_nodes, len(info.tasks), info.threads) == (("native", "host"), ("odd",), 1, 1)
    assert (info.weight_bytes, info.arena_bytes(n=10)) == (64, 40)


@pytest.mark.parametrize(
    ("change", "message"), [({"architecture": "riscv64"}, "for riscv64"), ({"features": ("avx1024",)}, "lacks avx1024")]
)
def test_a_model_for_another_processor_can_be_saved_but_not_loaded_or_run(tmp_path, change, message):
    model = gearline.Model(toy_program(**change))
    model.save(tmp_path / "other.gear")
    with pytest.raises(gearline.InvalidFile, match=message):
        model.run(feeds())
    with pytest.raises(gearline.InvalidFile, match=message):
        gearline.load(tmp_path / "other.gear")


@pytest.mark.parametrize("threads", [0, -1, 1.5, True, "2"])
@pytest.mark.parametrize("create", [gearline.load, gearline.compile])
def test_threads_is_checked_first(create, threads):
    with pytest.raises(gearline.InvalidOption, match="threads"):
        create("absent", threads=threads)


def test_loading_and_running_import_no_compiler(saved):
    script = f"""
import sys, gearline
assert "numpy" not in sys.modules
assert gearline.load({str(saved)!r}).run(dict(a=[1], b=[2]))["y"] == 3
print(*sys.modules)
"""
    heavy = {"onnx", "llvmlite", "ml_dtypes", "gearline.compiler", "gearline.codegen", "gearline.graph"}
    assert heavy.isdisjoint(in_new_process(script).split())


def test_nodes_on_the_host_engine_need_no_llvm(tmp_path):
    gearline.compile(with_host_node()).save(path := tmp_path / "host.gear")
    script = f"""
import sys, gearline
print(*gearline.load({str(path)!r}).run(dict(a=["ab"], x=[1]))["twice"], "llvmlite" in sys.modules)
"""
    assert in_new_process(script) == "abab False"


def test_every_exported_name_exists():
    assert all(getattr(gearline, name).__name__.rpartition(".")[2].lower() == name.lower() for name in gearline.__all__)
    assert {kind.__name__ for kind in gearline.errors.BY_CODE.values()} <= set(gearline.__all__)
