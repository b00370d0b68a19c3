"""A run of an exported model that has variables: what `runtime/variables.py` does, as machine code.

It works on *drafts*, which are copies of the variables' cells, and may give them other buffers. They become the values
only if the run succeeds. Of a value's own buffer, a run writes only the spare rows.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from gearline.codegen.values import Operand, Pointer, Val
from gearline.export.builder import Common, Runtime, symbol
from gearline.export.cells import Held, copy_cell, move_module
from gearline.export.interface import NO_ROOM_CODE, Cell, Code, Tensor
from gearline.graph.dtypes import BOOL, I64
from gearline.program.abi import LONGEST_AXIS, WORD, Context
from gearline.program.record import Slot
from gearline.program.variables import LEAST_ROWS, NO_ROOM

_PARAMETERS = "model", "inputs", "outputs", "workspace", "room", "planned"  # those of the run loop


def modules(common: Common) -> list[str]:
    return [_step(common), _Attempt(common).module(), move_module(common)]


def _step(common: Common) -> str:
    """Takes the run loop's place. It keeps the drafts or drops them, and frees the buffers that are left over."""
    k, count = Runtime(common, *_PARAMETERS), len(common.program.state.variables)
    model = k.words(k.parameters[0])
    copy_cell(k, model + common.drafts, model + common.values, count)
    code = k.c(symbol("attempt"), *k.parameters)
    keeps = code.eq(Code.OK) & k.parameters[-1].eq(0)
    for number in k.loop(count):
        value, draft = (model + (start + number * Cell.WORDS) for start in (common.values, common.drafts))
        with k.when(value[Cell.BLOCK].ne(draft[Cell.BLOCK])):
            k.c("free", k.select(keeps, value[Cell.BLOCK], draft[Cell.BLOCK]))
    with k.when(keeps):
        copy_cell(k, model + common.values, model + common.drafts, count)
    k.leave(code)
    return k.module("step")


