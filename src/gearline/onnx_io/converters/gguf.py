"""DequantizePacked: GGML's block formats. Each decoder works on the fields of all blocks at once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dtypes import F16, F32, I8, I32, U8, U16, Array, is_float
from gearline.onnx_io.converters.operands import merge_axes, repeat, shaped, split_axis
from gearline.onnx_io.registry import Context, NotNative, converts

_NONLINEAR = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_DOUBLED_FP4 = [sign * magnitude for sign in (1, -1) for magnitude in (0, 1, 2, 3, 4, 6, 8, 12)]
# Half of each unsigned E4M3 number, to go with the doubled values above. The top bit is ignored, and NaN counts as 0.
_HALVED_E4M3 = [
    0 if code == 127 else math.ldexp(code & 7 | (8 if code & 120 else 0), max(code >> 3 & 15, 1) - 11)
    for code in range(256)
]


@dataclass(frozen=True)
class _Blocks:
    """All tensors are `[blocks, n]`, and integers are int32."""

    b: Context
    data: Value

    def octets(self, start: int, count: int) -> Value:
        return self.b.cast(self.b.slice(self.data, 1, start, count), I32)

    def signed(self, start: int, count: int) -> Value:
        return self.b.cast(self.b.bitcast(self.b.slice(self.data, 1, start, count), I8), I32)

    def joined(self, x: Value, bits: int, count: int) -> Value:
        """Each `count` fields of `bits` bits as one number, the lowest first."""
        b = self.b
        fields = split_axis(b, x, 1, x.shape[1] // count, count)
        return b.reduce("add", b.map("shift_left", fields, b.constant(np.arange(count) * bits, I32)), [2], keep=False)

    def words(self, start: int, count: int, size: int = 2) -> Value:
        return self.joined(self.octets(start, count * size), 8, size)

    def as_half(self, word: Value) -> Value:
        return self.b.cast(self.b.bitcast(self.b.cast(word, U16), F16), F32)

    def half(self, start: int) -> Value:
        return self.as_half(self.words(start, 1))

    def bits(self, x: Value, width: int, first: int = 0, count: int = 1, run: int = 1) -> Value:
        """`count` fields of each number, from bit `first` on. A `run` of numbers gives one field each, in turn."""
        b = self.b
        shifts = b.constant((first + width * np.arange(count))[:, None], I32)
        fields = b.map("shift_right", split_axis(b, x, 1, x.shape[1] // run, 1, run), shifts)
        return merge_axes(b, b.map("and", fields, (1 << width) - 1), 1, 3)

    def codes(self, start: int, count: int, width: int, run: int = 1) -> Value:
        """All fields of `count` bytes."""
        return self.bits(self.octets(start, count), width, 0, 8 // width, run)

    def topped(self, low: Value, bits: int, high: Value) -> Value:
        return self.b.add(low, self.b.mul(high, 1 << bits))

    def look_up(self, table: Sequence[float] | Array, codes: Value) -> Value:
        rows = self.b.gather(self.b.constant(table, F32), codes, 0)
        return merge_axes(self.b, rows, 1, rows.rank - 1)

    def combined(self, function: str, *operands: Value) -> Value:
        """In float32, from the left. An element of a shorter operand stands for a stretch of the longer one."""

        def step(x: Value, y: Value) -> Value:
            longest = max(dims.static(z.shape[1]) for z in (x, y))
            return self.b.map(
                function, *(repeat(self.b, self.b.cast(z, F32), 1, longest // z.shape[1]) for z in (x, y))
            )

        return functools.reduce(step, operands)

    def times(self, *factors: Value) -> Value:
        return self.combined("mul", *factors)

    def plus(self, x: Value, number: float) -> Value:
        return self.b.add(self.b.cast(x, F32), number)

    def signs(self, bits: Value) -> Value:
        return self.look_up([1, -1], bits)

    def even_signs(self, sevens: Value) -> Value:
        """Eight signs from seven bits: the last makes the number of minus signs even."""
        table = [[1 - 2 * ((code | code.bit_count() << 7) >> i & 1) for i in range(8)] for code in range(128)]
        return self.look_up(np.array(table), sevens)


def _codebook(name: str) -> Array:
    """One of the tables of vectors that the specification lists. The onnx package carries them, packed."""
    try:
        from onnx.reference.ops._gguf_codebooks import CODEBOOKS
    except ImportError:
        raise NotNative("the installed onnx package lacks the codebooks of this format") from None
    width, values, bits, text = CODEBOOKS[name]
    stream = np.unpackbits(np.frombuffer(bytes.fromhex(text), U8), bitorder="little").reshape(-1, width, bits)
    return np.asarray(np.array(values)[stream @ (1 << np.arange(bits))])


def _five_bits(x: _Blocks, start: int) -> Value:
    return x.topped(x.codes(start + 4, 16, 4, 16), 4, x.codes(start, 4, 1))


def _q2_k(x: _Blocks) -> Value:
    scaled = x.times(x.half(80), x.bits(x.octets(0, 16), 4), x.codes(16, 64, 2, 32))
    return x.combined("sub", scaled, x.times(x.half(82), x.bits(x.octets(0, 16), 4, 4)))


def _q3_k(x: _Blocks) -> Value:
    scales = x.topped(x.codes(96, 8, 4, 8), 4, x.codes(104, 4, 2, 4))
    codes = x.topped(x.codes(32, 64, 2, 32), 2, x.codes(0, 32, 1, 32))
    return x.times(x.half(108), x.plus(scales, -32), x.plus(codes, -4))


def _with_minimums(x: _Blocks, codes: Value) -> Value:
    """Q4_K and Q5_K. Of their eight 6-bit scales, and minimums, four lend their bytes' top bits to the other four."""

    def six_bits(start: int, nibble: int) -> Value:
        first = x.octets(start, 4)
        return x.b.concat([x.bits(first, 6), x.topped(x.bits(x.octets(12, 4), 4, nibble), 4, x.bits(first, 2, 6))], 1)

    return x.combined("sub", x.times(x.half(0), six_bits(4, 0), codes), x.times(x.half(2), six_bits(8, 4)))


