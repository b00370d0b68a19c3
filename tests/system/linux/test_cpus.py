import ctypes.util
import os
import threading

import pytest

from gearline.codegen import cache
from gearline.system import cpus
from gearline.system.linux import cgroup
from gearline.target import find_target
from tests.runtime.toy import in_new_process, toy_executor


@pytest.fixture
def eight_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(8)))


@pytest.mark.parametrize(("quota", "expected"), [(None, 8), (2.5, 3), (0.1, 1), (64, 8)])
def test_usable_cpus_counts_affinity_and_quota(eight_cpus, monkeypatch, quota, expected):
    monkeypatch.setattr(cgroup, "cpu_quota", lambda: quota)
    assert cpus.usable_cpus() == expected


def siblings(pairs):
    return {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": text for text, own in pairs.items() for cpu in own}


def capacities(*each):
    return {f"system/cpu/cpu{cpu}/cpu_capacity": str(capacity) for cpu, capacity in enumerate(each)}


def hybrid(fast, efficient):
    """Intel numbers the two threads of each fast core first."""
    pairs = {f"{2 * n}-{2 * n + 1}": (2 * n, 2 * n + 1) for n in range(fast)}
    return siblings(pairs) | {"cpu_atom/cpus": f"{2 * fast}-{2 * fast + efficient - 1}"}


SERVER = siblings({f"{n},{n + 32}": (n, n + 32) for n in range(32)})


@pytest.mark.parametrize(
    ("files", "allowed", "quota", "expected"),
    [
        ({}, range(8), None, 8),
        (SERVER, range(64), None, 32),
        (SERVER, range(64), 5.5, 6),
        (SERVER, range(32, 40), None, 8),
        (SERVER, [0, 32, 1], None, 2),
        (hybrid(8, 4), range(20), None, 8),
        (hybrid(8, 16), range(32), None, 24),
        (hybrid(2, 8), range(12), None, 10),
        (hybrid(8, 4), range(16, 20), None, 4),
        (capacities(*[414] * 4, *[1024] * 4), range(8), None, 4),
        (capacities(*[300] * 4, 870, 870, 870, 1024), range(8), None, 4),
        (capacities(*[1024] * 7, 990), range(8), None, 8),
        (capacities("", "?") | {"cpu_atom/cpus": ""}, range(2), None, 2),
    ],
)
def test_the_default_is_a_thread_for_each_useful_core(monkeypatch, tmp_path, files, allowed, quota, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cpus._host, "_DEVICES", tmp_path)
    monkeypatch.setattr(cpus, "useful_cores", cpus.useful_cores.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(allowed))
    monkeypatch.setattr(cgroup, "cpu_quota", lambda: quota)
    assert toy_executor(threads=None).threads == expected
    assert toy_executor(threads=1000).threads == cpus.usable_cpus()


def test_compiling_keeps_to_the_quota(eight_cpus, monkeypatch, tmp_path):
    threads = set()

    def compile_module(text, target):
        threads.add(threading.get_ident())
        threading.Event().wait(0.01)
        return b""

    monkeypatch.setenv("GEARLINE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cgroup, "cpu_quota", lambda: 1.0)
    monkeypatch.setattr(cache, "compile_module", compile_module)
    cache.cached_objects(list("abcdefgh"), find_target("host"))
    assert len(threads) == 1


@pytest.mark.skipif(cpus.usable_cpus() < 2 or not ctypes.util.find_library("gomp"), reason="needs two CPUs and libgomp")
def test_the_team_has_all_cpus_after_openmp_has_pinned_the_main_thread():
    script = """
import ctypes, os, pathlib
from tests.runtime.toy import feeds, toy_executor
before = os.sched_getaffinity(0)
os.environ["OMP_PROC_BIND"] = "true"
ctypes.CDLL("libgomp.so.1")
pinned, executor = os.sched_getaffinity(0), toy_executor(threads=2)
executor.run(feeds())
tasks = [task for task in pathlib.Path("/proc/self/task").iterdir() if (task / "comm").read_text() == "gearline\\n"]
print(executor.threads, [os.sched_getaffinity(int(task.name)) == before for task in tasks])
print(os.sched_getaffinity(0) == pinned != before)
"""
    assert in_new_process(script).splitlines() == ["2 [True]", "True"]
