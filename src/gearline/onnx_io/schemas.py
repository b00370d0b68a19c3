"""Checks a node against ONNX's schema of its operator."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import onnx
from onnx.defs import OpSchema

from gearline.errors import InvalidModel
from gearline.graph.core import Opaque, Value
from gearline.onnx_io.boundary import tensor_text
from gearline.onnx_io.order import node_name

OLDEST_OPSET = 7
NEWEST_OPSETS = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
# ONNX Runtime had these before ONNX did, and runs them in all opsets. Its optimiser writes the first.
EARLY_OPERATORS = frozenset({"LayerNormalization", "MeanVarianceNormalization", "ThresholdedRelu"})


class BadNode(InvalidModel):
    """A node breaks its operator's rules."""

    def __init__(self, node: onnx.NodeProto, problem: object) -> None:
        name = node_name(node)
        message = f"Node {name!r} ({node.op_type}): {str(problem).rstrip('.')}."
        super().__init__(message, node=name, op_type=node.op_type)

    def __reduce__(self) -> tuple[type[InvalidModel], tuple[Any, ...], dict[str, Any]]:
        """Pickles as the public error, so that it reaches the caller of a process pool."""
        return InvalidModel, self.args, vars(self)


class BadShapes(BadNode):
    """A node cannot work on the values that it gets. In a branch that is not taken, that does no harm."""


@dataclass(frozen=True)
class _Parameter:
    name: str
    optional: bool
    variable: str | None  # inputs with the same one have one type
    types: frozenset[str]


class Rules:
    """A schema, read once into plain Python: asking ONNX's C++ objects for each node would be slow."""

    def __init__(self, schema: OpSchema, opset: int) -> None:
        self.schema, self._opset = schema, opset
        self.attribute_types: dict[str, int] = {
            name: cast(Any, attribute.type).value for name, attribute in schema.attributes.items()
        }
        self._required = [name for name, attribute in schema.attributes.items() if attribute.required]
        self._counts = {"inputs": (schema.min_input, schema.max_input), "outputs": (1, schema.max_output)}
        self._inputs = [
            _Parameter(
                formal.name,
                formal.option == OpSchema.FormalParameterOption.Optional,
                formal.type_str if formal.is_homogeneous else None,
                frozenset(formal.types),
            )
            for formal in schema.inputs
        ]

    def check_form(self, node: onnx.NodeProto) -> None:
        """All that can be checked without knowing the inputs."""
        for what, count in (("inputs", len(node.input)), ("outputs", len(node.output))):
            least, most = self._counts[what]
            if not least <= count <= most:
                allowed = least if least == most else f"at least {least}" if count < least else f"at most {most}"
                raise BadNode(node, f"the number of {what} must be {allowed} in opset {self._opset}, but is {count}")
        for position, name in enumerate(node.input):
            if not name and not (formal := self._formal(position)).optional:
                raise BadNode(node, f"input {position} ({formal.name}) is required, but is left out")
        seen: set[str] = set()
        for attribute in node.attribute:
            self._check_attribute(node, attribute, seen)
        for name in self._required:
            if name not in seen:
                raise BadNode(node, f"the attribute {name!r} is required, but is missing")

    def _check_attribute(self, node: onnx.NodeProto, attribute: onnx.AttributeProto, seen: set[str]) -> None:
        name = attribute.name
        if name in seen:
            raise BadNode(node, f"the attribute {name!r} is given twice")
        seen.add(name)
        if name.startswith("__"):
            return
        if name not in self.attribute_types:
            known = sorted(self.attribute_types) or "none"
            raise BadNode(node, f"there is no attribute {name!r} in opset {self._opset}. Its attributes are: {known}")
        if attribute.type != self.attribute_types[name]:
            want, have = map(onnx.AttributeProto.AttributeType.Name, (self.attribute_types[name], attribute.type))
            raise BadNode(node, f"the attribute {name!r} must be of type {want}, but is of type {have}")

    def check_types(self, node: onnx.NodeProto, inputs: Sequence[Value | None]) -> None:
        chosen: dict[str, tuple[int, str]] = {}
        for position, x in enumerate(inputs):
            if x is None or "unknown" in (text := x.type.text if isinstance(x.type, Opaque) else tensor_text(x.dtype)):
                continue
            formal = self._formal(position)
            if text not in formal.types:
                raise BadNode(
                    node,
                    f"input {node.input[position]!r} ({formal.name}) is a {text}, but in opset {self._opset} "
                    f"it must be one of {', '.join(sorted(formal.types))}",
                )
            first, other = chosen.setdefault(formal.variable, (position, text)) if formal.variable else (0, text)
            if other != text:
                names = f"{node.input[first]!r} and {node.input[position]!r}"
                raise BadNode(node, f"the inputs {names} must have one type, but are {other} and {text}")

    def _formal(self, position: int) -> _Parameter:
        return self._inputs[min(position, len(self._inputs) - 1)]  # the last may be variadic


@functools.lru_cache(maxsize=4096)
def rules_for(domain: str, op_type: str, opset: int) -> Rules | None:
    try:
        return Rules(onnx.defs.get_schema(op_type, opset, domain), opset)
    except (onnx.defs.SchemaError, TypeError):  # the second for a version that is no C int
        return None


def is_outdated(rules: Rules) -> bool:
    """Whether the operator's meaning was replaced before the oldest opset that converters know."""
    oldest = rules_for("", rules.schema.name, OLDEST_OPSET) if rules.schema.domain == "" else None
    return oldest is not None and rules.schema.since_version < oldest.schema.since_version
