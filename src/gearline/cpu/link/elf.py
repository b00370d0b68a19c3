"""Reads the relocatable, little-endian, 64-bit ELF objects that LLVM emits."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import NamedTuple

from gearline.errors import InternalError

_IDENTITY = b"\x7fELF\x02\x01"
_HEADER = struct.Struct("<18xH20xQ12xHH")
_SECTION = struct.Struct("<IIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<IBxHQ8x")
_RELOCATION = struct.Struct("<QIIq")

_ARCHITECTURES = {62: "x86_64", 183: "aarch64"}
_SHT_SYMTAB, _SHT_RELA = 2, 4
_SHF_WRITE, _SHF_ALLOC, _SHF_EXECINSTR = 1, 2, 4
_STB_LOCAL, _STT_FUNC = 0, 2


class Symbol(NamedTuple):
    name: str
    section: int
    offset: int
    is_global: bool
    is_function: bool


class Relocation(NamedTuple):
    offset: int
    kind: int
    symbol: int
    addend: int


@dataclass(frozen=True)
class Section:
    name: str
    contents: bytes
    alignment: int
    executable: bool
    writable: bool
    relocations: tuple[Relocation, ...]


@dataclass(frozen=True)
class Object:
    architecture: str
    sections: dict[int, Section]  # those that take up memory in a running program, by index
    symbols: tuple[Symbol, ...]


class _SectionHeader(NamedTuple):
    name: int
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


def read_object(data: bytes) -> Object:
    if not data.startswith(_IDENTITY):
        raise InternalError("The linker was given something that is not a 64-bit ELF object.")
    machine, table, count, names_index = _HEADER.unpack_from(data)
    headers = [_SectionHeader(*_SECTION.unpack_from(data, table + index * _SECTION.size)) for index in range(count)]

    def contents(header: _SectionHeader) -> bytes:
        return data[header.offset : header.offset + header.size]

    def string(strings_index: int, offset: int) -> str:
        start = headers[strings_index].offset + offset
        return data[start : data.index(0, start)].decode()

    symbols = tuple(
        Symbol(string(header.link, name), section, offset, info >> 4 != _STB_LOCAL, info & 15 == _STT_FUNC)
        for header in headers
        if header.kind == _SHT_SYMTAB
        for name, info, section, offset in _SYMBOL.iter_unpack(contents(header))
    )
    relocations = {
        header.info: tuple(map(Relocation._make, _RELOCATION.iter_unpack(contents(header))))
        for header in headers
        if header.kind == _SHT_RELA
    }
    sections = {
        index: Section(
            name=string(names_index, header.name),
            contents=contents(header),
            alignment=max(header.alignment, 1),
            executable=bool(header.flags & _SHF_EXECINSTR),
            writable=bool(header.flags & _SHF_WRITE),
            relocations=relocations.get(index, ()),
        )
        for index, header in enumerate(headers)
        if header.flags & _SHF_ALLOC
    }
    return Object(_ARCHITECTURES.get(machine, f"ELF machine {machine}"), sections, symbols)
