from dataclasses import replace

import numpy as np
import pytest

import gearline
from gearline import target
from tests.cpu.kernels.comparing import compare, floats
from tests.support import with_weights


@pytest.mark.parametrize(("channels", "stride"), [(64, 1), (44, 2)])
def test_pointwise_and_depthwise_fuse_and_pad_with_zeros(tiles, channels, stride):
    model = with_weights(
        f"""g (float[n, 10, h, v] x) => (float[a, b, c, d] y) {{
            p = Conv(x, w, b)  q = Relu(p)
            y = Conv <group = {channels}, strides = [{stride}, {stride}], pads = [1, 2, 1, 0]> (q, d) }}""",
        w=floats(channels, 10, 1, 1),
        b=floats(channels),
        d=floats(channels, 1, 3, 3),
    )
    sizes = [(1, 1, 1), (2, 6, 7), (1, 90, 33)]
    compare(model, *({"x": floats(n, 10, h, v)} for n, h, v in sizes), kinds={"expand_depthwise"})


@pytest.mark.parametrize(
    ("inputs", "kernel", "placing"), [(3, 3, "<strides = [2, 2], pads = [1, 1, 1, 1]>"), (24, 1, "")]
)
def test_a_whole_inverted_residual_block_is_one_task(tiles, inputs, kernel, placing):
    model = with_weights(
        f"""g (float[n, {inputs}, h, v] x) => (float[a, b, c, d] y) {{
            p = Conv {placing} (x, w, b)  q = Relu(p)  r = Conv <group = 72, pads = [1, 1, 1, 1]> (q, d, b)
            s = Tanh(r)  t = Conv(s, u)  y = Relu(t) }}""",
        w=floats(72, inputs, kernel, kernel) / 5, b=floats(72), d=floats(72, 1, 3, 3) / 3, u=floats(20, 72, 1, 1),
    )  # fmt: skip
    assert {task.kind for task in gearline.compile(model).info.tasks} - {"loop", "mirror"} == {"expand_depthwise"}
    sizes = [(1, 1, 1), (2, 6, 7), (1, 90, 33), (0, 4, 4)]
    compare(model, *({"x": floats(n, inputs, h, v)} for n, h, v in sizes), kinds={"expand_depthwise"})


@pytest.mark.parametrize(
    "activation",
    [
        "g{0} = Sigmoid({0})  {1} = Mul({0}, g{0})",
        "{1} = HardSwish({0})",
        "{1} = Mish({0})",
        "{1} = Gelu({0})",
        "{1} = Elu({0})",
        "{1} = PRelu({0}, slopes)",
    ],
)
@pytest.mark.parametrize("needed", ["", ", p"])
def test_an_activation_may_read_its_input_twice_unless_that_is_needed_elsewhere(activation, needed):
    first, second = activation.format("p", "q"), activation.format("r", "s")
    model = with_weights(
        f"""g (float[n, 24, 50, 40] x) => (y {needed}) {{
            p = Conv(x, w)  {first}  r = Conv <group = 72, pads = [1, 1, 1, 1]> (q, d)  {second}  y = Conv(s, u) }}""",
        w=floats(72, 24, 1, 1) / 5, d=floats(72, 1, 3, 3) / 3, u=floats(20, 72, 1, 1), slopes=floats(72, 1, 1),
    )  # fmt: skip
    kinds = {task.kind for task in gearline.compile(model).info.tasks} - {"loop", "mirror"}
    assert "expand_depthwise" not in kinds if needed else kinds == {"expand_depthwise"}
    compare(model, {"x": floats(2, 24, 50, 40)}, kinds=kinds)


def test_the_bits_of_a_fused_depthwise_block_do_not_depend_on_its_bands(monkeypatch):
    host = replace(target.find_target("host"), l2_bytes=256 << 10)
    monkeypatch.setattr(target, "_host_target", lambda: host)
    monkeypatch.setattr("gearline.runtime.executor.usable_cpus", lambda: 8)
    model = with_weights(
        """g (float[1, 16, 50, 5] x) => (float[1, 3, 50, 5] y) {
            a = Conv(x, u)  b = Conv <group = 96, pads = [1, 1, 1, 1]> (a, v)  y = Conv(b, w) }""",
        u=floats(96, 16, 1, 1), v=floats(96, 1, 3, 3), w=floats(3, 96, 1, 1),
    )  # fmt: skip
    feeds = {"x": floats(1, 16, 50, 5)}
    first, *others = (gearline.compile(model, threads=threads) for threads in (1, 3, 8))
    assert "expand_depthwise" in {task.kind for task in first.program.tasks}
    for other in others:
        np.testing.assert_equal(other.run(feeds), first.run(feeds))
