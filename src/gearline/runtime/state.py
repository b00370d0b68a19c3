"""Holds the values of variables, separately from the programs that change them."""

from __future__ import annotations

import functools
import os
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from gearline.casting import astype
from gearline.errors import InvalidInput, InvalidOption, Timeout
from gearline.program.record import Slot
from gearline.runtime.arrays import Array, copy_of, dtype_named
from gearline.runtime.cells import Cell
from gearline.runtime.declarations import Declared, Relayout, common_type, converted, joined, with_precision_of
from gearline.runtime.feeds import as_tensor
from gearline.runtime.shapes import check_shape
from gearline.system.fork import after_fork
from gearline.validation import is_count, unknown_name

if TYPE_CHECKING:
    from gearline.runtime.shared_folder import SharedFolder

_LONGEST_WAIT = 1e9  # seconds; a lock refuses much more


class State(Mapping[str, Array]):
    """Variables by name. Reading one gives a copy, and assigning to one takes a copy.

    Runs on one state take turns, and each method here waits for the run in hand.

    Args:
        shared: A folder, best on a file system in memory such as /dev/shm. All states that name it, in any process,
            are one state. It lasts until the folder is deleted.
    """

    def __init__(self, *, shared: str | os.PathLike[str] | None = None) -> None:
        self._lock = threading.RLock()
        self._declared: dict[str, Declared] = {}  # replaced, and never changed
        self._cells: dict[str, Cell] = {}  # a variable without one has its first value
        self._copies: dict[str, dict[tuple[str, ...], Cell]] = {}  # of the present values, in programs' other forms
        # For each user whose variables have been declared, those that it has in another form than the state.
        self._users: weakref.WeakKeyDictionary[object, dict[str, Declared]] = weakref.WeakKeyDictionary()
        self._keeps_forms = False
        self._folder: SharedFolder | None = None
        after_fork(self._unlock)
        if shared is not None:
            from gearline.runtime import shared_folder

            self._folder = shared_folder.SharedFolder(shared)
            self._known()

    def __iter__(self) -> Iterator[str]:
        return iter(self._known())

    def __len__(self) -> int:
        return len(self._known())

    def __contains__(self, name: object) -> bool:
        return name in self._known()

    def __getitem__(self, name: str) -> Array:
        with self._turn():
            return copy_of(self._value(name))

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, values: Mapping[str, Any]) -> None:
        """Assigns to several variables: to all of them, or to none if one value does not fit."""
        if not isinstance(values, Mapping):
            raise InvalidInput(f"update takes a dict of names and values, not {type(values).__name__}.")
        given = dict(values)  # outside the turn, since this may be another state
        with self._turn():
            self._assign({name: Cell.copy_of(self._checked(name, value)) for name, value in given.items()})

    def reset(self) -> None:
        """Gives all variables their first values, and lets go of their memory."""
        with self._turn():
            self._cells, self._copies = {}, {}

    def copy(self) -> State:
        """A state with the same values, which goes its own way from here. It is never in shared memory."""
        twin = State()
        with self._turn():
            twin._declared = self._declared
            twin._cells = {name: Cell.copy_of(cell.value) for name, cell in self._cells.items()}
        return twin

    def truncate(self, length: int) -> None:
        """Cuts every growing axis to `length`. Variables that have none stay as they are."""
        if not is_count(length, 0):
            raise InvalidInput(f"truncate takes a length that is not negative, not {length!r}.")
        with self._turn():
            if not (growing := {name: x.growing for name, x in self._declared.items() if x.growing}):
                raise InvalidInput(f"None of the variables {list(self)} has a growing axis to truncate.")
            cells = {}
            for name, axes in growing.items():
                value, buffer = self._cell(name)
                if (shortest := min(value.shape[axis] for axis in axes)) < length:
                    raise InvalidInput(f"Variable {name!r} cannot be truncated to {length}: its length is {shortest}.")
                cut = tuple(slice(length if axis in axes else None) for axis in range(value.ndim))
                cells[name] = Cell(value[cut], buffer)
            self._assign(cells)

    def __copy__(self) -> State:
        return self.copy()

    def __deepcopy__(self, _: object) -> State:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        """A shared state pickles as its folder's name, and any other as its values."""
        if self._folder:
            return functools.partial(State, shared=self._folder.path), ()
        with self._turn():
            return State, (), (self._declared, {name: self[name] for name in self._cells})

    def __setstate__(self, saved: tuple[dict[str, Declared], dict[str, Array]]) -> None:
        self._declared = saved[0]
        self.update(saved[1])

    def __repr__(self) -> str:
        count, place = len(self), f" in {self._folder.path}" if self._folder else ""
        return f"<gearline.State of {count} variable{'s' * (count != 1)}{place}>"

    def _unlock(self) -> None:
        """In a forked child, the lock may be held by a thread that does not exist. Its run has committed nothing."""
        self._lock = threading.RLock()
        if self._folder:
            self._folder.is_locked = False

    def _turn(self, timeout: float | None = None) -> AbstractContextManager[object]:
        """A block in which nobody else uses the state. Other processes see its changes only if it ends well."""
        return self._lock if timeout is None and self._folder is None else self._any_turn(timeout)

    @contextmanager
    def _any_turn(self, timeout: float | None) -> Iterator[None]:
        started, lock, folder = time.perf_counter(), self._lock, self._folder
        if not lock.acquire(timeout=-1 if timeout is None else min(timeout, _LONGEST_WAIT)):
            raise Timeout
        try:
            if folder is None or folder.is_locked:
                yield
                return
            with folder.turn(timeout and timeout - (time.perf_counter() - started)):
                if self._declared is not folder.declared:
                    self._redeclare(folder.declared)
                self._copies = {n: x for n, x in self._copies.items() if self._cells.get(n) is folder.cells.get(n)}
                self._cells = folder.cells.copy()
                yield
                folder.store(self._declared, self._cells)
                self._cells = folder.cells.copy()  # the same values, now in the files
        finally:
            lock.release()

    def _known(self) -> dict[str, Declared]:
        if self._folder is None:
            return self._declared
        with self._turn():
            return self._declared

    def _redeclare(self, declared: dict[str, Declared]) -> None:
        self._declared, self._copies = declared, {}
        self._users.clear()

    def _value(self, name: str) -> Array:
        return cell.value if (cell := self._cells.get(name)) else self._declared[name].first_value()

    def _cell(self, name: str) -> Cell:
        return self._cells.get(name) or Cell.copy_of(self._value(name))

    def _cell_as(self, own: Declared, relayout: Relayout) -> Cell:
        """A variable in a program's own form. It is converted once for each change."""
        copies = self._copies.setdefault(own.name, {})
        if own.form not in copies:
            copies[own.form] = Cell.copy_of(converted(self._value(own.name), self._declared[own.name], own, relayout))
        return copies[own.form]

    def _stored(self, name: str, own: Declared | None) -> Cell | None:
        """What `_cell`, or `_cell_as` for a program's own form, has at hand."""
        return self._cells.get(name) if own is None else self._copies.get(name, {}).get(own.form)

    def _assign(self, cells: Mapping[str, Cell]) -> None:
        if self._copies:
            self._copies = {name: x for name, x in self._copies.items() if name not in cells}
        self._cells.update(cells)

    def _assign_from(self, cells: Mapping[str, Cell], forms: Mapping[str, Declared], relayout: Relayout) -> None:
        """Assigns values, of which those in `forms` are in a program's own form."""
        others, held = {name: own for name, own in forms.items() if name in cells}, dict(cells)
        for name, own in others.items():
            new = converted(cells[name].value, own, self._declared[name], relayout)
            held[name] = Cell(value := with_precision_of(new, self._value(name), own.dtype), value)
        self._assign(held)
        self._copies.update({name: {own.form: cells[name]} for name, own in others.items()})

    def _checked(self, name: str, value: object) -> Array:
        if (declared := self._declared.get(name)) is None:
            raise InvalidInput(unknown_name("variable", name, self._declared))
        dtype = declared.dtype
        if isinstance(value, np.ndarray | np.generic) and common_type(value.dtype.name, dtype) == dtype:
            value = astype(value, dtype_named(dtype))  # since a wider program may have joined the caller's
        array = as_tensor(Slot(name, dtype, declared.shape, None, 0), value)
        check_shape(f"Variable {name!r}", declared.shape, array.shape, {})
        return array.reshape(()) if not declared.shape else array


