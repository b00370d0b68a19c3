"""Links objects into one block of machine code, so that loading a compiled model needs no LLVM."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.cpu.link import elf
from gearline.cpu.link.relocations import ARCHITECTURES
from gearline.errors import InternalError
from gearline.program.abi import ALIGNMENT, WORD
from gearline.program.record import Image
from gearline.target import Target

_MATHS = (
    "exp expm1 log log1p pow sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf fmod "
    "floor ceil trunc rint nearbyint roundeven sqrt fma sincos"
)

# Every later release must supply these to the files of this one. docs/file-format.md lists them too.
_FROM_C = frozenset({"memcpy", "memmove", "memset"} | {name + end for name in _MATHS.split() for end in ("", "f")})
_FROM_WINDOWS = (
    "QueryPerformanceCounter QueryPerformanceFrequency SwitchToThread WaitForSingleObject ReleaseSemaphore __chkstk"
)
ALLOWED_IMPORTS = {
    "linux": _FROM_C | {"clock_gettime", "sched_yield", "sem_wait", "sem_post"},
    "windows": _FROM_C - {"sincos", "sincosf"} | set(_FROM_WINDOWS.split()),
}

_Starts = dict[int, int]  # where each section of one object lies in the image


def link(objects: Sequence[bytes], target: Target, allowed: frozenset[str] | None = None) -> Image:
    """Lays out code, then constants, then a slot and a jump stub for each C function that the code calls."""
    architecture = ARCHITECTURES[target.architecture]
    units = [elf.read_object(data) for data in objects]
    for unit in units:
        if unit.architecture != target.architecture:
            raise InternalError(f"An object for {unit.architecture} cannot be linked for {target.architecture}.")

    image = bytearray()
    layout = _lay_out(units, image)
    positions, functions = _definitions(units, layout)
    imports = {}
    for name in _imports(units, positions, allowed or ALLOWED_IMPORTS[target.system]):
        imports[name] = slot = _append(image, bytes(WORD), WORD)
        positions[name] = _append(image, architecture.stub(len(image), slot), WORD)

    for unit, starts in zip(units, layout, strict=True):
        for index, start in starts.items():
            for offset, kind, number, addend in unit.sections[index].relocations:
                symbol = unit.symbols[number]
                position = positions[symbol.name] if symbol.is_global else starts[symbol.section] + symbol.offset
                architecture.relocate(image, kind, start + offset, position + addend)
    return Image(bytes(image), functions, imports)


def _append(image: bytearray, contents: bytes, alignment: int) -> int:
    image += bytes(-len(image) % alignment)
    image += contents
    return len(image) - len(contents)


def _lay_out(units: list[elf.Object], image: bytearray) -> list[_Starts]:
    layout: list[_Starts] = [{} for _ in units]
    for executable in (True, False):
        for unit, starts in zip(units, layout, strict=True):
            for index, section in unit.sections.items():
                if section.executable != executable or section.name == ".eh_frame":  # nothing unwinds through kernels
                    continue
                if section.writable and section.contents:
                    raise InternalError(f"An image is read-only, but the code has writable data in {section.name}.")
                # Starting on a cache line keeps a kernel's speed independent of what is linked before it.
                alignment = max(section.alignment, ALIGNMENT if executable else 1)
                starts[index] = _append(image, section.contents, alignment)
    return layout


def _definitions(units: list[elf.Object], layout: list[_Starts]) -> tuple[dict[str, int], dict[str, int]]:
    """The positions of all global symbols, and of those among them that are functions."""
    positions: dict[str, int] = {}
    functions: dict[str, int] = {}
    for unit, starts in zip(units, layout, strict=True):
        for symbol in unit.symbols:
            if not symbol.is_global or symbol.section not in starts:
                continue
            if symbol.name in positions:
                raise InternalError(f"Two objects define the symbol {symbol.name!r}.")
            positions[symbol.name] = starts[symbol.section] + symbol.offset
            if symbol.is_function:
                functions[symbol.name] = positions[symbol.name]
    return positions, functions


def _imports(units: list[elf.Object], defined: dict[str, int], allowed: frozenset[str]) -> list[str]:
    names = {symbol.name for unit in units for symbol in unit.symbols if symbol.is_global} - defined.keys()
    if forbidden := names - allowed:
        listed = ", ".join(sorted(forbidden))
        raise InternalError(f"The code needs symbols that no object defines and that it may not import: {listed}.")
    return sorted(names)
