import numpy as np
import pytest

import gearline

torch = pytest.importorskip("torch")


class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(80, 64)

    def forward(self, x, masks):
        y = self.linear(x).relu() * masks["keep"]
        return y, [y.sum(1), x]


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x):
        return self.function(self, x)


def test_a_module_is_compiled_with_its_weights_as_they_are(tmp_path):
    module, batch = Pair(), {0: "batch"}
    example = torch.ones(1, 80), {"keep": torch.ones(1, 1)}
    model = gearline.compile(module, example_inputs=example, dynamic_shapes=(batch, {"keep": batch}), cache=tmp_path)
    assert [value.name for value in model.outputs] == ["output.0", "output.1.0", "output.1.1"]
    x, keep = torch.randn(5, 80), torch.rand(5, 1)
    expected = module(x, {"keep": keep})[0].detach()
    module.linear.weight.data.zero_()
    np.testing.assert_allclose(model.run({"x": x, "masks.keep": keep})["output.0"], expected, atol=1e-5)
    assert len(list(tmp_path.iterdir())) == 1


def test_an_exported_program_keeps_its_range():
    module, batch = Pair(), {0: torch.export.Dim("batch", max=8)}
    program = torch.export.export(
        module, (torch.ones(2, 80), {"keep": torch.ones(2, 1)}), None, dynamic_shapes=(batch, {"keep": batch})
    )
    model = gearline.compile(program)
    x = torch.randn(9, 80)
    outputs = model.run({"x": x[:1], "masks_keep": torch.ones(1, 1)})
    np.testing.assert_allclose(outputs["output.1.0"], module.linear(x[:1]).relu().sum(1).detach(), rtol=1e-5)
    with pytest.raises(gearline.InvalidInput, match=r"x.shape\[0\] <= 8"):
        model.run({"x": x, "masks_keep": torch.ones(9, 1)})
    with pytest.raises(gearline.InvalidOption, match="its own example_inputs"):
        gearline.compile(program, example_inputs=(x,))


def test_lengths_that_take_another_branch_are_refused():
    def branches(_, x):
        rows, columns = x.shape
        return x * 2 if rows % 2 == 0 and columns > 3 and rows * rows // 3 != columns else x

    model = gearline.compile(Function(branches), example_inputs=(torch.ones(2, 4),), dynamic_shapes=({0: "a", 1: "b"},))
    for shape in np.ndindex(7, 7):
        if branches(None, x := np.ones(shape, np.float32)) is x:
            with pytest.raises(gearline.InvalidInput, match="traced the module only for"):
                model.run({"x": x})
        else:
            np.testing.assert_array_equal(model.run({"x": x})["output"], x * 2)


def test_lengths_after_a_strided_convolution_stay_simple():
    def frames(_, x):
        y = torch.nn.functional.conv1d(x, torch.ones(4, 1, 10), stride=5)
        return (y + torch.arange(y.shape[2])).mT.reshape(1, y.shape[2], -1, 2), torch.tensor(0) + (-x.shape[2]) // 7

    model = gearline.compile(Function(frames), example_inputs=(torch.ones(1, 1, 50),), dynamic_shapes=({2: "n"},))
    assert model.outputs[0].shape[2:] == (2, 2)
    x = torch.randn(1, 1, 33)
    for given, expected in zip(model.run({"x": x}).values(), frames(None, x), strict=True):
        np.testing.assert_allclose(given, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: x if x.sum() > 0 else -x, "GuardOnDataDependentSymNode: Could not guard on data-dependent"),
        (lambda _, x: torch.linalg.eigvalsh(x), "No ONNX function found for .*eigh"),
        (lambda _, x: None, "forward returns NoneType"),
        (lambda self, x: x + self.count.add_(1), "writes to its own 'count'"),
    ],
)
def test_a_failed_export_gives_its_cause(function, message):
    with pytest.raises(gearline.Unsupported, match=message) as caught:
        gearline.compile(Function(function), example_inputs=(torch.ones(2, 2),))
    assert len(str(caught.value)) < 500


def test_training_mode_does_not_pass_unnoticed():
    x = torch.ones(20, 3)
    with pytest.warns(RuntimeWarning, match="dropout in training mode") as caught:
        model = gearline.compile(torch.nn.Dropout(), example_inputs=x, seed=0)
    assert caught[0].filename == __file__
    assert set(model.run({"input": x})["output"].flat) == {0, 2}
    with pytest.raises(gearline.Unsupported, match=r"call its eval\(\)"):
        gearline.compile(torch.nn.BatchNorm1d(3), example_inputs=x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs example_inputs"),
        ({"example_inputs": {"y": 1}}, "do not fit the forward of Function"),
        ({"example_inputs": (torch.ones(2),), "dynamic_shapes": {"y": {0: "n"}}}, "some of these keys"),
        ({"example_inputs": ([torch.ones(2)],), "dynamic_shapes": ({1: "n"},)}, "no entry for 'x.0'"),
        ({"source": b"", "example_inputs": ()}, "is for a PyTorch module"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gearline.InvalidOption, match=message):
        gearline.compile(**{"source": Function(None), **options})
