"""Hands chosen tensors of a training step to Python, from inside the compiled loop.

A branch in the loop's body makes one host call with all of them. It is taken only in a loop's last step, which is the
one that callbacks follow, so other steps copy nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import onnx

from gearline.errors import InvalidOption
from gearline.graph.core import Graph, Value
from gearline.graph.dims import Dim
from gearline.ops.build import GraphBuilder
from gearline.ops.control import Host, If
from gearline.train.buckets import as_stored
from gearline.validation import unknown_in_option

GRADIENT = ".grad"  # follows a weight's name


def choose_summaries(graph: onnx.GraphProto, patterns: object, weights: Sequence[str]) -> tuple[list[str], list[str]]:
    """All names that the option `summaries` matches, and those of them that are outputs of nodes."""
    if not isinstance(patterns, list | tuple) or not all(isinstance(x, str) for x in patterns):
        raise InvalidOption(f"summaries must be a list of names or patterns, not {patterns!r}.", option="summaries")
    computed = dict.fromkeys(name for node in graph.node for name in node.output if name)
    known = {**computed, **dict.fromkeys(name + end for name in weights for end in ("", GRADIENT))}
    chosen: dict[str, None] = {}
    for pattern in patterns:
        if not (matches := [pattern] if pattern in known else [x for x in known if fnmatchcase(x, pattern)]):
            raise unknown_in_option("summaries", pattern, known)
        chosen.update(dict.fromkeys(matches))
    return list(chosen), [name for name in chosen if name in computed]


def hand_over(b: GraphBuilder, test: Dim, values: Mapping[str, Value], divisors: Mapping[str, Value]) -> None:
    """Adds the branch, which is taken if `test >= 0`. Transposing and dividing happen only there."""
    if opaque := next((name for name, x in values.items() if x.opaque), None):
        message = f"summaries takes only numeric tensors, but {opaque!r} is a {values[opaque].type}."
        raise InvalidOption(message, option="summaries")
    stored = {name: as_stored(x) for name, x in values.items()}
    inputs = list(dict.fromkeys([*(x for x, _ in stored.values()), *divisors.values()]))
    then, otherwise = (Graph([Value(x.type) for x in inputs]) for _ in range(2))
    inside, inner, shown = dict(zip(inputs, then.inputs, strict=True)), GraphBuilder(then), []
    inner.origin = b.origin
    for name, (x, moves) in stored.items():
        y = functools.reduce(lambda y, move: inner.emit(move, y), moves, inside[x])
        shown.append(inner.div(y, inner.cast(inside[divisors[name]], y.dtype)) if name in divisors else y)
    inner.emit_all(Host((), (), "summary", b"", tuple(values)), *shown)
    b.emit_all(If((), (), test, then, otherwise), *inputs)
