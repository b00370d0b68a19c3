import numpy as np
import pytest

from tests.cpu.kernels.comparing import RNG, compare, floats
from tests.support import parse


@pytest.mark.parametrize(("depth", "width"), [(32, 64), (13, 5)])
@pytest.mark.parametrize(
    "guard", ["n = IsNaN(p)  z = Constant <value_float = 0.0> ()  u = Where(n, z, p)", "u = Identity(p)"]
)
def test_attention_with_masks_and_any_lengths(tiles, depth, width, guard):
    model = parse(f"""
        g (float[b, 3, q, {depth}] x, float[b, 3, k, {depth}] key, float[b, 1, k, {width}] v, float[b, 1, q, k] mask)
            => (float[b, 3, q, {width}] y) {{
            t = Transpose <perm = [0, 1, 3, 2]> (key)  s = MatMul(x, t)  c = Constant <value_float = 0.2> ()
            a = Mul(s, c)  m = Add(a, mask)  p = Softmax(m)  {guard}  y = MatMul(u, v) }}""")

    def feeds(b, q, k):
        mask = np.where(RNG.random((b, 1, q, k)) < 0.3, -np.inf, 0).astype(np.float32)
        mask[:, :, 1:2] = mask[:, :, 2:3, :300] = mask[:, :, 3:4, 10:] = -np.inf
        mask[:, :, 4:5, -1:] = np.nan
        return {"x": floats(b, 3, q, depth), "key": floats(b, 3, k, depth), "v": floats(b, 1, k, width), "mask": mask}

    sizes = [(1, 1, 1), (1, 2, 37), (2, 7, 16), (1, 300, 67), (1, 5, 0), (1, 0, 5), (1, 31, 600)]
    compare(model, *(feeds(*size) for size in sizes), kinds={"attention"})
