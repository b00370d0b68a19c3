"""Checks that packages which were written for ONNX Runtime work unedited through gearline.compat.

    python -m benchmarks.packages --real PYTHON --stand-in PYTHON      # piper-tts and fastembed
    python -m benchmarks.packages --optimum PYTHON [--jobs t5 whisper]  # Optimum and sentence-transformers, timed

For the first, both interpreters need the two packages. The second of them needs Gearline, and must not have
onnxruntime, so that nothing but Gearline can have done its runs. Optimum imports parts of the real package, so its one
interpreter has both. docs/onnxruntime.md shows how to set them up.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks import optimum_jobs

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SPEECH = "The quick brown fox jumps over the lazy dog. Then it sleeps."
EMBEDDER = "Xenova/all-MiniLM-L6-v2"
EMBEDDER_FILES = ("onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json")

# An ordinary fastembed program. Its batches differ in size and length, and have padding.
EMBED = """
import sys
import numpy as np
from fastembed import TextEmbedding

model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=sys.argv[1])
texts = ["Hello.", "A compiler turns a graph into machine code.", "Gears mesh. " * 30, "Fünf Äpfel", "Why?"]
np.save(sys.argv[2], np.stack(list(model.embed(texts, batch_size=3))))
"""

LEAST_SPEED_UP = 1.2

Launch = Callable[..., None]  # runs a program, given the arguments that would follow `python`


def speak(launch: Launch, scratch: Path) -> np.ndarray:
    """With no noise, so that the speech is repeatable."""
    voice, _ = (hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json"))
    path = scratch / "speech.wav"
    launch("-m", "piper", "-m", voice, "-f", path, "--noise-scale", "0", "--noise-w-scale", "0", "--", SPEECH)
    with wave.open(str(path)) as audio:
        return np.frombuffer(audio.readframes(audio.getnframes()), np.int16).astype(float)


def embed(launch: Launch, scratch: Path) -> np.ndarray:
    folder, script, result = scratch / "embedder", scratch / "embed.py", scratch / "vectors.npy"
    folder.mkdir()
    for name in EMBEDDER_FILES:
        (folder / Path(name).name).symlink_to(hf_hub_download(EMBEDDER, name))
    script.write_text(EMBED, encoding="utf-8")
    launch(script, folder, result)
    return np.load(result)


def outcome(program: Callable[[Launch, Path], np.ndarray], *command: str) -> tuple[np.ndarray, list[str]]:
    """The program's result, and what the launcher said."""
    said: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:

        def launch(*arguments: object) -> None:
            environment = os.environ | {"GEARLINE_CACHE_DIR": f"{scratch}/cache"}
            done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, env=environment)
            if done.returncode:
                sys.exit(f"{' '.join(done.args)} failed:\n{done.stderr[-2000:]}")
            said.extend(line for line in done.stderr.splitlines() if line.startswith("gearline.compat: "))

        return program(launch, Path(scratch)), said


def used_gearline(said: list[str]) -> tuple[int, bool]:
    """How many runs the launcher reported, and whether every model was wholly in machine code."""
    runs = sum(line.startswith("gearline.compat: ran ") for line in said)
    return runs, all(line.endswith(" 0 host nodes") for line in said if line.startswith("gearline.compat: opened "))


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    return np.abs(got - want).max() / np.abs(want).max() if got.shape == want.shape else np.inf


@contextmanager
def started(log: Path, *command: object) -> Iterator[Callable[[], float]]:
    """A job that has saved its result. The function times one more call of it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with log.open("w") as errors, subprocess.Popen(list(map(str, command)), stderr=errors, **pipes) as job:
        if "ready\n" not in job.stdout:
            sys.exit(f"{' '.join(job.args)} failed:\n{log.read_text()[-2000:]}")

        def timed() -> float:
            time.sleep(0.3)  # until the other side's threads have stopped spinning
            seconds = []
            while len(seconds) < 2 or sum(seconds) < 0.3:
                print(file=job.stdin, flush=True)
                seconds.append(float(job.stdout.readline()))
            return statistics.median(seconds[1:])

        yield timed


def check_optimum(python: str, job: str, models: Path, turns: int) -> bool:
    """The two sides take turns, and the speed-up is the median of the turns' ratios."""
    script, folder = optimum_jobs.__file__, models / job
    if not folder.exists():
        draft = folder.with_suffix(".draft")
        subprocess.run([python, script, "export", job, draft], check=True)
        draft.rename(folder)
    with tempfile.TemporaryDirectory() as name:
        scratch, program = Path(name), (script, "run", job, folder)
        launcher = python, "-m", "gearline.compat", "--verbose"
        with (
            started(scratch / "real.log", python, *program, scratch / "want.npy") as real,
            started(scratch / "ours.log", *launcher, *program, scratch / "got.npy") as ours,
        ):
            pairs = [(real(), ours()) for _ in range(turns)]
        got, want = np.load(scratch / "got.npy"), np.load(scratch / "want.npy")
        runs, native = used_gearline((scratch / "ours.log").read_text().splitlines())
    error, speed_up = relative_error(got, want), statistics.median(a / b for a, b in pairs)
    theirs_ms, ours_ms = (1e3 * statistics.median(side) for side in zip(*pairs, strict=True))
    good = bool(error <= (1e-4 if want.dtype.kind == "f" else 0) and runs and native and speed_up >= LEAST_SPEED_UP)
    print(
        f"{job}: {'ok' if good else 'FAILED'}: error {error:.1e}, {ours_ms:.1f} ms against {theirs_ms:.1f} ms, "
        f"{speed_up:.2f} times as fast, {runs} runs by Gearline, {'all' if native else 'not all'} in machine code",
        flush=True,
    )
    return good


def check_others(real: str, stand_in: str) -> bool:
    if subprocess.run([stand_in, "-c", "import onnxruntime"], capture_output=True).returncode == 0:
        sys.exit(f"{stand_in} has onnxruntime. Uninstall it there.")
    passed = True
    for name, program, tolerance in (("piper-tts", speak, 2e-3), ("fastembed", embed, 1e-4)):
        want, _ = outcome(program, real)
        got, said = outcome(program, stand_in, "-m", "gearline.compat", "--verbose")
        error, (runs, native) = relative_error(got, want), used_gearline(said)
        good = bool(error <= tolerance and runs and native)
        print(
            f"{name}: {'ok' if good else 'FAILED'}: shape {got.shape} against {want.shape}, error {error:.1e}, "
            f"{runs} runs by Gearline, {'all' if native else 'not all'} in machine code",
            flush=True,
        )
        passed &= good
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--real", help="a Python that has onnxruntime")
    parser.add_argument("--stand-in", help="a Python that has Gearline and no onnxruntime")
    parser.add_argument("--optimum", help="a Python that has Optimum, sentence-transformers, onnxruntime and Gearline")
    parser.add_argument("--jobs", nargs="+", choices=optimum_jobs.MODELS, default=optimum_jobs.MODELS)
    parser.add_argument("--models", type=Path, default=Path("build/optimum-models"), help="where exports are kept")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    if bool(args.real) != bool(args.stand_in) or not (args.real or args.optimum):
        parser.error("give --real and --stand-in, or --optimum, or all three")
    passed = [check_others(args.real, args.stand_in)] if args.real else []
    passed += [check_optimum(args.optimum, job, args.models, args.turns) for job in args.jobs if args.optimum]
    sys.exit(int(not all(passed)))


if __name__ == "__main__":
    main()
