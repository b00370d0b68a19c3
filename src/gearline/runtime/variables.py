"""Runs a program that has variables: feeds it their values, and keeps what it makes of them.

A run works on buffers of which it can change only the spare rows, and on new arrays. Its results become the state's
in one step at the end, so a run that fails, at any point, has changed nothing.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gearline.errors import InvalidInput, InvalidOption, Timeout
from gearline.program.abi import ALIGNMENT
from gearline.program.record import Program
from gearline.program.variables import LEAST_ROWS, Growth, Variable
from gearline.runtime.arrays import Array, DType, address_of, dtype_named
from gearline.runtime.cells import Cell
from gearline.runtime.context import NoRoom
from gearline.runtime.declarations import Declared, Relayout, declarations
from gearline.runtime.feeds import check_names
from gearline.runtime.outputs import check_output_name
from gearline.runtime.shapes import check_shape
from gearline.runtime.state import State, declare
from gearline.system import memory
from gearline.validation import check_timeout

Run = Callable[[Mapping[str, Any], Mapping[str, Array] | None, float | None], dict[str, Any]]


class Variables:
    """Runs one program on states. `own` is the state of runs that name none, and may be shared."""

    def __init__(self, program: Program, relayout: Relayout, own: State | None = None) -> None:
        plan = self._plan = program.state
        self._declarations, self._relayout = declarations(program), relayout
        self._defaults = set(program.defaults)
        self._inputs = dict.fromkeys(slot.name for slot in plan.fed(program.inputs))
        self._optional = self._defaults | {x.name for x in program.inputs if x.onnx_type.startswith("optional")}
        self._outputs = [slot.name for slot in plan.returned(program.outputs)]
        self._members = [[x for x in plan.variables if x.growth == n] for n in range(len(plan.growths))]
        # Next values whose type the compiler could not prove to be the variable's own.
        slots = {slot.name: slot for slot in program.outputs}
        self._doubtful = [x for x in plan.variables if x.result and slots[x.result].shape != x.shape]
        self._reads_fixed_shapes = all(
            not (x.result or x.growing or x.overwritten) and all(isinstance(n, int) for n in x.shape)
            for x in plan.variables
        )
        self.own, self._shared = State() if own is None else own, own is not None
        if plan.variables:
            self._declare(self.own)

    def close(self) -> None:
        if not self._shared:
            self.own.reset()

    def new_state(self, shared: str | os.PathLike[str] | None = None) -> State:
        self._declare(state := State(shared=shared))
        return state

    def run(
        self, run: Run, feeds: Mapping[str, Any], out: Mapping[str, Array] | None, timeout: float | None, state: object
    ) -> dict[str, Any]:
        state = self.own if state is None else state
        if not isinstance(state, State):
            raise InvalidOption(f"state must come from a model's new_state(), and not be a {type(state).__name__}.")
        if not self._plan.variables:
            if state:
                raise InvalidOption("This model has no variables, so it takes no state. Compile it with `state=`.")
            return run(feeds, out, timeout)
        check_timeout(timeout)
        if type(feeds) is not dict or feeds.keys() != self._inputs.keys() or out:
            self._check_names(feeds, out)
        started = time.perf_counter()

        def attempt(given: Mapping[str, Any]) -> dict[str, Any]:
            return run(given, out, timeout and max(timeout - _since(started), 0))

        try:
            with state._turn(timeout):
                if (forms := state._users.get(self)) is None:
                    forms = self._declare(state)
                cells = {x.name: self._cell(state, x, forms, feeds) for x in self._plan.variables}
                if not (self._reads_fixed_shapes and state._folder):
                    return self._step(state, cells, forms, feeds, attempt)
                self._keep(state, cells, forms)
            # Shared memory never changes under such a run, so other processes need not wait for it.
            return attempt({**feeds, **{name: cell.value for name, cell in cells.items()}})
        except Timeout:
            if timeout is None:
                raise
            raise Timeout(f"The run was stopped at its time limit of {timeout} s. No variable has changed.") from None

    def _declare(self, state: State) -> dict[str, Declared]:
        return declare(state, self._declarations, self, self._relayout)

    def _step(
        self,
        state: State,
        cells: dict[str, Cell],
        forms: Mapping[str, Declared],
        feeds: Mapping[str, Any],
        run: Callable[[Any], dict[str, Any]],
    ) -> dict[str, Any]:
        given = {**feeds, **{name: cell.value for name, cell in cells.items()}}
        groups = [_Group(*pair, cells) for pair in zip(self._plan.growths, self._members, strict=True)]
        while True:
            for group in groups:
                group.feed(given)
            try:
                results = run(given)
                break
            except NoRoom as full:
                length, rows = groups[full.growth].length, full.rows
            except InvalidInput:
                self._explain(cells, feeds)
                raise
            for group in groups:
                if group.length == length:  # others of the same length would most likely ask next
                    group.make_room(rows.start, rows.stop)

        for group in groups:
            group.grow(results)
        for x in self._doubtful:
            _check_next(x, results[x.result or ""])
        for x in self._plan.variables:
            if x.result:
                cells[x.name] = Cell(value := results.pop(x.result), value)
        self._keep(state, cells, forms)
        return results

    def _keep(self, state: State, cells: dict[str, Cell], forms: Mapping[str, Declared]) -> None:
        """Makes a run's values the state's. One that it has only read in its own form is not converted back."""
        if forms or state._copies:
            cells = {
                x.name: cells[x.name]
                for x in self._plan.variables
                if x.overwritten or cells[x.name] is not state._stored(x.name, forms.get(x.name))
            }
            state._assign_from(cells, forms, self._relayout)
        else:
            state._cells.update(cells)

    def _cell(self, state: State, x: Variable, forms: Mapping[str, Declared], feeds: Mapping[str, Any]) -> Cell:
        """A variable's value for this run. If it is empty, the feeds decide axes such as the batch."""
        cell = state._cell_as(forms[x.name], self._relayout) if x.name in forms else state._cell(x.name)
        if cell.value.size:
            return Cell.copy_of(cell.value) if x.overwritten and cell.value is not cell.buffer else cell
        shape = list(cell.value.shape)
        for source in x.sources:
            shape[source.axis] = _length(feeds, source.input, source.input_axis) or 0
        for axis, length in enumerate(shape):
            if length == 0 and isinstance(x.shape[axis], str) and x.name not in state._cells and axis not in x.growing:
                self._require_source(x, axis)
        return cell if tuple(shape) == cell.value.shape else Cell(zeros := _zeros(shape, cell.value.dtype), zeros)

    def _require_source(self, x: Variable, axis: int) -> None:
        if all(source.axis != axis for source in x.sources) and x.name not in self._defaults:
            raise InvalidInput(
                f"Variable {x.name!r} cannot start as zeros, since no input gives its dim {x.shape[axis]!r}. "
                "Assign a value to it first, or fix that dim with the option `dims`."
            )

    def _check_names(self, feeds: object, out: object) -> None:
        """Checks the names of feeds and `out`, without mentioning the hidden inputs and outputs of variables."""
        check_names(feeds, self._inputs, self._optional, {x.name for x in self._plan.variables})
        for name in out if isinstance(out, Mapping) else ():
            check_output_name(name, self._outputs)

    def _explain(self, cells: Mapping[str, Cell], feeds: Mapping[str, Any]) -> None:
        """Raises a better error for the commonest mistake: another batch size than that of the state."""
        for x in self._plan.variables:
            for source in x.sources:
                have = cells[x.name].value.shape[source.axis]
                if (fed := _length(feeds, source.input, source.input_axis)) not in (None, have):
                    raise InvalidInput(
                        f"Variable {x.name!r} has {x.shape[source.axis]} = {have} on axis {source.axis}, but input "
                        f"{source.input!r} has {fed} on axis {source.input_axis}. Reset the state, or use a new one."
                    ) from None


