"""Compares outputs with ONNX Runtime's, at the benchmark's sizes and at others."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import gearline
from benchmarks.worker import open_ort

SHAPES = ((1, 1), (1, 7), (3, 33), (8, 128), (1, 512))
TOO_LONG = 513  # minilm has 512 positions


def relative_error(got: Sequence[np.ndarray], want: Sequence[np.ndarray]) -> float:
    """The largest difference over the largest finite value, in the worst output. Infinite for NaN or a wrong shape."""
    if [array.shape for array in got] != [array.shape for array in want]:
        return math.inf
    worst = float(np.max([_error(g.astype(float), w.astype(float)) for g, w in zip(got, want, strict=True)]))
    return math.inf if math.isnan(worst) else worst


def _error(got: np.ndarray, want: np.ndarray) -> float:
    differs = got != want  # equal infinities have no difference
    return np.abs(got[differs] - want[differs]).max(initial=0) / np.abs(want[np.isfinite(want)]).max(initial=1e-30)


def padded_tokens(batch: int, length: int) -> dict[str, np.ndarray]:
    """Every row ends in some padding, and no two in the same amount."""
    real = np.maximum(1, length * np.arange(batch, 0, -1) // (batch + 1))
    mask = (np.arange(length) < real[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(1000, 20000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def check_shapes(minilm: Path, gear: Path, threads: int) -> dict[str, Any]:
    """One compiled file at many shapes. The length that must be refused goes first: the model must outlive it."""
    reference = open_ort(str(minilm), threads)
    with gearline.load(gear, threads=threads) as model:
        try:
            model.run(padded_tokens(1, TOO_LONG))
            refused = False
        except gearline.InvalidInput:
            refused = True
        errors = {}
        for batch, length in SHAPES:
            feeds = padded_tokens(batch, length)
            errors[f"{batch} x {length}"] = relative_error(list(model.run(feeds).values()), reference(feeds))
    return {"errors": errors, "refuses_too_long": refused}


def write_small_add(folder: Path) -> None:
    text = '<ir_version: 9, opset_import: ["": 18]> add (float[16] a, float[16] b) => (float[16] c) { c = Add(a, b) }'
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")
    np.savez(folder / "inputs.npz", a=np.arange(16, dtype=np.float32), b=np.ones(16, np.float32))
