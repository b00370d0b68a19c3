"""Writes a block of linked code as a relocatable ELF object, so that exporting needs no assembler for the target."""

from __future__ import annotations

import bisect
import struct
from collections.abc import Mapping
from typing import NamedTuple

PAGE = 4096

_HEADER = struct.Struct("<4sBBB9x HHI QQQ I HHHHHH")
_SECTION = struct.Struct("<II QQQQ II QQ")
_SYMBOL = struct.Struct("<IBBH QQ")
_RELOCATION = struct.Struct("<QQq")
_CONTENTS, _SYMBOLS, _STRINGS, _RELOCATIONS = 1, 2, 3, 4  # types of sections, and also their numbers here
_EXECUTED, _NAMES_A_SECTION = 0x6, 0x40
_FUNCTION, _GLOBAL = 0x02, 0x10


class _Machine(NamedTuple):
    number: int
    jump: bytes  # to a symbol
    field: int  # where in it the relocation applies
    relocation: int
    addend: int


_MACHINES = {
    "x86_64": _Machine(62, b"\xe9\0\0\0\0", 1, 4, -4),  # PLT32
    "aarch64": _Machine(183, b"\0\0\0\x14", 0, 282, 0),  # JUMP26
}


def object_file(
    architecture: str, code: bytes, public: Mapping[str, int], private: Mapping[str, int], jumps: Mapping[int, str]
) -> bytes:
    """Wraps code whose functions start at `public` and `private`. At each of `jumps` goes a jump to that symbol."""
    machine, text, strings = _MACHINES[architecture], bytearray(code), bytearray(1)
    starts = sorted({*public.values(), *private.values(), len(code)})

    def string(name: str) -> int:
        strings.extend(name.encode() + b"\0")
        return len(strings) - len(name.encode()) - 1

    def function(name: str, start: int, binding: int) -> bytes:
        size = starts[bisect.bisect_right(starts, start)] - start
        return _SYMBOL.pack(string(name), binding | _FUNCTION, 0, _CONTENTS, start, size)

    symbols = [bytes(_SYMBOL.size), *(function(name, start, 0) for name, start in private.items())]
    first_global = len(symbols)
    symbols += [function(name, start, _GLOBAL) for name, start in public.items()]
    numbers, relocations = {}, []
    for place, name in jumps.items():
        if name not in numbers:
            numbers[name] = len(symbols)
            symbols.append(_SYMBOL.pack(string(name), _GLOBAL, 0, 0, 0, 0))
        text[place : place + len(machine.jump)] = machine.jump
        kind = numbers[name] << 32 | machine.relocation
        relocations.append(_RELOCATION.pack(place + machine.field, kind, machine.addend))

    # Name, type, flags, contents, link, info, alignment, and the size of an entry.
    sections = [
        (string(".text"), _CONTENTS, _EXECUTED, text, 0, 0, PAGE, 0),
        (string(".symtab"), _SYMBOLS, 0, bytearray().join(symbols), _STRINGS, first_global, 8, _SYMBOL.size),
        (string(".strtab"), _STRINGS, 0, strings, 0, 0, 1, 0),
        (string(".rela.text"), _RELOCATIONS, _NAMES_A_SECTION, bytearray().join(relocations), _SYMBOLS, 1, 8, 24),
        (string(".note.GNU-stack"), _CONTENTS, 0, bytearray(), 0, 0, 1, 0),  # the stack need not be executable
    ]
    file, table = bytearray(_HEADER.size), bytearray(_SECTION.size)
    for label, type_, flags, contents, *rest in sections:
        table += _SECTION.pack(label, type_, flags, 0, len(file), len(contents), *rest)
        file += contents + bytes(-len(contents) % 8)
    layout = 0, 0, len(file), 0, _HEADER.size, 0, 0, _SECTION.size, len(sections) + 1, _STRINGS
    _HEADER.pack_into(file, 0, b"\x7fELF", 2, 1, 1, 1, machine.number, 1, *layout)
    return bytes(file + table)
