"""The plan's steps for the nodes that end a segment: bindings, branches, loops and host calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gearline.errors import InvalidInput
from gearline.graph import dims
from gearline.graph.core import Graph, Type, Value
from gearline.graph.dims import Dim, Symbol
from gearline.ops.control import Control, Host, If, Loop
from gearline.ops.movement import Concat
from gearline.ops.symbols import Bind
from gearline.plan.assembler import Assembler, Register
from gearline.plan.places import Places
from gearline.program.abi import Status
from gearline.program.opcodes import Opcode
from gearline.program.record import HostCall, Region
from gearline.schedule.jobs import Call
from gearline.schedule.views import View

Block = Callable[[Graph, Sequence[Register]], Sequence[View | None]]


class ControlFlow:
    """Writes the steps of control nodes. `block` writes a subgraph, given its inputs' registers."""

    def __init__(self, asm: Assembler, places: Places, block: Block) -> None:
        self._asm, self._places, self._block = asm, places, block
        self.host_calls: list[HostCall] = []
        self.attachments: dict[bytes, int] = {}

    def emit(self, call: Call) -> None:
        op, asm = call.node.op, self._asm
        inputs = [self._places.handle(value, view) for value, view in zip(call.node.inputs, call.inputs, strict=True)]
        if isinstance(op, Bind):
            asm.load([asm.symbol(symbol) for symbol in op.symbols], inputs[0])
            return
        assert isinstance(op, Control)
        for symbol in op.binds:
            asm.symbol(symbol)
        outputs = [asm.fresh() for _ in call.outputs]
        if isinstance(op, If):
            self._branch(op, call, inputs, outputs)
        elif isinstance(op, Loop):
            self._loop(op, call, inputs, outputs)
        else:
            assert isinstance(op, Host)
            self._host(op, call, inputs, outputs)
        for value, view, register in zip(call.node.outputs, call.outputs, outputs, strict=True):
            self._places.receive(value, view, register)

    def _bind(self, bindings: dict[Symbol, Dim]) -> None:
        """Assigns symbols in parallel, since one's new value may be another's old one."""
        values = [self._asm.set(self._asm.fresh(), self._asm.dim(length)) for length in bindings.values()]
        for symbol, value in zip(bindings, values, strict=True):
            self._asm.set(self._asm.symbol(symbol), value)

    def _keep(self, value: Value, view: View | None, region: Region, result: Register) -> None:
        """Copies a subgraph's output out of memory that is about to be reused."""
        size = self._asm.dim(_bytes(value))
        self._asm.copy(address := self._asm.reserve(region, size), self._places.handle(value, view), size)
        self._asm.set(result, address)

    def _append(self, region: Region, used: Dim, source: Register, size: Dim) -> None:
        """Copies `size` bytes to the end of the `used` ones, in a region that keeps its contents as it grows."""
        asm = self._asm
        end = asm.set(asm.fresh(), asm.reserve(region, asm.dim(used + size)), asm.dim(used))
        asm.copy(end, source, asm.dim(size))

    def _branch(self, op: If, call: Call, inputs: list[Register], outputs: list[Register]) -> None:
        regions = [self._asm.region() for _ in outputs]
        for test, graph in ((op.test, op.then), (-1 - op.test, op.otherwise)):
            with self._asm.when(self._asm.dim(test)):
                for value, view, region, result in zip(
                    graph.outputs, self._block(graph, inputs), regions, outputs, strict=True
                ):
                    self._keep(value, view, region, result)
                self._bind(_bindings(op, call.node.outputs, graph.outputs))

    def _loop(self, op: Loop, call: Call, inputs: list[Register], outputs: list[Register]) -> None:
        asm, body, n, index = self._asm, op.body, op.carried, self._asm.symbol(op.index)
        stacks = call.node.outputs[n:]
        rounds = [Value(Type(x.dtype, x.shape[1:])) for x in stacks]
        lengths = _bindings(op, rounds, body.outputs[n:])
        first = _bindings(op, body.inputs[:n], call.node.inputs[:n])
        lengths = {symbol: length for symbol, length in lengths.items() if symbol not in first}
        trips = asm.dim(op.trips)
        self._bind({op.index: 0} | dict.fromkeys(lengths, 0) | first)
        for i in sorted(set(range(n)) - dict(op.appended).keys()):
            asm.set(outputs[i], inputs[i])
        growing = {i: asm.region(keep=True, address=outputs[i]) for i, _ in op.appended}
        for i, region in growing.items():
            self._append(region, 0, inputs[i], _bytes(call.node.inputs[i]))
        stack_regions = [asm.region(keep=True, address=result) for result in outputs[n:]]

        go = asm.set(asm.fresh(), trips, asm.constant(-1))
        top = len(asm.steps)
        with asm.when(go):
            views = self._block(body, [*outputs[:n], *inputs[n:]])
            for symbol, length in lengths.items():
                test = asm.dim(dims.maximum(-op.index.dim, dims.equality(symbol.dim, length)))
                message = f"Node {call.node.origin[0]!r}: a stacked output must have one shape in all rounds."
                asm.require(test, InvalidInput.code, [message], call.node.origin[0])
            for value, view, region in zip(body.outputs[n:], views[n:], stack_regions, strict=True):
                self._append(region, _bytes(value) * op.index.dim, self._places.handle(value, view), _bytes(value))
            # The next values may be views of the present ones, so rounds write to two places in turn.
            following = [asm.fresh() for _ in range(n)]
            for turn in (op.index.dim % 2 - 1, -(op.index.dim % 2)):
                with asm.when(asm.dim(turn)):
                    for value, view, result in zip(body.outputs, views, following, strict=False):
                        self._keep(value, view, asm.region(), result)
            for i, (result, address) in enumerate(zip(outputs, following, strict=False)):
                if i in growing:  # last, since its memory may move
                    self._append(growing[i], _bytes(body.inputs[i]), address, _bytes(body.outputs[i]))
                else:
                    asm.set(result, address)
            left = asm.add(trips, asm.dim(-2 - op.index.dim))
            asm.emit(Opcode.MIN, go, left, asm.dim(op.again))
            self._bind(lengths | _bindings(op, body.inputs[:n], _next_values(op)) | {op.index: op.index.dim + 1})
            asm.emit(Opcode.JUMP, asm.constant(-1), top)
        for stack in stacks:
            if isinstance(count := dims.as_atom(stack.shape[0]), Symbol) and count in op.binds:
                asm.set(asm.symbol(count), index)

    def _host(self, op: Host, call: Call, inputs: list[Register], outputs: list[Register]) -> None:
        given, taken = (
            tuple(
                self._places.slot(value.name, value, register)
                for value, register in zip(values, registers, strict=True)
            )
            for values, registers in ((call.node.inputs, inputs), (call.node.outputs, outputs))
        )
        model = self.attachments.setdefault(op.model, len(self.attachments))
        self.host_calls.append(HostCall(op.mode, model, call.node.origin, given, taken, op.constants))
        self._asm.emit(Opcode.PAUSE, Status.HOST_CALL, len(self.host_calls) - 1)


def _bindings(op: Control, declared: Sequence[Value], actual: Sequence[Value]) -> dict[Symbol, Dim]:
    """The values that the operator's symbols take from tensors' lengths."""
    pairs = (pair for a, b in zip(declared, actual, strict=True) for pair in zip(a.shape, b.shape, strict=True))
    return {atom: length for dim, length in pairs if isinstance(atom := dims.as_atom(dim), Symbol) and atom in op.binds}


def _next_values(op: Loop) -> list[Value]:
    """Values with the shapes that the carried ones have after a round."""
    values = op.body.outputs[: op.carried]
    for i, axis in op.appended:
        values[i] = Value(Concat(axis).infer(op.body.inputs[i], values[i])[0])
    return values


def _bytes(value: Value) -> Dim:
    return value.size * value.dtype.itemsize