def declare(state: State, variables: Sequence[Declared], user: object, relayout: Relayout) -> dict[str, Declared]:
    """Adds the variables that the state lacks, and gives those that it holds in another form.

    It widens or rearranges its own where that is needed to share them. If one cannot be shared, it stays as it was.
    """
    with state._turn():
        known = state._declared
        held = {x.name: joined(known[x.name], x, relayout) if x.name in known else x for x in variables}
        if changed := {name: x for name, x in held.items() if x is not known.get(name)}:
            shared = [(known[name], x) for name, x in changed.items() if name in known]
            if state._keeps_forms and (wider := next((old for old, new in shared if old.form != new.form), None)):
                raise InvalidOption(
                    f"Variable {wider.name!r} is trained as {wider}, so a model that shares it cannot have a wider "
                    "type. Give it that type with input_types.",
                    variable=wider.name,
                )
            cells = {
                new.name: _reformed(cell, old, new, relayout)
                for old, new in shared
                if (cell := state._cells.get(new.name))
            }
            state._redeclare(known | changed)
            state._cells.update(cells)
        forms = state._users[user] = {x.name: x for x in variables if x.form != held[x.name].form}
        return forms


def _reformed(cell: Cell, old: Declared, new: Declared, relayout: Relayout) -> Cell:
    """A value in the state's new form. What is left of a rounded first value gets the digits of a more exact one."""
    value = converted(cell.value, old, new, relayout)
    if old.initial is not None and new.initial is not None and old.initial.dtype != new.initial.dtype:
        value = with_precision_of(value, new.first_value(), old.initial.dtype.name)
    return cell if value is cell.value else Cell.copy_of(value)


def holding(values: Mapping[str, Array]) -> State:
    """A state for `lent`, whose variables keep the types of these arrays, and start with their values."""
    state = State()
    state._declared = {name: Declared(name, x.dtype.name, x.shape, frozenset(), x) for name, x in values.items()}
    state._keeps_forms = True
    return state


@contextmanager
def lent(state: State) -> Iterator[dict[str, Array]]:
    """Gives the variables' own memory, to read or change in place. Everyone else waits until the block ends."""
    with state._lock:
        cells, state._copies = state._cells, {}
        for name in state._declared.keys() - cells.keys():
            cells[name] = state._cell(name)
        yield {name: cells[name].value for name in state._declared}
