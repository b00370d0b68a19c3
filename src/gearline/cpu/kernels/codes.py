"""Reads weights from the words of a panel of blocks. `operands.Blocks` has the layout."""

from __future__ import annotations

from gearline.codegen.memory import Memory
from gearline.codegen.values import Val
from gearline.cpu.kernels.dot import halves
from gearline.cpu.kernels.operands import SCALE_BASE, SCALE_MASK, SCALE_SHIFT, ZERO_MASK, ZERO_UNIT, Blocks
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, I32, U32


def _from_bit(k: Memory, word: Val, bit: Dim) -> Val:
    return (word.to(U32) >> (bit if isinstance(bit, int) else k.integer(bit).to(U32))).to(I32)


def header(k: Memory, blocks: Blocks, block: Dim, first: Val, second: Val) -> tuple[Val, Val]:
    """A block's zero and scale, from the word at which its header lies and the next."""
    if blocks.header_bits == 64:
        return first.view(F32), second.view(F32)
    if blocks.header_bits == 32:
        return halves(first)
    half = _from_bit(k, first, block % 2 * 16)
    return (half & ZERO_MASK).to(F32) * ZERO_UNIT, ((half & SCALE_MASK) << SCALE_SHIFT | SCALE_BASE).view(F32)


def code(k: Memory, blocks: Blocks, word: Val, step: Dim) -> Val:
    """A step's code as a float, from the word that holds it."""
    return (_from_bit(k, word, blocks.shift(step)) & (1 << blocks.bits) - 1).to(F32)
