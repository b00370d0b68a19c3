"""Loads a program's machine code into executable memory."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable

from gearline.errors import InvalidFile
from gearline.program import abi
from gearline.program.record import Program
from gearline.system import SYSTEMS, host_system, memory, native
from gearline.system.cpus import host_architecture, host_features

# A call through this type releases the GIL.
_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


class LoadedImage:
    """Executable code and the plan that it reads. Both are unmapped with this object."""

    def __init__(self, program: Program) -> None:
        check_processor(program)
        image = program.image
        self._symbols = image.symbols
        self._code = _copy(image.code)
        self._plan = _copy(program.plan)
        self.address = memory.buffer_address(self._code)
        self.plan_address = memory.buffer_address(self._plan)
        for name, slot in image.imports.items():
            if not (address := native.function_address(name)):
                raise InvalidFile(
                    f"The model's code calls {name}, which this system's C library lacks.", missing=[name]
                )
            struct.pack_into("<Q", self._code, slot, address)
        try:
            if "amx_tile" in program.features:
                native.enable_amx()
            native.make_executable(self.address, len(self._code))
        except OSError as error:
            code = "code, which uses AMX" if "amx_tile" in program.features else "code"
            raise InvalidFile(f"This system does not let the process execute the model's {code}: {error}.") from None
        self.run: Callable[[ctypes.c_void_p], int] = _Entry(self.function(abi.RUN))

    def function(self, name: str) -> int:
        return self.address + self._symbols[name]


def check_processor(program: Program) -> None:
    advice = "Compile the model on this machine, or with a `target` that this machine supports."
    if program.system != (system := host_system()):
        raise InvalidFile(
            f"The model is compiled for {SYSTEMS.get(program.system, program.system)}, and this system is "
            f"{SYSTEMS[system]}. Compile the model on this machine, or with a `target` that ends in -{system}.",
            expected=program.system,
            given=system,
        )
    machine = host_architecture()
    if program.architecture != machine:
        raise InvalidFile(
            f"The model is compiled for {program.architecture}, and this processor is {machine}. {advice}",
            expected=program.architecture,
            given=machine,
        )
    if missing := sorted(set(program.features) - host_features()):
        raise InvalidFile(
            f"The model is compiled for {program.target}, and this processor lacks {', '.join(missing)}. {advice}",
            target=program.target,
            missing=missing,
        )


def _copy(data: bytes) -> memoryview:
    copy = memory.allocate(len(data))
    copy[:] = data
    return copy
