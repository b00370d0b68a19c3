"""Integer dot products within the lanes of a vector: one meaning, and each processor's instruction for it."""

from __future__ import annotations

import platform

from gearline.codegen.values import Val
from gearline.graph.dtypes import I16, I32


def dot_pairs(total: Val, a: Val, b: Val) -> Val:
    """Adds to each int32 lane the two products of the int16 halves of `a` and `b`."""
    k, lanes, features = total.k, total.lanes, total.k.target.features
    x, y = k.spread(a).view(I16), b.view(I16)
    if 4 * lanes <= k.target.register_bytes and not features.isdisjoint({"avx_vnni", "avx512_vnni"}):
        return k.call(f"llvm.x86.avx512.vpdpwssd.{32 * lanes}", I32, total, x, y, lanes=lanes, pure=True)
    if 4 * lanes <= k.target.register_bytes and "avx2" in features and platform.machine() == "x86_64":
        # Given the two apart, LLVM spills sums. It can assemble only for the machine that it runs on.
        code = '"vpmaddwd $3, $4, $1; vpaddd $1, $0, $0", "=v,=&v,0,v,v"'
        pair = k.emit(f"call {{{total.type}, {total.type}}} asm sideeffect {code}({total}, {x}, {y})", I32, lanes)
        return k.emit(f"extractvalue {{{total.type}, {total.type}}} {pair.ref}, 0", I32, lanes)
    products = x.to(I32) * y.to(I32)
    even, odd = (k.shuffle(products, products, range(first, 2 * lanes, 2)) for first in (0, 1))
    return total + (even + odd)
