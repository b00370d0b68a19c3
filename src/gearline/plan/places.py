"""Maps each buffer and value to the registers that hold its address."""

from __future__ import annotations

import onnx

from gearline.graph.core import Opaque, Value
from gearline.plan.assembler import Assembler, Register
from gearline.plan.weights import Weights
from gearline.program.record import Slot
from gearline.schedule.uses import Buffer
from gearline.schedule.views import View

Address = tuple[Register, Register]  # a base that may change, and an offset


class Places:
    def __init__(self, asm: Assembler, weights: Weights) -> None:
        self._asm, self._weights = asm, weights
        self._addresses: dict[Buffer, Address] = {}
        self._objects: dict[Value, Register] = {}
        self._constants: dict[Value, View] = {}
        self._in_weights: dict[Buffer, int] = {}

    def put(self, buffer: Buffer, base: Register, offset: Register | None = None) -> None:
        self._addresses[buffer] = base, self._asm.constant(0) if offset is None else offset

    def base(self, buffer: Buffer) -> Register:
        return self._addresses[buffer][0]

    def start(self, buffer: Buffer) -> Address:
        return self._addresses.get(buffer) or (self._asm.constant(0), self._asm.constant(0))

    def constant(self, value: Value) -> View:
        if value not in self._constants:
            assert value.data is not None
            view = self._constants[value] = View.dense(value.tensor)
            offset = self._in_weights[view.buffer] = self._weights.add(value.data)
            self.put(view.buffer, self._asm.weights, self._asm.constant(offset))
        return self._constants[value]

    def offset_in_weights(self, buffer: Buffer) -> int | None:
        """A constant's offset in the weight blob, or None for any other buffer."""
        return self._in_weights.get(buffer)

    def address(self, view: View, copy: Address | None = None) -> Address:
        """The address of a view's first element: in its buffer, or in a `copy` of that."""
        asm = self._asm
        if view.buffer not in self._addresses:  # a concatenation of nothing, which no job writes
            return asm.constant(0), asm.constant(0)
        base, offset = copy or self._addresses[view.buffer]
        return base, asm.add(offset, asm.dim(view.offset * view.type.dtype.itemsize))

    def handle(self, value: Value, view: View | None) -> Register:
        """A register with a dense value's address as it is now, or the number of an opaque value."""
        return self._asm.set(self._asm.fresh(), *self.address(view)) if view else self._objects[value]

    def receive(self, value: Value, view: View | None, register: Register) -> None:
        """Notes that a register holds a value's address, or an opaque value's number. It undoes `handle`."""
        if view:
            self.put(view.buffer, register)
        else:
            self._objects[value] = register

    def slot(self, name: str, value: Value, address: Register) -> Slot:
        type_ = value.type
        shape = None if type_.shape is None else tuple(n if isinstance(n, int) else str(n) for n in type_.shape)
        dtype = None if type_.dtype is None else type_.dtype.name
        if isinstance(type_, Opaque):
            return Slot(name, dtype, shape, None, address, type_.text)
        element = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(type_.dtype))
        return Slot(name, dtype, shape, tuple(map(self._asm.dim, type_.shape)), address, f"tensor({element.lower()})")
