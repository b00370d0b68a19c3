"""The stand-in answers as ONNX Runtime does. Tests that take `api` run on both."""

import queue
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state

from gearline import compat
from gearline.compat import exceptions

MODEL = """
<ir_version: 9, opset_import: ["": 18], producer_name: "maker", domain: "org.example", model_version: 7,
 doc_string: "About it", metadata_props: ["rate": "22050"]>
pair (float[batch, 3] x, int64[?] n, float[3] bias) => (float[batch, 3] sum, int64[?] negated)
<float[3] bias = {1, 2, 3}>
{
    sum = Add(x, bias)
    negated = Neg(n)
}
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)
FEEDS = {"x": X, "n": np.array([4, 5])}
SUM = [[1, 3, 5], [4, 6, 8]]


def serialised(text=MODEL):
    return onnx.parser.parse_model(text).SerializeToString()


@pytest.fixture(params=[compat, onnxruntime], ids=["gearline", "onnxruntime"])
def api(request):
    return request.param


@pytest.fixture
def errors(api):
    return exceptions if api is compat else onnxruntime_pybind11_state


@pytest.fixture
def session(api):
    return api.InferenceSession(serialised(), providers=["CPUExecutionProvider"])


def described(values):
    return [(value.name, value.type, value.shape) for value in values]


def test_describes_the_model(session):
    assert described(session.get_inputs()) == [("x", "tensor(float)", ["batch", 3]), ("n", "tensor(int64)", [None])]
    assert described(session.get_outputs()) == [
        ("sum", "tensor(float)", ["batch", 3]),
        ("negated", "tensor(int64)", [None]),
    ]
    assert described(session.get_overridable_initializers()) == [("bias", "tensor(float)", [3])]
    about = session.get_modelmeta()
    assert (about.producer_name, about.graph_name, about.domain) == ("maker", "pair", "org.example")
    assert (about.version, about.description, about.custom_metadata_map) == (7, "About it", {"rate": "22050"})
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_selects_and_orders_outputs(session):
    for everything in (None, []):
        assert [array.tolist() for array in session.run(everything, FEEDS)] == [SUM, [-4, -5]]
    assert [array.tolist() for array in session.run(["negated", "sum"], FEEDS)] == [[-4, -5], SUM]
    assert session.run(["sum"], FEEDS | {"bias": np.zeros(3, np.float32)})[0].tolist() == X.tolist()


def test_bad_runs_raise_the_same_classes(api, session, errors):
    for feeds in ({"x": X.astype(np.float64)}, {"x": X.T}, {"y": X}):
        with pytest.raises(errors.InvalidArgument):
            session.run(None, FEEDS | feeds)
    with pytest.raises(errors.InvalidArgument, match="total"):
        session.run(["total"], FEEDS)
    with pytest.raises(ValueError, match=r"Required inputs \(\['n'\]\)"):
        session.run(None, {"x": X})
    options = api.RunOptions()
    options.terminate = True
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, FEEDS, options)
    assert session.run(["sum"], FEEDS)[0].tolist() == SUM


def test_bad_sources_raise_the_same_classes(api, errors, tmp_path):
    with pytest.raises(errors.NoSuchFile):
        api.InferenceSession(tmp_path / "absent.onnx")
    (tmp_path / "text.onnx").write_text("This is no model.")
    with pytest.raises(errors.InvalidProtobuf):
        api.InferenceSession(str(tmp_path / "text.onnx"))
    with pytest.raises(TypeError):
        api.InferenceSession(3)


def test_free_dimensions_are_fixed_and_strangers_dropped(api, errors):
    model = onnx.parser.parse_model(MODEL)
    model.graph.input[1].type.tensor_type.shape.dim[0].denotation = "DATA_TIME"
    options = api.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 2)
    options.add_free_dimension_override_by_name("absent", 9)
    options.add_free_dimension_override_by_denotation("data_time", 2)
    session = api.InferenceSession(model.SerializeToString(), options)
    assert [value.shape for value in session.get_inputs()] == [[2, 3], [2]]
    with pytest.raises(errors.InvalidArgument):
        session.run(None, FEEDS | {"x": X[:1]})


def test_binding_reads_and_writes_the_callers_memory(api, session):
    x, total = X.copy(), np.zeros((2, 3), np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_input("n", api.OrtValue.ortvalue_from_numpy(FEEDS["n"]))
    binding.bind_output("negated")
    binding.bind_output("sum", "cpu", 0, np.float32, total.shape, total.ctypes.data)
    x += 10
    session.run_with_iobinding(binding)
    assert (total - 10).tolist() == SUM
    assert binding.copy_outputs_to_cpu()[0].tolist() == [-4, -5]
    assert [(value.shape(), value.data_type()) for value in binding.get_outputs()] == [
        ([2], "tensor(int64)"),
        ([2, 3], "tensor(float)"),
    ]


def test_runs_with_values(api, session):
    values = {name: api.OrtValue.ortvalue_from_numpy(array) for name, array in FEEDS.items()}
    assert session.run_with_ort_values(["sum"], values)[0].numpy().tolist() == SUM
    assert session.run(["sum"], values)[0].tolist() == SUM


def test_a_misspelt_option_is_an_error(api):
    with pytest.raises(AttributeError):
        api.SessionOptions().intra_op_threads = 1


def test_a_missing_provider_is_a_warning(api):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = api.InferenceSession(serialised(), providers=[("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_the_thread_count_is_used():
    options = compat.SessionOptions()
    options.intra_op_num_threads = 1
    assert compat.InferenceSession(serialised(), options).gearline_model.info.threads == 1


def test_what_would_change_results_is_refused():
    with pytest.raises(exceptions.NotImplemented, match=r"mine\.so"):
        compat.SessionOptions().register_custom_ops_library("mine.so")
    unknown = '<ir_version: 9, opset_import: ["": 18, "my": 1]> g (float[2] x) => (float[2] y) { y = my.Odd(x) }'
    with pytest.raises(exceptions.NotImplemented, match="Odd"):
        compat.InferenceSession(serialised(unknown))


def test_compiles_once_for_each_content(tmp_path, monkeypatch):
    monkeypatch.setenv("GEARLINE_CACHE_DIR", str(tmp_path))
    path = tmp_path / "model.onnx"

    def run_and_list_cache(text):
        path.write_bytes(serialised(text))
        total = compat.InferenceSession(path).run(["sum"], FEEDS)[0]
        return total[0, 0], {entry.name: entry.stat().st_ino for entry in (tmp_path / "models").glob("*.gear")}

    first, entries = run_and_list_cache(MODEL)
    assert (first, len(entries)) == (1, 1)
    assert run_and_list_cache(MODEL) == (1, entries)
    first, entries = run_and_list_cache(MODEL.replace("{1, 2, 3}", "{9, 2, 3}"))
    assert (first, len(entries)) == (9, 2)


@pytest.mark.parametrize("name", ["?", "None", "-1", "x[7]"])
def test_any_name_of_a_dim_is_kept(api, name):
    model = onnx.parser.parse_model(MODEL)
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_param = name
    session = api.InferenceSession(model.SerializeToString())
    assert [session.get_inputs()[0].shape, session.get_outputs()[0].shape] == [[name, 3], [name, 3]]


def test_a_value_is_an_array(api):
    array = X.copy()
    value = api.OrtValue.ortvalue_from_numpy(array)
    for read in (np.asarray, np.from_dlpack):
        assert read(value).tolist() == X.tolist()
        assert np.shares_memory(read(value), array)
    assert not np.shares_memory(np.array(value), array)
    value.update_inplace(api.OrtValue.ortvalue_from_numpy(X + 1))
    assert array.tolist() == (X + 1).tolist()


def test_terminate_stops_a_run_that_has_begun(api, errors):
    endless = """<ir_version: 9, opset_import: ["": 18]> g (int64 n, float[1] x) => (float[1] y) {
        y = Loop<body = b (int64 i, bool c, float[1] a) => (bool d, float[1] z) { d = Identity(c)  z = Neg(a) }>(n, , x)
    }"""
    session, options = api.InferenceSession(serialised(endless)), api.RunOptions()
    feeds = {"n": np.array(1 << 62), "x": np.ones(1, np.float32)}
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, feeds, options)
    options.terminate = False
    assert session.run(None, feeds | {"n": np.array(1)}, options)[0] == -1


def opened(api, graph, options=None):
    return api.InferenceSession(serialised(f'<ir_version: 9, opset_import: ["": 18]> g {graph}'), options)


def test_declared_shapes_fill_in_what_only_a_run_knows(api):
    session = opened(api, "(float[n, 1, 4] x) => (float[n, 4] y) { y = Squeeze(x) }")
    assert described(session.get_outputs()) == [("y", "tensor(float)", ["n", 4])]


def test_an_output_may_be_listed_twice(api):
    session = opened(api, "(float[3] x) => (float[3] y, float[3] y, float[3] z) { y = Neg(x)  z = Abs(x) }")
    for _ in range(3):
        assert [y.tolist() for y in session.run(None, {"x": X[1]})] == [[-3, -4, -5], [-3, -4, -5], [3, 4, 5]]


def test_a_feed_of_none_is_left_out(session):
    assert session.run(["sum"], FEEDS | {"bias": None})[0].tolist() == SUM


@pytest.mark.parametrize("body", ["y = Mul(x, x)", "a = Mul(x, x)  y = Squeeze(a)"])
def test_an_output_may_be_bound_to_its_inputs_buffer(api, body):
    session, x = opened(api, f"(float[n] x) => (float[n] y) {{ {body} }}"), X[0].copy()
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    for _ in range(2):
        session.run_with_iobinding(binding)
    assert x.tolist() == [0, 1, 16]
    assert binding.get_outputs()[0].data_ptr() == x.ctypes.data


def test_run_async_calls_back_with_results_or_an_error(api):
    options, answers = api.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = api.InferenceSession(serialised(), options)
    session.run_async(["sum"], FEEDS, lambda *answer: answers.put(answer), "mine")
    (total,), data, problem = answers.get(timeout=60)
    assert (total.tolist(), data, problem) == (SUM, "mine", "")
    wrong = FEEDS | {"x": X.T.copy()}
    session.run_async(None, wrong, lambda *answer: answers.put(answer), 7)
    outputs, data, problem = answers.get(timeout=60)
    assert (outputs, data, "x" in problem) == ([], 7, True)


def test_a_seed_makes_later_sessions_repeatable(monkeypatch):
    monkeypatch.setattr(compat.loading, "_seed", None)

    def draws(seed):
        compat.set_seed(seed)
        session = opened(compat, "() => (float[8] y) { y = RandomNormal<shape = [8]>() }")
        return [session.run(None, {})[0].tolist() for _ in range(2)]

    first, second = draws(1)
    assert first != second
    assert [first, second] == draws(1) != draws(2)


def test_has_what_libraries_read(api, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(serialised())
    options = api.SessionOptions()
    options.intra_op_num_threads = -1
    session = api.InferenceSession(path, options, ["CPUExecutionProvider"])
    assert (session._model_path, session._providers) == (str(path), ["CPUExecutionProvider"])
    assert session._provider_options == {"CPUExecutionProvider": {}}
    device = api.OrtDevice.make("cpu", 0)
    assert (device.device_id(), device.device_type()) == (0, 0)
