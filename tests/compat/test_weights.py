import numpy as np
import onnx
import onnxruntime
import pytest

from gearline import compat
from gearline.compat import exceptions
from tests.support import assert_same, with_weights

W = np.arange(400, dtype=np.float32)
FEEDS = {"x": np.ones(400, np.float32)}
both = pytest.mark.parametrize("api", [compat, onnxruntime], ids=["gearline", "onnxruntime"])


@pytest.fixture
def path(tmp_path):
    model = with_weights("g (float[400] x) => (float[400] y) { y = Add(x, w) }", w=W)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    return tmp_path / "model.onnx"


@both
def test_bytes_find_their_data_in_a_folder(api, path):
    options = api.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    assert_same(api.InferenceSession(path.read_bytes(), options).run(None, FEEDS), [W + 1])


@both
def test_bytes_find_their_data_in_memory(api, path):
    options, data = api.SessionOptions(), (2 * W).tobytes()
    options.add_external_initializers_from_files_in_memory(["weights.bin"], [data], [len(data)])
    assert_same(api.InferenceSession(path.read_bytes(), options).run(None, FEEDS), [2 * W + 1])


@both
def test_initializers_are_replaced(api, path):
    options, value = api.SessionOptions(), api.OrtValue.ortvalue_from_numpy(negated := -W)
    options.add_external_initializers(["w"], [value])
    assert_same(api.InferenceSession(path.read_bytes(), options).run(None, FEEDS), [negated + 1])


def test_a_replacement_must_fit(path):
    options = compat.SessionOptions()
    options.add_initializer("w", compat.OrtValue.ortvalue_from_numpy(W[:3]))
    with pytest.raises(exceptions.InvalidArgument, match=r"'w' is float\[400\]"):
        compat.InferenceSession(path, options)


def test_the_optimised_file_is_a_whole_model(path):
    options = compat.SessionOptions()
    options.optimized_model_filepath = str(copy := path.with_name("copy.onnx"))
    compat.InferenceSession(path, options)
    assert_same(onnxruntime.InferenceSession(copy.read_bytes()).run(None, FEEDS), [W + 1])
