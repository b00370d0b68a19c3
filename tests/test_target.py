import pytest

from gearline import target
from gearline.system import cpus


@pytest.mark.parametrize("reported", [None, "", "0K\n", "1280K\n"])
def test_a_cache_size_that_the_system_does_not_report_is_the_levels(reported, tmp_path, monkeypatch):
    monkeypatch.setattr(cpus, "_L2_SIZE", tmp_path / "size")
    if reported is not None:
        (tmp_path / "size").write_text(reported)
    host = target.find_target("host")
    assert host.l2_bytes == (1280 << 10 if reported == "1280K\n" else target.find_target(host.name).l2_bytes)


@pytest.mark.parametrize("amd", [True, False])
def test_bfloat16_instructions_are_used_only_where_they_beat_float32(amd, monkeypatch):
    monkeypatch.setattr(target.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(target, "host_features", lambda: target.find_target("znver4").features | {"amx_tile"})
    monkeypatch.setattr(target, "is_amd", lambda: amd)
    assert target.find_target("host").dots == ({"uint8", "bfloat16"} if amd else {"uint8"})
    assert target.find_target("sapphirerapids").dots == {"uint8"}


def test_an_arm_host_with_i8mm_takes_long_steps(monkeypatch):
    monkeypatch.setattr(target.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(target, "host_features", lambda: frozenset({"asimd", "asimddp", "i8mm", "bf16"}))
    assert target.find_target("host").long_steps
    assert not target.find_target("neoverse-n1").long_steps
