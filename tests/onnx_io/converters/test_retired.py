import numpy as np
import pytest

from tests.onnx_io.converters.neural import agrees, floats, ints, refused

IMAGE = floats(2, 3, 5, 6)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Affine", {}),
        ("Affine", {"alpha": 2.0, "beta": -1.0}),
        ("Scale", {"scale": -0.5}),
        ("ScaledTanh", {"alpha": 2.0, "beta": 0.5}),
        ("ParametricSoftplus", {"alpha": 2.0, "beta": 60.0}),
        ("ImageScaler", {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("Crop", {"border": [1, 2, 3, 0]}),
        ("Crop", {"border": [2, 1, 0, 0], "scale": [2, 3]}),
        ("ThresholdedRelu", {"alpha": 0.3}),
        ("MeanVarianceNormalization", {}),
        ("MeanVarianceNormalization", {"across_channels": 1}),
        ("MeanVarianceNormalization", {"normalize_variance": 0}),
        ("MemcpyFromHost", {}),
        ("MemcpyToHost", {}),
    ],
)
def test_operators_of_old_files(op_type, attributes):
    agrees(op_type, IMAGE, opset=8, **attributes)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_dynamic_slice(dtype):
    starts, ends = ints(1, -3, dtype=dtype), ints(100, -1, dtype=dtype)
    agrees("DynamicSlice", IMAGE, starts, ends, opset=9, symbolic=False)
    agrees("DynamicSlice", IMAGE, starts, ends, ints(3, 2, dtype=dtype), opset=9, constants=[1, 2, 3])


def test_layer_normalization_before_its_opset():
    agrees("LayerNormalization", IMAGE, floats(5, 6), floats(5, 6) + 1, opset=12, axis=2, epsilon=0.1, outputs=3)
    agrees("LayerNormalization", IMAGE, floats(6), opset=16)


def test_bad_nodes():
    refused("the crop ends at 6, but the image at 5", "Crop", IMAGE, opset=8, border=[0, 2, 0, 0], scale=[4, 1])
    refused("must be equal, but are 3 and 2", "ImageScaler", IMAGE, opset=8, bias=[1.0, 2.0])