def _q6_k(x: _Blocks) -> Value:
    codes = x.topped(x.codes(0, 128, 4, 64), 4, x.codes(128, 64, 2, 32))
    return x.times(x.half(208), x.signed(192, 16), x.plus(codes, -32))


def _iq4_xs(x: _Blocks) -> Value:
    scales = x.topped(x.codes(4, 4, 4), 4, x.codes(2, 2, 2))
    return x.times(x.half(0), x.plus(scales, -32), x.look_up(_NONLINEAR, x.codes(8, 128, 4, 16)))


def _vectors(x: _Blocks, name: str, codes: Value, scales: Value, unit: float, signs: Value) -> Value:
    """IQ2 and IQ3: signed vectors from a codebook, with odd multiples of `unit` as scales."""
    return x.times(x.half(0), x.b.mul(x.plus(scales, 0.5), 2 * unit), x.look_up(_codebook(name), codes), signs)


def _iq2_xxs(x: _Blocks) -> Value:
    words = x.words(2, 16, 4)
    codes, rest = (x.b.slice(words, 1, start, 8, 2) for start in (0, 1))
    signs = x.even_signs(x.bits(rest, 7, 0, 4))
    return _vectors(x, "iq2xxs_grid", x.bits(codes, 8, 0, 4), x.bits(rest, 4, 28), 0.125, signs)


def _iq2_xs(x: _Blocks) -> Value:
    words = x.words(2, 32)
    return _vectors(x, "iq2xs_grid", x.bits(words, 9), x.codes(66, 8, 4), 0.125, x.even_signs(x.bits(words, 7, 9)))


def _iq2_s(x: _Blocks) -> Value:
    codes = x.topped(x.octets(2, 32), 8, x.codes(66, 8, 2))
    return _vectors(x, "iq2s_grid", codes, x.codes(74, 8, 4), 0.125, x.signs(x.codes(34, 32, 1)))


def _iq3_xxs(x: _Blocks) -> Value:
    rest = x.words(66, 8, 4)
    return _vectors(x, "iq3xxs_grid", x.octets(2, 64), x.bits(rest, 4, 28), 0.25, x.even_signs(x.bits(rest, 7, 0, 4)))


def _iq3_s(x: _Blocks) -> Value:
    codes = x.topped(x.octets(2, 64), 8, x.codes(66, 8, 1))
    return _vectors(x, "iq3s_grid", codes, x.codes(106, 4, 4), 1, x.signs(x.codes(74, 32, 1)))


def _shifted_vectors(x: _Blocks, scale: Value, scales: Value, codes: Value, lowered: Value) -> Value:
    """IQ1: ternary vectors, each moved up or down by an eighth."""
    vectors = x.combined("add", x.look_up(_codebook("iq1s_grid"), codes), x.look_up([0.125, -0.125], lowered))
    return x.times(scale, x.plus(x.b.mul(scales, 2), 1), vectors)


def _iq1_s(x: _Blocks) -> Value:
    words = x.words(34, 8)
    codes = x.topped(x.octets(2, 32), 8, x.bits(words, 3, 0, 4))
    return _shifted_vectors(x, x.half(0), x.bits(words, 3, 12), codes, x.bits(words, 1, 15))


