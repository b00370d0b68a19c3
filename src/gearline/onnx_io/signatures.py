"""Checks a node against its converter's signature, for operators that ONNX has no schema for.

The signature lists all inputs and attributes that are supported. An attribute annotated with `Literal` supports only
those values, and an input annotated with `None` must be left out. This needs none of the node's inputs, so a model's
refusal can name all such nodes at once.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx

from gearline.errors import Unsupported
from gearline.onnx_io.custom import is_registered
from gearline.onnx_io.host_operators import OPERATORS
from gearline.onnx_io.left_out import LEFT_OUT
from gearline.onnx_io.order import domain_of
from gearline.onnx_io.registry import CONVERTERS, RECEIVERS


@dataclass(frozen=True)
class _Supported:
    inputs: tuple[bool, ...]  # for each position. The last stands for all further ones.
    attributes: dict[str, list[Any] | None]  # None for any value
    other_attributes: bool


@functools.lru_cache(maxsize=1024)
def _supported(function: Callable[..., Any], *, leading: int) -> _Supported:
    """`leading` is the number of parameters before the inputs."""
    own = list(inspect.signature(function).parameters.values())[leading:]
    received = [p for other in RECEIVERS.get(function, ()) for p in inspect.signature(other).parameters.values()]
    inputs = [p.annotation != "None" for p in own if p.kind == p.POSITIONAL_OR_KEYWORD]
    texts = {p.name: str(p.annotation) for p in (*received, *own) if p.kind == p.KEYWORD_ONLY}
    return _Supported(
        (*inputs, any(p.kind == p.VAR_POSITIONAL for p in own)),
        {
            name: ast.literal_eval(text.removeprefix("Literal")) if text.startswith("Literal[") else None
            for name, text in texts.items()
        },
        not received and any(p.kind == p.VAR_KEYWORD for p in own),
    )


def check_supported(node: onnx.NodeProto) -> None:
    """Raises `Unsupported` for an operator that is left out, or with all that the node has and its function lacks."""
    key = domain_of(node), node.op_type
    if is_registered(*key):
        return
    if key in LEFT_OUT:
        raise Unsupported(LEFT_OUT[key])
    if key in CONVERTERS:
        supported = _supported(CONVERTERS[key], leading=1)
    elif key in OPERATORS:
        supported = _supported(OPERATORS[key], leading=0)
    else:
        return
    lacking = [
        f"input {position} ({name!r})"
        for position, name in enumerate(node.input)
        if name and not supported.inputs[min(position, len(supported.inputs) - 1)]
    ]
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
