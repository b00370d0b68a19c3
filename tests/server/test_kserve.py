import json

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import gearline
from tests.support import parse
from tests.text import models

ARRAYS = {
    "bool": np.array([[True, False]]),
    "int8": np.int8([[-128, 127]]),
    "uint64": np.uint64([[2**64 - 1, 1]]),
    "int64": np.int64([[-(2**63), 2**53 + 1]]),
    "float16": np.float16([[0.1, 65504]]),
    "float": np.float32([[0.1, -np.inf], [np.nan, 1e-40]]),
    "double": np.float64([[0.1, 1e300]]),
    "string": np.array([["fünf", "a\0b"], ["", "c"]], object),
}


@pytest.fixture(scope="module")
def client(serve, text_models):
    inputs = ", ".join(f"{kind}[{kind}_rows, 2] x_{kind}" for kind in ARRAYS)
    nodes = " ".join(f"y_{kind} = Identity(x_{kind})" for kind in ARRAYS)
    counter = parse("g (float[1] x, float[1] total) => (float[1] sum) { sum = Add(x, total) }")
    zipped = 'g (float[n, 2] x) => (y) { y = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b"]>(x) }'
    with gearline.Session() as session:
        session.add("counter", counter, state={"total": "sum"})
        graphs = {
            "echo": parse(f"g ({inputs}) => ({', '.join(f'y_{kind}' for kind in ARRAYS)}) {{ {nodes} }}"),
            "bytes": parse("g (uint8[n, 2] x) => (y) { y = Identity(x) }"),
            "brain": parse("g (bfloat16[n] x) => (y) { y = Neg(x) }"),
            "zipped": parse(zipped, ai_onnx_ml=3),
        }
        yield serve(text_models | graphs | {"counter": session})


@pytest.fixture
def sdk(client):
    with triton.InferenceServerClient(f"127.0.0.1:{client.port}") as opened:
        yield opened


def tensor(name, array, binary=True):
    made = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return made.set_data_from_numpy(array, binary_data=binary)


def test_health_and_metadata(sdk):
    assert (sdk.is_server_live(), sdk.is_server_ready(), sdk.is_model_ready("some/embedder", "1")) == (True,) * 3
    assert (sdk.is_model_ready("absent"), sdk.is_model_ready("bytes", "2")) == (False, False)
    assert sdk.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = sdk.get_model_metadata("bytes")
    assert (metadata["name"], metadata["inputs"]) == ("bytes", [{"name": "x", "datatype": "UINT8", "shape": [-1, 2]}])
    with pytest.raises(InferenceServerException, match="no model 'absent'"):
        sdk.get_model_metadata("absent")


@pytest.mark.parametrize(("sent", "returned"), [(True, None), (True, False), (False, True), (False, False)])
def test_every_type_comes_back_unchanged(sdk, sent, returned):
    inputs = [tensor(f"x_{kind}", array, sent) for kind, array in ARRAYS.items()]
    outputs = None if returned is None else [triton.InferRequestedOutput(f"y_{kind}", returned) for kind in ARRAYS]
    result = sdk.infer("echo", inputs, outputs=outputs, request_id="7", request_compression_algorithm="gzip")
    assert result.get_response()["id"] == "7"
    for kind, array in ARRAYS.items():
        got = result.as_numpy(f"y_{kind}")
        if kind == "string" and returned is not False:
            got = np.frompyfunc(bytes.decode, 1, 1)(got)
        np.testing.assert_array_equal(got, array, strict=True)


def test_text_models_take_strings(sdk, text_models):
    texts = models.texts(3, longest=9)
    result = sdk.infer("some/embedder", [tensor("text", np.array(texts, object))])
    np.testing.assert_array_equal(result.as_numpy("embedding"), text_models["some/embedder"].embed(texts))
    pairs = [tensor("query", np.array(["w1"], object)), tensor("documents", np.array(texts, object))]
    np.testing.assert_array_equal(
        sdk.infer("reranker", pairs).as_numpy("score"), text_models["reranker"].score("w1", texts)
    )


def test_maps_come_as_json_texts(sdk):
    (text,) = sdk.infer("zipped", [tensor("x", np.float32([[0.25, 0.75]]))]).as_numpy("y")
    assert json.loads(text) == {"a": 0.25, "b": 0.75}


def test_bfloat16_and_empty_tensors(client):
    for data in [1.5, -2], []:
        request = {"inputs": [{"name": "x", "datatype": "BF16", "shape": [len(data)], "data": data}]}
        (output,) = client.ask("/v2/models/brain/infer", request).body["outputs"]
        assert output == {"name": "y", "datatype": "BF16", "shape": [len(data)], "data": [-x for x in data]}


def test_a_model_with_variables_is_refused(sdk):
    assert not sdk.is_model_ready("counter")
    with pytest.raises(InferenceServerException, match="it has variables"):
        sdk.infer("counter", [tensor("x", np.float32([1]))])


def binary(size):
    return {"data": None, "parameters": {"binary_data_size": size}}


@pytest.mark.parametrize(
    ("change", "tail", "message"),
    [
        ({"name": "z"}, b"", "no input 'z'"),
        ({"datatype": "FP32"}, b"", "datatype UINT8"),
        ({"shape": [1, -2]}, b"", "not negative"),
        ({"shape": [2, 1]}, b"", "axis 1 has length 1"),
        ({"shape": [2**40, 2]}, b"", "but 2 elements"),
        ({"shape": [0, 2**62, 2**62], "data": []}, b"", "too large"),
        ({"shape": [2, 2], "data": [[1], [2, 3, 4]]}, b"", "nested as its shape"),
        ({"data": [1, 256]}, b"", "cannot hold"),
        ({"data": [1, 2.5]}, b"", "not UINT8"),
        ({"data": [1, "2"]}, b"", "not UINT8"),
        ({"data": None}, b"", "`inputs[0].data` is missing"),
        ({"parameters": {"shared_memory_region": "a"}}, b"", "not supported"),
        (binary(3), b"123", "takes 2 bytes"),
        (binary(2), b"1", "within the 1 bytes"),
        (binary(-1), b"123", "within the 3 bytes"),
        (binary(2), b"123", "belong to no input"),
    ],
)
def test_bad_tensors(client, change, tail, message):
    head = json.dumps({"inputs": [{"name": "x", "datatype": "UINT8", "shape": [1, 2], "data": [1, 2]} | change]})
    path = "/v2/models/bytes/infer"
    status, answer, _ = client.ask(path, head.encode() + tail, inference_header_content_length=len(head))
    assert status == 400
    assert message in answer["error"]


@pytest.mark.parametrize("tail", [b"\1\0\0", b"\2\0\0\0a", b"\1\0\0\0\xff", b"\1\0\0\0ab"])
def test_damaged_strings(client, tail):
    head = json.dumps({"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1]} | binary(len(tail))]})
    path = "/v2/models/some/embedder/infer"
    answer = client.ask(path, head.encode() + tail, inference_header_content_length=len(head)).body
    assert "1 texts in UTF-8" in answer["error"]


def test_other_mistakes(client):
    path = "/v2/models/bytes/infer"
    assert "is missing" in client.ask(path, {"inputs": []}).body["error"]
    assert "no output" in client.ask(path, {"inputs": [], "outputs": [{"name": "z"}]}).body["error"]
    assert client.ask(path, {"inputs": []}, inference_header_content_length="999").status == 400
    assert (client.ask(path).status, client.ask("/v2/repository/models/x/load", {}).status) == (405, 404)
