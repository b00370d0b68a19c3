"""Lists the positions of a mask's true elements, by the set bits of 64 at a time."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Stored
from gearline.codegen.values import llvm_type
from gearline.graph import dims
from gearline.graph.dtypes import BOOL, I64, U8
from gearline.ops.compact import BLOCK, Compact

_WORD = 64


def compact(op: Compact, k: Builder, inputs: Sequence[Stored], outputs: Sequence[Stored]) -> None:
    (mask, starts), (y,) = inputs, outputs
    for (block,) in k.grid(starts.shape, BLOCK // 2):
        place, left = k.variable(starts.load((block,))), dims.minimum(mask.shape[0] - block * BLOCK, BLOCK)
        for word in k.loop(dims.ceildiv(left, _WORD)):
            first, bits = block * BLOCK + word * _WORD, k.variable(k.constant(0, I64))
            whole = k.less(first + _WORD - 1, mask.shape[0])
            for _ in k.where(whole):
                flags = k.emit(f"load {llvm_type(U8, _WORD)}, {mask.pointer + first}, align 1", U8, _WORD).ne(0)
                bits.set(k.emit(f"bitcast {flags} to i64", I64))
            for _ in k.where(k.negated(whole)):
                for i in k.loop(mask.shape[0] - first):
                    bits.set(bits.get() | mask.load((first + i,)).to(I64) << k.integer(i))
            with k.forever() as stop:
                # The second test keeps the stores in range even if the caller changes the mask meanwhile.
                with k.when(bits.get().eq(0) | (place.get() >= k.integer(op.count))):
                    stop()
                lowest = k.call("llvm.cttz.i64", I64, bits.get(), k.constant(True, BOOL))
                y.store((k.index(place.get(), 0),), k.integer(first) + lowest)
                bits.set(bits.get() & bits.get() - 1)
                place += 1
