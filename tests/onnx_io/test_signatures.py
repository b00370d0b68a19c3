import numpy as np
import onnx
import pytest

import gearline
from gearline.onnx_io import custom, registry
from gearline.onnx_io.host_operators import OPERATORS
from gearline.onnx_io.signatures import check_supported
from tests.support import assert_same, imported, parse


def test_all_that_is_not_supported_is_named_at_once():
    text = """g (float[2, 2] x) => (y) {
        [first] a = com.microsoft.CDist<metric = "cosine", weighted = 1>(x, x)
        [second] b = com.microsoft.Inverse(a, x)
        [third] c = com.microsoft.Unknown(b)
        [fine] d = com.microsoft.Inverse<__note = 1>(c)
        [fourth] y = com.microsoft.FusedGemm<activation = "Mish">(d, x) }"""
    with pytest.raises(gearline.Unsupported) as caught:
        gearline.compile(parse(text, com_microsoft=1))
    first, second, third, fourth = str(caught.value).splitlines()[1:]
    assert "metric='cosine' (only 'sqeuclidean', 'euclidean') and the attribute 'weighted' are not supported" in first
    assert "('second'): input 1 ('x') is not supported" in second
    assert "('third'): no engine has this operator" in third
    assert "('fourth'): activation='Mish'" in fourth


@pytest.mark.parametrize("key", sorted(key for key in {*registry.CONVERTERS, *OPERATORS} if key[0] == "com.microsoft"))
def test_no_operator_takes_an_unknown_attribute(key):
    with pytest.raises(gearline.Unsupported, match="the attribute 'unheard_of' is not supported"):
        check_supported(onnx.helper.make_node(key[1], [], [], domain=key[0], unheard_of=1))


def test_an_input_between_others_may_be_unsupported():
    node = onnx.helper.make_node("QMoE", [*"abcdefgh", "fc3", "", "", "zeros"], ["y"], domain="com.microsoft")
    with pytest.raises(gearline.Unsupported, match=r"^input 8 \('fc3'\) is not supported"):
        check_supported(node)


@pytest.mark.parametrize(
    ("operator", "advice"),
    [
        ("com.microsoft.nchwc.ReorderInput", "Use the original .onnx file"),
        ("com.microsoft.BeamSearch", "decoder's own"),
    ],
)
def test_an_operator_that_is_left_out_says_which_file_to_use(operator, advice):
    model = parse(f"g (float[2] x) => (y) {{ y = {operator}(x) }}", com_microsoft=1, com_microsoft_nchwc=1)
    with pytest.raises(gearline.Unsupported, match=advice):
        imported(model)


def test_an_ort_file_says_which_file_to_use(tmp_path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 4
    onnxruntime.InferenceSession(parse("g (float[2] x) => (y) { y = Relu(x) }").SerializeToString(), options)
    with pytest.raises(gearline.InvalidModel, match=r"\.ort format\. Use the \.onnx file"):
        gearline.compile(tmp_path / "model.ort")


@pytest.mark.parametrize("op_type", ["Inverse", "Sampling"])
def test_a_registered_operator_replaces_one_of_onnx_runtime(op_type, monkeypatch):
    key = "com.microsoft", op_type
    monkeypatch.setattr(custom, "_registered", {})
    monkeypatch.setattr("gearline.plugins.replaced", set())
    for table in (registry.CONVERTERS, custom.HOST_OPERATORS):  # to be put back afterwards
        monkeypatch.setitem(table, key, table.get(key))
    gearline.register_op(op_type, domain=key[0], shapes=lambda x: (x.dtype, x.shape), function=np.negative)
    assert_same(gearline.op(op_type, np.float32([1, 2]), domain=key[0]), np.float32([-1, -2]))
