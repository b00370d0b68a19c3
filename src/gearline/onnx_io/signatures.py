"""Checks a node against its converter's signature, for operators that ONNX has no schema for.

The signature lists all inputs and attributes that are supported. An attribute annotated with `Literal` supports only
those values. This needs none of the node's inputs, so a model's refusal can name all such nodes at once.
"""

from __future__ import annotations

import ast
import functools
import inspect
from dataclasses import dataclass
from typing import Any

import onnx

from gearline.errors import Unsupported
from gearline.onnx_io.custom import is_registered
from gearline.onnx_io.left_out import LEFT_OUT
from gearline.onnx_io.order import domain_of
from gearline.onnx_io.registry import CONVERTERS, Converter


@dataclass(frozen=True)
class _Supported:
    inputs: int | None  # None for any number
    attributes: dict[str, list[Any] | None]  # None for any value
    other_attributes: bool


@functools.lru_cache(maxsize=1024)
def _supported(converter: Converter) -> _Supported:
    parameters = list(inspect.signature(converter).parameters.values())[1:]
    kinds = [parameter.kind for parameter in parameters]
    texts = {p.name: str(p.annotation) for p in parameters if p.kind == p.KEYWORD_ONLY}
    return _Supported(
        None if inspect.Parameter.VAR_POSITIONAL in kinds else kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD),
        {
            name: ast.literal_eval(text.removeprefix("Literal")) if text.startswith("Literal[") else None
            for name, text in texts.items()
        },
        inspect.Parameter.VAR_KEYWORD in kinds,
    )


def check_supported(node: onnx.NodeProto) -> None:
    """Raises `Unsupported` for an operator that is left out, or with all that the node has and its converter lacks."""
    key = domain_of(node), node.op_type
    if key in LEFT_OUT and not is_registered(*key):
        raise Unsupported(LEFT_OUT[key])
    if (converter := CONVERTERS.get(key)) is None:
        return
    supported = _supported(converter)
    surplus = () if supported.inputs is None else range(supported.inputs, len(node.input))
    lacking = [f"input {position} ({node.input[position]!r})" for position in surplus if node.input[position]]
    for attribute in node.attribute:
        if attribute.name not in supported.attributes:
            if not supported.other_attributes and not attribute.name.startswith("__"):
                lacking.append(f"the attribute {attribute.name!r}")
        elif (allowed := supported.attributes[attribute.name]) is not None:
            value = onnx.helper.get_attribute_value(attribute)
            value = value.decode(errors="replace") if isinstance(value, bytes) else value
            if value not in allowed:
                lacking.append(f"{attribute.name}={value!r} (only {', '.join(map(repr, allowed))})")
    if lacking:
        raise Unsupported(f"{' and '.join(lacking)} {'is' if len(lacking) == 1 else 'are'} not supported")
