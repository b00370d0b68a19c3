import pytest

import gearline
from tests.cpu.kernels.comparing import assert_same_bits, compare, floats
from tests.support import run, with_weights

BLOCKS = """g (float[n, 8, 75, 61] x) => (y, {more}) {{
    skip = Conv(x, s)  a = Conv <pads = [1, 1, 1, 1]> (x, first)  r = Relu(a)
    c = Conv(r, u, bias)  sum = Add(c, skip)  wide = LeakyRelu(sum)
    early = GlobalMaxPool(wide)
    narrow = Conv(wide, w)  gate = Sigmoid(narrow)  clipped = Mul(gate, narrow)  gated = Mul(clipped, r)
    last = Conv(gated, v)  total = Add(last, wide)  y = Mul(total, early) }}"""


@pytest.mark.parametrize("more", ["", "wide", "narrow", "gate", "clipped", "skip"])
def test_a_pair_has_the_bits_of_two_kernels_whatever_else_reads_its_results(more):
    sizes = {"s": (192, 8, 1, 1), "first": (192, 8, 3, 3), "u": (192, 192, 1, 1), "bias": (192,)}
    sizes |= {"w": (192, 192, 1, 1), "v": (192, 192, 1, 1)}
    text = BLOCKS.format(more=more).replace(", )", ")")
    model, feeds = (
        with_weights(text, **{name: floats(*x) / 8 for name, x in sizes.items()}),
        {"x": floats(2, 8, 75, 61)},
    )
    compare(model, feeds, {"x": floats(0, 8, 75, 61)}, kinds={"pointwise_pair"})
    for got, want in zip(run(model, feeds), run(model, feeds, disable=["pointwise_pairs"]), strict=True):
        assert_same_bits(got, want)


def test_the_wide_result_takes_the_place_of_the_residual():
    text = """g (float[1, 64, 64, 64] x) => (y) {
        skip = Conv(x, s)  r = Relu(x)  c = Conv(r, u)  sum = Add(c, skip)  wide = Relu(sum)  narrow = Conv(wide, w)
        a = GlobalMaxPool(narrow)  b = GlobalMaxPool(wide)  y = Concat <axis = 1> (a, b) }"""
    model = with_weights(text, s=floats(256, 64, 1, 1), u=floats(256, 64, 1, 1), w=floats(64, 256, 1, 1))
    compare(model, {"x": floats(1, 64, 64, 64)}, kinds={"pointwise_pair"})
    assert gearline.compile(model).info.arena_bytes() < 2 * 256 * 64 * 64 * 4
