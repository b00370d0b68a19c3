import signal
import weakref

import pytest

from gearline.program.abi import WORD, Context, WorkerSlot
from gearline.runtime import context, thread_pool
from gearline.runtime.image import LoadedImage
from gearline.system.cpus import host_architecture, usable_cpus
from tests.runtime.toy import in_new_process, toy_program

needs_two_cpus = pytest.mark.skipif(usable_cpus() < 2, reason="a pool needs a second CPU")

PRELUDE = """
import gc, os, pathlib, threading
from gearline.runtime.thread_pool import pool
from gearline.system.cpus import usable_cpus
from tests.runtime.toy import Mode, feeds, toy_executor

def helped(executor):
    return executor.run(feeds(mode=Mode.POOL))["notes"][2]
"""


@needs_two_cpus
def test_one_pool_serves_all_models_and_outlives_the_first():
    script = """
first = toy_executor(threads=1000)
helped(first)
first.close()
gc.collect()
second = toy_executor(threads=2)
print(helped(second), helped(second), usable_cpus() - pool.size)
"""
    assert in_new_process(PRELUDE + script) == "1 2 1"


@pytest.mark.linux
@needs_two_cpus
def test_pool_threads_block_signals_and_the_caller_does_not():
    script = """
helped(toy_executor(threads=2))
tasks = [task for task in pathlib.Path("/proc/self/task").iterdir() if (task / "comm").read_text() == "gearline\\n"]
for task in [*tasks, pathlib.Path("/proc/thread-self")]:
    print((task / "status").read_text().partition("SigBlk:")[2].split()[0])
"""
    masks = in_new_process(PRELUDE + script).split()
    assert [int(mask, 16) >> signal.SIGINT - 1 & 1 for mask in masks] == [1, 0]


@pytest.mark.linux
@needs_two_cpus
def test_a_forked_child_gets_a_pool_and_seeds_of_its_own():
    script = """
executor = toy_executor(threads=2)
helped(executor)
child = os.fork()
if child:
    os.waitpid(child, 0)
print(executor.run(feeds())["notes"][0], helped(executor))
executor.close()
"""
    child_seed, child_helped, parent_seed, parent_helped = in_new_process(PRELUDE + script).split()
    assert (child_helped, parent_helped) == ("1", "2")
    assert child_seed != parent_seed


@needs_two_cpus
def test_exit_with_a_run_in_flight():
    script = """
executor = toy_executor(threads=2)
threading.Thread(target=executor.run, args=[feeds(mode=Mode.ENDLESS)], daemon=True).start()
print(helped(executor))
"""
    assert in_new_process(PRELUDE + script) == "1"


def test_code_stays_mapped_while_a_slot_is_taken(monkeypatch):
    monkeypatch.setattr(thread_pool.pool, "grow", lambda size, image: None)
    program = toy_program()
    image = LoadedImage(program)
    dropped = context.RunContext(program, image, 2)
    block = memoryview(dropped.words.obj).cast("q")
    taken = (dropped.words[Context.SLOTS] - dropped.pointer.value) // WORD + WorkerSlot.WORDS + WorkerSlot.TAKEN
    block[taken] = 1
    code = weakref.ref(image)
    del dropped, image

    context.RunContext(program, LoadedImage(program), 1)
    assert code() is not None
    block[taken] = 0
    context.RunContext(program, LoadedImage(program), 1)
    assert code() is None


@pytest.mark.linux
@needs_two_cpus
@pytest.mark.skipif(host_architecture() != "x86_64", reason="the file holds x86-64 code")
@pytest.mark.parametrize("first", ["old", "new"])
def test_a_file_of_the_first_release_and_a_new_one_run_at_once(first):
    """Each has its own task loop, and the first to run gives the pool its workers' code."""
    script = f"""
from concurrent.futures import ThreadPoolExecutor
import numpy as np, gearline
from gearline.runtime import admission, executor
from gearline.runtime.thread_pool import pool
from tests.fixtures import models
executor.usable_cpus = admission.usable_cpus = lambda: 8

def loaded(age, threads):
    if age == "old":
        return gearline.load("tests/fixtures/stateful.gear", threads=threads)
    source, options = models.sources()["stateful"]
    return gearline.compile(source, threads=threads, **options)

x = models.wave(100_000, 4)

def run(model):
    state = model.new_state()
    return model.run(dict(x=x), state=state)["y"], state["past"]

shared = dict()
for age in "{first}", "old", "new":
    if age not in shared:
        run(shared.setdefault(age, loaded(age, 4)))
assert pool._image is shared["{first}"]._executor._loaded.image
wanted = dict((age, run(loaded(age, 1))[0]) for age in shared)

def repeat(age):
    for _ in range(25):
        y, past = run(shared[age])
        assert np.array_equal(y, wanted[age]) and np.array_equal(past, x)

with ThreadPoolExecutor(4) as callers:
    list(callers.map(repeat, ["old", "new"] * 2))
for model in shared.values():
    with model.profile() as profile:
        while not any(trace.events[:, 1].any() for trace in profile.runs):  # until a worker has helped
            run(model)
print("done")
"""
    assert in_new_process(script) == "done"
