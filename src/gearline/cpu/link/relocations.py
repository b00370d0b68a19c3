"""How each architecture's instructions refer to addresses. The numbers are those of its ELF supplement.

All positions count from the start of the image, which is loaded at a page boundary. Only relative references can be
resolved here, and nothing but the import slots is patched at load time. So there is no global offset table: where
code loads the address of a symbol from that table, the instruction is rewritten to compute the address.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass

from gearline.errors import InternalError


@dataclass(frozen=True)
class Architecture:
    relocate: Callable[[bytearray, int, int, int], None]  # (image, kind, place, symbol's position + addend)
    stub: Callable[[int, int], bytes]  # (its own position, a slot's position) -> a jump through that slot


def _field(value: int, bits: int) -> int:
    """`value` in two's complement."""
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise InternalError(f"The code is too large to link: a distance of {value} does not fit in {bits} bits.")
    return value & (1 << bits) - 1


def _unsupported(kind: int) -> InternalError:
    return InternalError(f"The linker cannot apply relocation type {kind}. Code and tables must not store addresses.")


_X86_RELATIVE = {2, 4}  # PC32, PLT32
_X86_THROUGH_TABLE = {9, 41, 42}  # GOTPCREL, GOTPCRELX, REX_GOTPCRELX
_X86_MOV, _X86_LEA = 0x8B, 0x8D
_X86_DIRECT = {b"\xff\x15": b"\x67\xe8", b"\xff\x25": b"\x90\xe9"}  # call and jmp, padded to the indirect form's size


def _relocate_x86(image: bytearray, kind: int, place: int, address: int) -> None:
    if kind in _X86_THROUGH_TABLE:
        opcode = bytes(image[place - 2 : place])
        if opcode in _X86_DIRECT:
            image[place - 2 : place] = _X86_DIRECT[opcode]
        elif opcode[0] == _X86_MOV:
            image[place - 2] = _X86_LEA
        else:
            raise InternalError("The linker cannot rewrite a use of a function's address. Declare it dso_local.")
    elif kind not in _X86_RELATIVE:
        raise _unsupported(kind)
    struct.pack_into("<I", image, place, _field(address - place, 32))


def _stub_x86(place: int, slot: int) -> bytes:
    return b"\xff\x25" + struct.pack("<i", slot - (place + 6)) + b"\xcc\xcc"  # jmp *slot(%rip)


_ARM_PREL32 = 261
_ARM_ADR = 274
_ARM_PAGE = {275, 311}  # ADR_PREL_PG_HI21, ADR_GOT_PAGE
_ARM_TABLE_LOAD = 312  # LD64_GOT_LO12_NC
_ARM_LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # ADD and LDST8 to LDST128: log2 of the access size
_ARM_BRANCHES = {273: (19, 5), 279: (14, 5), 280: (19, 5), 282: (26, 0), 283: (26, 0)}  # the field's width and shift
_ARM_ADD, _ARM_REGISTERS = 0x91000000, 0x3FF


def _relocate_arm(image: bytearray, kind: int, place: int, address: int) -> None:
    (word,) = struct.unpack_from("<I", image, place)
    if kind in _ARM_BRANCHES:
        bits, shift = _ARM_BRANCHES[kind]
        word |= _field(address - place >> 2, bits) << shift
    elif kind in _ARM_PAGE or kind == _ARM_ADR:
        distance = _field(address - place if kind == _ARM_ADR else (address >> 12) - (place >> 12), 21)
        word |= (distance & 3) << 29 | (distance >> 2) << 5
    elif kind in _ARM_LOW_BITS:
        word |= (address & 0xFFF) >> _ARM_LOW_BITS[kind] << 10
    elif kind == _ARM_TABLE_LOAD:
        word = _ARM_ADD | (address & 0xFFF) << 10 | word & _ARM_REGISTERS
    elif kind == _ARM_PREL32:
        word = _field(address - place, 32)
    else:
        raise _unsupported(kind)
    struct.pack_into("<I", image, place, word)


def _stub_arm(place: int, slot: int) -> bytes:
    return struct.pack("<II", 0x58000010 | _field(slot - place >> 2, 19) << 5, 0xD61F0200)  # ldr x16, slot; br x16


ARCHITECTURES = {"x86_64": Architecture(_relocate_x86, _stub_x86), "aarch64": Architecture(_relocate_arm, _stub_arm)}
