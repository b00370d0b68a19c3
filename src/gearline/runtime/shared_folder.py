"""Keeps a state's variables in files that several processes map.

Each buffer is a file, of which only the spare rows are ever written again. An index names the files, and says how much
of each is in use. A change adds files, and then replaces the index in one step. So a process that is killed at any
moment has made all of its change or none.
"""

from __future__ import annotations

import json
import math
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from gearline.errors import InvalidFile
from gearline.program.variables import Layout
from gearline.runtime.arrays import Array, dtype_named
from gearline.runtime.cells import Cell
from gearline.runtime.declarations import Declared
from gearline.system import budget, sharing
from gearline.system.writing import checked_path, saving, writing

_FORMAT = 1
_INDEX, _BUFFER = "gearline-state.json", "gearline-state-{:016x}.bin"
_ANY_BUFFER = f"gearline-state-{'[0-9a-f]' * 16}.bin"

Entry = dict[str, Any]


class SharedFolder:
    """One process's view of the folder. `declared` and `cells` are what the index said at the latest turn."""

    def __init__(self, folder: object) -> None:
        self.path = checked_path(folder).absolute()
        with writing(self.path):
            self.path.mkdir(0o700, parents=True, exist_ok=True)
        self.declared: dict[str, Declared] = {}
        self.cells: dict[str, Cell] = {}
        self.is_locked = False
        self._text = b""
        self._index: Entry = {"format": _FORMAT, "variables": {}, "values": {}}
        self._arrays: dict[int, Array] = {}  # for each file that the index names, an array with its contents

    @contextmanager
    def turn(self, timeout: float | None) -> Iterator[None]:
        """Keeps other processes out, and catches up with what they have done."""
        with ExitStack() as stack:
            with self._reading():
                stack.enter_context(sharing.locked(self.path, timeout))
                self._catch_up()
            try:
                self.is_locked = True
                yield
            finally:
                self.is_locked = False

    def store(self, declared: dict[str, Declared], cells: Mapping[str, Cell]) -> None:
        """Makes these the variables of all processes. It writes only the buffers that have no file yet."""
        changed = {name for name, cell in cells.items() if cell is not self.cells.get(name)}
        if declared is self.declared and not changed and len(cells) == len(self.cells):
            return
        numbers, index = {id(array): number for number, array in self._arrays.items()}, self._index.copy()

        def filed(array: Array) -> Entry:
            number = numbers[id(array)] if id(array) in numbers else self._write(array)
            return {"file": number, "dtype": array.dtype.name, "shape": array.shape}

        def value(cell: Cell) -> Entry:
            # Rows may have been cut off and written again, which nothing but the stamp would show.
            return {"buffer": filed(cell.buffer), "shape": cell.value.shape, "stamp": secrets.randbits(64)}

        try:
            with writing(self.path):
                if declared is not self.declared:
                    index["variables"] = {
                        name: {
                            "dtype": x.dtype,
                            "shape": x.shape,
                            "growing": sorted(x.growing),
                            "initial": None if x.initial is None else filed(x.initial),
                            "layout": x.layout and vars(x.layout),
                        }
                        for name, x in declared.items()
                    }
                index["values"] = {
                    name: value(cells[name]) if name in changed else index["values"][name] for name in cells
                }
                text = json.dumps(index).encode()
                self._adopt(text)  # before the others see it, since mapping can fail
                with saving(self.path / _INDEX, sync=False) as file:
                    file.write(text)
        except BaseException:
            with suppress(InvalidFile), self._reading():
                self._catch_up()
                self._remove_unused()
            raise
        if numbers.keys() != set(map(id, self._arrays.values())):
            self._remove_unused()

    def _catch_up(self) -> None:
        try:
            text = (self.path / _INDEX).read_bytes()
        except FileNotFoundError:
            text = json.dumps({"format": _FORMAT, "variables": {}, "values": {}}).encode()
        if text != self._text:
            self._adopt(text)

    def _adopt(self, text: bytes) -> None:
        """Follows an index. Whatever has the same entry as before stays the same object."""
        index, arrays = json.loads(text), dict[int, Array]()
        if index["format"] != _FORMAT:
            raise ValueError(f"its format is {index['format']!r:.20}, and this release knows {_FORMAT}")

        def array(entry: Entry) -> Array:
            number = entry["file"]
            arrays[number] = self._arrays[number] if number in self._arrays else self._map(entry)
            return arrays[number]

        declared = {
            name: Declared(
                name,
                dtype_named(x["dtype"]).name,
                tuple(x["shape"]),
                frozenset(x["growing"]),
                x["initial"] and array(x["initial"]),
                x["layout"] and Layout(x["layout"]["name"], x["layout"]["plain"], tuple(x["layout"]["shape"])),
            )
            for name, x in index["variables"].items()
        }
        cells = {}
        for name, x in index["values"].items():
            buffer = array(x["buffer"])
            in_use: Any = (*map(slice, x["shape"]), ...)
            is_same = x == self._index["values"].get(name)
            cells[name] = self.cells[name] if is_same else Cell(buffer[in_use], buffer)
        if index["variables"] == self._index["variables"]:
            declared = self.declared
        self.declared, self.cells, self._arrays, self._index, self._text = declared, cells, arrays, index, text

    def _map(self, entry: Entry) -> Array:
        dtype, shape = dtype_named(entry["dtype"]), entry["shape"]
        if not (size := math.prod(shape) * dtype.itemsize):
            return np.empty(shape, dtype)
        return np.frombuffer(sharing.map_writable(self.path / _BUFFER.format(entry["file"]), size), dtype).reshape(
            shape
        )

    def _write(self, array: Array) -> int:
        """Writes spare rows too. A run that found no room for them in a mapping would be killed by a signal."""
        number = secrets.randbits(64)
        if array.size:
            budget.require(array.nbytes)
            with (self.path / _BUFFER.format(number)).open("xb") as file:
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return number

    def _remove_unused(self) -> None:
        """Removes the buffers that the index does not name, with any that a killed process has left."""
        used = set(map(_BUFFER.format, self._arrays))
        for path in self.path.glob(_ANY_BUFFER):
            if path.name not in used:
                with suppress(OSError):
                    path.unlink()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            reason = getattr(error, "strerror", None) or f"it is damaged ({error})"
            raise InvalidFile(f"The shared state in {self.path} cannot be read: {reason}.", path=self.path) from error
