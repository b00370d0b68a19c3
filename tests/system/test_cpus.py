import ctypes.util
import os
import threading

import pytest

from gearline.codegen import cache
from gearline.system import cgroup, cpus
from gearline.target import find_target
from tests.runtime.toy import in_new_process


@pytest.fixture
def eight_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(8)))


@pytest.mark.parametrize(("quota", "expected"), [(None, 8), (2.5, 3), (0.1, 1), (64, 8)])
def test_usable_cpus_counts_affinity_and_quota(eight_cpus, monkeypatch, quota, expected):
    monkeypatch.setattr(cgroup, "cpu_quota", lambda: quota)
    assert cpus.usable_cpus() == expected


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
