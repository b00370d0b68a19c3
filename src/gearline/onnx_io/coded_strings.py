"""Rewrites the nodes that only move strings and look them up, so that they work on integer codes in machine code.

Each input of strings is looked up once on the host, which gives its codes. A node that moves strings gets a twin that
moves their codes, and an encoder becomes one of integers. The original nodes stay, for any reader that needs the
strings themselves; without one they are dead.
"""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gearline.graph.core import ShapeError, Value, constant
from gearline.graph.dtypes import I64, Array
from gearline.onnx_io.constants import attributes
from gearline.onnx_io.converters.features import among, encoded
from gearline.onnx_io.host_operators.table import ML, OWN
from gearline.onnx_io.labels import encoding
from gearline.onnx_io.order import domain_of, node_name
from gearline.onnx_io.registry import Context, converts
from gearline.onnx_io.source import Source
from gearline.string_codes import MARK, MENTION

_FIRST = slice(0, 1)
# Which inputs of an operator are the elements that it moves.
_MOVERS = {("", "Concat"): slice(None), ("", "Where"): slice(1, 3), (ML, "ArrayFeatureExtractor"): _FIRST} | {
    ("", op_type): _FIRST
    for op_type in (
        *("Compress", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape", "Slice"),
        *("Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
    )
}
_NO_CODE = 1 << 62
_MOST_ENTRIES = 1 << 18


@converts("LookUp", domain=OWN)
def look_up(b: Context, x: Value, *, keys: Array, values: Array, default: Array) -> Value:
    return encoded(b, x, keys, values, default)


@converts("Known", domain=OWN)
def known(b: Context, x: Value, *, codes: Array) -> Value:
    return b.checked(x, among(b, x, codes), MENTION, None, " is none of the categories")


def has_strings(inputs: Iterable[Value]) -> bool:
    return any(x.type.dtype == object for x in inputs)


def with_coded_strings(
    source: Source, nodes: Sequence[onnx.NodeProto], scope: MutableMapping[str, Value]
) -> list[onnx.NodeProto]:
    """The nodes, which must be in order, and their twins, in no order. The codes of constants are added to `scope`."""
    coder = _Coder(source, nodes, scope, moves_joins=True)
    # Each column of a concatenation needs the table of them all. Where that is too much, the host joins them first.
    if sum(map(len, coder.tables.values())) > _MOST_ENTRIES:
        coder = _Coder(source, nodes, scope, moves_joins=False)
    scope.update(coder.constants)
    return coder.nodes


def _codes(name: str) -> str:
    return f"{name}::codes"


class _Coder:
    def __init__(
        self, source: Source, nodes: Sequence[onnx.NodeProto], scope: MutableMapping[str, Value], *, moves_joins: bool
    ) -> None:
        self._source, self._moves_joins = source, moves_joins
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Value] = {}
        self.tables: dict[str, dict[str, None]] = {}  # for each tensor that is looked up on the host, what it must know
        self._origins: dict[str, set[str]] = {}  # for each tensor that has codes, which of those it has elements of
        self._first_readers: dict[str, str] = {}
        self._numbers: dict[str, int] = {}
        self._fixed: dict[str, Array] = {}
        for name, x in scope.items():
            if x.type.dtype == object and x.data is not None:
                self._add_constant(name, x.data)
            elif x.type.dtype == object and x.type.shape is not None:
                self._add_origin(name)
        for node in nodes:
            self.nodes += self._rewritten(node) or [node]
        self.nodes += map(self._coding, self._first_readers)

    def _number(self, strings: Iterable[str]) -> Array:
        return np.array([self._numbers.setdefault(string, len(self._numbers)) for string in strings], I64)

    def _add_origin(self, name: str) -> None:
        self._origins[name], self.tables[name] = {name}, {}

    def _add_constant(self, name: str, data: Array) -> None:
        self._origins[name], self._fixed[name] = set(), data
        self.constants[_codes(name)] = constant(self._number(data.flat).reshape(data.shape), _codes(name))

    def _keys(self, node: onnx.NodeProto, name: str, strings: Iterable[str]) -> Array:
        """The codes of the strings that a node compares a tensor with."""
        strings = list(strings)
        for origin in sorted(self._origins[name]):
            self.tables[origin].update(dict.fromkeys(strings))
            self._first_readers.setdefault(origin, node_name(node))
        return self._number(strings)

    def _coding(self, name: str) -> onnx.NodeProto:
        """The look-up on the host. It has the name of the first node that needs it, so reports show that one there."""
        strings = self.tables[name]
        if name == next(iter(self._first_readers)):  # so that an error can name the strings that no input needs
            elsewhere = {string for table in self.tables.values() for string in table}
            strings = strings | dict.fromkeys(string for string in self._numbers if string not in elsewhere)
        node = helper.make_node("CategoryMapper", [name], [_codes(name)], self._first_readers[name], domain=ML)
        texts = [string.encode(errors="surrogateescape") for string in strings]
        node.attribute.add(name="cats_strings", type=onnx.AttributeProto.STRINGS, strings=texts)
        node.attribute.add(name="cats_int64s", type=onnx.AttributeProto.INTS, ints=self._number(strings).tolist())
        node.attribute.append(helper.make_attribute(MARK, 1))
        return node

    def _rewritten(self, node: onnx.NodeProto) -> list[onnx.NodeProto] | None:
        """What stands for a node. A malformed one is left as it is, for the importer to refuse."""
        key = domain_of(node), node.op_type
        if key in _MOVERS:
            return self._moved(node, _MOVERS[key])
        if len(node.output) != 1 or any(attribute.name == MARK for attribute in node.attribute):
            return None
        if key == ("", "Equal"):
            return self._compared(node)
        if key == ("", "Constant"):
            if len(node.attribute) == 1 and _holds_strings(node.attribute[0]):
                (strings,) = attributes(self._source, node).values()
                self._add_constant(node.output[0], np.array(strings, object))
        elif key == ("", "Cast"):
            if any(a.name == "to" and a.i == onnx.TensorProto.STRING for a in node.attribute):
                same = helper.make_node("Identity", node.input, node.output, node_name(node))
                return [node, *(self._moved(same, _FIRST) or [])[1:]]
        elif key[0] == ML and len(node.input) == 1:
            with suppress(ShapeError, TypeError, ValueError):
                if node.op_type == "OneHotEncoder":
                    return self._one_hot(node, **attributes(self._source, node))
                if node.op_type in ("CategoryMapper", "LabelEncoder"):
                    return self._looked_up(node, attributes(self._source, node))
        return None

    def _moved(self, node: onnx.NodeProto, elements: slice) -> list[onnx.NodeProto] | None:
        names = node.input[elements]
        if not names or not all(name in self._origins for name in names):
            return None
        if node.op_type == "Concat" and not self._moves_joins and all(name in self.tables for name in names):
            self._add_origin(node.output[0])
            return None
        twin = onnx.NodeProto(op_type=node.op_type, domain=node.domain, name=node_name(node), attribute=node.attribute)
        inputs = list(node.input)
        inputs[elements] = map(_codes, names)
        twin.input.extend(inputs)
        twin.output.extend(name and _codes(name) for name in node.output)
        origins = {origin for name in names for origin in self._origins[name]}
        self._origins.update(dict.fromkeys(filter(None, node.output), origins))
        return [node, twin]

    def _compared(self, node: onnx.NodeProto) -> list[onnx.NodeProto] | None:
        """Only with a constant, since codes do not tell for sure whether two unknown strings are equal."""
        if len(node.input) != 2:
            return None
        for name, other in (node.input, node.input[::-1]):
            if name in self._origins and other in self._fixed:
                self._keys(node, name, self._fixed[other].flat)
                return [helper.make_node("Equal", list(map(_codes, node.input)), node.output, node_name(node))]
        return None

    def _one_hot(
        self, node: onnx.NodeProto, cats_strings: Sequence[str] = (), zeros: int = 1
    ) -> list[onnx.NodeProto] | None:
        if node.input[0] not in self._origins or not cats_strings:
            return None
        codes, name, x = self._keys(node, node.input[0], cats_strings), node_name(node), _codes(node.input[0])
        columns = np.full(len(codes), _NO_CODE)
        firsts = np.unique(codes, return_index=True)[1]  # of equal categories, the first counts
        columns[firsts] = codes[firsts]
        checks = [] if zeros else [_own("Known", x, x := f"{node.output[0]}::known", name, codes=codes)]
        hot = helper.make_node("OneHotEncoder", [x], node.output, name, domain=ML, cats_int64s=columns.tolist())
        return [*checks, hot]

    def _looked_up(self, node: onnx.NodeProto, given: dict[str, Any]) -> list[onnx.NodeProto] | None:
        x, y = node.input[0], node.output[0]
        if node.op_type == "CategoryMapper" or "classes_strings" in given:
            strings = given.get("cats_strings", given.get("classes_strings", ()))
            numbers = given.get("cats_int64s", ()) if node.op_type == "CategoryMapper" else range(len(strings))
            given = {"keys_strings": strings, "values_int64s": numbers, "default_int64": given.get("default_int64", -1)}
        keys, values, default = encoding(given)
        if (keys.dtype == object) != (x in self._origins) or object not in (keys.dtype, values.dtype):
            return None
        if keys.dtype == object:
            keys, x = self._keys(node, x, keys), _codes(x)
        if values.dtype != object:
            return [_own("LookUp", x, y, node_name(node), keys=keys, values=values, default=default)]
        self._origins[y] = set()
        values, default = self._number(values), self._number(default.flat).reshape(())
        return [node, _own("LookUp", x, _codes(y), node_name(node), keys=keys, values=values, default=default)]


def _own(op_type: str, x: str, y: str, name: str, **tables: Array) -> onnx.NodeProto:
    tensors: dict[str, Any] = {key: numpy_helper.from_array(table) for key, table in tables.items()}
    return helper.make_node(op_type, [x], [y], name, domain=OWN, **tensors)


def _holds_strings(attribute: onnx.AttributeProto) -> bool:
    return attribute.name in ("value_string", "value_strings") or attribute.t.data_type == onnx.TensorProto.STRING
