"""The plan's steps for the nodes that end a segment: bindings, branches, loops and host calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gearline.engines.schedule import Call
from gearline.engines.views import View
from gearline.errors import InvalidInput
from gearline.graph import dims
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim, Symbol
from gearline.ops.control import Control, Host, If, Loop
from gearline.ops.symbols import Bind
from gearline.plan.assembler import Register
from gearline.program.abi import WORD, Status
from gearline.program.record import HostCall
from gearline.program.steps import Step

if TYPE_CHECKING:
    from gearline.engines.native import Emitter


def emit_call(e: Emitter, call: Call) -> None:
    op, asm = call.node.op, e.asm
    inputs = [e.handle(value, view) for value, view in zip(call.node.inputs, call.inputs, strict=True)]
    if isinstance(op, Bind):
        for i, symbol in enumerate(op.symbols):
            asm.emit(Step.LOAD, asm.symbol(symbol), asm.set(asm.fresh(), inputs[0], asm.constant(i * WORD)))
        return
    assert isinstance(op, Control)
    for symbol in op.binds:
        asm.symbol(symbol)
    outputs = [asm.fresh() for _ in call.outputs]
    if isinstance(op, If):
        _branch(e, op, call, inputs, outputs)
    elif isinstance(op, Loop):
        _loop(e, op, call, inputs, outputs)
    else:
        assert isinstance(op, Host)
        _host(e, op, call, inputs, outputs)
    for value, view, register in zip(call.node.outputs, call.outputs, outputs, strict=True):
        e.receive(value, view, register)


def _bindings(op: Control, declared: Sequence[Value], actual: Sequence[Value]) -> dict[Symbol, Dim]:
    """The values that the operator's symbols take from tensors' lengths."""
    pairs = (pair for a, b in zip(declared, actual, strict=True) for pair in zip(a.shape, b.shape, strict=True))
    return {atom: length for dim, length in pairs if isinstance(atom := dims.as_atom(dim), Symbol) and atom in op.binds}


def _bind(e: Emitter, bindings: dict[Symbol, Dim]) -> None:
    """All at once, since one symbol's new value may be another's old one."""
    values = [e.asm.set(e.asm.fresh(), e.asm.dim(length)) for length in bindings.values()]
    for symbol, value in zip(bindings, values, strict=True):
        e.asm.set(e.asm.symbol(symbol), value)


def _bytes(value: Value) -> Dim:
    return value.size * value.dtype.itemsize


def _keep(e: Emitter, value: Value, view: View | None, region: int, result: Register) -> None:
    """Copies a subgraph's output out of memory that is about to be reused."""
    size = e.asm.dim(_bytes(value))
    e.asm.emit(Step.COPY, address := e.asm.reserve(region, size), e.handle(value, view), size)
    e.asm.set(result, address)


def _branch(e: Emitter, op: If, call: Call, inputs: list[Register], outputs: list[Register]) -> None:
    regions = [e.asm.region() for _ in outputs]
    for test, graph in ((op.test, op.then), (-1 - op.test, op.otherwise)):
        with e.asm.when(e.asm.dim(test)):
            for value, view, region, result in zip(
                graph.outputs, e.block(graph, inputs), regions, outputs, strict=True
            ):
                _keep(e, value, view, region, result)
            _bind(e, _bindings(op, call.node.outputs, graph.outputs))


def _loop(e: Emitter, op: Loop, call: Call, inputs: list[Register], outputs: list[Register]) -> None:
    asm, body, n, index = e.asm, op.body, op.carried, e.asm.symbol(op.index)
    stacks = call.node.outputs[n:]
    rounds = [Value(Type(x.dtype, x.shape[1:])) for x in stacks]
    lengths = _bindings(op, rounds, body.outputs[n:])
    first = _bindings(op, body.inputs[:n], call.node.inputs[:n])
    lengths = {symbol: length for symbol, length in lengths.items() if symbol not in first}
    trips = asm.dim(op.trips)
    _bind(e, {op.index: 0} | dict.fromkeys(lengths, 0) | first)
    for result, start in zip(outputs, inputs[:n], strict=False):
        asm.set(result, start)
    stack_regions = [asm.region(keep=True, address=result) for result in outputs[n:]]

    go = asm.set(asm.fresh(), trips, asm.constant(-1))
    top = len(asm.steps)
    with asm.when(go):
        views = e.block(body, [*outputs[:n], *inputs[n:]])
        for symbol, length in lengths.items():
            test = asm.dim(dims.maximum(-op.index.dim, dims.equality(symbol.dim, length)))
            message = f"Node {call.node.origin[0]!r}: a stacked output must have one shape in all rounds."
            asm.require(test, InvalidInput.code, [message])
        for value, view, region in zip(body.outputs[n:], views[n:], stack_regions, strict=True):
            base = asm.reserve(region, asm.dim(_bytes(value) * (op.index.dim + 1)))
            end = asm.set(asm.fresh(), base, asm.dim(_bytes(value) * op.index.dim))
            asm.emit(Step.COPY, end, e.handle(value, view), asm.dim(_bytes(value)))
        # The next values may be views of the present ones, so rounds write to two places in turn.
        following = [asm.fresh() for _ in range(n)]
        for turn in (op.index.dim % 2 - 1, -(op.index.dim % 2)):
            with asm.when(asm.dim(turn)):
                for value, view, result in zip(body.outputs, views, following, strict=False):
                    _keep(e, value, view, asm.region(), result)
        for result, address in zip(outputs, following, strict=False):
            asm.set(result, address)
        left = asm.add(trips, asm.dim(-2 - op.index.dim))
        asm.emit(Step.MIN, go, left, asm.dim(op.again))
        _bind(e, lengths | _bindings(op, body.inputs[:n], body.outputs[:n]) | {op.index: op.index.dim + 1})
        asm.emit(Step.JUMP, asm.constant(-1), top)
    for stack in stacks:
        if isinstance(count := dims.as_atom(stack.shape[0]), Symbol) and count in op.binds:
            asm.set(asm.symbol(count), index)


def _host(e: Emitter, op: Host, call: Call, inputs: list[Register], outputs: list[Register]) -> None:
    given, taken = (
        tuple(e.slot(value.name, value, register) for value, register in zip(values, registers, strict=True))
        for values, registers in ((call.node.inputs, inputs), (call.node.outputs, outputs))
    )
    model = e.attachments.setdefault(op.model, len(e.attachments))
    e.host_calls.append(HostCall(op.mode, model, call.node.origin, given, taken, op.constants))
    e.asm.emit(Step.PAUSE, Status.HOST_CALL, len(e.host_calls) - 1)
