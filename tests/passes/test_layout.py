import gearline
from tests.cpu.kernels.comparing import compare, floats
from tests.support import with_weights


def test_a_residual_stream_that_starts_transposed_is_added_in_the_products_epilogues():
    model = with_weights(
        """g (float[2, 32, 50] x) => (y) {
            a = Transpose <perm = [0, 2, 1]> (x)
            m = LayerNormalization(a, scale)  p = MatMul(m, u)  b = Add(a, p)
            n = LayerNormalization(b, scale)  q = MatMul(n, w)  y = Add(b, q) }""",
        scale=floats(32), u=floats(32, 32), w=floats(32, 32),
    )  # fmt: skip
    compare(model, {"x": floats(2, 32, 50)}, kinds={"matmul"})
    assert [task.kind for task in gearline.compile(model).info.tasks] == ["norm", "matmul", "norm", "matmul"]
