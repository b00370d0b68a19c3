import mmap

import pytest

from gearline import OutOfMemory
from gearline.program import cgroup, memory


@pytest.mark.parametrize(("size", "alignment"), [(0, mmap.PAGESIZE), (10, mmap.PAGESIZE), ((5 << 20) + 1, 2 << 20)])
def test_memory_is_zeroed_writable_and_aligned(size, alignment):
    block = memory.allocate(size)
    address = memory.buffer_address(block)
    assert (bytes(block), block.readonly, address % alignment) == (bytes(size), False, 0)
    assert address != 0


@pytest.mark.parametrize("size", [1 << 46, 1 << 70, -1])
def test_more_than_the_machine_has_is_refused(size):
    with pytest.raises(OutOfMemory):
        memory.allocate(size)


def test_more_than_the_control_group_allows_is_refused(monkeypatch):
    monkeypatch.setattr(cgroup, "memory_limit", lambda: 40 << 20)
    with pytest.raises(OutOfMemory, match=f"only {40 << 20:,} are available"):
        memory.allocate(41 << 20)


@pytest.mark.parametrize(
    ("membership", "settings", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/b/memory.max": "max"}, (None, None)),
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/memory.max": "10", "a/b/memory.max": "20"}, (1.5, 10)),
        ("2:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, (0.5, None)),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, (None, None)),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": "30"}, (None, 30)),
        ("", {}, (None, None)),
    ],
)
def test_the_tightest_limit_of_either_cgroup_version_applies(tmp_path, monkeypatch, membership, settings, expected):
    for name, text in {**settings, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroup, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroup, "_MEMBERSHIP", tmp_path / "membership")
    assert (cgroup.cpu_quota(), cgroup.memory_limit()) == expected
