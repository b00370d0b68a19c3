"""Checks that files which others' tools wrote load with the default options, and give ONNX Runtime's results.

    python -m benchmarks.parity [--root build/models] [FOLDER ...]

A folder holds model.onnx and inputs.npz; by default they are those of benchmarks.wild and benchmarks.rewrites.
It prints a Markdown table, and fails unless all match. docs/onnxruntime.md gives the method.
"""

import argparse
import math
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import gearline
from benchmarks.catalogue import DEFAULT_ROOT
from benchmarks.checks import relative_error
from benchmarks.harness import NONE, in_new_process, table
from benchmarks.worker import Feeds

TOLERANCE = 1e-4  # of the largest difference over the largest value
ROUGH_TOLERANCE = 1e-2  # where one operator rounds to float16 or to bytes, and then goes on
ROUNDS_INSIDE = {"DynamicQuantizeLSTM", "DynamicQuantizeMatMul"}
MOST_CODES_OFF = 1e-3


@dataclass(frozen=True)
class Outcome:
    matches: bool
    error: float = math.inf
    stepwise_error: float | None = None
    codes_off: float | None = None  # the share that differ from ONNX Runtime's


def reference(model: onnx.ModelProto, feeds: Feeds) -> Feeds:
    """ONNX Runtime's outputs, without the shortcuts in which it gives up precision."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.x64quantprecision", "1")  # or sums of bytes saturate on AVX2
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return dict(zip((y.name for y in session.get_outputs()), session.run(None, feeds), strict=True))


def rounded_tensors(model: onnx.ModelProto) -> list[str]:
    """The names of the tensors that a run rounds to codes, and of the scales that it chooses for them."""
    rounding = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinear", "QGemm")
    return [name for node in model.graph.node if node.op_type.startswith(rounding) for name in node.output]


def cut_at(model: onnx.ModelProto, tensors: Feeds) -> Feeds:
    """Makes the readers of these tensors read new inputs instead, and returns their feeds."""
    feeds = {}
    for node in model.graph.node:
        for position, name in enumerate(node.input):
            if name in tensors:
                node.input[position] = f"{name}:given"
                feeds[node.input[position]] = tensors[name]
    for name, x in feeds.items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, x.shape))
    return feeds


def outputs(model: Path | onnx.ModelProto, feeds: Feeds) -> Feeds:
    with gearline.compile(model) as compiled:
        return dict(compiled.run(feeds))


def compare(folder: Path) -> Outcome:
    """A last bit can decide how an activation is rounded, and a deep model amplifies that step.

    So a model that rounds is judged step by step: each of its parts gets ONNX Runtime's codes, and must give the next.
    """
    model, stored = onnx.load(folder / "model.onnx"), np.load(folder / "inputs.npz")
    feeds = {name: x.astype(object) if x.dtype.kind == "U" else x for name, x in stored.items()}
    names = [y.name for y in model.graph.output]
    rounded = [name for name in rounded_tensors(model) if name not in names]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in rounded)
    want = reference(model, feeds)

    def error_of(got: Feeds) -> float:
        return relative_error([got[name] for name in names], [want[name] for name in names])

    halves = any(weight.data_type == onnx.TensorProto.FLOAT16 for weight in model.graph.initializer)
    rough = halves or any(node.op_type in ROUNDS_INSIDE for node in model.graph.node)
    error, tolerance = error_of(outputs(folder / "model.onnx", feeds)), ROUGH_TOLERANCE if rough else TOLERANCE
    if not rounded:
        return Outcome(error <= tolerance, error)
    got = outputs(model, feeds | cut_at(model, {name: want[name] for name in rounded}))
    codes = [name for name in rounded if want[name].dtype.kind in "iu"]
    distances = np.concatenate([np.abs(got[name].astype(np.int16) - want[name]).ravel() for name in codes])
    stepwise, off = error_of(got), float(np.mean(distances > 0))
    return Outcome(stepwise <= tolerance and distances.max() <= 1 and off <= MOST_CODES_OFF, error, stepwise, off)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--root", type=Path, default=DEFAULT_ROOT)
    parser.add_argument("folders", nargs="*", type=Path)
    args = parser.parse_args()
    built = (inputs.parent for group in ("wild", "rewritten") for inputs in sorted(args.root.glob(f"{group}/*/*.npz")))
    if not (folders := args.folders or list(built)):
        parser.error(f"There are no models in {args.root}. Build them with benchmarks.wild and benchmarks.rewrites.")
    rows = []
    for folder in folders:
        try:
            outcome = in_new_process(compare, folder)
        except gearline.Error as error:
            print(f"{folder.name}: {error}", file=sys.stderr)
            outcome = Outcome(False)
        figures = (
            NONE if x is None else f"{x:.0e}" for x in (outcome.error, outcome.stepwise_error, outcome.codes_off)
        )
        rows.append([folder.name, "yes" if outcome.matches else "no", *figures])
        print(*rows[-1], file=sys.stderr, flush=True)
    print(table(["File", "Matches", "Error", "Stepwise error", "Codes off"], rows, 2))
    sys.exit(any(row[1] == "no" for row in rows))


if __name__ == "__main__":
    main()
