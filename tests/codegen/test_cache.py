import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from gearline.codegen import cache
from gearline.codegen.llvm import compile_module
from gearline.errors import InternalError
from gearline.system.disk_cache import DiskCache
from gearline.target import find_target

TARGET = find_target("x86-64-v3")


def module(number):
    return f"define i32 @f() {{ ret i32 {number} }}"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GEARLINE_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


@pytest.fixture
def compiled(monkeypatch):
    texts = []
    monkeypatch.setattr(cache, "compile_module", lambda text, target: texts.append(text) or text.encode())
    return texts


def entries(folder):
    return [path for path in folder.iterdir() if path.name != ".gearline-tally"]


def test_objects_come_in_order_with_progress():
    modules, reports = [module(1), module(2)], []
    for _ in range(2):
        objects = cache.cached_objects(modules, TARGET, lambda *report: reports.append(report))
        assert objects == [compile_module(text, TARGET) for text in modules]
    assert reports == [(1, 2), (2, 2)] * 2


def test_equal_ir_is_compiled_once_per_instruction_set(compiled):
    counts = []
    for name in "x86-64-v3", "haswell", "alderlake", "x86-64-v4":
        cache.cached_objects([module(1), module(1)], find_target(name))
        counts.append(len(compiled))
    assert counts == [1, 1, 2, 3]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(folder, compiled, damage):
    expected = cache.cached_objects([module(1)], TARGET)
    [entry] = entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [cache.cached_objects([module(1)], TARGET) for _ in range(2)] == [expected] * 2
    assert len(compiled) == 2


def test_an_unusable_folder_only_means_no_caching(folder, compiled):
    folder.touch()
    assert [cache.cached_objects([module(1)], TARGET) for _ in range(2)] == [[module(1).encode()]] * 2
    assert len(compiled) == 2


def test_size_is_bounded_and_what_is_in_use_stays(folder, compiled, monkeypatch):
    monkeypatch.setattr(cache, "kernel_cache", lambda: DiskCache(folder, 256 * 4096, 32 * 4096))
    for batch in range(60):
        cache.cached_objects([*(module(f"{batch}0{n}") for n in range(10)), module(-1)], TARGET)
        assert len(entries(folder)) <= 256
    assert compiled.count(module(-1)) == 1


def test_writers_and_evictions_may_race(folder, compiled, monkeypatch):
    monkeypatch.setattr(cache, "kernel_cache", lambda: DiskCache(folder, 8 * 4096, 4096))
    modules = [module(number) for number in range(20)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: cache.cached_objects(modules, TARGET), range(20)))
    assert results == [[text.encode() for text in modules]] * 20


def test_a_thread_that_outlives_the_main_one_can_compile():
    script = f"""
import threading
from gearline.codegen.cache import cached_objects
from gearline.target import find_target

def late():
    threading.main_thread().join()
    print(cached_objects([{module(1)!r}], find_target("x86-64-v3"))[0][1:4].decode())

threading.Thread(target=late).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "ELF\n"


@pytest.mark.parametrize("most_ahead", [1, 48])
def test_modules_that_are_begun_early_give_the_same_objects_and_are_cached(folder, monkeypatch, most_ahead):
    monkeypatch.setattr(cache, "usable_cpus", lambda: 2)
    monkeypatch.setattr(cache, "_MOST_AHEAD", most_ahead)
    modules, late = [module(number) for number in range(6)], []
    monkeypatch.setattr(cache, "compile_module", lambda text, target: late.append(text) or compile_module(text, target))
    with closing(cache.Compilation(TARGET)) as compilation:
        for text in *modules[:4], modules[0]:
            compilation.begin(text)
        assert compilation.objects(modules) == [compile_module(text, TARGET) for text in modules]
    assert modules[0] not in late
    assert set(modules[4:]) <= set(late)
    assert len(entries(folder)) == len(modules)


def test_a_compile_that_is_given_up_leaves_no_thread(monkeypatch):
    monkeypatch.setattr(cache, "usable_cpus", lambda: 2)
    before = set(threading.enumerate())
    with closing(cache.Compilation(TARGET)) as compilation:
        for number in range(20):
            compilation.begin(module(number))
        with pytest.raises(InternalError, match="cannot parse"):
            compilation.begin("not IR")
    assert set(threading.enumerate()) <= before