class _Attempt:
    """Calls the run loop with all of the program's tensors, again and again until the variables have room."""

    def __init__(self, common: Common) -> None:
        self._k = k = Runtime(common, *_PARAMETERS)
        self._program, self._plan = common.program, common.program.state
        self._model, self._planning = k.words(k.parameters[0]), k.parameters[-1].ne(0)
        self._drafts = Held.all(k, self._model, common.drafts)
        self._members = [[d for d in self._drafts if d.x.growth == n] for n in range(len(self._plan.growths))]
        self._results = [(n, d) for n, d in enumerate(self._drafts) if d.x.result]
        self._reaches = [k.variable(k.constant(0, I64)) for _ in self._members]
        self._lengths = k.local(I64, len(self._members) + 1)  # receives each growth's next length

    def module(self) -> str:
        k, common, program = self._k, self._k.common, self._program
        address, inputs, outputs, *rest = k.parameters
        fed, returned = self._plan.fed(program.inputs), self._plan.returned(program.outputs)
        ours = [self._input(slot.name) for slot in fed]
        theirs = [self._output(number) for number, slot in enumerate(program.outputs) if slot in returned]
        for role, given, tensors in ("inputs", inputs, ours), ("outputs", outputs, theirs):
            if tensors:
                k.refuse_if(given.eq(0), self._model, Code.INVALID_ARGUMENT, f"The array of {role} is NULL.")
            for number, tensor in enumerate(tensors):
                k.c("memcpy", k.address(tensor), given + number * Tensor.WORDS * WORD, Tensor.WORDS * WORD)
        for draft in self._drafts:
            self._start(draft)
        for members in self._members:
            self._align(members)
        for number, draft in self._results:
            self._reserve(number, draft.bytes)

        with k.forever() as end:
            self._bind()
            tensors_at = (k.address(self._model + start) for start in (common.inputs, common.outputs))
            code, again = k.c(symbol("drive"), address, *tensors_at, *rest), k.variable(k.constant(0, BOOL))
            for number, tensor in enumerate(theirs):
                k.c("memcpy", outputs + number * Tensor.WORDS * WORD, k.address(tensor), Tensor.WORDS * WORD)
            with k.when(code.eq(NO_ROOM_CODE)):
                self._make_room()
                again.set(True)
            for number, draft in self._results:
                size = self._result(draft.x.result)[Tensor.BYTES]
                with k.when(code.eq(Code.SMALL_OUTPUT) & (size > self._spare(number)[Cell.ROOM])):
                    self._reserve(number, size + (size >> 1))
                    again.set(True)
            with k.when(~again.get()):
                k.pass_on(code)
                end()
        with k.when(~self._planning):
            self._finish()
        return k.module("attempt")

    def _start(self, draft: Held) -> None:
        """Gives a variable memory. If it is empty, the inputs decide axes such as the batch."""
        k, x, cell = self._k, draft.x, draft.cell
        is_first = cell[Cell.BLOCK].eq(0)
        if free := [axis for axis, n in enumerate(x.shape) if isinstance(n, str) and axis not in x.growing]:
            with k.when(functools.reduce(operator.or_, (length.eq(0) for length in draft.shape))):
                for source in x.sources:
                    length = self._input(source.input)[Tensor.SHAPE + source.input_axis]
                    # The run loop refuses a length that makes no sense, and says why.
                    cell[Cell.SHAPE + source.axis] = k.select((length < 0) | (length > LONGEST_AXIS), 0, length)
                    cell[Cell.DATA] = 0
            for axis in set(free) - {source.axis for source in x.sources} if x.name not in k.program.defaults else ():
                message = f"Variable {x.name!r} cannot start as zeros, since no input gives its dim {x.shape[axis]!r}."
                k.refuse_if(is_first, self._model, Code.INVALID_INPUT, message + " Set it first.")
        needs_memory = cell[Cell.DATA].eq(0)
        if x.growth is not None or x.overwritten:  # a first value lies in the weights, which are only for reading
            needs_memory |= is_first
        with k.when(needs_memory):
            self._move(draft, draft.length)

    def _align(self, members: Sequence[Held]) -> None:
        """Checks that the variables of a growth are equally long, and gives them equally many spare rows."""
        k, (first, *others) = self._k, members
        for other in others:
            lengths = " must be equally long, but have ", first.length, " and ", other.length, " rows."
            names = f"Variables {first.x.name!r} and {other.x.name!r}"
            k.refuse_if(first.length.ne(other.length), self._model, Code.INVALID_INPUT, names, *lengths)
        rows = functools.reduce(k.larger, (member.cell[Cell.ROWS] for member in members))
        for member in members:
            with k.when(member.cell[Cell.ROWS].ne(rows)):
                self._move(member, rows)

    def _move(self, draft: Held, rows: Val) -> None:
        k = self._k
        with k.when(~self._planning):
            draft.move(rows, kept=draft.cell[k.common.values - k.common.drafts + Cell.BLOCK])
        draft.cell[Cell.ROWS] = rows

    def _reserve(self, number: int, size: Val) -> None:
        """Makes room for a next value, in the buffer that the value before the present one has left."""
        k, spare = self._k, self._spare(number)
        with k.when(~self._planning & (spare[Cell.BLOCK].eq(0) | (size > spare[Cell.ROOM]))):
            spare[Cell.DATA] = 0
            k.pass_on(k.c(symbol("move"), k.address(self._model), k.address(spare), 1, size, 1, 1, 0))

    def _bind(self) -> None:
        """Fills in the tensors that the caller does not see."""
        k, anywhere = self._k, self._k.address(self._model)

        def describe(tensor: Pointer, data: Val, capacity: Operand, shape: Sequence[Operand] = ()) -> None:
            tensor[Tensor.DATA], tensor[Tensor.CAPACITY] = data, capacity
            for axis, length in enumerate(shape):
                tensor[Tensor.SHAPE + axis] = length

        for draft in self._drafts:
            shape = [draft.cell[Cell.ROWS] if axis == draft.axis else n for axis, n in enumerate(draft.shape)]
            # A plan has no data, but NULL would stand for the input's default.
            describe(self._input(draft.x.name), k.select(self._planning, anywhere, draft.cell[Cell.DATA]), -1, shape)
        for number, draft in self._results:
            describe(self._result(draft.x.result), self._spare(number)[Cell.DATA], self._spare(number)[Cell.ROOM])
        for number, (growth, members) in enumerate(zip(self._plan.growths, self._members, strict=True)):
            describe(self._input(growth.extent), anywhere, 0, [members[0].length, self._reaches[number].get(), 0])
            describe(self._result(growth.result), k.address(self._lengths + number), WORD)

    def _make_room(self) -> None:
        """Answers a growth's fault. Others of the same length get room too, since they would most likely ask next."""
        k, context = self._k, self._model + self._k.common.context
        registers = [
            [part for part in fault.message if isinstance(part, int)][:3] if fault.code == NO_ROOM else [0] * 3
            for fault in self._program.faults
        ]
        row = k.table(number for each in registers for number in each) + 3 * k.index(context[Context.DETAIL])
        asking, first, last = (context[k.index(row[column])] for column in range(3))
        full = k.constant(0, I64)
        for number, members in enumerate(self._members):
            full = k.select(asking.eq(number), members[0].length, full)
        for members, reach in zip(self._members, self._reaches, strict=True):
            length, rows = members[0].length, members[0].cell[Cell.ROWS]
            with k.when(length.eq(full) & ((last > rows) | (first < length - reach.get()))):
                more = k.larger(k.larger(rows * 2, last + (last >> 1)), LEAST_ROWS)
                reach.set(length)  # rows in use are written only in a copy
                for member in members:
                    self._move(member, k.select(last > rows, more, rows))

    def _finish(self) -> None:
        """Gives the drafts their next values. Nothing can fail after the checks."""
        k = self._k
        for _, draft in self._results:
            for axis, want in enumerate(draft.x.shape):
                if isinstance(want, int):
                    have = self._result(draft.x.result)[Tensor.SHAPE + axis]
                    found = f"The next value of variable {draft.x.name!r} has length ", have, f" on axis {axis}"
                    k.refuse_if(have.ne(want), self._model, Code.INVALID_INPUT, *found, f", and must have {want}.")
        for number, members in enumerate(self._members):
            for member in members:
                member.cell[Cell.SHAPE + member.x.growing[0]] = self._lengths[number]
        for number, draft in self._results:
            cell, spare, value = draft.cell, self._spare(number), self._model + (k.common.values + number * Cell.WORDS)
            with k.when(value[Cell.BLOCK].eq(cell[Cell.BLOCK])):
                value[Cell.BLOCK] = 0  # it becomes the spare, and is not to be freed
            for word in Cell.DATA, Cell.BLOCK, Cell.ROOM:
                cell[word], spare[word] = spare[word], cell[word]
            for axis in range(len(draft.x.shape)):
                cell[Cell.SHAPE + axis] = self._result(draft.x.result)[Tensor.SHAPE + axis]

    def _spare(self, number: int) -> Pointer:
        return self._model + (self._k.common.spares + number * Cell.WORDS)

    def _input(self, name: str) -> Pointer:
        return self._model + (self._k.common.inputs + _position(self._program.inputs, name) * Tensor.WORDS)

    def _output(self, number: int) -> Pointer:
        return self._model + (self._k.common.outputs + number * Tensor.WORDS)

    def _result(self, name: str | None) -> Pointer:
        return self._output(_position(self._program.outputs, name))


def _position(slots: Sequence[Slot], name: str | None) -> int:
    return next(number for number, slot in enumerate(slots) if slot.name == name)
