"""The records that describe a compiled model: `ValueInfo` and `ModelInfo`."""

from __future__ import annotations

from dataclasses import dataclass, field

from gearline.program.record import Slot, Task
from gearline.runtime.arrays import DType, dtype_named
from gearline.runtime.executor import Executor


@dataclass(frozen=True)
class ValueInfo:
    """An input or an output."""

    name: str
    dtype: DType | None  # None for what is not a tensor
    shape: tuple[int | str, ...] | None  # lengths and dim names; None where the rank is not known
    onnx_type: str = field(default="", repr=False)  # such as "seq(tensor(float))"


def value_info(slot: Slot) -> ValueInfo:
    return ValueInfo(slot.name, dtype_named(slot.dtype) if slot.dtype else None, slot.shape, slot.onnx_type)


@dataclass(frozen=True)
class ModelInfo:
    """How a model was compiled, and what it needs."""

    target: str
    threads: int  # the most that one run uses in this process
    gears: list[dict[str, int]]  # the lengths of dims that have code of their own
    engines: tuple[str, ...]  # those that have work to do
    tasks: tuple[Task, ...] = field(repr=False)
    streams: int  # each task says which it is on
    events: int  # the counters through which they wait for each other
    stages: int
    host_nodes: tuple[str, ...]  # the nodes that run in Python
    weight_bytes: int
    precision: str
    weights: str | None  # "int8" or "int4", if they have been rounded to that
    kept: tuple[str, ...]  # the nodes that `keep_precision` or `tolerance` has exempted from both
    _executor: Executor = field(repr=False, compare=False)

    def arena_bytes(self, /, **dims: int) -> int:
        """The work memory of one run with these dims. A dim that is left out takes its upper bound or largest gear.

        Inputs, outputs and buffers whose size depends on values are not counted. The model's own code does the sum,
        so this works only on a processor that can run it.
        """
        return self._executor.arena_bytes(dims)


def model_info(executor: Executor) -> ModelInfo:
    program, options = executor.program, executor.program.options
    in_python = [call for call in program.host_calls if call.mode != "specialise"]
    native = program.tasks or len(in_python) < len(program.host_calls) or not in_python
    if in_python and "native" not in options.engines:
        native = False  # its tasks only copy the host's results to the outputs
    return ModelInfo(
        target=program.target,
        threads=executor.threads,
        gears=[dict(gear) for gear in program.gears.bindings],
        engines=tuple(name for name, used in (("native", native), ("host", in_python)) if used),
        tasks=program.tasks,
        streams=len({task.stream for task in program.tasks}) or 1,
        events=len({task.stream for task in program.tasks if task.signals}),
        stages=program.stages,
        host_nodes=tuple(dict.fromkeys(node for call in in_python for node in call.nodes)),
        weight_bytes=program.weights.nbytes,
        precision=options.precision,
        weights=options.weights,
        kept=options.kept,
        _executor=executor,
    )
