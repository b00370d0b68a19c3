import functools

import numpy as np
import pytest

import gearline
from tests.onnx_io.converters import neural
from tests.onnx_io.converters.neural import codes, floats, ints
from tests.support import check, one_node, run

agrees = functools.partial(neural.agrees, domain="com.microsoft")

IDS = codes(3, 9) % 5
SEGMENTS = np.cumsum(codes(3, 9) % 7 < 2, 1).astype(np.int32) % 2 + 3
SIZES = {"max_ngram_size": 4, "n_head_per_ngram": 2, "pad_id": 9}


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64, np.float32, np.float64])
def test_murmur_hash(dtype):
    x = (floats(3, 7, scale=1e6).astype(np.int64) * 99991).astype(dtype)
    agrees("MurmurHash3", x)
    agrees("MurmurHash3", x, seed=2**32 - 5, positive=0)


def tables(dtype):
    multipliers = np.random.default_rng(0).integers(1, np.iinfo(dtype).max, 5, dtype)
    return multipliers, ints(101, 103, 107, 109, 113, 127, dtype=dtype)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("given", ["", "past offsets", "eos", "past eos reset", "segments", "past eos segments reset"])
def test_ngram_hash_mapping(dtype, given):
    optional = {"past": codes(3, 3) % 5, "offsets": np.arange(6) * 200, "eos": np.array(2)}
    inputs = [x.astype(dtype) if name in given else None for name, x in optional.items()]
    inputs.append(SEGMENTS if "segments" in given else None)
    ids, reset = IDS.astype(dtype), int("reset" in given)
    agrees("NGramHashMapping", ids, *tables(dtype), *inputs, outputs=2, reset_on_eos=reset, **SIZES)


@pytest.mark.parametrize("given", ["", "past eos reset offsets", "segments", "past eos segments earlier"])
def test_varlen_ngram_hash_mapping(given):
    optional = {
        "past": codes(3, 3, dtype=np.int64) % 5,
        "offsets": np.arange(6) * 200,
        "eos": np.array(2),
        "segments": SEGMENTS.ravel(),
        "earlier": np.int32([[3, 3, 3], [3, 4, 3], [4, 4, 4]]),
    }
    inputs = [IDS.astype(np.int64).ravel(), *tables(np.int64), np.int32([0, 12, 13, 27])]
    inputs += [x if name in given else None for name, x in optional.items()]
    node = {"domain": "com.microsoft", "symbolic": True, "reset_on_eos": int("reset" in given), **SIZES}
    model, feeds = one_node(
        "VarlenNGramHashMapping", *inputs, np.int32([5, 2, -1]), outputs=4, state_update_capacity=3, **node
    )
    if "segments" not in given:
        model.graph.node[0].output[2] = ""
        del model.graph.output[2]
    check(model, feeds)


def test_a_vocabulary_must_not_be_empty():
    multipliers, sizes = tables(np.int64)
    sizes[0] *= -1
    with pytest.raises(gearline.InvalidInput, match="size -101 is not positive"):
        run(*one_node("NGramHashMapping", IDS.astype(np.int64), multipliers, sizes, domain="com.microsoft", **SIZES))
