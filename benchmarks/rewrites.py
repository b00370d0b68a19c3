"""Rewrites MiniLM, ResNet-50 and SmolLM2 with each of ONNX Runtime's own tools, for benchmarks.parity.

    python -m benchmarks.rewrites [--root build/models] [NAME ...]

Each result is a folder ROOT/rewritten/MODEL-TOOL with model.onnx and inputs.npz; together they take about 6 GB.
Needs the `bench-models` extra, and the three models from benchmarks.models.
"""

import functools
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.catalogue import CASES, build_all
from benchmarks.models import Feeds, Recipe

Tool = Callable[[Path, Feeds], None]  # rewrites a model in place, given typical inputs

# What the transformers optimiser must be told: the nearest family that it knows, the heads and the width.
FAMILIES = {"minilm": ("bert", 12, 384), "resnet50": ("vit", 0, 0), "smollm2-decode": ("gpt2", 9, 576)}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def transformers_optimiser(family: tuple[str, int, int]) -> Tool:
    return lambda path, feeds: optimize_model(str(path), *family).save_model_to_file(str(path))


def saved_optimisation(level: onnxruntime.GraphOptimizationLevel) -> Tool:
    def rewrite(path: Path, feeds: Feeds) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level, options.optimized_model_filepath = level, str(path)
        onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])

    return rewrite


def dynamic_int8(path: Path, feeds: Feeds) -> None:
    # The quantiser cannot infer the types that fused operators give.
    quantization.quantize_dynamic(path, path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


class _OneSample(quantization.CalibrationDataReader):
    def __init__(self, feeds: Feeds) -> None:
        self.samples = iter([feeds])

    def get_next(self) -> Feeds | None:
        return next(self.samples, None)


def static_int8(form: str) -> Tool:
    def rewrite(path: Path, feeds: Feeds) -> None:
        quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
        options = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(path, path, _OneSample(feeds), per_channel=True, **options)

    return rewrite


def four_bits(form: str, *op_types: str) -> Tool:
    def rewrite(path: Path, feeds: Feeds) -> None:
        options = {"quant_format": quantization.QuantFormat[form], "op_types_to_quantize": op_types}
        quantiser = MatMulNBitsQuantizer(onnx.load(path), block_size=32, **options)
        quantiser.process()
        onnx.save(quantiser.model.model, path)

    return rewrite


def opset_21(path: Path, feeds: Feeds) -> None:
    """The quantisers write newer forms of DequantizeLinear, but leave it to the user to update the other nodes."""
    onnx.save(onnx.version_converter.convert_version(onnx.load(path), 21), path)


def bnb4(path: Path, feeds: Feeds) -> None:
    quantiser = MatMulBnb4Quantizer(onnx.load(path), MatMulBnb4Quantizer.NF4, 64)
    quantiser.process()
    onnx.save(quantiser.model.model, path)


def float16(path: Path, feeds: Feeds) -> None:
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)


def tools(model: str) -> dict[str, list[Tool]]:
    fuse, levels = transformers_optimiser(FAMILIES[model]), onnxruntime.GraphOptimizationLevel
    extended = saved_optimisation(levels.ORT_ENABLE_EXTENDED)
    return {
        "fused": [fuse],
        "basic": [saved_optimisation(levels.ORT_ENABLE_BASIC)],
        "extended": [extended],
        "dynamic": [dynamic_int8],
        "fused-dynamic": [fuse, dynamic_int8],
        "qdq": [opset_21, static_int8("QDQ")],
        "qoperator": [static_int8("QOperator")],
        "4bit": [opset_21, four_bits("QOperator", "MatMul", "Gather")],
        "4bit-qdq": [opset_21, four_bits("QDQ", "MatMul")],
        "bnb4": [bnb4],
        "float16": [float16],
    }


def rewritten(source: Path, steps: list[Tool], path: Path) -> Feeds:
    feeds = dict(np.load(source / "inputs.npz"))
    shutil.copyfile(source / "model.onnx", path)
    for step in steps:
        step(path, feeds)
    return feeds


def built_by_genai(source: Path, precision: str, path: Path) -> Feeds:
    """The builder starts from the checkpoint, and has its own names for the past keys and values."""
    with tempfile.TemporaryDirectory() as cache:
        options = ["-m", SMOLLM2, "-o", path.parent, "-p", precision, "-e", "cpu", "-c", cache]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        subprocess.run([*builder, *options, "--extra_options", "hf_token=false"], check=True)
    return {name.replace("past.", "past_key_values."): x for name, x in np.load(source / "inputs.npz").items()}


def recipes(root: Path) -> dict[str, Recipe]:
    found = {
        f"{model}-{name}": functools.partial(rewritten, CASES[model].folder(root), steps)
        for model in FAMILIES
        for name, steps in tools(model).items()
    }
    for precision in ("fp32", "int4"):
        source = CASES["smollm2-decode"].folder(root)
        found[f"smollm2-decode-genai-{precision}"] = functools.partial(built_by_genai, source, precision)
    return found


if __name__ == "__main__":
    build_all(__doc__, "rewritten", recipes)
