"""The records that describe a compiled model: `ValueInfo` and `ModelInfo`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gearline.program.record import Program, Slot, Task
from gearline.runtime.arrays import DType, dtype_named
from gearline.runtime.executor import Executor


@dataclass(frozen=True)
class ValueInfo:
    """An input or an output."""

    name: str
    dtype: DType | None  # None for what is not a tensor
    shape: tuple[int | str, ...] | None  # lengths and dim names; None where the rank is not known
    onnx_type: str = field(default="", repr=False)  # such as "seq(tensor(float))"
    layout: str | None = None  # such as "NHWC"; None for the ONNX model's own, which ONNX does not name
    gears: tuple[ValueInfo, ...] = field(default=(), repr=False)  # the same value in each of `ModelInfo.gears`

    @property
    def nbytes(self) -> int | None:
        """The size of its array. None if a length varies, or if it is no numeric tensor."""
        lengths = [length for length in self.shape or () if isinstance(length, int)]
        if self.dtype is None or self.dtype.hasobject or self.shape is None or len(lengths) < len(self.shape):
            return None
        return math.prod(lengths) * self.dtype.itemsize


def value_info(slot: Slot, layout: str | None = None) -> ValueInfo:
    return ValueInfo(slot.name, dtype_named(slot.dtype) if slot.dtype else None, slot.shape, slot.onnx_type, layout)


def input_infos(program: Program) -> list[ValueInfo]:
    pixels = {name: "NV12" if image.get("format") == "NV12" else "NHWC" for name, image in program.preprocess.items()}
    layouts = program.input_layouts | pixels
    return [_in_gears(program, slot, layouts, ()) for slot in program.state.fed(program.inputs)]


def output_infos(program: Program) -> list[ValueInfo]:
    slots = program.state.returned(program.outputs)
    return [_in_gears(program, slot, program.output_layouts, program.gears.output_shapes) for slot in slots]


def _in_gears(
    program: Program, slot: Slot, layouts: Mapping[str, str], shapes: Sequence[Mapping[str, tuple[int | str, ...]]]
) -> ValueInfo:
    """`shapes` are those that the compiler has recorded for the gears. Others follow from the names of the dims."""
    general, gears = value_info(slot, layouts.get(slot.name)), []
    for number, binding in enumerate(program.gears.bindings):
        bound = slot.shape and tuple(binding.get(n, n) if isinstance(n, str) else n for n in slot.shape)
        gears.append(replace(general, shape=shapes[number].get(slot.name, bound) if number < len(shapes) else bound))
    return replace(general, gears=tuple(gears)) if gears else general


@dataclass(frozen=True)
class ModelInfo:
    """How a model was compiled, and what it needs."""

    target: str
    system: str  # "linux" or "windows"
    features: tuple[str, ...]  # the instructions that the processor must have, by Linux's names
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
        system=program.system,
        features=program.features,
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
