"""Fed weights in PyTorch's layout, which the gemm transposes a slice at a time."""

import pytest

import gearline
from tests.cpu.kernels.comparing import compare, floats
from tests.support import one_node, parse


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize(("depth", "columns"), [(400, 384), (2064, 101)])
def test_a_linear_layer_is_one_task(depth, columns):
    model = parse(f"g (float[n, {depth}] x, float[{columns}, {depth}] w) => (y) {{ y = Gemm<transB = 1>(x, w) }}")
    assert [task.kind for task in gearline.compile(model).program.tasks] == ["matmul"]
    compare(model, *({"x": floats(rows, depth), "w": floats(columns, depth)} for rows in (1, 37)), kinds=set())


@pytest.mark.usefixtures("channels_last")
@pytest.mark.parametrize(("channels", "size"), [(4112, 1), (208, 3)])
def test_convolutions(channels, size):
    x, w = floats(2, channels, 5, 6), floats(150, channels, size, size)
    compare(*one_node("Conv", x, w, pads=[size // 2] * 4, strides=[1, 2]), kinds={"conv"})


@pytest.mark.usefixtures("channels_last")
@pytest.mark.parametrize(("shape", "order"), [((170, 528, 3, 2), "0, 1, 2, 3"), ((170, 3, 2, 528), "0, 3, 1, 2")])
def test_neither_layout_of_a_convolution_is_copied(shape, order):
    model = parse(f"""g (float[1, 5, 6, 528] x, float{list(shape)} w) => (y) {{
        image = Transpose<perm = [0, 3, 1, 2]>(x)  taps = Transpose<perm = [{order}]>(w)
        sums = Conv<pads = [1, 0, 1, 1]>(image, taps)  y = Transpose<perm = [0, 2, 3, 1]>(sums)
    }}""")
    assert [task.kind for task in gearline.compile(model).program.tasks] == ["conv"]
    compare(model, {"x": floats(1, 5, 6, 528), "w": floats(*shape)}, kinds=set())
