"""A batch of texts of mixed length, two thirds of it padding, against each way in which ONNX Runtime can run them.

python -m benchmarks.padding [--rounds 9] [NAME ...]
"""

import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import gearline
from benchmarks.catalogue import CASES
from benchmarks.harness import figure, parser_for, show, table
from benchmarks.worker import Feeds, open_ort
from gearline.system.cpus import usable_cpus

NAMES = ("minilm", "bert-base")
TEXTS, LONGEST = 32, 96
SORTED_BATCHES = (4, 8, 16)
FULL_SHAPES = ((1, 32), (4, 64))
REST = 0.03  # seconds before each call, in which the last engine's threads stop spinning


def lengths() -> np.ndarray:
    """Log-normal, as those of sentences are, and scaled so that a third of the batch is real."""
    drawn = np.random.default_rng(0).lognormal(0, 0.6, TEXTS - 1)
    real = TEXTS * LONGEST / 3 - LONGEST
    return np.append(np.rint(drawn * real / drawn.sum()).clip(3, LONGEST), LONGEST).astype(int)


def batch(names: Sequence[str], counts: Sequence[int]) -> Feeds:
    mask = (np.arange(max(counts)) < np.array(counts)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(1000, 20000, mask.shape) * mask
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    return {name: feeds[name] for name in names}


def in_sorted_batches(feeds: Feeds, size: int) -> list[Feeds]:
    counts = feeds["attention_mask"].sum(1)
    groups = np.argsort(counts, kind="stable").reshape(-1, size)
    return [{name: x[rows, : counts[rows].max()] for name, x in feeds.items()} for rows in groups]


def timed(calls: Sequence[Callable[[], object]], rounds: int, rest: float) -> np.ndarray:
    """The milliseconds of each call in each round."""
    times = np.zeros((rounds, len(calls)))
    for number, index in np.ndindex(times.shape):
        turn = (index + number) % len(calls)  # so that none always follows the same one
        time.sleep(rest)
        start = time.perf_counter()
        calls[turn]()
        times[number, turn] = (time.perf_counter() - start) * 1e3
    return times


def against_the_peer(path: Path, packed: gearline.Model, rounds: int) -> list[str]:
    feeds, peer = batch([x.name for x in packed.inputs], lengths()), open_ort(str(path), usable_cpus())
    want = peer(feeds)[0] * feeds["attention_mask"][..., None]
    np.testing.assert_allclose(next(iter(packed.run(feeds).values())), want, atol=1e-4 * abs(want).max())
    ways = [[feeds], *(in_sorted_batches(feeds, size) for size in (1, *SORTED_BATCHES))]
    calls = [lambda way=way: [peer(part) for part in way] for way in ways]
    times = timed([functools.partial(packed.run, feeds), *calls], rounds, REST)
    return [figure(np.median(times[:, 0])), *map(figure, np.median(times[:, 1:] / times[:, :1], 0))]


def without_padding(packed: gearline.Model, plain: gearline.Model, shape: tuple[int, int], rounds: int) -> str:
    feeds = batch([x.name for x in packed.inputs], [shape[1]] * shape[0])
    times = timed([functools.partial(model.run, feeds) for model in (packed, plain)], rounds, 0)
    return f"{np.median(times[:, 0] / times[:, 1]):.3f}"


def measure(path: Path, rounds: int) -> list[str]:
    with gearline.compile(path, padding="attention_mask") as packed, gearline.compile(path) as plain:
        losses = [without_padding(packed, plain, shape, 4 * rounds) for shape in FULL_SHAPES]
        return [*against_the_peer(path, packed, rounds), *losses]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="NAME")
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    rows = [[name, *measure(CASES[name].folder(given.root) / "model.onnx", given.rounds)] for name in given.names]
    header = ["Model", "ms", "Padded batch", "One at a time", *(f"Sorted, {size} a batch" for size in SORTED_BATCHES)]
    header += [f"No padding, {count} x {length}" for count, length in FULL_SHAPES]
    show(given, "padding", table(header, rows), "padding.md")


if __name__ == "__main__":
    main()
