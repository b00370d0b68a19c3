"""atc's `--singleop`: a JSON list of operators, each of which becomes a model of one node."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gearline import layouts
from gearline.api.create import compile
from gearline.api.model import Model
from gearline.api.operators import make_node, newest_opset
from gearline.errors import Error, InvalidOption, reworded
from gearline.graph.dims import LONGEST
from gearline.graph.dtypes import Array, DType
from gearline.graph.layouts import ANY_RANK, is_plain
from gearline.onnx_io.boundary import tensor_proto
from gearline.program.dtypes import dtype_named
from gearline.program.record import Slot
from gearline.runtime.feeds import as_tensor

# GraphEngine's numbers for element types, and those of its names that are not NumPy's.
_TYPE_NUMBERS = {0: "float32", 1: "float16", 2: "int8", 3: "int32", 4: "uint8", 6: "int16", 7: "uint16", 8: "uint32",
                 9: "int64", 10: "uint64", 11: "float64", 12: "bool", 27: "bfloat16"}  # fmt: skip
_TYPE_NAMES = {"float": "float32", "double": "float64", "half": "float16", "fp16": "float16", "bf16": "bfloat16"}
_ATTRIBUTES: dict[str, tuple[type, ...]] = {"bool": (bool,), "int": (int,), "float": (float, int), "string": (str,)}
# ONNX defines these on NCHW or NCDHW alone. Others see a tensor in its origin format, as they do in GraphEngine.
_CHANNELS_FIRST = re.compile(r".*(Conv|Pool).*|(Batch|Instance|Group)Normalization|LRN|DepthToSpace|SpaceToDepth")
_UNKNOWN_RANK = [-2]
_ABSENT: Any = object()

Length = int | str


@dataclass(frozen=True)
class _Tensor:
    """An entry of `input_desc` or `output_desc`."""

    name: str
    dtype: DType
    shape: list[Length] | None  # in the caller's layout
    layout: str
    own_shape: list[Length] | None  # in the operator's
    own_layout: str
    ranges: dict[str, tuple[int, int]]
    value: Array | None  # in the operator's layout


def compile_list(path: Path, options: Mapping[str, Any]) -> dict[str, Model]:
    """Compiles every operator of a list, and gives the models by the names of their files."""
    models: dict[str, Model] = {}
    for number, entry in enumerate(_entries(path)):
        try:
            op_type, name = _field(entry, "op", str), _field(entry, "name", str, "")
            stem = name if re.fullmatch(r"[\w-][\w.-]*", name, re.ASCII) else f"{number}_{op_type}"
            if (file := re.sub(r"[^\w.-]", "_", stem, flags=re.ASCII)[:128] + ".gear") in models:
                raise InvalidOption(f"an earlier operator is written to {file} too.")
            models[file] = _compiled(entry, op_type, options)
        except Error as error:
            raise reworded(error, f"Operator {number} of {path}: {error}", path=path, index=number) from None
    return models


def _entries(path: Path) -> list[Any]:
    try:
        entries = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", error)
        raise InvalidOption(f"{path} cannot be read as JSON: {reason}.", option="--singleop", path=path) from None
    if isinstance(entries, list):  # an entry with only a flag tunes Ascend's own compiler
        entries = [entry for entry in entries if not (isinstance(entry, dict) and entry.keys() == {"compile_flag"})]
    if not (isinstance(entries, list) and entries):
        raise InvalidOption(f"{path} must hold a list of at least one operator.", option="--singleop", path=path)
    return entries


def _compiled(entry: dict[str, Any], op_type: str, options: Mapping[str, Any]) -> Model:
    channels_first = bool(_CHANNELS_FIRST.fullmatch(op_type))
    described, results = (_field(entry, key, list, []) for key in ("input_desc", "output_desc"))
    given = [None if _is_left_out(x) else _tensor(x, f"x{n}", channels_first) for n, x in enumerate(described)]
    inputs, outputs = list(filter(None, given)), [_tensor(y, f"y{n}", channels_first) for n, y in enumerate(results)]
    if len(names := [x.name for x in inputs + outputs]) > len(set(names)):
        raise InvalidOption(f"its tensors must have distinct names, not {names}.")

    domain = _field(entry, "domain", str, "")
    opset = _field(entry, "opset", int, newest_opset(domain))
    attributes = dict(map(_attribute, _field(entry, "attr", list, [])))
    node = make_node(op_type, [x.name if x else "" for x in given], domain, opset, len(outputs), attributes)
    node.output[:] = [y.name for y in outputs] or list(node.output)
    fed = [x for x in inputs if x.value is None]
    graph = helper.make_graph(
        [node],
        op_type,
        [helper.make_value_info(x.name, tensor_proto(x.dtype, x.own_shape)) for x in fed],
        [onnx.ValueInfoProto(name=name) for name in node.output],
        [numpy_helper.from_array(x.value, x.name) for x in inputs if x.value is not None],
    )
    opsets = [helper.make_opsetid(*each) for each in {"": newest_opset(""), domain: opset}.items()]
    own: dict[str, Any] = {"dims": {dim: span for x in fed for dim, span in x.ranges.items()}}
    for option, tensors in ("input_layouts", fed), ("output_layouts", outputs):
        own[option] = {x.name: (x.layout, x.own_layout) for x in tensors if x.layout != x.own_layout}
    merged = {**options, **{option: {**options.get(option, {}), **value} for option, value in own.items()}}
    model = compile(helper.make_model(graph, opset_imports=opsets), **merged)

    for y, found in zip(outputs, model.outputs, strict=False):
        wrong_type = found.dtype is not None and found.dtype != y.dtype and y.name not in merged.get("output_types", ())
        if wrong_type or not _may_be_equal(y.shape, found.shape):
            said, given_type = f"{y.dtype}{y.shape}", f"{found.dtype}{list(found.shape or ())}"
            raise InvalidOption(f"output_desc says {said}, but ONNX's {op_type} gives {given_type}.", output=y.name)
    return model


def _may_be_equal(a: list[Length] | None, b: tuple[Length, ...] | None) -> bool:
    if a is None or b is None or (a, b) == ([1], ()):
        return True
    return len(a) == len(b) and all(m == n or str in (type(m), type(n)) for m, n in zip(a, b, strict=True))


def _field(record: object, key: str, kind: type, default: Any = _ABSENT) -> Any:
    if not isinstance(record, dict):
        raise InvalidOption(f"{record!r:.60} must be an object with the key {key!r}.")
    if type(value := record.get(key, default)) is not kind:
        problem = "is missing" if value is _ABSENT else f"must be of type {kind.__name__}, not {value!r:.60}"
        raise InvalidOption(f"{key!r} {problem}.")
    if isinstance(value, str) and not value.isprintable():
        raise InvalidOption(f"{key!r} must be printable, not {value!r:.60}.")
    if isinstance(value, int) and abs(value) >= 1 << 31:
        raise InvalidOption(f"{key!r} is too large: {value}.")
    return value


def _is_left_out(desc: object) -> bool:
    return _field(desc, "type", str).upper() in ("UNDEFINED", "DT_UNDEFINED")


def _tensor(desc: dict[str, Any], name: str, channels_first: bool) -> _Tensor:
    dtype = _dtype(_field(desc, "type", str))
    if "dynamic_input" not in desc:  # such inputs all have one name
        name = _field(desc, "name", str, "") or name
    layout = _layout(_field(desc, "format", str))
    origin = _layout(_field(desc, "origin_format", str, layout))
    if not is_plain(origin):
        raise InvalidOption(
            f"{name!r} is in {layout}, so it needs an origin_format and an origin_shape without blocks."
        )
    shape, ranges = _shape(desc, "shape", name)
    if origin == layout or layout == ANY_RANK:
        origin, lengths = layout, shape
    elif is_plain(layout):
        origin, lengths = (layout, shape) if origin == ANY_RANK else (origin, _permuted(shape, layout, origin))
    else:
        lengths = _shape(desc, "origin_shape", name)[0]
    own = origin
    if channels_first and len(lengths or ()) == len(origin) > len(ANY_RANK):
        own = "NCHW" if len(origin) == 4 else "NCDHW"
    own_shape = lengths if own == origin else _permuted(lengths, origin, own)
    value = None
    if _field(desc, "is_const", bool, False):
        value = _constant(_field(desc, "const_value", list), name, dtype, shape)
        if own != layout:
            value = layouts.convert(value, layout, own, shape=own_shape)  # type: ignore[arg-type]
    return _Tensor(name, dtype, shape, layout, own_shape, own, ranges, value)


def _shape(desc: dict[str, Any], key: str, name: str) -> tuple[list[Length] | None, dict[str, tuple[int, int]]]:
    """The lengths, with a dim's name for each -1, and the ranges of those dims."""
    if (lengths := _field(desc, key, list)) == _UNKNOWN_RANK:
        return None, {}
    if not all(type(n) is int and -1 <= n <= LONGEST for n in lengths):
        raise InvalidOption(f"the {key} of {name!r} must list lengths or -1, or be [-2], not {lengths!r:.60}.")
    shape = [f"{name}[{axis}]" if n == -1 else n for axis, n in enumerate(lengths)]
    dims, spans = [n for n in shape if isinstance(n, str)], _field(desc, "shape_range", list, [])
    pairs = all(type(span) is list and list(map(type, span)) == [int, int] for span in spans)
    if not pairs or len(spans) not in (0, len(dims)):
        raise InvalidOption(f"the shape_range of {name!r} must have a least and a greatest length for each -1.")
    return shape, {dim: (low, LONGEST if high == -1 else high) for dim, (low, high) in zip(dims, spans, strict=False)}


