"""Checks that the piper-tts and fastembed packages work unedited through gearline.compat.

    python -m benchmarks.packages --real PYTHON --stand-in PYTHON

Both interpreters need the two packages. The second needs Gearline, and must not have onnxruntime, so that nothing
but Gearline can have done its runs. docs/onnxruntime.md shows how to set them up.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import wave
from collections.abc import Callable
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--real", required=True, help="a Python that has onnxruntime")
    parser.add_argument("--stand-in", required=True, help="a Python that has Gearline and no onnxruntime")
    args = parser.parse_args()
    if subprocess.run([args.stand_in, "-c", "import onnxruntime"], capture_output=True).returncode == 0:
        sys.exit(f"{args.stand_in} has onnxruntime. Uninstall it there.")
    passed = True
    for name, program, tolerance in (("piper-tts", speak, 2e-3), ("fastembed", embed, 1e-4)):
        want, _ = outcome(program, args.real)
        got, said = outcome(program, args.stand_in, "-m", "gearline.compat", "--verbose")
        error = np.abs(got - want).max() / np.abs(want).max() if got.shape == want.shape else np.inf
        runs = sum(line.startswith("gearline.compat: ran ") for line in said)
        native = all(line.endswith(" 0 host nodes") for line in said if line.startswith("gearline.compat: opened "))
        good = bool(error <= tolerance and runs and native)
        print(
            f"{name}: {'ok' if good else 'FAILED'}: shape {got.shape} against {want.shape}, error {error:.1e}, "
            f"{runs} runs by Gearline, {'all' if native else 'not all'} in machine code",
            flush=True,
        )
        passed &= good
    sys.exit(int(not passed))


if __name__ == "__main__":
    main()