def _iq1_m(x: _Blocks) -> Value:
    words, nibbles = x.words(48, 4), x.codes(32, 16, 4)
    scale = x.as_half(x.joined(x.bits(words, 4, 12), 4, 4))
    codes = x.topped(x.octets(0, 32), 8, x.bits(nibbles, 3))
    return _shifted_vectors(x, scale, x.bits(words, 3, 0, 4), codes, x.bits(nibbles, 1, 3))


def _tq1_0(x: _Blocks) -> Value:
    """A byte is a fraction in base 3. Multiplying by a power of 3 brings a digit to its top."""
    runs = (0, 32, 5), (32, 16, 5), (48, 4, 4)
    tops = [x.b.mul(x.octets(start, count), 3**digit) for start, count, digits in runs for digit in range(digits)]
    return x.times(x.half(52), x.plus(x.bits(x.b.mul(x.bits(x.b.concat(tops, 1), 8), 3), 2, 8), -1))


def _fp4(x: _Blocks, halved_scales: Sequence[float], groups: int) -> Value:
    count = dims.static(x.data.shape[1]) - groups
    codes = x.codes(groups, count, 4, count // groups)
    return x.times(x.look_up(halved_scales, x.octets(0, groups)), x.look_up(_DOUBLED_FP4, codes))


# The elements and the bytes of a block, and its decoder.
FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Value]]] = {
    "q1_0": (128, 18, lambda x: x.times(x.half(0), x.look_up([-1, 1], x.codes(2, 16, 1)))),
    "q2_0": (64, 18, lambda x: x.times(x.half(0), x.plus(x.codes(2, 16, 2), -1))),
    "q4_0": (32, 18, lambda x: x.times(x.half(0), x.plus(x.codes(2, 16, 4, 16), -8))),
    "q4_1": (32, 20, lambda x: x.combined("add", x.times(x.half(0), x.codes(4, 16, 4, 16)), x.half(2))),
    "q5_0": (32, 22, lambda x: x.times(x.half(0), x.plus(_five_bits(x, 2), -16))),
    "q5_1": (32, 24, lambda x: x.combined("add", x.times(x.half(0), _five_bits(x, 4)), x.half(2))),
    "q8_0": (32, 34, lambda x: x.times(x.half(0), x.signed(2, 32))),
    "q8_1": (32, 36, lambda x: x.times(x.half(0), x.signed(4, 32))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda x: _with_minimums(x, x.codes(16, 128, 4, 32))),
    "q5_k": (256, 176, lambda x: _with_minimums(x, x.topped(x.codes(48, 128, 4, 32), 4, x.codes(16, 32, 1, 32)))),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda x: x.times(x.b.bitcast(x.words(0, 1, 4), F32), x.signed(4, 256))),
    "iq1_s": (256, 50, _iq1_s),
    "iq1_m": (256, 56, _iq1_m),
    "iq2_xxs": (256, 66, _iq2_xxs),
    "iq2_xs": (256, 74, _iq2_xs),
    "iq2_s": (256, 82, _iq2_s),
    "iq3_xxs": (256, 98, _iq3_xxs),
    "iq3_s": (256, 110, _iq3_s),
    "iq4_nl": (32, 18, lambda x: x.times(x.half(0), x.look_up(_NONLINEAR, x.codes(2, 16, 4, 16)))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda x: x.times(x.half(64), x.plus(x.codes(0, 64, 2, 32), -1))),
    "mxfp4": (32, 17, lambda x: _fp4(x, [2.0 ** (code - 128) for code in range(256)], 1)),
    "nvfp4": (64, 36, lambda x: _fp4(x, _HALVED_E4M3, 4)),
}


def decode_blocks(b: Context, name: str, blocks: Value) -> Value:
    """Bytes `[blocks, size]` in one of the `FORMATS`, as float32 `[blocks, elements]`."""
    return FORMATS[name][2](_Blocks(b, blocks))


@converts("DequantizePacked")
def dequantize_packed(b: Context, x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Value:
    b.choice("format", format, *(f"gguf:{name}" for name in FORMATS))
    elements, size, _ = FORMATS[name := format.removeprefix("gguf:")]
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise ShapeError(f"shape must be lengths of which the last is a multiple of {elements}, but is {list(shape)}")
    if x.dtype != U8 or not is_float(dtype := b.dtype(output_dtype)):
        raise ShapeError(f"uint8 must become floats, but {x.dtype.name} is to become {b.dtype(output_dtype).name}")
    count = math.prod(shape) // elements
    blocks = b.reshape(shaped(b, "the input", x, [count * size]), (count, size))
    return b.cast(b.reshape(decode_blocks(b, name, blocks), shape), dtype)
