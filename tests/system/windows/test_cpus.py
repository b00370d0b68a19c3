import os

import pytest
from numpy._core._multiarray_umath import __cpu_features__

from gearline.system import cpus
from gearline.system.windows import cpus as host

pytestmark = pytest.mark.windows


def test_the_features_are_those_that_numpy_finds():
    names = {"sse4_2": "SSE42", "avx2": "AVX2", "fma": "FMA3", "avx512bw": "AVX512BW", "avx512_vnni": "AVX512VNNI"}
    assert {name for name in names if __cpu_features__[names[name]]} == cpus.host_features() & names.keys()
    assert 1 <= cpus.default_threads() <= cpus.usable_cpus() <= os.cpu_count()


def test_registers_that_the_system_does_not_save_do_not_count(monkeypatch):
    host.features()  # whose answers from cpuid are kept
    monkeypatch.setattr(host, "_call", lambda code: 0x3)
    assert "sse4_2" in host.features()
    assert not [name for name in host.features() if name.startswith(("avx", "amx", "fma"))]


@pytest.mark.parametrize(
    ("fast", "efficient", "allowed", "expected"),
    [(8, 0, range(16), 8), (8, 0, [0, 1, 2], 2), (8, 4, range(20), 8), (8, 16, range(32), 24), (48, 0, range(96), 48)],
)
def test_the_default_is_a_thread_for_each_useful_core(monkeypatch, fast, efficient, allowed, expected):
    cores = [(1, 3, 2 * n) for n in range(fast)] + [(0, 1, 2 * fast + n) for n in range(efficient)]
    records = [host._CORE.pack(rank, bits << first % 64, first // 64) for rank, bits, first in cores]
    monkeypatch.setattr(host, "_records", lambda relation: records)
    monkeypatch.setattr(host, "_cores", host._cores.__wrapped__)
    assert cpus.useful_cores.__wrapped__(frozenset(allowed)) == expected