class _Group:
    """The variables of one `Growth`, during one run. It keeps their entries in `cells` up to date."""

    def __init__(self, growth: Growth, members: list[Variable], cells: dict[str, Cell]) -> None:
        self._growth, self._cells, self._reach = growth, cells, 0
        self._axes = {x.name: x.growing[0] for x in members}
        lengths = {cells[name].value.shape[axis]: name for name, axis in self._axes.items()}
        if len(lengths) > 1:
            (a, one), (b, other), *_ = lengths.items()
            raise InvalidInput(f"Variables {one!r} and {other!r} must be equally long, but have {a} and {b} rows.")
        (self.length,) = lengths
        self._capacity = max(cells[name].buffer.shape[axis] for name, axis in self._axes.items())
        # Values that were assigned, or left by another program, may lie in buffers of other shapes.
        for name, axis in self._axes.items():
            if cells[name].buffer.shape != self._buffer_shape(name, axis):
                self._move(name, axis)

    def _buffer_shape(self, name: str, axis: int) -> tuple[int, ...]:
        shape = self._cells[name].value.shape
        return *shape[:axis], self._capacity, *shape[axis + 1 :]

    def _move(self, name: str, axis: int) -> None:
        old = self._cells[name].value
        cell = self._cells[name] = _first_rows(_zeros(self._buffer_shape(name, axis), old.dtype), axis, self.length)
        cell.value[...] = old

    def feed(self, given: dict[str, Any]) -> None:
        for name in self._axes:
            given[name] = self._cells[name].buffer
        given[self._growth.extent] = np.empty((self.length, self._reach, 0), np.uint8)

    def make_room(self, first: int, last: int) -> None:
        """Prepares for a run that writes rows `first` up to `last`. Rows in use are written only in a copy."""
        if last > self._capacity:
            self._capacity = max(2 * self._capacity, last + last // 2, LEAST_ROWS)
        elif first >= self.length - self._reach:
            return
        self._reach = self.length
        for name, axis in self._axes.items():
            self._move(name, axis)

    def grow(self, results: dict[str, Any]) -> None:
        length = int(results.pop(self._growth.result))
        for name, axis in self._axes.items():
            self._cells[name] = _first_rows(self._cells[name].buffer, axis, length)


def _first_rows(buffer: Array, axis: int, length: int) -> Cell:
    return Cell(buffer[(slice(None),) * axis + (slice(length),)], buffer)


def _zeros(shape: tuple[int, ...] | list[int], dtype: DType) -> Array:
    """An array of zeros, aligned to a cache line. Pages that no row has reached take no memory."""
    size = math.prod(shape) * dtype.itemsize
    if size >= memory.HUGE_PAGE // 32:
        return np.frombuffer(memory.allocate(size), dtype).reshape(shape)
    block = np.zeros(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, -address_of(block) % ALIGNMENT)


def _length(feeds: Mapping[str, Any], name: str, axis: int) -> int | None:
    """The length of a feed on an axis, or None for a feed that the run is going to refuse."""
    try:
        return int(np.shape(feeds[name])[axis])
    except (IndexError, TypeError, ValueError):
        return None


def _check_next(x: Variable, value: object) -> None:
    if not isinstance(value, np.ndarray) or value.dtype != dtype_named(x.dtype):
        kind = value.dtype if isinstance(value, np.ndarray) else type(value).__name__
        raise InvalidInput(f"The next value of variable {x.name!r} must be a tensor of {x.dtype}, but is {kind}.")
    check_shape(f"The next value of variable {x.name!r}", x.shape, value.shape, {})


def _since(start: float) -> float:
    return time.perf_counter() - start
