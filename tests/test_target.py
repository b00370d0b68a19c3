import pytest

from gearline import InvalidOption, target
from gearline.system import cpus, host_system


@pytest.mark.linux
@pytest.mark.parametrize("reported", [None, "", "0K\n", "1280K\n"])
def test_a_cache_size_that_the_system_does_not_report_is_the_levels(reported, tmp_path, monkeypatch):
    monkeypatch.setattr(cpus._host, "_L2_SIZE", tmp_path / "size")
    if reported is not None:
        (tmp_path / "size").write_text(reported)
    host = target.find_target("host")
    assert host.l2_bytes == (1280 << 10 if reported == "1280K\n" else target.find_target(host.name).l2_bytes)


@pytest.mark.parametrize("amd", [True, False])
def test_bfloat16_instructions_are_used_only_where_they_beat_float32(amd, monkeypatch):
    monkeypatch.setattr(target, "host_architecture", lambda: "x86_64")
    monkeypatch.setattr(target, "host_features", lambda: target.find_target("znver4").features | {"amx_tile"})
    monkeypatch.setattr(target, "is_amd", lambda: amd)
    assert target.find_target("host").dots == ({"uint8", "bfloat16"} if amd else {"uint8"})
    assert target.find_target("sapphirerapids").dots == {"uint8"}


def test_an_arm_host_with_i8mm_takes_long_steps(monkeypatch):
    monkeypatch.setattr(target, "host_architecture", lambda: "aarch64")
    monkeypatch.setattr(target, "host_features", lambda: frozenset({"asimd", "asimddp", "i8mm", "bf16"}))
    assert target.find_target("host").long_steps
    assert not target.find_target("neoverse-n1").long_steps


@pytest.mark.parametrize("processor", ["x86-64", "x86-64-v3", "x86-64-v4-amx", "znver4"])
def test_a_name_may_end_in_a_system(processor):
    plain, linux, windows = (target.find_target(processor + end) for end in ("", "-linux", "-windows"))
    assert (plain.system, linux.system, windows.system) == (host_system(), "linux", "windows")
    assert {(x.name, x.features) for x in (linux, windows)} == {(processor, plain.features)}


def test_aarch64_is_for_linux():
    assert target.find_target("aarch64").system == "linux"
    with pytest.raises(InvalidOption, match="only x86-64"):
        target.find_target("neoverse-n1-windows")


@pytest.mark.parametrize("name", ["windows", "-windows", "x86-64-macos", "x86-64-linux-windows"])
def test_other_names_are_refused(name):
    with pytest.raises(InvalidOption, match=f"target '{name}' is not known"):
        target.find_target(name)
