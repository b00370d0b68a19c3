"""The speed and the accuracy of lowered precision, beside the peers' own quantisation.

    python -m benchmarks.precision [--root build/models] [minilm bert-base resnet50]
    python -m benchmarks.precision --peers PYTHON --llama-cpp FOLDER smollm2      # as for benchmarks.generate

It prints a Markdown table for each model. docs/precision.md gives the method.
"""

import argparse
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from PIL import Image
from skimage import data
from tokenizers import Tokenizer

import gearline
from benchmarks.catalogue import CASES
from benchmarks.generate import add_peer_flags, ours, peers, reference, started
from benchmarks.harness import figure, parser_for, show, table
from benchmarks.race import Race
from benchmarks.worker import ENGINES, Feeds, Runner

TOKENIZERS = {
    "minilm": "Xenova/all-MiniLM-L6-v2",
    "bert-base": "google-bert/bert-base-uncased",
}
SENTENCES = Path(__file__).with_name("sentences.txt")
CALIBRATION_PHOTOS = ("astronaut", "coffee", "immunohistochemistry", "camera", "grass")
TEST_PHOTOS = ("chelsea", "rocket", "stereo_motorcycle", "hubble_deep_field", "coins")
CROPS = 6  # of each photograph
PASSAGES = ("objects", "execmodel", "exceptions", "binary")  # topics of Python's language reference
PASSAGE_TOKENS = 512


@dataclass(frozen=True)
class Variant:
    label: str
    engine: str
    path: Path


@dataclass(frozen=True)
class Study:
    """The first variant is the float32 model. Speeds are relative to ONNX Runtime's variant."""

    variants: list[Variant]
    columns: tuple[str, ...]
    accuracy: Callable[[Runner, Runner], list[float]]  # takes a variant and the first


class Variants:
    def __init__(self, source: Path, folder: Path) -> None:
        self.source, self._folder = source, folder

    def new_path(self, suffix: str) -> Path:
        return self._folder / f"{len(list(self._folder.iterdir()))}{suffix}"

    def ours(self, note: str = "", **options: Any) -> Variant:
        with gearline.compile(self.source, engines=["native"], **options) as model:
            model.save(path := self.new_path(".gear"))
        shown = [f'`{name}="{value}"`' for name, value in options.items() if isinstance(value, str)]
        return Variant(", ".join(["Gearline", *shown, *filter(None, [note])]), "gearline", path)

    def theirs(self, label: str, quantise: Callable[..., None], *arguments: Any, **options: Any) -> Variant:
        quantise(self.source, path := self.new_path(".onnx"), *arguments, **options)
        return Variant(f"ONNX Runtime, {label}", "ort", path)


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))


def encode(name: str, text: str) -> list[int]:
    tokenizer = Tokenizer.from_file(hf_hub_download(TOKENIZERS[name], "tokenizer.json"))
    return list(tokenizer.encode(text).ids)


def encoder(name: str, variants: Variants, like: Feeds) -> Study:
    def feeds(sentence: str) -> Feeds:
        ids = np.array([[token for token in encode(name, sentence) if token]])  # 0 is padding
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return {key: known[key] for key in like}

    samples = [feeds(line) for line in SENTENCES.read_text(encoding="utf-8").splitlines()]

    def accuracy(run: Runner, exact: Runner) -> list[float]:
        cosines = [cosine(*(model(sample)[0][0].mean(0) for model in (run, exact))) for sample in samples]
        return [np.mean(cosines), min(cosines)]

    theirs = variants.theirs("dynamic int8", quantization.quantize_dynamic, per_channel=True, reduce_range=True)
    lowered = [variants.ours(precision=precision) for precision in ("int8", "bf16")]
    return Study([variants.ours(), theirs, *lowered], ("Mean cosine", "Least cosine"), accuracy)


