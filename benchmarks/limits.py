"""What a model asks of a machine, and the most that this machine can do."""

import ctypes
import json
import math
import os
import platform
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import onnx
import onnxruntime

from gearline.onnx_io.source import read_model
from gearline.target import find_target

Shapes = list[list[int]]

# From the shapes of a node's inputs and of its first output.
MULTIPLY_ADDS: dict[str, Callable[[Shapes, list[int]], int]] = {
    "MatMul": lambda inputs, output: math.prod(output) * inputs[0][-1],
    "Gemm": lambda inputs, output: math.prod(inputs[0]) * output[1],
    "Conv": lambda inputs, output: math.prod(output) * math.prod(inputs[1][1:]),
    "ConvTranspose": lambda inputs, output: math.prod(inputs[0]) * math.prod(inputs[1][1:]),
}
# The float32 peak says nothing of these, or their work is not counted, so a model with one of them has no limit.
UNCOUNTED = {"Attention", "ConvInteger", "Einsum", "GRU", "LSTM", "MatMulInteger", "QLinearConv", "QLinearMatMul"}
CHAINS = 12  # independent sums: enough to hide the latency of two FMA units


def demand(model: Path, feeds: dict[str, np.ndarray]) -> dict[str, int | None]:
    graph = read_model(model).model.graph
    sizes = {
        tensor.name: math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in graph.initializer
    }
    # A table that is only looked up in is not read in full.
    read = {name for node in graph.node for name in node.input[node.op_type == "Gather" :]}
    counted = not any(node.op_type in UNCOUNTED for node in graph.node)
    return {
        "multiply_adds": multiply_adds(model, feeds) if counted else None,
        "weight_bytes": sum(sizes.values()),
        "read_bytes": sum(size for name, size in sizes.items() if name in read),
    }


def multiply_adds(model: Path, feeds: dict[str, np.ndarray]) -> int:
    """Shapes may depend on values, so they are taken from the profile of an unoptimised run."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")  # packed weights have no shape in the profile
    options.enable_profiling, options.log_severity_level = True, 3
    with tempfile.TemporaryDirectory() as scratch:
        options.profile_file_prefix = f"{scratch}/profile"
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        session.run(None, feeds)
        events = [event.get("args", {}) for event in json.loads(Path(session.end_profiling()).read_text())]
    total = 0
    for event in events:
        if event.get("op_name") in MULTIPLY_ADDS and "input_type_shape" in event:
            inputs, outputs = (
                [shape for typed in event[key] for shape in typed.values()]
                for key in ("input_type_shape", "output_type_shape")
            )
            total += MULTIPLY_ADDS[event["op_name"]](inputs, outputs[0])
    return total


def _loop(name: str, lanes: int, step: Callable[[int, str], str]) -> str:
    """The IR of `name(data, n)`, which takes n steps on each of CHAINS vectors, and stores them to keep them alive."""
    vector, chains = f"<{lanes} x float>", range(CHAINS)
    return "\n".join(
        [
            f'define void @{name}(ptr %data, i64 %n) "min-legal-vector-width"="{32 * lanes}" {{',
            "entry:",
            *(f"%at{c} = getelementptr {vector}, ptr %data, i64 {c}" for c in chains),
            *(f"%start{c} = load {vector}, ptr %at{c}, align 4" for c in chains),
            "br label %loop",
            "loop:",
            "%i = phi i64 [0, %entry], [%next, %loop]",
            *(f"%sum{c} = phi {vector} [%start{c}, %entry], [%new{c}, %loop]" for c in chains),
            *(step(c, vector) for c in chains),
            "%next = add i64 %i, 1",
            "%more = icmp ult i64 %next, %n",
            "br i1 %more, label %loop, label %done",
            "done:",
            *(f"store {vector} %new{c}, ptr %at{c}, align 4" for c in chains),
            "ret void\n}",
        ]
    )


def measure_rates(threads: int) -> dict[str, float]:
    """The best of several tries of a loop of nothing but multiply-adds, and of one that sums 1 GB of memory."""
    lanes = find_target("host").lanes

    def multiply_add(c: int, vector: str) -> str:
        return (
            f"%new{c} = call {vector} @llvm.fmuladd.v{lanes}f32({vector} %start0, {vector} %start1, {vector} %sum{c})"
        )

    def read(c: int, vector: str) -> str:
        return (
            f"%row{c} = getelementptr [{CHAINS} x {vector}], ptr %data, i64 %i, i64 {c}\n"
            f"%value{c} = load {vector}, ptr %row{c}, align 4\n%new{c} = fadd {vector} %sum{c}, %value{c}"
        )

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten()
    )
    vector = f"<{lanes} x float>"
    declaration = f"declare {vector} @llvm.fmuladd.v{lanes}f32({vector}, {vector}, {vector})"
    module = llvm.parse_assembly(
        "\n".join([declaration, _loop("peak", lanes, multiply_add), _loop("sum", lanes, read)])
    )
    cpus = sorted(os.sched_getaffinity(0))
    step_values = CHAINS * lanes
    rows = (1 << 28) // threads // step_values
    parts = np.ones((threads, rows, step_values), np.float32)

    with llvm.create_mcjit_compiler(module, machine) as engine, ThreadPoolExecutor(threads) as pool:
        engine.finalize_object()

        def steps_per_second(name: str, steps: int) -> float:
            function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(engine.get_function_address(name))

            def work(index: int) -> None:
                os.sched_setaffinity(0, {cpus[index % len(cpus)]})  # or two threads may spend a whole try on one CPU
                function(parts[index].ctypes.data, steps)

            best = math.inf
            for _ in range(12):
                start = time.perf_counter()
                list(pool.map(work, range(threads)))
                best = min(best, time.perf_counter() - start)
            return threads * steps / best

        return {
            "gflops": steps_per_second("peak", 20_000_000) * 2 * step_values / 1e9,
            "gb_per_s": steps_per_second("sum", rows) * 4 * step_values / 1e9,
        }


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name} ({llvm.get_host_cpu_name()}, {find_target('host').name})"
