import pytest

torch = pytest.importorskip("torch")

from gearline.pytorch.corrections import Corrections  # noqa: E402


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("shape", [(4,), (6, 4), (6, 4, 3)])
def test_smoothed_cross_entropy_keeps_its_value(shape, soft, weighted, reduction):
    torch.manual_seed(0)
    scores, axis = torch.randn(shape), min(len(shape) - 1, 1)
    target = torch.rand(shape) if soft else torch.rand(shape).argmax(axis)
    if target.ndim and not soft:
        target[1] = -100
    loss = torch.nn.CrossEntropyLoss(torch.rand(4) if weighted else None, reduction=reduction, label_smoothing=0.2)
    with Corrections():
        rewritten = loss(scores, target)
    torch.testing.assert_close(rewritten, loss(scores, target))
