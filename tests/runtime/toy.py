"""A program written directly against the contract, which can be told to stop in each way that the contract allows.

It computes y = a + b by way of a region of 4n bytes. Its input `mode` picks what else it does, and its output `notes`
holds the run's seed, how many times this context has planned a run, and how many times a worker has helped it.
"""

import functools
import re
import subprocess
import sys
from dataclasses import replace
from enum import IntEnum
from pathlib import Path

import numpy as np

from gearline.codegen.llvm import compile_module
from gearline.cpu.link.linker import link
from gearline.program.abi import Context, Status
from gearline.program.record import Default, Fault, HostCall, Program, Region, Results, Slot, Task
from gearline.runtime.executor import Executor
from gearline.system import memory
from gearline.target import find_target


class Mode(IntEnum):
    ADD = 0
    FAULT = 1
    ENDLESS = 2
    HOST = 3  # y is what the host makes of a + b
    POOL = 4  # waits until a worker has helped


Register = IntEnum("Register", "N A B MODE Y NOTES THREE SIZE ARENA CAPACITY RESULT M PLANS HELPED", start=16)
WORDS = 32

_RUN = """
define i64 @gearline_run(ptr %c) {
  FIELDS
  %n = load i64, ptr %N
  %bytes = mul i64 %n, 4
  %arena = load ptr, ptr %ARENA
  %position = load i64, ptr %POSITION
  store i64 0, ptr %DETAIL
  switch i64 %position, label %plan [i64 1, label %results  i64 2, label %start  i64 3, label %answered]
plan:
  atomicrmw add ptr %PLANS, i64 1 monotonic
  store i64 %bytes, ptr %SIZE
  store i64 1, ptr %POSITION
  %capacity = load i64, ptr %CAPACITY
  %short = icmp sgt i64 %bytes, %capacity
  br i1 %short, label %memory, label %results
memory:
  ret i64 $NEED_MEMORY
results:
  store i64 2, ptr %POSITION
  ret i64 $NEED_RESULTS
start:
  %a = load ptr, ptr %A
  %b = load ptr, ptr %B
  br label %test
test:
  %i = phi i64 [0, %start], [%next, %add]
  %more = icmp slt i64 %i, %n
  br i1 %more, label %add, label %choose
add:
  %ai = getelementptr float, ptr %a, i64 %i
  %bi = getelementptr float, ptr %b, i64 %i
  %si = getelementptr float, ptr %arena, i64 %i
  %av = load float, ptr %ai
  %bv = load float, ptr %bi
  %sum = fadd float %av, %bv
  store float %sum, ptr %si
  %next = add i64 %i, 1
  br label %test
choose:
  %modes = load ptr, ptr %MODE
  %mode = load i64, ptr %modes
  switch i64 %mode, label %done [i64 1, label %fault  i64 2, label %slice  i64 3, label %host  i64 4, label %pooled]
fault:
  ret i64 $FAULT
slice:
  ret i64 $SLICE_OVER
host:
  store i64 3, ptr %POSITION
  ret i64 $HOST_CALL
answered:
  %result = load ptr, ptr %RESULT
  %m = load i64, ptr %M
  %shorter = call i64 @llvm.smin.i64(i64 %m, i64 %n)
  %filled = mul i64 %shorter, 4
  call void @llvm.memcpy.p0.p0.i64(ptr %arena, ptr %result, i64 %filled, i1 false)
  br label %done
pooled:
  %slots = load ptr, ptr %SLOTS
  %slot = getelementptr i64, ptr %slots, i64 16
  store atomic i64 1, ptr %slot seq_cst, align 8
  %invite = load ptr, ptr %INVITE
  %workers = load ptr, ptr %POOL
  call void %invite(ptr %workers, ptr %slot)
  br label %wait
wait:
  call i32 @sched_yield()
  %taken = load atomic i64, ptr %slot seq_cst, align 8
  %vacant = icmp eq i64 %taken, 0
  br i1 %vacant, label %done, label %wait
done:
  %y = load ptr, ptr %Y
  call void @llvm.memcpy.p0.p0.i64(ptr %y, ptr %arena, i64 %bytes, i1 false)
  %notes = load ptr, ptr %NOTES
  %counts = getelementptr i64, ptr %notes, i64 1
  call void @llvm.memcpy.p0.p0.i64(ptr %notes, ptr %SEED, i64 8, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr %counts, ptr %PLANS, i64 16, i1 false)
  ret i64 $DONE
}

define i64 @gearline_help(ptr %c, i64 %slot) {
  FIELDS
  atomicrmw add ptr %HELPED, i64 %slot seq_cst
  ret i64 -1
}

define void @gearline_invite(ptr %pool, ptr %slot) {
  %worker = getelementptr i64, ptr %pool, i64 16
  store atomic ptr %slot, ptr %worker seq_cst, align 8
  %semaphore = getelementptr i64, ptr %worker, i64 8
  call i32 @sem_post(ptr %semaphore)
  ret void
}

define void @gearline_worker(ptr %worker) {
  %semaphore = getelementptr i64, ptr %worker, i64 8
  br label %sleep
sleep:
  call i32 @sem_wait(ptr %semaphore)
  %slot = load atomic ptr, ptr %worker seq_cst, align 8
  %helps = getelementptr i64, ptr %slot, i64 1
  %contexts = getelementptr i64, ptr %slot, i64 2
  %numbers = getelementptr i64, ptr %slot, i64 3
  %help = load ptr, ptr %helps
  %context = load ptr, ptr %contexts
  %number = load i64, ptr %numbers
  call i64 %help(ptr %context, i64 %number)
  store atomic i64 0, ptr %slot seq_cst, align 8
  br label %sleep
}
"""
_SYSTEM = {
    "linux": """
declare i32 @sched_yield()
declare i32 @sem_wait(ptr)
declare i32 @sem_post(ptr)
""",
    "windows": """
declare i32 @SwitchToThread()
declare i32 @WaitForSingleObject(ptr, i32)
declare i32 @ReleaseSemaphore(ptr, i32, ptr)
define internal i32 @sched_yield() { %r = call i32 @SwitchToThread()  ret i32 %r }
define internal i32 @sem_wait(ptr %s) {
  %h = load ptr, ptr %s  %r = call i32 @WaitForSingleObject(ptr %h, i32 -1)  ret i32 %r
}
define internal i32 @sem_post(ptr %s) {
  %h = load ptr, ptr %s  %r = call i32 @ReleaseSemaphore(ptr %h, i32 1, ptr null)  ret i32 %r
}
""",
}


