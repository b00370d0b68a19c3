"""The fused layers that PyTorch calls without gradients, against their written-out forms."""

import pytest

torch = pytest.importorskip("torch")

from gearline.pytorch.corrections import Corrections  # noqa: E402


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(("shape", "mask_type"), [(None, None), ((5, 5), 0), ((3, 5), 1), ((3, 2, 5, 5), 2)])
@torch.no_grad()
def test_fused_layers_are_written_out(norm_first, shape, mask_type):
    torch.manual_seed(0)
    x, mask = torch.randn(3, 5, 8), shape and (torch.rand(shape) < 0.5).index_fill(-1, torch.tensor(0), False)
    sizes = (24, 8), 24, (8, 8), 8, 8, 8, 8, 8, (6, 8), 6, (8, 6), 8
    w = [torch.randn(size) / 3 for size in sizes]

    def results():
        return (
            torch._native_multi_head_attention(x, x, x, 8, 2, *w[:4], mask, True, norm_first, mask_type),
            torch._transformer_encoder_layer_fwd(x, 8, 2, *w[:4], norm_first, norm_first, 0.1, *w[4:], mask, mask_type),
        )

    expected = results()
    with Corrections():
        torch.testing.assert_close(results(), expected)
