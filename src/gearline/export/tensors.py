"""Code that checks the caller's tensors, and binds them to a context."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.codegen.values import Pointer, Val
from gearline.export.builder import Runtime
from gearline.export.interface import UNKNOWN, Code, Tensor
from gearline.graph.dtypes import I64, U8, U64
from gearline.program.abi import LONGEST_AXIS, WORD, Context
from gearline.program.record import Slot
from gearline.runtime.arrays import dtype_named


class Tensors:
    """Emits the checks of one call's inputs and outputs. While `planning`, no data is looked at."""

    def __init__(self, k: Runtime, model: Pointer, inputs: Val, outputs: Val, planning: Val) -> None:
        self._k, self._model, self._planning = k, model, planning
        self._inputs, self._outputs = k.words(inputs), k.words(outputs)
        self._context, self._spans = model + k.common.context, model + k.common.spans
        self._dims: dict[str, Val] = {}
        for role, address, slots in ("inputs", inputs, k.program.inputs), ("outputs", outputs, k.program.outputs):
            if slots:
                k.refuse_if(address.eq(0), model, Code.INVALID_ARGUMENT, f"The array of {role} is NULL.")
        k.c("memset", k.address(self._spans), 0, 2 * WORD * k.common.span_count)

    def bind_inputs(self) -> None:
        k, first_use = self._k, dict[int, str]()
        for number, slot in enumerate(k.program.inputs):
            tensor, subject = self._inputs + number * Tensor.WORDS, self._subject(slot)
            data, capacity = tensor[Tensor.DATA], tensor[Tensor.CAPACITY]
            lengths = [tensor[Tensor.SHAPE + axis] for axis in range(len(slot.shape or ()))]
            if default := k.program.defaults.get(slot.name):
                absent = data.eq(0)
                data = k.select(absent, self._context[Context.WEIGHTS] + default.offset, data)
                capacity = k.select(absent, -1, capacity)
                lengths = [k.select(absent, own, given) for own, given in zip(default.shape, lengths, strict=False)]
            self._bind_lengths(slot, lengths, first_use)
            size = self._bytes(subject, slot, lengths)
            with k.when(~self._planning):
                self._place(Code.INVALID_INPUT, subject, slot, data, capacity, size)
                self._spans[2 * number], self._spans[2 * number + 1] = data, data + size
                for i in k.loop(k.index(size)) if slot.dtype == "bool" else ():
                    self._refuse_if(k.pointer(data, U8)[i] > 1, subject, " must hold only the bytes 0 and 1.")

    def _subject(self, slot: Slot) -> str:
        return f"{'Input' if self._k.program.state.fed([slot]) else 'Variable'} {slot.name!r}"

    def _bind_lengths(self, slot: Slot, lengths: Sequence[Val], first_use: dict[int, str]) -> None:
        for axis, (dim, register, length) in enumerate(zip(slot.shape or (), slot.extents or (), lengths, strict=True)):
            found = f"{self._subject(slot)} has length ", length, f" on axis {axis}"
            if isinstance(dim, int):
                self._refuse_if(length.ne(dim), *found, f", and must have {dim}.")
            elif register in first_use:
                other = self._context[register]
                self._refuse_if(length.ne(other), *found, f", but {dim} is ", other, f" in {first_use[register]!r}.")
            else:
                low, high = self._k.program.ranges.get(dim, (0, LONGEST_AXIS))
                self._refuse_if((length < low) | (length > high), *found, f", and {dim} must be {low} to {high}.")
                self._context[register] = self._dims[dim] = length
                first_use[register] = slot.name

    def forecast_outputs(self) -> None:
        """Fills in outputs' shapes from their declarations, for those that planning does not reach."""
        k = self._k
        for number, slot in enumerate(k.program.outputs):
            shape, unknown = slot.shape or (), k.constant(UNKNOWN, I64)
            lengths = [k.constant(n, I64) if isinstance(n, int) else self._dims.get(n, unknown) for n in shape]
            is_known = all(length is not unknown for length in lengths)
            size = self._bytes(f"Output {slot.name!r}", slot, lengths) if is_known else unknown
            self._describe(number, lengths, size)

    def bind_outputs(self, request: Val) -> None:
        """Answers a request for results. All are described first, so that one more run will do if some lack room."""
        k, slots = self._k, self._k.program.outputs
        flags = bytes(number in results.outputs for results in k.program.results for number in range(len(slots)))
        wanted = k.pointer(k.stored(flags), U8) + k.index(request) * len(slots)
        for number, slot in enumerate(slots):
            with k.when(wanted[number].ne(0)):
                lengths = [self._context[register] for register in slot.extents or ()]
                self._describe(number, lengths, self._bytes(f"Output {slot.name!r}", slot, lengths))
        for number, slot in enumerate(slots):
            with k.when(wanted[number].ne(0) & ~self._planning):
                tensor, subject = self._outputs + number * Tensor.WORDS, f"Output {slot.name!r}"
                data, size = tensor[Tensor.DATA], tensor[Tensor.BYTES]
                self._place(Code.SMALL_OUTPUT, subject, slot, data, tensor[Tensor.CAPACITY], size)
                self.claim(len(k.program.inputs) + number, subject, data, size)

    def claim(self, span: int, subject: str, start: Val, size: Val) -> None:
        """Records memory that the run writes, and refuses it if it overlaps another tensor's."""
        k, end = self._k, start + size
        for other in k.loop(k.common.span_count):
            overlaps = k.larger(start, self._spans[2 * other]) < k.smaller(end, self._spans[2 * other + 1])
            message = f"{subject} overlaps an input, an output or the workspace. Give it memory of its own."
            k.refuse_if(overlaps, self._model, Code.INVALID_ARGUMENT, message)
        self._spans[2 * span], self._spans[2 * span + 1] = start, end

    def _describe(self, number: int, lengths: Sequence[Val], size: Val) -> None:
        tensor = self._outputs + number * Tensor.WORDS
        tensor[Tensor.BYTES] = size
        for axis, length in enumerate(lengths):
            tensor[Tensor.SHAPE + axis] = length

    def _place(self, too_small: Code, subject: str, slot: Slot, data: Val, capacity: Val, size: Val) -> None:
        k, element = self._k, dtype_named(slot.dtype or "").itemsize
        room = k.select(data.eq(0), 0, capacity)
        message = f"{subject} takes ", size, " bytes, but its data has room for ", room, "."
        k.refuse_if(room.to(U64) < size.to(U64), self._model, too_small, *message)
        misaligned = f"The data of {subject[0].lower()}{subject[1:]} must start at a multiple of {element} bytes."
        k.refuse_if((data & element - 1).ne(0), self._model, Code.INVALID_ARGUMENT, misaligned)
        self._context[slot.address] = k.select(data.eq(0), k.address(self._context), data)  # never null, even if empty

    def _bytes(self, subject: str, slot: Slot, lengths: Sequence[Val]) -> Val:
        k = self._k
        size, too_large = k.constant(dtype_named(slot.dtype or "").itemsize, I64), None
        for length in lengths:
            size, overflowed = k.overflowing("mul", size, length)
            too_large = overflowed if too_large is None else too_large | overflowed
        if too_large is not None:
            k.refuse_if(too_large, self._model, Code.OUT_OF_MEMORY, f"{subject} would be too large to address.")
        return size

    def _refuse_if(self, test: Val, *message: str | Val) -> None:
        self._k.refuse_if(test, self._model, Code.INVALID_INPUT, *message)
