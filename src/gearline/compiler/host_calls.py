"""Makes the Python functions that answer a program's host calls."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Callable
from typing import Any, Protocol

import onnx

from gearline.compiler.options import Options, still_known
from gearline.fallback.specialise import Function
from gearline.fallback.stored import function_for, interpreter
from gearline.passes.precision import Precision
from gearline.program.record import CompiledWith, HostCall, Program
from gearline.system.deadline import time_left
from gearline.system.encryption import keeping_secret


class Runnable(Protocol):
    def run(self, feeds: dict[str, Any], *, timeout: float | None) -> dict[str, Any]: ...


def prepare(program: Program, call: HostCall, start: Callable[[Program], Runnable]) -> Function:
    """Makes the function for one host call. `start` loads a part that is compiled on first use."""
    stored = program.attachments[call.model]
    if call.mode == "interpret":
        return function_for(call.mode, stored, (), interpreter(random.Random(program.seed)))
    seeds = random.Random(None if program.seed is None else f"{program.seed} {call.model}")

    def compiler(model: onnx.ModelProto) -> Function:
        from gearline.compiler.stages import build  # most host calls never need LLVM

        seed = None if program.seed is None else seeds.getrandbits(63)
        with keeping_secret(program.origin.secret):
            runnable = start(build(model, _options_for_part(program.options, seed)))
        inputs, outputs = ([value.name for value in values] for values in (model.graph.input, model.graph.output))

        def run(values: list[Any]) -> list[Any]:
            results = runnable.run(dict(zip(inputs, values, strict=True)), timeout=time_left())
            return [results[name] for name in outputs]

        return run

    return function_for(call.mode, stored, call.constants, compiler)


def _options_for_part(whole: CompiledWith, seed: int | None) -> Options:
    """The options for a part that is compiled on first use. Calibration never saw it, so then none lower it."""
    options = Options(engines=whole.engines, disable=still_known(whole.disable), seed=seed)
    if whole.calibrated:
        return options
    kept = Precision(kept=frozenset(whole.kept))
    return dataclasses.replace(options, precision=whole.precision, weights=whole.weights, measured=kept)
