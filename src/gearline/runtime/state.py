"""Holds the values of variables, separately from the programs that change them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gearline.errors import InvalidInput, InvalidOption
from gearline.program.record import Program, Slot
from gearline.program.variables import Variable
from gearline.runtime.arrays import Array, copy_of, dtype_named
from gearline.runtime.feeds import as_tensor, default_value
from gearline.runtime.shapes import check_shape
from gearline.system.fork import after_fork
from gearline.validation import is_count, unknown_name


class Cell(NamedTuple):
    """A variable's value, and the buffer at whose start it lies, which may have spare rows. No state shares it."""

    value: Array
    buffer: Array

    @classmethod
    def copy_of(cls, value: Array) -> Cell:
        return cls(copy := copy_of(value), copy)


@dataclass(frozen=True)
class _Declared:
    """A variable's type and first value, on which all programs that share it must agree."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    growing: frozenset[int]
    initial: Array | None  # None for zeros

    def first_value(self) -> Array:
        """The initial value, or zeros. The caller must copy it before writing."""
        if self.initial is not None:
            return self.initial
        return np.broadcast_to(
            np.zeros((), dtype_named(self.dtype)), [0 if isinstance(n, str) else n for n in self.shape]
        )

    def joined(self, other: _Declared) -> _Declared:
        axes = list(zip(self.shape, other.shape, strict=False))
        clash = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in axes)
        if self.dtype != other.dtype or len(self.shape) != len(other.shape) or clash:
            raise InvalidOption(
                f"Variable {self.name!r} is {self.dtype}{list(self.shape)} in the state, but "
                f"{other.dtype}{list(other.shape)} in this model. Models that share a variable must agree on its type."
            )
        shape = tuple(b if isinstance(b, int) else a for a, b in axes)
        growing = frozenset(axis for axis in self.growing | other.growing if isinstance(shape[axis], str))
        initial = other.initial if self.initial is None else self.initial
        return replace(self, shape=shape, growing=growing, initial=initial)


class State(Mapping[str, Array]):
    """Variables by name. Reading one gives a copy, and assigning to one takes a copy.

    Runs on one state take turns, and each method here waits for the run in hand.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._declared: dict[str, _Declared] = {}
        self._cells: dict[str, Cell] = {}  # a variable without one has its first value
        self._users: weakref.WeakSet[object] = weakref.WeakSet()  # whose variables have been declared
        after_fork(self._unlock)

    def __iter__(self) -> Iterator[str]:
        return iter(self._declared)

    def __len__(self) -> int:
        return len(self._declared)

    def __contains__(self, name: object) -> bool:
        return name in self._declared

    def __getitem__(self, name: str) -> Array:
        with self._lock:
            return copy_of(self._value(name))

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, values: Mapping[str, Any]) -> None:
        """Assigns to several variables: to all of them, or to none if one value does not fit."""
        if not isinstance(values, Mapping):
            raise InvalidInput(f"update takes a dict of names and values, not {type(values).__name__}.")
        cells = {name: Cell.copy_of(self._checked(name, value)) for name, value in values.items()}
        with self._lock:
            self._cells.update(cells)

    def reset(self) -> None:
        """Gives all variables their first values, and lets go of their memory."""
        with self._lock:
            self._cells = {}

    def copy(self) -> State:
        """A state with the same values, which goes its own way from here."""
        twin = State()
        with self._lock:
            twin._declared = self._declared
            twin._cells = {name: Cell.copy_of(cell.value) for name, cell in self._cells.items()}
        return twin

    def truncate(self, length: int) -> None:
        """Cuts every growing axis to `length`. Variables that have none stay as they are."""
        if not is_count(length, 0):
            raise InvalidInput(f"truncate takes a length that is not negative, not {length!r}.")
        with self._lock:
            if not (growing := {name: x.growing for name, x in self._declared.items() if x.growing}):
                raise InvalidInput(f"None of the variables {list(self)} has a growing axis to truncate.")
            cells = {}
            for name, axes in growing.items():
                value, buffer = self._cells.get(name) or Cell.copy_of(self._value(name))
                if (shortest := min(value.shape[axis] for axis in axes)) < length:
                    raise InvalidInput(f"Variable {name!r} cannot be truncated to {length}: its length is {shortest}.")
                cut = tuple(slice(length if axis in axes else None) for axis in range(value.ndim))
                cells[name] = Cell(value[cut], buffer)
            self._cells.update(cells)

    def __copy__(self) -> State:
        return self.copy()

    def __getstate__(self) -> tuple[dict[str, _Declared], dict[str, Array]]:
        with self._lock:
            return self._declared, {name: self[name] for name in self._cells}

    def __setstate__(self, saved: tuple[dict[str, _Declared], dict[str, Array]]) -> None:
        State.__init__(self)
        self._declared = saved[0]
        self.update(saved[1])

    def __repr__(self) -> str:
        return f"<gearline.State of {len(self)} variable{'s' * (len(self) != 1)}>"

    def _unlock(self) -> None:
        """In a forked child, the lock may be held by a thread that does not exist. Its run has committed nothing."""
        self._lock = threading.RLock()

    def _value(self, name: str) -> Array:
        return cell.value if (cell := self._cells.get(name)) else self._declared[name].first_value()

    def _checked(self, name: str, value: object) -> Array:
        if (declared := self._declared.get(name)) is None:
            raise InvalidInput(unknown_name("variable", name, self._declared))
        array = as_tensor(Slot(name, declared.dtype, declared.shape, None, 0), value)
        check_shape(f"Variable {name!r}", declared.shape, array.shape, {})
        return array


def declarations(program: Program) -> list[_Declared]:
    """A program's variables. Initial values are copied, so that no state keeps a closed model's weights alive."""

    def initial(x: Variable) -> Array | None:
        return default_value(program, x.name, x.dtype).copy() if x.name in program.defaults else None

    return [_Declared(x.name, x.dtype, x.shape, frozenset(x.growing), initial(x)) for x in program.state.variables]


def declare(state: State, variables: list[_Declared], user: object) -> None:
    """Adds the variables that the state lacks. If it has one with another type, it stays as it was."""
    with state._lock:
        known = state._declared
        state._declared = known | {x.name: known[x.name].joined(x) if x.name in known else x for x in variables}
        state._users.add(user)


def holding(values: Mapping[str, Array]) -> State:
    """A state whose variables have the types of these arrays, and start with their values."""
    state = State()
    state._declared = {name: _Declared(name, x.dtype.name, x.shape, frozenset(), x) for name, x in values.items()}
    return state


@contextmanager
def lent(state: State) -> Iterator[dict[str, Array]]:
    """Gives the variables' own memory, to read or change in place. Everyone else waits until the block ends."""
    with state._lock:
        cells = state._cells
        for name in state._declared.keys() - cells.keys():
            cells[name] = Cell.copy_of(state._value(name))
        yield {name: cells[name].value for name in state._declared}
