"""The machine code of the worker team: a thread's loop, and the invitation that hands it a seat."""

from __future__ import annotations

from gearline.codegen.values import Pointer
from gearline.cpu.primitives import System
from gearline.graph.dtypes import I32, I64
from gearline.program import abi
from gearline.program.abi import Desk, Seat, Team
from gearline.target import Target

_SPIN_NANOSECONDS = 2_000_000  # an idle thread stays awake this long, since waking it takes tens of microseconds


def worker(target: Target) -> str:
    k = System(target)
    desk = Pointer(k, "%desk", I64)
    spins, idle_since = k.variable(k.constant(0, I64)), k.variable(k.now())
    with k.forever():
        address = k.acquire(desk + Desk.SEAT)
        resting = k.acquire(desk + Desk.RESTING).ne(0)
        tired = k.variable(resting)
        spins += 1
        with k.when((spins.get() & 63).eq(0)):
            now = k.now()
            idle_since.set(k.select(spins.get().eq(64), now, idle_since))
            tired.set(resting | (now - idle_since.get() > _SPIN_NANOSECONDS))
        with k.when(address.ne(0)):
            seat = k.words(address)
            answer = k.ask_address(seat[Seat.HELP], [k.words(seat[Seat.CONTEXT]), seat[Seat.NUMBER]])
            spins.set(k.select(answer > 0, 0, spins))
            with k.when((answer < 0) | resting | (answer.eq(0) & tired.get())):
                k.release(desk + Desk.SEAT, 0)
                k.release(seat + Seat.TAKEN, 0)  # from here on the context and the image may be gone
        with k.when(address.eq(0) & tired.get()):
            with k.when(k.acquire(desk + Desk.RESTING) < 0):
                k.leave()
            # Either this thread sees a new seat, or its inviter sees that it sleeps. A spare post does no harm.
            k.exchange(desk + Desk.ASLEEP, 1)
            with k.when(k.acquire(desk + Desk.SEAT).eq(0)):
                k.call("sem_wait", I32, desk + Desk.SEMAPHORE)
            k.exchange(desk + Desk.ASLEEP, 0)
            spins.set(0)
        k.spin(spins.get())
    return k.text(abi.WORKER, [str(desk)])


def invite(target: Target) -> str:
    k = System(target)
    team, seat = Pointer(k, "%team", I64), Pointer(k, "%seat", I64)
    for i in k.loop(k.index(k.acquire(team + Team.SIZE))):
        desk = team + (Team.DESKS + i * Desk.WORDS)
        with k.when(k.acquire(desk + Desk.SEAT).eq(0)):
            with k.when(~k.replace(seat + Seat.TAKEN, 0, 1)):  # threads on other streams may be inviting too
                k.leave()
            with k.when(k.replace(desk + Desk.SEAT, 0, k.address(seat))):
                with k.when(k.exchange(desk + Desk.ASLEEP, 0).ne(0)):
                    k.call("sem_post", I32, desk + Desk.SEMAPHORE)
                k.leave()
            k.release(seat + Seat.TAKEN, 0)
    return k.text(abi.INVITE, [str(team), str(seat)])
