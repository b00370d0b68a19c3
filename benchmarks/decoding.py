"""Times greedy generation with SmolLM2 in Gearline and in ONNX Runtime, and checks that the tokens are the same.

    python -m benchmarks.decoding

Both run the same file, and compute the logits of every token of the prompt. Gearline keeps the cache in variables.
ONNX Runtime gets its own output tensors back as inputs, with no copy on the way. Each engine has a fresh process in
each round, generates once to warm up, and is timed on a second generation. The best round counts.
The exit status is 1 if the tokens differ; a slow time is only reported.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.catalogue import CASES
from benchmarks.harness import figure, in_new_process, parser_for, show, table

Step = Callable[[dict[str, np.ndarray]], np.ndarray]  # from the feeds to the logits
Start = Callable[[], Step]  # begins a conversation


@dataclass(frozen=True)
class Generation:
    tokens: list[int]
    first_token_s: float
    tokens_per_s: float  # after the first


def open_gearline(path: Path, threads: int) -> Start:
    import gearline

    model = gearline.load(path, threads=threads)

    def start() -> Step:
        state = model.new_state()
        return lambda feeds: model.run(feeds, state=state)["logits"]

    return start


def open_ort(path: Path, threads: int) -> Start:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy
    shapes = {x.name: x.shape for x in session.get_inputs() if x.name.startswith("past.")}
    outputs = ["logits", *(name.replace("past.", "present.") for name in shapes)]

    def start() -> Step:
        empty = {name: [n if isinstance(n, int) else 0 for n in shape] for name, shape in shapes.items()}
        cache = {name: wrap(np.zeros(shape, np.float32)) for name, shape in empty.items()}

        def step(feeds: dict[str, np.ndarray]) -> np.ndarray:
            logits, *present = session.run_with_ort_values(outputs, cache | {k: wrap(v) for k, v in feeds.items()})
            cache.update(zip(shapes, present, strict=True))
            return logits.numpy()

        return step

    return start


def generate(start: Start, prompt: list[int], count: int) -> Generation:
    times, step, new, tokens = [time.perf_counter()], start(), prompt, []
    while len(tokens) < count:
        mask = np.ones((1, len(prompt) + len(tokens)), np.int64)
        new = [int(step({"input_ids": np.array([new], np.int64), "attention_mask": mask})[0, -1].argmax())]
        tokens += new
        times.append(time.perf_counter())
    return Generation(tokens, times[1] - times[0], (count - 1) / (times[-1] - times[1]))


def measure(engine: Callable[[Path, int], Start], path: Path, threads: int, length: int, count: int) -> Generation:
    start, prompt = engine(path, threads), np.random.default_rng(0).integers(1000, 20000, length).tolist()
    generate(start, prompt, count)
    return generate(start, prompt, count)


def compile_to(source: Path, path: Path) -> None:
    import gearline

    gearline.compile(source, state={"past.*": "present.*"}, engines=["native"]).save(path)


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--prompt", type=int, default=1000, help="seeded random tokens in the prompt")
    parser.add_argument("--tokens", type=int, default=64, help="tokens to generate")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if min(given.threads, given.prompt, given.tokens - 1, given.rounds) < 1:
        parser.error("--tokens must be at least 2, and the other numbers at least 1.")
    if not (source := CASES["smollm2-decode"].folder(given.root) / "model.onnx").is_file():
        parser.error(f"{source} is not there. Export it with: python -m benchmarks.models smollm2-decode")

    runs: dict[str, list[Generation]] = {"gearline": [], "ort": []}
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(compile_to, source, gear := Path(folder, "model.gear"))
        os.sync()  # or the kernel would write the file out while an engine is being timed
        for _ in range(given.rounds):
            for name, engine, path in (("gearline", open_gearline, gear), ("ort", open_ort, source)):
                runs[name].append(in_new_process(measure, engine, path, given.threads, given.prompt, given.tokens))

    same = len({tuple(run.tokens) for rounds in runs.values() for run in rounds}) == 1
    rate = {name: max(run.tokens_per_s for run in rounds) for name, rounds in runs.items()}
    first = {name: min(run.first_token_s for run in rounds) for name, rounds in runs.items()}
    rows = [
        ["Tokens per second", *map(figure, (rate["gearline"], rate["ort"], rate["gearline"] / rate["ort"]))],
        [
            "Seconds to the first token",
            *map(figure, (first["gearline"], first["ort"], first["ort"] / first["gearline"])),
        ],
    ]
    title = f"SmolLM2, {given.tokens} tokens after {given.prompt:,}"
    verdict = "Both engines give the same tokens." if same else "The engines give DIFFERENT tokens."
    show(given, "decoding", f"{table([title, 'Gearline', 'ONNX Runtime', 'Speed'], rows)}\n\n{verdict}")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