def _permuted(shape: list[Length] | None, source: str, destination: str) -> list[Length]:
    if shape is None or len(shape) != len(source) or sorted(source) != sorted(destination):
        raise InvalidOption(f"a tensor of shape {shape} in {source} cannot be converted to {destination}.")
    return [shape[source.index(axis)] for axis in destination]


def _constant(values: list[Any], name: str, dtype: DType, shape: list[Length] | None) -> Array:
    lengths = [n for n in shape or () if isinstance(n, int)]
    array = as_tensor(Slot(name, dtype.name, None, None, 0), values)
    if lengths != shape or array.size != math.prod(lengths):
        raise InvalidOption(f"the const_value of {name!r} has {array.size} elements, and its shape is {shape}.")
    return array.reshape(lengths)


def _layout(word: str) -> str:
    name = "C1HWNCoC0" if word.upper() == "C1HWNCOC0" else word.upper()
    is_plain(name)
    return name


def _dtype(given: object) -> DType:
    word = str(given).lower().removeprefix("dt_")
    name = _TYPE_NUMBERS.get(given) if type(given) is int else _TYPE_NAMES.get(word, word)
    if name not in _TYPE_NUMBERS.values():
        raise InvalidOption(f"the type {given!r:.60} is not one of {', '.join(_TYPE_NUMBERS.values())}.")
    return np.dtype(dtype_named(name))


def _attribute(record: dict[str, Any]) -> tuple[str, Any]:
    name, kind, value = _field(record, "name", str), _field(record, "type", str), record.get("value")
    if kind == "data_type":
        return name, _dtype(value)
    types = _ATTRIBUTES.get(kind.removeprefix("list_"))
    items = value if kind.startswith("list_") else [value]
    if types is None or type(items) is not list or not all(type(item) in types for item in items):
        known = ", ".join([*_ATTRIBUTES, "the same after list_", "data_type"])
        raise InvalidOption(f"the attribute {name!r} is no {kind}: {value!r:.60}. The types are {known}.")
    items = [float(x) if float in types else int(x) if bool in types else x for x in items]
    return name, items if kind.startswith("list_") else items[0]
