import functools

import numpy as np
import pytest

import gearline
from tests.onnx_io.converters import neural
from tests.onnx_io.converters.neural import codes, floats, ints
from tests.support import assert_same, check, one_node, onnxruntime_outputs, run

agrees = functools.partial(neural.agrees, domain="com.microsoft")

COS, SIN = np.cos(floats(24, 8)), np.sin(floats(24, 8))
HEADS = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3, "constants": [7, 8]}


def grouped(batch, new, past, lengths, *, packed=False, keys=None):
    q, k, cache = floats(batch, new, 64), floats(batch, new, 32)[:, :keys], floats(batch, 2, past, 16)
    qkv = (np.concatenate([q, k, -k], 2), None, None) if packed else (q, k, -k)
    return [*qkv, cache, cache + 1, np.int32(lengths) - 1, np.int32(max(lengths)), COS, SIN]


def node(inputs, **attributes):
    return one_node("GroupQueryAttention", *inputs, **{"domain": "com.microsoft", **HEADS, **attributes})


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (grouped(2, 4, 0, [4, 4], packed=True), {"local_window_size": 2, "softcap": 2.0}),
        (grouped(2, 1, 5, [6, 3]), {"rotary_interleaved": 1}),
        (grouped(1, 3, 4, [7]), {"smooth_softmax": 1}),
        (grouped(2, 5, 0, [5, 2]), {"local_window_size": 2}),
        (grouped(1, 2, 0, [2]), {"local_window_size": 0}),
        (grouped(2, 4, 0, [4, 3]), {"causal": 0, "scale": 0.1}),
        ([*grouped(2, 3, 0, [3, 3]), ints([5, 1, 2], [0, 7, 3])], {}),
        ([*grouped(2, 1, 9, [6, 3]), ints([5], [11]), floats(1, 4, 1, 6), floats(4)], {}),
        ([*grouped(1, 3, 4, [7]), None, floats(1, 1, 3, 7)], {"qk_output": 1, "outputs": 4, "local_window_size": 3}),
        (grouped(1, 3, 4, [7]), {"qk_output": 2, "outputs": 4, "softcap": 1.0}),
        (grouped(2, 1, 6, [6, 4], keys=0), {}),
        (grouped(2, 3, 3, [3, 3], keys=0), {"local_window_size": 2}),
    ],
    ids=lambda _: "",
)
def test_forms(inputs, attributes):
    agrees("GroupQueryAttention", *inputs, **HEADS | attributes)


def test_chunks_that_are_padded():
    counts, lengths = [3, 1, 0], [7, 24, 2]
    inputs = [*grouped(3, 3, 28, lengths), *[None] * 7, np.int32(counts)]
    inputs[7:9] = np.tile(COS, (2, 1)), np.tile(SIN, (2, 1))
    model, feeds = node(inputs, symbolic=True)
    for got, want, rows in zip(
        run(model, feeds), onnxruntime_outputs(model, feeds), (counts, lengths, lengths), strict=True
    ):
        for i, count in enumerate(rows):
            assert_same(got[i, ..., :count, :], want[i, ..., :count, :], atol=1e-5)


@pytest.mark.parametrize("room", [3, 5])
@pytest.mark.parametrize("biased", [False, True])
def test_a_sliding_cache(room, biased):
    """Rows beyond those in use are unspecified."""
    compiled = None
    for new, lengths in [(2, [2]), (9, [9, 9]), (1, [4, 5, 6, 7, 8, 9]), (4, [7]), (8, [21])]:
        inputs = [*grouped(len(lengths), new, room, lengths), None, floats(1, 4, new, max(lengths)) if biased else None]
        model, feeds = node(inputs, symbolic=True, sliding_window_cache=1, local_window_size=3)
        compiled = compiled or gearline.compile(model, engines=["native"], threads=1)
        (y, *got), (expected, *want) = compiled.run(feeds).values(), onnxruntime_outputs(model, feeds)
        for i, length in enumerate(lengths):
            assert_same(y[i, :length], expected[i, :length], atol=1e-5)
            used = length - (room - 2) * max(-((room - length) // (room - 2)), 0)
            assert_same([x[i, :, :used] for x in got], [x[i, :, :used] for x in want], atol=1e-5)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("kind", "shape"), [("PER_TENSOR", (1,)), ("PER_CHANNEL", (1, 2, 1, 16))])
@pytest.mark.parametrize(("new", "past", "lengths"), [(3, 0, [3, 2]), (1, 7, [6, 3])])
def test_a_quantised_cache(bits, kind, shape, new, past, lengths):
    scale = (1 + abs(floats(*shape))) / 2 ** (bits - 1)
    inputs = [*grouped(2, new, past, lengths), None, None, None, scale, 2 * scale]
    cache = codes(2, 2, past, 2 * bits, dtype=np.int8 if bits == 8 else np.uint8)
    inputs[3:5] = cache, cache[::-1]
    agrees("GroupQueryAttention", *inputs, **HEADS, k_quant_type=kind, v_quant_type=kind, kv_cache_bit_width=bits)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([*grouped(1, 1, 3, [4])[:5], np.int32([9]), np.int32(4), COS, SIN], "9 is out of range"),
        (grouped(2, 1, 5, [6, 0]), "-1 is negative"),
        (grouped(1, 1, 3, [6]), "the past must have 5 rows, but has 3"),
        (grouped(1, 3, 3, [6], keys=2), "as many new keys as queries, or none"),
        ([*grouped(1, 2, 8, [6]), *[None] * 7, np.int32([3])], "query_seqlens has 3"),
    ],
)
def test_bad_lengths(inputs, message):
    with pytest.raises(gearline.InvalidInput, match=message):
        run(*node(inputs, symbolic=True))


def in_place(model, feeds):
    """The outputs of ONNX Runtime, which needs each cache to be one buffer with its next value."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model.SerializeToString())
    binding, values = (
        session.io_binding(),
        {n: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for n, x in feeds.items()},
    )
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize(
    ("new", "lengths", "packed", "attributes"),
    [(50, [50, 50], False, {"scale": 0.2}), (1, [60, 35], True, {"do_rotary": 1, "rotary_interleaved": 1})],
)
def test_sparse_attention(new, lengths, packed, attributes):
    offsets = np.int32([[0, 1, 3, 5, 8], [0, 1, 3, 6, 9]])
    columns = np.int32([[0, 0, 1, 1, 2, 1, 2, 3, 0], [0, 0, 1, 0, 1, 2, 0, 2, 3]])
    inputs = [*grouped(2, new, 64, lengths, packed=packed)[:5], offsets, columns, np.int32(max(lengths))]
    inputs += [np.int32(lengths), *([np.cos(floats(64, 8)), np.sin(floats(64, 8))] if packed else [])]
    sizes = {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16, "outputs": 3}
    model, feeds = one_node("SparseAttention", *inputs, domain="com.microsoft", symbolic=True, **sizes, **attributes)
    # ONNX Runtime is right only for a batch's longest sequence, so it gets each alone.
    alone = [
        feeds | {name: x[i : i + 1] for name, x in feeds.items() if int(name[1:]) in (0, 1, 2, 3, 4, 8)}
        for i in range(2)
    ]
    expected = [in_place(model, one | {"x7": np.array(one["x8"][0])}) for one in alone]
    check(model, feeds, [np.concatenate(parts) for parts in zip(*expected, strict=True)], atol=1e-5)
