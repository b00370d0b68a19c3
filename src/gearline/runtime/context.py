"""A run's context: the memory with its registers, and the worker slots through which the thread pool helps."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

from gearline import errors
from gearline.program import abi
from gearline.program.abi import WORD, Context, WorkerSlot
from gearline.program.record import Program
from gearline.program.variables import NO_ROOM
from gearline.runtime.image import LoadedImage
from gearline.runtime.thread_pool import keep_for_ever, pool
from gearline.runtime.weight_pool import releasable
from gearline.system import memory, native

SLICE_NANOSECONDS = 20_000_000  # Ctrl-C and a timeout wait this long, or five times as long inside a long task

_SLOT_BYTES = WorkerSlot.WORDS * WORD


class NoRoom(errors.InvalidInput):
    """Raised when growing variables need larger buffers. The run has written nothing, and is started again."""

    growth: int
    rows: range  # those that it would write


@dataclass(frozen=True, eq=False)
class _Shared:
    """The memory that a worker may still touch for a moment after a run has returned."""

    taken: memoryview  # WorkerSlot.TAKEN of each worker's slot; as a view, it keeps the whole context mapped
    image: LoadedImage


# Contexts that were dropped while a slot was still taken. Freeing them later means that nothing ever has to wait for
# a worker: not the garbage collector, not the interpreter's exit, and not a forked child, which has none.
_lingering: set[_Shared] = set()
keep_for_ever(_lingering)


class RunContext:
    """A new context, ready for its inputs. `words` are its registers."""

    _shared: _Shared | None = None

    def __init__(self, program: Program, image: LoadedImage, threads: int) -> None:
        _lingering.difference_update([shared for shared in _lingering.copy() if not any(shared.taken)])
        self._program = program
        self._image = image
        slots_offset = len(program.context) + -len(program.context) % _SLOT_BYTES
        block = memory.allocate(slots_offset + threads * _SLOT_BYTES)
        block[: len(program.context)] = program.context
        address = memory.buffer_address(block)
        self.pointer = ctypes.c_void_p(address)

        self.words = words = block[:slots_offset].cast("q")
        words[Context.SLICE] = SLICE_NANOSECONDS
        words[Context.PLAN] = image.plan_address
        words[Context.IMAGE] = image.address
        words[Context.WEIGHTS] = memory.buffer_address(program.weights)
        if mapping := releasable(program):
            words[Context.RELEASE] = native.release_function()
            words[Context.MAPPING], words[Context.MAPPING_END] = mapping.start, mapping.stop
        words[Context.THREADS] = threads
        words[Context.SLOTS] = address + slots_offset

        slots = block[slots_offset:].cast("q")
        for number in range(threads):
            slot = slots[number * WorkerSlot.WORDS :]
            slot[WorkerSlot.HELP], slot[WorkerSlot.CONTEXT], slot[WorkerSlot.NUMBER] = (
                image.function(abi.HELP),
                address,
                number,
            )
        if threads > 1:
            pool.grow(threads - 1, image)
            words[Context.POOL], words[Context.INVITE] = pool.address, pool.invite
            self._shared = _Shared(slots[WorkerSlot.WORDS + WorkerSlot.TAKEN :: WorkerSlot.WORDS], image)

    def fault(self) -> errors.Error:
        """The error for a run that has returned FAULT."""
        fault = self._program.faults[self.words[Context.DETAIL]]
        message = "".join(part if isinstance(part, str) else str(self.words[part]) for part in fault.message)
        values = [self.words[part] for part in fault.message if isinstance(part, int)]
        if fault.code == NO_ROOM:
            error = NoRoom(message)
            error.growth, first, last, *_ = values
            error.rows = range(first, last)
            return error
        dims = {name: self.words[register] for name, register in fault.dims.items()}
        fault_error = errors.BY_CODE.get(fault.code, errors.Error)(message, node=fault.node, values=values, dims=dims)
        fault_error.stage = "run"
        return fault_error

    def __del__(self, lingering: set[_Shared] = _lingering) -> None:  # globals may be gone at exit
        if self._shared and any(self._shared.taken):
            lingering.add(self._shared)
