"""Dot products within the lanes of a vector: for each a plain definition, and the processors' instructions for it.

Every lane of the operands is 32 bits that hold a group of narrower elements. Integer sums are exact on every processor.
"""

from __future__ import annotations

import functools

from gearline.codegen.values import Val
from gearline.graph.dtypes import BF16, F32, F64, I8, I16, I32, U8, DType
from gearline.system.cpus import host_architecture


def dot(total: Val, a: Val, b: Val, element: DType) -> Val:
    """Adds to each lane of `total` the products of its group of `a`, whose elements have this type, and that of `b`.

    Where `a` holds bytes, `b` holds int8.
    """
    k = total.k
    if element in (F32, F64):
        return k.fma(a, b, total)
    a = k.spread(a)
    fits = 4 * total.lanes <= k.target.register_bytes
    features = k.target.features if fits else frozenset()
    if element == BF16:
        return _floats(total, a, b, features)
    return _integers(total, a.view(element), b.view(I16 if element == I16 else I8), features)


def two_by_two(total: Val, rows: Val, columns: Val) -> Val:
    """Adds the dot products of two rows and two columns, each 8 int8 in an int64, to four sums in row-major order."""
    k, x, y = total.k, rows.view(I8), columns.view(I8)
    if "i8mm" in k.target.features:
        return k.call("llvm.aarch64.neon.smmla.v4i32.v16i8", I32, total, x, y, lanes=4, pure=True)
    x, y = x.to(I32), y.to(I32)
    for i in range(8):
        total += k.shuffle(x, x, [i, i, i + 8, i + 8]) * k.shuffle(y, y, [i, i + 8, i, i + 8])
    return total


def _integers(total: Val, x: Val, y: Val, features: frozenset[str]) -> Val:
    k, lanes = total.k, total.lanes
    if x.dtype != I8 and not features.isdisjoint({"avx_vnni", "avx512_vnni"}):
        name = "vpdpbusd" if x.dtype == U8 else "vpdpwssd"
        return k.call(f"llvm.x86.avx512.{name}.{32 * lanes}", I32, total, x, y, lanes=lanes, pure=True)
    if x.dtype == I8 and "asimddp" in features:
        return k.call("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, total, x, y, lanes=lanes, pure=True)
    if x.dtype == I16 and "avx2" in features and host_architecture() == "x86_64":
        # Given the two apart, LLVM spills sums. It can assemble only for the machine that it runs on.
        code = '"vpmaddwd $3, $4, $1; vpaddd $1, $0, $0", "=v,=&v,0,v,v"'
        pair = k.emit(f"call {{{total.type}, {total.type}}} asm sideeffect {code}({total}, {x}, {y})", I32, lanes)
        return k.emit(f"extractvalue {{{total.type}, {total.type}}} {pair.ref}, 0", I32, lanes)
    products, group = x.to(I32) * y.to(I32), x.lanes // lanes
    parts = [k.shuffle(products, products, range(first, x.lanes, group)) for first in range(group)]
    return total + functools.reduce(Val.__add__, parts)


def halves(pairs: Val) -> tuple[Val, Val]:
    """The low and the high bfloat16 of each int32, as float32."""
    return (pairs << 16).view(F32), (pairs & -0x10000).view(F32)


def _floats(total: Val, a: Val, b: Val, features: frozenset[str]) -> Val:
    k, lanes = total.k, total.lanes
    if "avx512_bf16" in features:
        pairs = f"<{2 * lanes} x bfloat>"
        x, y = (k.emit(f"bitcast {v} to {pairs}", I32, lanes, (v,)).ref for v in (a, b))
        head = k.declare(f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}", total.type, [total.type, pairs, pairs])
        return k.emit(f"{head}({total}, {pairs} {x}, {pairs} {y})", F32, lanes)
    (a_low, a_high), (b_low, b_high) = halves(a), halves(b)
    return k.fma(a_low, b_low, k.fma(a_high, b_high, total))
