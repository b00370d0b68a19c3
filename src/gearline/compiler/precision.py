"""Checks the options that lower precision, and finds the nodes that they name."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from gearline.errors import InvalidOption
from gearline.onnx_io.order import node_name, walk
from gearline.passes.precision import PRECISIONS, WEIGHT_BITS
from gearline.validation import unknown_in_option


def check_precision(precision: object, weights: object) -> None:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise InvalidOption(
            f"precision must be one of {', '.join(map(repr, PRECISIONS))}, not {precision!r}.",
            option="precision",
            given=precision,
            expected=PRECISIONS,
        )
    if weights is not None and not (isinstance(weights, str) and weights in WEIGHT_BITS):
        raise InvalidOption(
            f"weights must be one of {', '.join(map(repr, WEIGHT_BITS))}, or None, not {weights!r}.",
            option="weights",
            given=weights,
            expected=list(WEIGHT_BITS),
        )


def named_nodes(option: str, model: onnx.ModelProto, names: Sequence[str]) -> frozenset[str]:
    """The nodes that have these names or operator types."""
    nodes = [(node_name(node), node.op_type) for node in (walk(model.graph.node) if names else ())]
    known, wanted = {word for node in nodes for word in node}, set(names)
    for name in names:
        if name not in known:
            raise unknown_in_option(option, name, known)
    return frozenset(node[0] for node in nodes if not wanted.isdisjoint(node))
