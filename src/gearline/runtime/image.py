"""Puts a program's machine code where the processor can run it."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import struct
from collections.abc import Callable

from gearline import target
from gearline.errors import InvalidFile
from gearline.program import abi
from gearline.program.record import Program
from gearline.system import memory

libc = ctypes.CDLL(None, use_errno=True)

_ASK_FOR_MATRIX_REGISTERS = 158, 0x1023, 18  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)

# A call through this type releases the GIL.
_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


class LoadedImage:
    """Executable code and the plan that it reads. Both are unmapped with this object."""

    def __init__(self, program: Program) -> None:
        check_processor(program)
        # Linux lets a process use AMX's registers only once it has asked.
        if "amx_tile" in program.features and libc.syscall(*map(ctypes.c_long, _ASK_FOR_MATRIX_REGISTERS)):
            raise InvalidFile(f"This system does not let the process use AMX: {os.strerror(ctypes.get_errno())}.")
        image = program.image
        self._symbols = image.symbols
        self._code = _copy(image.code)
        self._plan = _copy(program.plan)
        self.address = memory.buffer_address(self._code)
        self.plan_address = memory.buffer_address(self._plan)
        for name, slot in image.imports.items():
            struct.pack_into("<Q", self._code, slot, _c_function(name))
        # On AArch64 the kernel also brings the instruction cache up to date here.
        protection = mmap.PROT_READ | mmap.PROT_EXEC
        if libc.mprotect(ctypes.c_void_p(self.address), ctypes.c_size_t(len(self._code)), protection):
            reason = os.strerror(ctypes.get_errno())
            raise InvalidFile(f"This system does not let the process execute the model's code: {reason}.")
        self.run: Callable[[ctypes.c_void_p], int] = _Entry(self.function(abi.RUN))

    def function(self, name: str) -> int:
        return self.address + self._symbols[name]


def check_processor(program: Program) -> None:
    advice = "Compile the model on this machine, or with a `target` that this machine supports."
    machine = os.uname().machine
    if program.architecture != machine:
        raise InvalidFile(
            f"The model is compiled for {program.architecture}, and this processor is {machine}. {advice}"
        )
    if missing := sorted(set(program.features) - target.host_features()):
        raise InvalidFile(
            f"The model is compiled for {program.target}, and this processor lacks {', '.join(missing)}. {advice}"
        )


def _copy(data: bytes) -> memoryview:
    copy = memory.allocate(len(data))
    copy[:] = data
    return copy


@functools.cache
def _c_function(name: str) -> int:
    # An interpreter that is linked against libm, as nearly all are, already has it among its own symbols.
    function = getattr(libc, name, None) or getattr(ctypes.CDLL("libm.so.6"), name, None)
    if function is None:
        raise InvalidFile(f"The model's code calls {name}, which this system's C library lacks.")
    return ctypes.cast(function, ctypes.c_void_p).value or 0
