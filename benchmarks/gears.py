"""The size of a file with four gears against one, and each gear's time against general code.

python -m benchmarks.gears
"""

import tempfile
from pathlib import Path

import numpy as np

import gearline
from benchmarks.catalogue import CASES
from benchmarks.harness import figure, in_turns, parser_for, show, table

BATCHES = (1, 2, 4, 8)
ROUNDS = {"resnet50": 24, "minilm": 200}  # at batch 1


def file_bytes(model: gearline.Model) -> int:
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.gear"))
        return path.stat().st_size


def measure(folder: Path, rounds: int) -> list[str]:
    sample = {name: x[:1] for name, x in np.load(folder / "inputs.npz").items()}
    shapes = {name: ["batch", *x.shape[1:]] for name, x in sample.items()}
    gears = [{"batch": batch} for batch in BATCHES]
    general, one, four = (
        gearline.compile(folder / "model.onnx", shapes=shapes, gears=each) for each in (None, gears[:1], gears)
    )

    def ratio(batch: int) -> str:
        feeds = {name: x.repeat(batch, 0) for name, x in sample.items()}
        for got, want in zip(four.run(feeds).values(), general.run(feeds).values(), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-4 * abs(want).max())
        geared, plain = in_turns([lambda _: four.run(feeds), lambda _: general.run(feeds)], rounds // batch, 3)
        return figure(geared / plain)

    return [*map(ratio, BATCHES), f"{file_bytes(four) / file_bytes(one):.3f}"]


def main() -> None:
    given = parser_for(__doc__).parse_args()
    rows = [[name, *measure(CASES[name].folder(given.root), rounds)] for name, rounds in ROUNDS.items()]
    header = ["A gear's time over general code's", *(f"Batch {n}" for n in BATCHES), "File, four gears over one"]
    show(given, "gears", table(header, rows))


if __name__ == "__main__":
    main()
