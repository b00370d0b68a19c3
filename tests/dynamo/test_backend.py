import gc
import weakref

import pytest

torch = pytest.importorskip("torch")

from gearline.dynamo import compiled  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:A graph runs in PyTorch")


@pytest.fixture(autouse=True)
def models(monkeypatch):
    """A weak reference to each model that the backend compiles."""
    made, original = [], compiled.compile

    def record(*args, **options):
        made.append(weakref.ref(model := original(*args, **options)))
        return model

    monkeypatch.setattr(compiled, "compile", record)
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield made


def network():
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU()
    return torch.nn.Sequential(*layers).eval().to(memory_format=torch.channels_last)


def assert_same(given, expected):
    torch.testing.assert_close(given, expected, check_stride=True)


def test_no_write_to_a_parameter_is_missed(models):
    module, x = network(), torch.randn(2, 3, 8, 8)
    fast = torch.compile(module, backend="gearline")
    for write in (
        lambda: None,
        lambda: module[0].weight.data.mul_(2),
        lambda: module[1].running_mean.numpy().fill(0.5),
        lambda: setattr(module[0].bias, "data", torch.randn(8)),
        lambda: setattr(module[1], "weight", torch.nn.Parameter(torch.randn(8))),
    ):
        write()
        assert_same(fast(x), module(x))
    assert len(models) == 1


def test_frozen_modules_that_share_a_graph_have_their_own_weights(models):
    def run(module):
        return torch.compile(module, backend="gearline", options={"freeze": True})(x)

    first, second, x = network(), network(), torch.randn(2, 3, 8, 8)
    for module in first, second, first:
        assert_same(run(module), module(x))
    expected = second(x)
    second[0].weight.data.zero_()
    assert_same(run(second), expected)
    del second
    gc.collect()
    assert [model() is None for model in models] == [False, True]


def test_dynamic_shapes_compile_once_on_each_side_of_a_break(models):
    def function(x, scale):
        rows, columns = x.shape
        y = (x * scale).tanh()
        torch._dynamo.graph_break()
        return (y + 1).reshape(columns, rows), rows + 1

    fast = torch.compile(function, backend="gearline", dynamic=True)
    for shape in (2, 3), (5, 4), (7, 9):
        assert_same(fast(x := torch.randn(shape), 0.5), function(x, 0.5))
    assert len(models) == 2
    assert_same(fast(x, 0.25), function(x, 0.25))


def test_the_area_of_a_square_stays_a_length(models):
    def patches(x):
        y = torch.cat([x.flatten(), x[0, :1]])
        return y.view(y.shape[0], 1).exp()

    fast = torch.compile(patches, backend="gearline", dynamic=True)
    assert_same(fast(x := torch.randn(5, 5)), patches(x))
    assert models[0]().outputs[0].shape[1] == 1


def test_results_have_the_strides_and_the_aliases_of_eager_mode():
    def function(x, half):
        y = x.exp()
        return y, y[1:, ::2], (x + 1).t(), x[:, 1], x, half * 2, x > 0

    with torch.inference_mode():
        x, half = torch.randn(6, 4).t(), torch.ones(3, dtype=torch.bfloat16)
        results = torch.compile(function, backend="gearline", dynamic=True)(x, half)
        expected = function(x_copy := x.clone(), half)
        for each in results, expected:
            each[1].zero_()
            each[3].fill_(7)
    assert_same((x, *results), (x_copy, *expected))


def test_gradients_come_from_pytorch_with_one_warning():
    module, x = torch.nn.Linear(3, 2), torch.ones(4, 3)
    fast = torch.compile(module, backend="gearline")
    with torch.enable_grad(), pytest.warns(RuntimeWarning, match="needs gradients") as caught:
        (fast(x) + fast(x)).sum().backward()
    assert len(caught) == 1
    assert_same(module.bias.grad, torch.full((2,), 8.0))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.add_(1)[0], "writes to one of its inputs"),
        (lambda x: torch.linalg.eigvalsh(x), "cannot be exported from PyTorch.*eigh"),
        (lambda x: x + torch.rand_like(x), "random numbers"),
    ],
)
def test_what_gearline_cannot_run_is_run_by_pytorch(function, reason):
    def twice(call):
        torch.manual_seed(0)
        return call(x := torch.eye(3)), call(x), x

    with pytest.warns(RuntimeWarning, match=reason) as caught:
        results = twice(torch.compile(function, backend="gearline"))
    assert len(caught) == 1
    assert_same(results, twice(function))


def test_a_bad_input_gets_the_error_of_pytorch(models):
    module = torch.nn.Embedding(5, 2)
    fast = torch.compile(module, backend="gearline")
    with pytest.raises(IndexError):
        fast(torch.tensor([5]))
    assert_same(fast(torch.tensor([4])), module.weight[4:])
    assert len(models) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [({"frezze": True}, "did you mean 'freeze'"), ({"freeze": "no"}, "True or False"), ({"weights": "int8"}, "frozen")],
)
def test_bad_options(options, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        torch.compile(torch.sin, backend="gearline", options=options)(torch.ones(1))
