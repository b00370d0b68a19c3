"""What `gearline.op` adds to a run, on shapes that it has not seen, and what code for any lengths costs.

python -m benchmarks.single_ops
"""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import gearline
from benchmarks.harness import figure, in_turns, parser_for, show, table

SIZES = range(16, 216)  # each is met once
TYPICAL = 128


class Case(NamedTuple):
    op_type: str
    shapes: Callable[[int], list[tuple[int, ...]]]
    keywords: dict[str, Any]


CASES = {
    "Add [n, 512] and [512]": Case("Add", lambda n: [(n, 512), (512,)], {}),
    "Softmax [n, 512]": Case("Softmax", lambda n: [(n, 512)], {}),
    "Transpose [n, 512]": Case("Transpose", lambda n: [(n, 512)], {}),
    "MatMul [n, n] by [n, 256]": Case("MatMul", lambda n: [(n, n), (n, 256)], {}),
    "MatMul [n, 512] by a constant [512, 512]": Case("MatMul", lambda n: [(n, 512), (512, 512)], {"constants": [1]}),
    "Conv [1, 32, n, 28], 32 filters of 3 x 3": Case("Conv", lambda n: [(1, 32, n, 28), (32, 32, 3, 3)], {}),
}


def arrays(case: Case, n: int) -> list[np.ndarray]:
    return [np.random.default_rng(shape).standard_normal(shape, np.float32) for shape in case.shapes(n)]


def feeds_for(model: gearline.Model, inputs: list[np.ndarray]) -> dict[str, np.ndarray]:
    return {x.name: inputs[int(x.name[1:])] for x in model.inputs}


def microseconds(call: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    start = time.perf_counter()
    call(*arguments, **keywords)
    return (time.perf_counter() - start) * 1e6


def measure(case: Case) -> list[str]:
    first = arrays(case, SIZES[0] - 1)
    gearline.op(case.op_type, *first, **case.keywords)
    general = gearline.compile_op(case.op_type, *first, **case.keywords)
    runs, extras = [], []
    for n in SIZES:
        inputs = arrays(case, n)
        feeds = feeds_for(general, inputs)
        whole = microseconds(gearline.op, case.op_type, *inputs, **case.keywords)
        runs.append(min(microseconds(general.run, feeds) for _ in range(3)))  # the last two know the shape
        extras.append(whole - runs[-1])

    feeds = feeds_for(general, inputs := arrays(case, TYPICAL))
    options = {"shapes": {name: x.shape for name, x in feeds.items()}}
    exact = gearline.compile_op(case.op_type, *inputs, options=options, **case.keywords)
    np.testing.assert_allclose(gearline.op(case.op_type, *inputs, **case.keywords), exact.run(feeds)["y0"], atol=1e-3)
    any_lengths, fixed = in_turns([lambda _: general.run(feeds), lambda _: exact.run(feeds)], 30, 5)
    figures = statistics.median(runs), statistics.median(extras), np.percentile(extras, 95), any_lengths / fixed
    return list(map(figure, figures))


def main() -> None:
    given = parser_for(__doc__, models=False).parse_args()
    header = ["Operator", "Run µs", "`op` adds µs, median", "95th percentile", "Run over one for fixed shapes"]
    show(given, "single_ops", table(header, [[name, *measure(case)] for name, case in CASES.items()]))


if __name__ == "__main__":
    main()
