import pytest

from gearline.system.linux import cgroup

V1 = {"memory/a/memory.limit_in_bytes": "100", "memory/a/memory.usage_in_bytes": "90"}
V2 = {"a/memory.max": "100", "a/memory.current": "90"}


@pytest.fixture
def join(tmp_path, monkeypatch):
    def join(membership, settings):
        for name, text in {**settings, "membership": membership}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(cgroup, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroup, "_MEMBERSHIP", tmp_path / "membership")
    return join


@pytest.mark.parametrize(
    ("membership", "settings", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/b/memory.max": "max"}, (None, None)),
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/memory.max": "10", "a/b/memory.max": "20"}, (1.5, 10)),
        ("2:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, (0.5, None)),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, (None, None)),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": "30"}, (None, 30)),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": "9223372036854771712"}, (None, None)),
        ("", {}, (None, None)),
    ],
)
def test_the_tightest_limit_of_either_cgroup_version_applies(join, membership, settings, expected):
    join(membership, settings)
    assert (cgroup.cpu_quota(), cgroup.memory_left()) == expected


@pytest.mark.parametrize(
    ("membership", "settings", "free_swap", "expected"),
    [
        ("0::/a", V2, 0, 10),
        ("0::/a/b", V2 | {"a/b/memory.max": "50", "a/b/memory.current": "5"}, 0, 10),
        ("0::/a", V2 | {"a/memory.stat": "anon 60\nshmem 5\nfile 30\nactive_file 5\ninactive_file 20"}, 0, 35),
        ("0::/a", V2 | {"a/memory.current": "101"}, 0, 0),
        ("0::/a", V2, 7, 17),
        ("0::/a", V2 | {"a/memory.swap.max": "0", "a/memory.swap.current": "0"}, 7, 10),
        ("4:memory:/a", V1 | {"memory/a/memory.stat": "inactive_file 1\ntotal_inactive_file 20"}, 0, 30),
        (
            "4:memory:/a",
            V1 | {"memory/a/memory.memsw.limit_in_bytes": "105", "memory/a/memory.memsw.usage_in_bytes": "92"},
            7,
            13,
        ),
    ],
)
def test_memory_in_use_counts_unless_it_can_be_given_up(join, membership, settings, free_swap, expected):
    join(membership, settings)
    assert cgroup.memory_left(free_swap) == expected
