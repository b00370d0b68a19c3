"""Code that makes sure that the processor and the system can run an exported model."""

from __future__ import annotations

from gearline.export.builder import Runtime
from gearline.export.interface import Code
from gearline.graph.dtypes import I64, U32
from gearline.system.cpuid import AMX_REQUEST, BITS, EAX, STATE, XGETBV

# As bytes, since LLVM can assemble only for the machine that it runs on.
# void cpuid(leaf, subleaf, uint32_t registers[4]): saves rbx, runs cpuid, and stores eax, ebx, ecx and edx.
_CPUID = bytes.fromhex("53 4989d0 89f8 89f1 0fa2 418900 41895804 41894808 4189500c 5b c3")

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_BITS = {_AT_HWCAP: {"asimd": 1, "asimddp": 20}, _AT_HWCAP2: {"i8mm": 13}}

KNOWN_FEATURES = frozenset[str]().union(*_ARM_BITS.values(), *BITS.values())


def require_processor(k: Runtime) -> None:
    features = set(k.program.features)
    assert features <= KNOWN_FEATURES, f"no test for {features - KNOWN_FEATURES}"
    if k.program.architecture == "aarch64":
        for word, bits in _ARM_BITS.items():
            if wanted := sum(1 << bit for name, bit in bits.items() if name in features):
                k.leave_if((k.c("getauxval", word) & wanted).ne(wanted), Code.UNSUPPORTED_CPU)
        return

    state = sum(bits for name, bits in STATE.items() if name in features)
    features |= {"osxsave"} if state else set()
    registers = k.local(U32, 4)

    def cpuid(leaf: int, subleaf: int) -> None:
        k.call_address(k.stored(_CPUID), [k.constant(leaf, I64), k.constant(subleaf, I64), registers])

    for (leaf, subleaf, register), bits in BITS.items():
        if wanted := sum(1 << bit for name, bit in bits.items() if name in features):
            cpuid(leaf & 0x80000000, 0)  # gives the last leaf of its range
            k.leave_if(registers[EAX] < leaf, Code.UNSUPPORTED_CPU)
            cpuid(leaf, subleaf)
            k.leave_if((registers[register] & wanted).ne(wanted), Code.UNSUPPORTED_CPU)
    if state:
        k.leave_if((k.ask_address(k.stored(XGETBV), []) & state).ne(state), Code.UNSUPPORTED_CPU)
    if "amx_tile" in features:
        k.leave_if(k.c("syscall", *AMX_REQUEST).ne(0), Code.UNSUPPORTED_CPU)
