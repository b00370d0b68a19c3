"""Keeps the strings in the models of `ai.onnx.ml` apart from their arithmetic."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from gearline.graph.core import ShapeError
from gearline.graph.dtypes import F32, I64, Array
from gearline.onnx_io.order import node_name

_NUMBERED = {
    "LinearClassifier": "classlabels_ints",
    "SVMClassifier": "classlabels_ints",
    "TreeEnsembleClassifier": "classlabels_int64s",
}
_KINDS = {"string": (np.dtype(object), "_Unused"), "int64": (I64, -1), "float": (F32, -0.0)}


def with_numbered_classes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """A classifier with strings for labels becomes one with numbers, which can be native, and a look-up."""
    for node in nodes:
        classifies = node.domain == "ai.onnx.ml" and node.op_type in _NUMBERED and node.output and node.output[0]
        names = next((a.strings for a in node.attribute if a.name == "classlabels_strings"), ()) if classifies else ()
        if len(names) < 2:
            yield node
            continue
        name, label, numbers = node_name(node), node.output[0], list(range(len(names)))
        outputs = [f"{label}::class", *node.output[1:]]
        numbered = helper.make_node(node.op_type, node.input, outputs, name, domain=node.domain)
        numbered.attribute.extend(a for a in node.attribute if not a.name.startswith("classlabels_"))
        numbered.attribute.append(helper.make_attribute(_NUMBERED[node.op_type], numbers))
        yield numbered
        tables: dict[str, Any] = {"cats_int64s": numbers, "cats_strings": list(names)}
        yield helper.make_node("CategoryMapper", outputs[:1], [label], f"{name}::labels", domain=node.domain, **tables)


def encoding(attributes: Mapping[str, Any]) -> tuple[Array, Array, Array]:
    """The keys, the values and the default of a LabelEncoder, from opset 2 on."""

    def table(part: str) -> Array:
        given = [
            np.array(attributes[name], dtype)
            for kind, (dtype, _) in _KINDS.items()
            if (name := f"{part}_{kind}s") in attributes
        ]
        given += [attributes[name].ravel() for name in [f"{part}_tensor"] if name in attributes]
        if len(given) != 1:
            raise ShapeError(f"exactly one of the attributes {part}_* is required, but {len(given)} are given")
        return given[0].astype(object) if given[0].dtype.kind in "US" else given[0]

    keys, values = table("keys"), table("values")
    if len(keys) != len(values):
        raise ShapeError(f"there are {len(keys)} keys but {len(values)} values")
    kind = {"O": "string", "f": "float"}.get(values.dtype.kind, "int64")
    default = attributes.get("default_tensor", attributes.get(f"default_{kind}", _KINDS[kind][1]))
    if np.size(default) != 1:
        raise ShapeError(f"default_tensor must have one element, but has {np.size(default)}")
    return keys, values, np.asarray(default, values.dtype).reshape(())
