"""What the processor and Windows say about the processor, and about the CPUs that this process may use.

Windows puts CPUs into groups of at most 64. Here a CPU's number is 64 times its group's, plus its bit in that group.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

from gearline.errors import Unsupported
from gearline.system import cpuid
from gearline.system.buffers import buffer_address
from gearline.system.windows import memory, native
from gearline.system.windows.api import BOOL, DWORD, POINTER, check, declare, this_process

# void cpuid(leaf, subleaf, uint32_t registers[4]): saves rbx, runs cpuid, and stores eax, ebx, ecx and edx.
_CPUID = bytes.fromhex("53 89c8 89d1 0fa2 418900 41895804 41894808 4189500c 5b c3")
_BRAND_LEAVES = range(0x80000002, 0x80000005)

# SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX, and the parts that are read of its forms for a core and for a cache.
_RELATION_CORE, _RELATION_CACHE = 0, 2
_RECORD = struct.Struct("<4xI")  # Size
_CORE = struct.Struct("<9xB22xQH")  # EfficiencyClass, and the Mask and the Group of its CPUs
_CACHE = struct.Struct("<8xB3xI")  # Level, CacheSize
_AFFINITY = struct.Struct("<QH6x")  # GROUP_AFFINITY: Mask, Group

_SPANS_GROUPS = 20348  # the first build whose threads run in all groups: Windows Server 2022, and so Windows 11

_processors = declare("GetLogicalProcessorInformationEx", BOOL, DWORD, POINTER, POINTER)
_process_affinity = declare("GetProcessAffinityMask", BOOL, POINTER, POINTER, POINTER)
_thread_affinity = declare("GetThreadGroupAffinity", BOOL, POINTER, POINTER)
_this_thread = declare("GetCurrentThread", POINTER)()  # it stands for whichever thread uses it


def architecture() -> str:
    """Asks what Python was built for. On Arm, Windows emulates x86-64 for a Python that needs it."""
    if "AMD64" not in sys.version:
        raise Unsupported("On Windows, Gearline needs a Python for x86-64.")
    return "x86_64"


def features() -> frozenset[str]:
    found = {
        name
        for (leaf, subleaf, register), bits in cpuid.BITS.items()
        for name, bit in bits.items()
        if leaf <= _cpuid(leaf & 0x80000000)[cpuid.EAX] and _cpuid(leaf, subleaf)[register] >> bit & 1
    }
    saved = _call(cpuid.XGETBV) if "osxsave" in found else 0
    for name, prefixes in ("avx", ("avx", "fma", "f16c")), ("avx512f", "avx512"), ("amx_tile", "amx"):
        if saved & cpuid.STATE[name] != cpuid.STATE[name]:
            found = {feature for feature in found if not feature.startswith(prefixes)}
    return frozenset(found)


def vendor() -> str:
    _, ebx, ecx, edx = _cpuid(0)
    return struct.pack("<3I", ebx, edx, ecx).decode(errors="replace")


def processor_name() -> str:
    brand = b"".join(struct.pack("<4I", *_cpuid(leaf)) for leaf in _BRAND_LEAVES).strip(b"\0 ")
    return f"{brand.decode(errors='replace')} {_cpuid(1)[cpuid.EAX]:x}"


def l2_bytes() -> int:
    return next((size for level, size in map(_CACHE.unpack_from, _records(_RELATION_CACHE)) if level == 2), 0)


def quota() -> float | None:
    return None


def quota_group() -> str:
    return ""


def core_speeds(cpus: frozenset[int], small_core: float) -> list[float]:
    """The relative speed of each core that has one of these CPUs. `small_core` is that of an efficiency core."""
    fastest = max(rank for rank, _ in _cores())
    return [1 if rank == fastest else small_core for rank, own in _cores() if own & cpus]


def allowed_cpus() -> set[int]:
    own, whole = ctypes.c_uint64(), ctypes.c_uint64()
    check(_process_affinity(this_process, ctypes.byref(own), ctypes.byref(whole)))
    check(_thread_affinity(_this_thread, affinity := ctypes.create_string_buffer(_AFFINITY.size)))
    if own.value == whole.value and sys.getwindowsversion().build >= _SPANS_GROUPS:
        return set().union(*(cpus for _, cpus in _cores()))
    mask, group = _AFFINITY.unpack(affinity.raw)
    return _numbers(own.value or mask, group)  # a process that has threads in several groups has no mask


def unpinned() -> AbstractContextManager[None]:
    """A new thread takes its affinity from the process, and not from its creator."""
    return nullcontext()


@functools.cache
def _cores() -> list[tuple[int, set[int]]]:
    """For each core: its class, which is higher for faster cores, and its CPUs."""
    return [(rank, _numbers(mask, group)) for rank, mask, group in map(_CORE.unpack_from, _records(_RELATION_CORE))]


def _numbers(mask: int, group: int) -> set[int]:
    return {64 * group + bit for bit in range(64) if mask >> bit & 1}


def _records(relation: int) -> Iterator[bytes]:
    _processors(relation, None, ctypes.byref(size := DWORD()))  # fails, and gives the size
    if size.value:
        check(_processors(relation, records := ctypes.create_string_buffer(size.value), ctypes.byref(size)))
        rest = records.raw[: size.value]
        while rest:
            yield rest
            rest = rest[_RECORD.unpack_from(rest)[0] :]


@functools.cache
def _cpuid(leaf: int, subleaf: int = 0) -> tuple[int, ...]:
    _call(_CPUID, leaf, subleaf, ctypes.addressof(registers := (DWORD * 4)()))
    return tuple(registers)


def _call(code: bytes, *arguments: int) -> int:
    architecture()
    (pages := memory.allocate(len(code)))[:] = code
    native.make_executable(address := buffer_address(pages), len(code))
    return int(ctypes.CFUNCTYPE(DWORD, *[ctypes.c_uint64] * len(arguments))(address)(*arguments))
