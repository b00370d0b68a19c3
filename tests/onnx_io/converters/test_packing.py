import numpy as np
import onnx.defs
import pytest
from onnx.reference import ReferenceEvaluator

from gearline.onnx_io.converters.gguf import FORMATS
from tests.onnx_io.converters.neural import agrees, codes, refused
from tests.support import assert_same, interpreted, one_node, run

pytestmark = pytest.mark.skipif(not onnx.defs.has("Pack"), reason="this release of onnx lacks the operators")


def reference(model, feeds):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


@pytest.mark.parametrize(
    ("coding", "radix", "storage"),
    [({"bits": 4}, 16, 2), ({"bits": 5}, 32, 12), ({"radix": 3, "group_size": 39}, 3, 2)],
)
def test_packing_and_back(coding, radix, storage):
    x, node = codes(43, 2) % radix, {"axis": 0, "opset": 29, **coding}
    (words,) = reference(*one_node("Pack", x, output_type=storage, **node))
    agrees("Pack", x, output_type=storage, expected=[words], **node)
    agrees("Unpack", words, np.int64(43), expected=[x], **node)


@pytest.mark.parametrize("name", FORMATS)
def test_block_formats(name):
    elements, size, _ = FORMATS[name]
    model, feeds = one_node("DequantizePacked", codes(40 * size), format=f"gguf:{name}", shape=[40, elements], opset=29)
    expected = reference(model, feeds)
    assert_same(interpreted(model, feeds), expected, rtol=0, atol=0)
    if name in ("q4_0", "q5_k", "iq2_xs"):  # between them they use every step, and compiling all is slow
        assert_same(run(model, feeds), expected)


def test_bad_packings():
    refused("either bits", "Pack", codes(4), bits=2, radix=3, opset=29)
    refused("number of words", "Unpack", codes(4), np.int64(3), constants=[1], bits=4, opset=29)
    refused("a length of the input", "DequantizePacked", codes(17), format="gguf:q4_0", shape=[32], opset=29)