def crops(photos: tuple[str, ...]) -> Iterator[Feeds]:
    rng = np.random.default_rng(0)
    for name in photos:
        pixels = getattr(data, name)()
        photo = Image.fromarray(pixels[0] if isinstance(pixels, tuple) else pixels).convert("RGB")
        for _ in range(CROPS):
            side = int(min(photo.size) * rng.uniform(0.6, 1))
            left, top = (int(rng.integers(length - side + 1)) for length in photo.size)
            crop = np.asarray(photo.resize((224, 224), box=(left, top, left + side, top + side)))
            normalised = (crop / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
            yield {"pixel_values": np.ascontiguousarray(normalised.transpose(2, 0, 1)[None], np.float32)}


class Reader(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self._samples = crops(CALIBRATION_PHOTOS)

    def get_next(self) -> Feeds | None:
        return next(self._samples, None)


def classifier(name: str, variants: Variants, like: Feeds) -> Study:
    def accuracy(run: Runner, exact: Runner) -> list[float]:
        pairs = [(run(sample)[0][0], exact(sample)[0][0]) for sample in crops(TEST_PHOTOS)]
        cosines = [cosine(a - a.mean(), b - b.mean()) for a, b in pairs]
        return [np.mean(cosines), min(cosines), np.mean([a.argmax() == b.argmax() for a, b in pairs])]

    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    theirs = variants.theirs("static uint8/int8", quantization.quantize_static, Reader(), per_channel=True, **types)
    calibrated = variants.ours("calibrated", precision="int8", calibration=crops(CALIBRATION_PHOTOS))
    same_file = Variants(theirs.path, theirs.path.parent).ours("ONNX Runtime's quantised file")
    lowered = [calibrated, variants.ours(precision="int8"), same_file]
    return Study([variants.ours(), theirs, *lowered], ("Mean cosine", "Least cosine", "Same class"), accuracy)


def generators(given: argparse.Namespace) -> str:
    """The sizes and perplexities of SmolLM2's files. benchmarks/generate.py times the same ones."""
    folder, others = peers(given, "smollm2")
    tokenizer, passages = Tokenizer.from_file(str(folder / "f32" / "tokenizer.json")), []
    for topic in PASSAGES:
        text = tokenizer.decode(tokenizer.encode(reference(topic)).ids[:PASSAGE_TOKENS])
        passages.append({"text": text, "tokens": tokenizer.encode(text).ids})
    variants = {}, {"weights": "int8"}, {"weights": "int4", "calibration": False}, {"weights": "int4"}
    scores = {}
    for entrant in (*(ours(folder, **options) for options in variants), *others):
        with started(entrant, given.threads) as ask:
            losses = [ask(**passage) for passage in passages]
        scores[entrant] = np.exp(np.average(losses, weights=[len(passage["tokens"]) - 1 for passage in passages]))
    exact = next(iter(scores.values()))
    rows = [[x.label, f"{x.megabytes:.0f}", f"{score:.2f}", f"{score / exact - 1:+.1%}"] for x, score in scores.items()]
    return table(["SmolLM2-135M", "MB", "Perplexity", "Against float32"], rows)


STUDIES = {"minilm": encoder, "bert-base": encoder, "resnet50": classifier}
NAMES = *STUDIES, "smollm2"


def measure(name: str, race: Race) -> str:
    folder = CASES[name].folder(race.root)
    study = STUDIES[name](name, Variants(folder / "model.onnx", race.scratch), dict(np.load(folder / "inputs.npz")))
    os.sync()  # or the kernel would write the files out while an engine is being timed
    common = {"inputs": folder / "inputs.npz", "threads": race.threads, "seconds": race.seconds}
    rounds = [
        [race.work("time_runs", engine=v.engine, model=v.path, **common)["ms"] for v in study.variants]
        for _ in range(race.rounds)
    ]
    times = np.min(rounds, 0)
    base = next(ms for v, ms in zip(study.variants, times, strict=True) if v.engine == "ort")
    exact, rows = ENGINES["gearline"](str(study.variants[0].path), race.threads), []
    for variant, ms in zip(study.variants, times, strict=True):
        scores = study.accuracy(ENGINES[variant.engine](str(variant.path), race.threads), exact)
        size = variant.path.stat().st_size / 1e6
        rows.append([variant.label, figure(ms), f"{base / ms:.2f}", f"{size:.0f}", *(f"{x:.3f}" for x in scores)])
    return table([f"{name}, {CASES[name].about}", "ms", "Speed", "MB", *study.columns], rows)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("names", nargs="*", help="all four by default")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    add_peer_flags(parser)
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"{min(unknown)!r} is not one of: {', '.join(NAMES)}")
    logging.disable(logging.WARNING)  # ONNX Runtime's quantiser advises on every tensor
    for name in args.names or NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            race = Race(args.root, Path(scratch), args.threads, args.rounds, seconds=0.5)
            show(args, name, measure(name, race) if name in STUDIES else generators(args), "precision.md")


if __name__ == "__main__":
    main()