@functools.cache
def _image():
    fields = "\n".join(f"%{word.name} = getelementptr i64, ptr %c, i64 {word.value}" for word in [*Context, *Register])
    text = re.sub(r"\$(\w+)", lambda name: str(Status[name[1]].value), _RUN.replace("FIELDS", fields))
    target = find_target("host")
    return link([compile_module(text + _SYSTEM[target.system], target)], target)


def vector(name, address, dim="n", extent=Register.N):
    return Slot(name, "float32", (dim,), (int(extent),), int(address))


def toy_program(**changes):
    target = find_target("host")
    context = np.zeros(WORDS, np.int64)
    context[Register.THREE] = 3
    call = HostCall(
        "reference", 0, ("odd",), (vector("sum", Register.ARENA),), (vector("r", Register.RESULT, "m", Register.M),)
    )
    program = Program(
        target=target.name,
        architecture=target.architecture,
        system=target.system,
        features=tuple(sorted(target.features)),
        inputs=(vector("a", Register.A), vector("b", Register.B), Slot("mode", "int64", (), (), Register.MODE)),
        outputs=(vector("y", Register.Y), Slot("notes", "int64", (3,), (Register.THREE,), Register.NOTES)),
        ranges={"n": (0, 1 << 40)},
        defaults={"mode": Default((), 0)},
        metadata={"author": "toy"},
        about={"graph_name": "toy"},
        seed=None,
        regions=(Region(Register.SIZE, Register.ARENA, Register.CAPACITY),),
        results=(Results((0, 1), at_entry=True),),
        host_calls=(call,),
        faults=(Fault("invalid_input", ("Node 'add' dislikes ", Register.N, " elements.")),),
        tasks=(Task("loop", ("add",), "gearline_run", 0, 0),),
        image=_image(),
        context=context.tobytes(),
        plan=b"the plan",
        attachments=(b"an attachment",),
        weights=memory.allocate(64),
    )
    return replace(program, **changes)


def toy_executor(function=None, threads=1, **changes):
    """`function` plays the host. One thread is the default so that the toy's `worker` never becomes the pool's."""
    return Executor(toy_program(**changes), lambda program, call: function, threads)


def feeds(n=4, **more):
    return {"a": np.arange(n, dtype=np.float32), "b": np.ones(n, np.float32), **more}


def in_new_process(script):
    """What a script prints, for tests of what a process has only one of: its pool, its imports and its exit."""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
