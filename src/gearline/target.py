"""The processors and systems that code can be generated for, and what each offers to kernels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from gearline.errors import InvalidOption
from gearline.system import SYSTEMS, host_system
from gearline.system.cpus import host_architecture, host_features, is_amd, l2_bytes


@dataclass(frozen=True)
class Target:
    """All that a kernel may know about a processor and its operating system."""

    name: str
    architecture: str
    cpu: str  # LLVM's name for the instruction set
    features: frozenset[str]  # what the code may use, by Linux's names
    lanes: int  # float32 values in a vector
    tile_rows: int  # a matrix product sums tile_rows x tile_vectors vectors in registers
    tile_vectors: int
    llvm_features: str = ""  # beyond `cpu`
    l2_bytes: int = 1 << 20
    dots: frozenset[str] = frozenset()  # the types, besides int16, in whose dot products it has an advantage
    matrices: bool = False  # whether those use matrix registers
    long_steps: bool = False  # whether it multiplies two rows of 8 int8 by two columns in one instruction
    flush_denormals: bool = True  # whether the sums of products may count denormal numbers as zero
    system: str = "linux"  # decides the calling convention, and which functions the code may import

    @property
    def fuses(self) -> bool:
        """Whether a multiply-add is rounded once."""
        return not self.features.isdisjoint({"fma", "asimd"})

    @property
    def panel(self) -> int:
        """The columns of a register tile."""
        return self.lanes * self.tile_vectors

    @property
    def register_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def triple(self) -> str:
        """Objects are ELF for Windows too, since only Gearline's own linker reads them."""
        return f"{self.architecture}-{'pc-windows-elf' if self.system == 'windows' else 'unknown-linux-gnu'}"


_V2 = frozenset({"cx16", "popcnt", "ssse3", "sse4_1", "sse4_2"})
_V3 = _V2 | {"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

# From the least to the most capable.
_LEVELS = {
    level.name: level
    for level in (
        Target("x86-64", "x86_64", "x86-64", frozenset(), 4, 4, 2, l2_bytes=256 << 10),
        Target("x86-64-v2", "x86_64", "x86-64-v2", _V2, 4, 4, 2, l2_bytes=256 << 10),
        Target("x86-64-v3", "x86_64", "x86-64-v3", _V3, 8, 6, 2, l2_bytes=512 << 10),
        Target("x86-64-v4", "x86_64", "x86-64-v4", _V4, 16, 6, 4, "-prefer-256-bit"),
        Target("aarch64", "aarch64", "generic", frozenset({"asimd"}), 4, 6, 4, "+neon"),
    )
}


class _Extension(NamedTuple):
    """Instructions that kernels use beyond a level."""

    level: str  # on which "host" uses them
    llvm_features: str
    dot: str


_EXTENSIONS = {  # by Linux's names
    "avx_vnni": _Extension("x86-64-v3", "+avxvnni,+fast-dpwssd", "uint8"),
    "avx512_vnni": _Extension("x86-64-v4", "+avx512vnni,+fast-dpwssd", "uint8"),
    "avx512_bf16": _Extension("x86-64-v4", "+avx512bf16", "bfloat16"),
    "amx_tile": _Extension("opt-in", "+amx-tile", "uint8"),
    "amx_int8": _Extension("opt-in", "+amx-int8", "uint8"),
    "amx_bf16": _Extension("opt-in", "+amx-bf16", "bfloat16"),
    "asimddp": _Extension("aarch64", "+dotprod", "int8"),
    "i8mm": _Extension("aarch64", "+i8mm", "int8"),
}

# LLVM ends the process on a name it does not know, so names are looked up here and never handed to it.
_PROCESSORS = {
    ("x86-64-v2",): "nehalem westmere sandybridge ivybridge silvermont goldmont goldmont-plus tremont btver2",
    ("x86-64-v3",): "haswell broadwell skylake znver1 znver2 znver3",
    ("x86-64-v3", "avx_vnni"): "alderlake raptorlake meteorlake arrowlake lunarlake pantherlake sierraforest",
    ("x86-64-v4",): "skylake-avx512 cannonlake",
    ("x86-64-v4", "avx512_vnni"): (
        "cascadelake cooperlake icelake-client icelake-server tigerlake rocketlake sapphirerapids emeraldrapids "
        "graniterapids"
    ),
    ("x86-64-v4", "avx512_vnni", "avx512_bf16"): "znver4 znver5",
    ("x86-64-v4", "avx512_vnni", "amx_tile", "amx_int8", "amx_bf16"): "x86-64-v4-amx",
    ("aarch64",): "cortex-a53 cortex-a72",
    ("aarch64", "asimddp"): "cortex-a55 cortex-a76 cortex-a78 neoverse-n1",
    ("aarch64", "asimddp", "i8mm"): "neoverse-n2 neoverse-v1 neoverse-v2 ampere1",
}


def find_target(name: str) -> Target:
    """The target for "host", a level such as "x86-64-v3", or one of LLVM's processor names.

    Any of them may end in "-linux" or "-windows". Otherwise x86-64 code is for this system, and AArch64 code for Linux.
    """
    processor, _, system = name.rpartition("-")
    if system not in SYSTEMS:
        processor, system = name, ""
    if (target := _processor(processor)) is None:
        known = ", ".join(["host", *_LEVELS, *" ".join(_PROCESSORS.values()).split()])
        advice = f"Choose one of: {known}. Add -linux or -windows for another system than this."
        raise InvalidOption(f"target {name!r} is not known. {advice}", option="target", given=name)
    if target.architecture == "x86_64":
        return replace(target, system=system or host_system())
    if system == "windows":
        raise InvalidOption("For Windows, Gearline generates only x86-64 code.", option="target", given=name)
    return target


def _processor(name: str) -> Target | None:
    if name == "host":
        return _host_target()
    if name in _LEVELS:
        return _LEVELS[name]
    for (level, *extensions), names in _PROCESSORS.items():
        if name in names.split():
            return replace(_extend(_LEVELS[level], extensions), name=name)
    return None


def _host_target() -> Target:
    machine, features = host_architecture(), host_features()
    fitting = [level for level in _LEVELS.values() if level.architecture == machine and level.features <= features]
    if not fitting:
        raise InvalidOption(f"Gearline generates code for x86-64 and AArch64, and this processor is {machine}.")
    level = fitting[-1]
    if not is_amd():  # on Intel's processors these instructions are no faster than float32's
        features -= {"avx512_bf16"}
    extensions = [name for name, extension in _EXTENSIONS.items() if extension.level == level.name and name in features]
    return replace(_extend(level, extensions), l2_bytes=l2_bytes() or level.l2_bytes)


def _extend(level: Target, extensions: list[str]) -> Target:
    flags = [level.llvm_features, *(_EXTENSIONS[name].llvm_features for name in extensions)]
    features, dots = level.features | set(extensions), frozenset(_EXTENSIONS[name].dot for name in extensions)
    level = replace(level, features=features, llvm_features=",".join(filter(None, flags)), dots=dots)
    return replace(level, matrices="amx_tile" in features, long_steps="i8mm" in features)
