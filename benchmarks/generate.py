"""Times generation with 4-bit weights in Gearline, onnxruntime-genai and llama.cpp, in turns.

    python -m benchmarks.generate --peers PYTHON --llama-cpp FOLDER [smollm2 larger]

PYTHON is that of an environment with the peers, and FOLDER holds llama.cpp's source, whose converter makes its files.
docs/performance.md says how to set them up, and gives the method. The first run builds all files under --root.
"""

import argparse
import contextlib
import json
import os
import pydoc_data.topics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from benchmarks.harness import figure, in_new_process, parser_for, show, table

SCRIPT = Path(__file__).with_name("generators.py")
TITLES = {"smollm2": "SmolLM2-135M", "larger": "360M seeded weights"}
# A column's title, the tokens of its prompt and of its answer. An answer of one token times the prompt.
JOBS = {
    "smollm2": (("Prompt of 512", 512, 1), ("Decoding", 16, 128), ("After 2,048", 2048, 64)),
    "larger": (("Prompt of 512", 512, 1), ("Decoding", 16, 64)),
}
_PAUSE = 0.2  # seconds, in which the last engine's threads stop spinning


class Entrant(NamedTuple):
    label: str
    python: str
    engine: str
    path: Path

    @property
    def megabytes(self) -> float:
        """Of the model, without a tokenizer's own files."""
        files = [self.path] if self.path.is_file() else self.path.glob("model.*")
        return sum(file.stat().st_size for file in files) / 1e6


def add_peer_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--peers", default=sys.executable, help="a Python with onnxruntime-genai and llama-cpp-python")
    parser.add_argument("--llama-cpp", default="llama.cpp", help="the folder of llama.cpp's source")


def peers(given: argparse.Namespace, model: str) -> tuple[Path, list[Entrant]]:
    """The model's folder and the peers' 4-bit files in it, which are built if they are missing."""
    if not ((folder := given.root / f"generate-{model}") / "q4_0.gguf").exists():
        subprocess.run([given.peers, SCRIPT, "build", model, folder, given.llama_cpp], check=True)
    return folder, [
        Entrant("onnxruntime-genai, int4", given.peers, "genai", folder / "genai"),
        Entrant("llama.cpp, Q4_0", given.peers, "llama.cpp", folder / "q4_0.gguf"),
    ]


def _save(source: Path, path: Path, options: dict[str, Any]) -> None:
    from gearline.text import Generator

    start = time.perf_counter()
    with Generator(source, **options) as generator:
        generator.save(path)
    print(f"Made {path} in {time.perf_counter() - start:.0f} s.", file=sys.stderr)


def ours(folder: Path, **options: Any) -> Entrant:
    """A saved generator. It is made once: delete its folder after a change to Gearline."""
    if not (path := folder / "-".join(["gearline", *map(str, options.values())])).exists():
        in_new_process(_save, folder / "f32", path, options)
    shown = (f"`{name}={value!r}`".replace("'", '"') for name, value in options.items())
    return Entrant(", ".join(["Gearline", *shown]), sys.executable, "gearline", path)


@contextlib.contextmanager
def started(entrant: Entrant, threads: int) -> Iterator[Callable[..., Any]]:
    """Gives a function that sends a request to the entrant's process. Its messages go to a log beside its file."""
    command, log = [entrant.python, SCRIPT, "run", entrant.engine, entrant.path, str(threads)], f"{entrant.path}.log"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with Path(log).open("w") as messages, subprocess.Popen(command, stderr=messages, **pipes) as process:

        def ask(**request: Any) -> Any:
            print(json.dumps(request), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise SystemExit(f"{entrant.label} has failed. See {log}.")
            return json.loads(answer)

        yield ask


def reference(topic: str) -> str:
    """A section of Python's language reference."""
    return " ".join(pydoc_data.topics.topics[topic].split())


def measure(given: argparse.Namespace, model: str) -> str:
    folder, others = peers(given, model)
    entrants = [ours(folder, weights="int4", **({} if model == "smollm2" else {"calibration": False})), *others]
    text = Tokenizer.from_file(str(folder / "f32" / "tokenizer.json")).encode(reference("specialnames")).ids
    rates = np.zeros((given.rounds, len(JOBS[model]), len(entrants)))
    os.sync()  # or the kernel would write the files out while an engine is being timed
    with contextlib.ExitStack() as stack:
        asks = [stack.enter_context(started(entrant, given.threads)) for entrant in entrants]
        for ask in asks:
            ask(prompt=text[-128:], count=8)
        for turn, job, engine in np.ndindex(rates.shape):
            _, length, count = JOBS[model][job]
            start = turn * len(JOBS[model]) + job  # no two prompts begin alike, so that none is cached
            time.sleep(_PAUSE)
            first, last = asks[engine](prompt=text[start : start + length], count=count)
            rates[turn, job, engine] = length / first if count == 1 else (count - 1) / (last - first)
    usual = np.median(rates, 0)
    rows = [
        [entrant.label, f"{entrant.megabytes:.0f}", *map(figure, usual[:, i])] for i, entrant in enumerate(entrants)
    ]
    rows.append(["Speed against the faster peer", "", *(f"{own / max(rest):.2f}" for own, *rest in usual)])
    return table([f"{TITLES[model]}, tokens per second", "MB", *(job[0] for job in JOBS[model])], rows)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("models", nargs="*", help="both by default")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    add_peer_flags(parser)
    given = parser.parse_args()
    if unknown := set(given.models) - set(JOBS):
        parser.error(f"{min(unknown)!r} is not one of: {', '.join(JOBS)}")
    if min(given.threads, given.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1.")
    for model in given.models or JOBS:
        show(given, f"generate-{model}", measure(given, model))


if __name__ == "__main__":
    main()
