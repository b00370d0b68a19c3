"""The machine code of the thread pool: a worker's loop, and the function that gives an idle worker a run to help."""

from __future__ import annotations

from gearline.codegen.values import Pointer
from gearline.cpu.primitives import System
from gearline.graph.dtypes import I64
from gearline.program import abi
from gearline.program.abi import Pool, WorkerSlot, WorkerState
from gearline.target import Target

_SPIN_NANOSECONDS = 2_000_000  # an idle thread stays awake this long, since waking it takes tens of microseconds


def worker_loop(target: Target) -> str:
    """A worker calls the `help` function of its worker slot until that run ends, spins for a while, and sleeps."""
    k = System(target)
    state = Pointer(k, "%state", I64)
    spins, idle_since = k.variable(k.constant(0, I64)), k.variable(k.now())
    with k.forever():
        address = k.acquire(state + WorkerState.SLOT)
        resting = k.acquire(state + WorkerState.RESTING).ne(0)
        sleepy = k.variable(resting)
        spins += 1
        with k.when((spins.get() & 63).eq(0)):
            now = k.now()
            idle_since.set(k.select(spins.get().eq(64), now, idle_since))
            sleepy.set(resting | (now - idle_since.get() > _SPIN_NANOSECONDS))
        with k.when(address.ne(0)):
            slot = k.words(address)
            answer = k.ask_address(slot[WorkerSlot.HELP], [k.words(slot[WorkerSlot.CONTEXT]), slot[WorkerSlot.NUMBER]])
            spins.set(k.select(answer > 0, 0, spins))
            with k.when((answer < 0) | resting | (answer.eq(0) & sleepy.get())):
                k.release(state + WorkerState.SLOT, 0)
                k.release(slot + WorkerSlot.TAKEN, 0)  # from here on the context and the image may be gone
        with k.when(address.eq(0) & sleepy.get()):
            with k.when(k.acquire(state + WorkerState.RESTING) < 0):
                k.leave()
            # Either this thread sees a new slot, or `invite` sees that it sleeps. A spare post does no harm.
            k.exchange(state + WorkerState.ASLEEP, 1)
            with k.when(k.acquire(state + WorkerState.SLOT).eq(0)):
                k.wait(state + WorkerState.SEMAPHORE)
            k.exchange(state + WorkerState.ASLEEP, 0)
            spins.set(0)
        k.spin(spins.get())
    return k.text(abi.WORKER, [str(state)])


def invite(target: Target) -> str:
    """Assigns a vacant worker slot to an idle worker, and wakes that worker if it sleeps.

    It first asks the worker with the slot's number, whose cache may hold that slot's share of the weights. Then it
    carries on where the last search ended, so that filling all slots takes one pass over the workers.
    """
    k = System(target)
    pool, slot = Pointer(k, "%pool", I64), Pointer(k, "%slot", I64)
    size, start = k.acquire(pool + Pool.SIZE), k.acquire(pool + Pool.NEXT)
    with k.when(size < 1):
        k.leave()
    for i in k.loop(-1, k.index(size)):
        number = k.select(k.less(i, 0), slot[WorkerSlot.NUMBER] - 1, start + k.integer(i)) % size
        state = pool + (Pool.WORKERS + k.index(number) * WorkerState.WORDS)
        with k.when(k.acquire(state + WorkerState.SLOT).eq(0)):
            with k.when(~k.replace(slot + WorkerSlot.TAKEN, 0, 1)):  # threads on other streams may be inviting too
                k.leave()
            with k.when(k.replace(state + WorkerState.SLOT, 0, k.address(slot))):
                k.release(pool + Pool.NEXT, number + 1)
                with k.when(k.exchange(state + WorkerState.ASLEEP, 0).ne(0)):
                    k.post(state + WorkerState.SEMAPHORE)
                k.leave()
            k.release(slot + WorkerSlot.TAKEN, 0)
    return k.text(abi.INVITE, [str(pool), str(slot)])
