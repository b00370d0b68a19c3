"""Writes the compiler's records, such as graphs, as JSON and a block of arrays, and reads them back.

Unlike a pickle, the JSON can name no function. Reading only sets the fields of the compiler's own dataclasses, runs
none of their code, and imports nothing.

A value is one of JSON's scalars, or a list that starts with a tag. Records and arrays stand once in a table, each after
all that it refers to, so neither side recurses along a graph.
"""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from gearline import errors
from gearline.errors import Unsupported
from gearline.graph import dims
from gearline.graph.core import Node, Value
from gearline.graph.dims import Atom, Derived, Expr, Symbol
from gearline.graph.dtypes import Array
from gearline.graph.interner import Interner
from gearline.onnx_io.custom import Registered, require_registered
from gearline.ops.symbols import RUN_SEED
from gearline.program.abi import ALIGNMENT
from gearline.program.dtypes import dtype_named

_PACKAGES = tuple(
    f"gearline.{name}."
    for name in ("compiler", "cpu", "graph", "images", "onnx_io", "ops", "passes", "program", "target")
)
_COLLECTIONS = {"tuple": tuple, "list": list, "frozenset": frozenset}


class Writer:
    """Call `document` once. `arrays` then has what belongs in the block, in order, each padded to the alignment."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self._table: list[Any] = []
        self._places: dict[int, tuple[int, object]] = {}  # by `id`, with the object, so that no other takes that
        self._atoms: dict[Atom, Any] = {}
        self._waiting: list[Atom] = []
        self._interner = Interner()
        self._offsets: dict[int, int] = {}
        self._size = 0

    def document(self, value: object) -> dict[str, Any]:
        root = self._value(value)
        while self._waiting:
            atom = self._waiting.pop()
            self._atoms[atom] = self._definition(atom)
        # In the order of their making, which decides that of a polynomial's terms.
        atoms = [[atom.serial, *self._atoms[atom]] for atom in sorted(self._atoms, key=lambda atom: atom.serial)]
        return {"atoms": atoms, "table": self._table, "root": root}

    def _value(self, x: Any) -> Any:
        if x is None or type(x) in (bool, int, float, str):
            return x
        if isinstance(x, Expr):
            return ["expr", *([list(map(self._atom, monomial)), int(n)] for monomial, n in x.terms.items())]
        if isinstance(x, Symbol):
            return ["symbol", self._atom(x)]
        if isinstance(x, type) and issubclass(x, errors.Error):
            return ["error", x.code]
        if isinstance(x, np.dtype) or (isinstance(x, type) and issubclass(x, np.generic)):
            return ["dtype", np.dtype(x).name]
        if isinstance(x, str):
            return str(x)
        if isinstance(x, np.generic):
            return ["scalar", self._value(np.asarray(x))]
        if isinstance(x, bytes):
            return ["bytes", self._value(np.frombuffer(x, np.uint8))]
        if isinstance(x, Registered):
            return ["registered", "::".join(x.key), x.plugin and x.plugin.name]
        if isinstance(x, Mapping):
            return ["dict", *([self._value(key), self._value(item)] for key, item in x.items())]
        if isinstance(x, np.ndarray) or _field_names(type(x)) is not None:
            if id(x) not in self._places:
                self._table.append(self._array(x) if isinstance(x, np.ndarray) else self._record(x))
                self._places[id(x)] = len(self._table) - 1, x
            return ["entry", self._places[id(x)][0]]
        if isinstance(x, tuple | list | frozenset | range):
            return [
                next((tag for tag, kind in _COLLECTIONS.items() if isinstance(x, kind)), "list"),
                *map(self._value, x),
            ]
        raise Unsupported(
            f"The model has an attribute or an option of type {type(x).__name__}, which no stage can hold."
        )

    def _record(self, x: object) -> list[Any]:
        names = _field_names(type(x)) or ()
        values = [None if isinstance(x, Value) and name == "producer" else getattr(x, name) for name in names]
        return ["record", type(x).__module__, type(x).__name__, *map(self._value, values)]

    def _array(self, x: Array) -> list[Any]:
        if x.dtype.hasobject:
            return ["objects", x.shape, *map(self._value, x.flat)]
        if id(first := self._interner.intern(x)) not in self._offsets:
            self._offsets[id(first)] = self._size
            self.arrays.append(first)
            self._size += first.nbytes + -first.nbytes % ALIGNMENT
        return ["array", x.shape, x.dtype.name, self._offsets[id(first)]]

    def _atom(self, atom: Atom) -> int:
        if atom not in self._atoms:
            self._atoms[atom] = None
            self._waiting.append(atom)
        return atom.serial

    def _definition(self, atom: Atom) -> list[Any]:
        low, high = (end if math.isinf(end) else int(end) for end in (atom.low, atom.high))
        if isinstance(atom, Derived):
            return [atom.kind, low, high, *map(self._value, atom.args)]
        assert isinstance(atom, Symbol)
        return ["seed" if atom is RUN_SEED else "symbol", low, high, atom.name, atom.typical, self._value(atom.below)]


class Reader:
    """Rebuilds a document as `root`. Its arrays are views of `block`. A malformed one raises Python's own errors."""

    def __init__(self, document: Mapping[str, Any], block: memoryview) -> None:
        self._block = block
        self._atoms: dict[int, Any] = {}
        for serial, *definition in document["atoms"]:
            self._atoms[serial] = self._atom(*definition)
        self._table: list[Any] = []
        for entry in document["table"]:
            self._table.append(self._value(entry))
        self.root = self._value(document["root"])

    def _atom(self, kind: Any, low: float, high: float, *rest: Any) -> Atom | None:
        if kind == "seed":
            return RUN_SEED
        if kind == "symbol":
            name, typical, below = rest
            return Symbol(name, low, high, typical=typical, below=self._value(below))
        return dims.as_atom(dims.derive(kind, tuple(map(self._value, rest)), low, high))

    def _value(self, x: Any) -> Any:
        match x:
            case ["entry", place]:
                return self._table[place]
            case ["tuple" | "list" | "frozenset" as tag, *items]:
                return _COLLECTIONS[tag](map(self._value, items))
            case ["dtype", name]:
                return dtype_named(name)
            case ["record", module, name, *values]:
                return _record(module, name, list(map(self._value, values)))
            case ["expr", *terms]:
                return Expr({self._monomial(serials): n for serials, n in terms})
            case ["symbol", serial]:
                return self._atoms[serial]
            case ["dict", *pairs]:
                return {self._value(key): self._value(item) for key, item in pairs}
            case ["array", shape, name, offset] if not dtype_named(name).hasobject:
                return np.frombuffer(self._block, dtype_named(name), math.prod(shape), offset).reshape(shape)
            case ["objects", shape, *items]:
                return np.fromiter(map(self._value, items), object, len(items)).reshape(shape)
            case ["scalar", array]:
                return self._value(array)[()]
            case ["bytes", array]:
                return self._value(array).tobytes()
            case ["error", code]:
                return errors.BY_CODE[code]
            case ["registered", name, plugin]:
                return require_registered([name], {name: plugin} if plugin else {})[0]
            case list() | dict():
                raise ValueError(f"{x!r:.40} is no value")
        return x

    def _monomial(self, serials: list[int]) -> tuple[Atom, ...]:
        return tuple(sorted((self._atoms[serial] for serial in serials), key=lambda atom: atom.serial))


def _field_names(kind: object) -> tuple[str, ...] | None:
    """None unless this is one of the compiler's dataclasses or named tuples."""
    if not (isinstance(kind, type) and f"{kind.__module__}.".startswith(_PACKAGES)):
        return None
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


def _record(module: str, name: str, values: list[Any]) -> object:
    kind: Any = vars(sys.modules[module]).get(name)
    if (names := _field_names(kind)) is None or len(names) != len(values):
        raise ValueError(f"{module}.{name} is none of the compiler's records")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, values)
    record = object.__new__(kind)
    for field, value in zip(names, values, strict=True):
        object.__setattr__(record, field, value)
    for output in record.outputs if isinstance(record, Node) else ():
        output.producer = record
    return record
