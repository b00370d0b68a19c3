"""The native engine: from a graph in kernel form to a plan and the kernels that it calls."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx

from gearline.codegen.builder import THREAD_COUNT, Kernel
from gearline.codegen.system import float_mode
from gearline.engines.blocks import emit_segment, segments
from gearline.engines.control import emit_call
from gearline.engines.lowering import Lowering
from gearline.engines.schedule import schedule
from gearline.engines.views import View
from gearline.graph import dims
from gearline.graph.core import Graph, Opaque, Value
from gearline.graph.dims import Symbol
from gearline.kernels import task_loop
from gearline.ops.symbols import RUN_SEED
from gearline.plan.assembler import Assembler, Register
from gearline.plan.memory import Buffer
from gearline.plan.weights import Weights
from gearline.program.abi import Context, Status
from gearline.program.record import HostCall, Image, Results, Slot, Task
from gearline.program.steps import Private, Step
from gearline.target import Target

SWITCHES = ("fusion", "reuse_memory", "flush_denormals")  # what `disable` can turn off here


class Emitter:
    """Writes the plan of a model, and gathers all that the plan refers to."""

    def __init__(self, graph: Graph, output_names: Sequence[str], target: Target, disabled: Collection[str]) -> None:
        self.asm, self.lowering, self.weights = Assembler(), Lowering(target), Weights()
        self.tasks: list[Task] = []
        self.results: list[Results] = []
        self.host_calls: list[HostCall] = []
        self.attachments: dict[bytes, int] = {}
        self.kernel_at: dict[int, Kernel] = {}  # by the place in the plan that takes its offset
        self.addresses: dict[Buffer, tuple[Register, Register]] = {}  # a base that may change, and an offset
        self.arena, self.scratch = self.asm.region(), self.asm.region(address=Register(Private.SCRATCH))
        self.reuse_memory, self._fused = "reuse_memory" not in disabled, "fusion" not in disabled
        self._target, self._graph, self._output_names = target, graph, output_names
        self._objects: dict[Value, Register] = {}
        self._constants: dict[Value, View] = {}
        self._outputs: dict[int, Slot] = {}

        self.asm.context[Private.FLOAT_MODE] = float_mode(target, flush_denormals="flush_denormals" not in disabled)
        self.asm.symbols[RUN_SEED] = Register(Context.SEED)
        self.asm.symbols[THREAD_COUNT] = self.asm.set(self.asm.fresh(), Register(Context.THREADS))
        lengths = [length for value in graph.inputs for length in value.type.shape or ()]
        self.input_symbols = list(dict.fromkeys(a for a in map(dims.as_atom, lengths) if isinstance(a, Symbol)))
        for symbol in self.input_symbols:
            self.asm.symbol(symbol)
        self.inputs = tuple(self.slot(value.name, value, self.asm.fresh()) for value in graph.inputs)
        self.block(graph, [Register(slot.address) for slot in self.inputs])
        self.asm.emit(Step.PAUSE, Status.DONE, 0)
        self.outputs = tuple(
            self._outputs.get(number) or self.slot(name, value, self._objects[value])
            for number, (name, value) in enumerate(zip(output_names, graph.outputs, strict=True))
        )

    def block(self, graph: Graph, inputs: Sequence[Register]) -> Sequence[View | None]:
        """Writes the steps of a graph whose inputs' addresses are in these registers, and gives its outputs."""
        main = graph is self._graph
        steps = schedule(graph, self._constant, fused=self._fused, own_outputs=main)
        for value, view, register in zip(graph.inputs, steps.inputs, inputs, strict=True):
            self.receive(value, view, register)
        outputs = {view.buffer: number for number, view in enumerate(steps.outputs) if view and main}
        self.addresses.update({buffer: (self.asm.fresh(), self.asm.constant(0)) for buffer in outputs})
        if main:
            self._output_views = steps.outputs
        for number, segment in enumerate(segments(steps, outputs)):
            emit_segment(self, segment, outputs, at_entry=main and number == 0)
            if segment.end:
                emit_call(self, segment.end)
        return steps.outputs

    def describe_output(self, number: int) -> None:
        """Computes an output's extents, ahead of asking for its array."""
        view = self._output_views[number]
        assert view
        self._outputs[number] = self.slot(self._output_names[number], Value(view.type), self.addresses[view.buffer][0])

    def _constant(self, value: Value) -> View:
        if value not in self._constants:
            assert value.data is not None
            view = self._constants[value] = View.dense(value.tensor)
            self.addresses[view.buffer] = Register(Context.WEIGHTS), self.asm.constant(self.weights.add(value.data))
        return self._constants[value]

    def address(self, view: View) -> tuple[Register, Register]:
        if view.buffer not in self.addresses:  # a concatenation of nothing, which no job writes
            return self.asm.constant(0), self.asm.constant(0)
        base, offset = self.addresses[view.buffer]
        return base, self.asm.add(offset, self.asm.dim(view.offset * view.type.dtype.itemsize))

    def handle(self, value: Value, view: View | None) -> Register:
        """A register with a dense value's address as it is now, or the number of an opaque value."""
        return self.asm.set(self.asm.fresh(), *self.address(view)) if view else self._objects[value]

    def receive(self, value: Value, view: View | None, register: Register) -> None:
        """The opposite of `handle`."""
        if view:
            self.addresses[view.buffer] = register, self.asm.constant(0)
        else:
            self._objects[value] = register

    def slot(self, name: str, value: Value, address: Register) -> Slot:
        type_ = value.type
        shape = None if type_.shape is None else tuple(n if isinstance(n, int) else str(n) for n in type_.shape)
        dtype = None if type_.dtype is None else type_.dtype.name
        if isinstance(type_, Opaque):
            return Slot(name, dtype, shape, None, address, type_.text)
        element = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(type_.dtype))
        return Slot(name, dtype, shape, tuple(map(self.asm.dim, type_.shape)), address, f"tensor({element.lower()})")

    def modules(self) -> list[str]:
        """The IR of each distinct function."""
        kernels = self.kernel_at.values()
        functions: dict[str, str] = {}
        for kernel in kernels:
            functions |= {kernel.name: kernel.text} | {routine.name: routine.text for routine in kernel.routines}
        return [*task_loop.modules(self._target), *functions.values()]

    def plan(self, image: Image) -> bytes:
        for place, kernel in self.kernel_at.items():
            self.asm.steps[place] = image.symbols[kernel.name]
        return self.asm.steps.tobytes()
