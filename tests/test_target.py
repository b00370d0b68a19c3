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
