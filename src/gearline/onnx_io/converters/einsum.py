"""Einsum: diagonals, sums over labels that only one operand has, and a matrix product for each contraction."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import I32, is_integer
from gearline.onnx_io.registry import Context, converts

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True)
class _Labelled:
    """A tensor with a label for each axis. The axes of an ellipsis are ".1", ".2", ..., counted from the right."""

    value: Value
    labels: list[str]

    def length(self, label: str) -> Dim:
        return self.value.shape[self.labels.index(label)]


@converts("Einsum")
def einsum(b: Context, *inputs: Value, equation: str) -> Value:
    terms, result = _parse(equation.replace(" ", ""), [x.rank for x in inputs])
    # The core product would widen int16. Sums that wrap around agree in their low bits.
    dtype = I32 if is_integer(inputs[0].dtype) and inputs[0].dtype.itemsize < 4 else inputs[0].dtype
    first, *rest = (_diagonals(b, _Labelled(b.cast(x, dtype), term)) for x, term in zip(inputs, terms, strict=True))
    while rest:
        # An operand that shares labels with what is done so far avoids a large outer product.
        shared = [len({*first.labels} & {*other.labels}) for other in rest]
        second = rest.pop(shared.index(max(shared)))
        first = _contract(b, first, second, {*result, *(label for other in rest for label in other.labels)})
    first = _summed(b, first, result)
    return b.cast(b.transpose(first.value, [first.labels.index(label) for label in result]), inputs[0].dtype)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each input and of the result."""

    def labels(term: str, spread: int) -> list[str]:
        if not (match := _TERM.fullmatch(term)):
            raise ShapeError(f"{term!r} in the equation {equation!r} must be letters with at most one ellipsis")
        return [*match[1], *(f".{i}" for i in range(spread if match[2] else 0, 0, -1)), *match[3]]

    left, arrow, right = equation.partition("->")
    if len(texts := left.split(",")) != len(ranks):
        raise ShapeError(f"the equation {equation!r} has {len(texts)} terms, but there are {len(ranks)} inputs")
    terms = [labels(text, rank - len(text) + 3) for text, rank in zip(texts, ranks, strict=True)]
    for text, term, rank in zip(texts, terms, ranks, strict=True):
        if len(term) != rank:
            raise ShapeError(f"{text!r} in the equation {equation!r} does not fit an input with {rank} axes")
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    result = labels(right, sum(not label.isalpha() for label in counts))
    if len(set(result)) < len(result) or not set(result) <= set(counts):
        raise ShapeError(f"the result of {equation!r} must have distinct labels, each of which an input has")
    return terms, result


def _diagonals(b: Context, x: _Labelled) -> _Labelled:
    """With each label on one axis."""
    if len(distinct := list(dict.fromkeys(x.labels))) == len(x.labels):
        return x
    value = b.fit(x.value, [x.length(label) for label in x.labels], "the lengths of axes with one label")
    positions = (b.iota(x.length(label), distinct.index(label), len(distinct)) for label in x.labels)
    return _Labelled(b.pick(value, *positions), distinct)


def _summed(b: Context, x: _Labelled, kept: Collection[str]) -> _Labelled:
    gone = [axis for axis, label in enumerate(x.labels) if label not in kept]
    return _Labelled(b.reduce("add", x.value, gone, keep=False), [label for label in x.labels if label in kept])


def _contract(b: Context, x: _Labelled, y: _Labelled, needed: set[str]) -> _Labelled:
    x, y = _summed(b, x, {*needed, *y.labels}), _summed(b, y, {*needed, *x.labels})
    batch = [label for label in x.labels if label in y.labels and label in needed]
    inner = [label for label in x.labels if label in y.labels and label not in needed]
    rows = [label for label in x.labels if label not in y.labels]
    columns = [label for label in y.labels if label not in x.labels]
    lengths = {label: operand.length(label) for operand in (x, y) for label in operand.labels}
    for label in inner:
        (lengths[label],) = b.broadcast_shape([x.length(label)], [y.length(label)])

    def matrices(operand: _Labelled, down: list[str], across: list[str]) -> Value:
        value = b.transpose(operand.value, [operand.labels.index(label) for label in (*batch, *down, *across)])
        outer = value.shape[: len(batch)]
        value = b.expand(value, [*outer, *(lengths[label] for label in (*down, *across))])
        return b.reshape(value, [*outer, *(dims.product(lengths[label] for label in side) for side in (down, across))])

    left, right = matrices(x, rows, inner), matrices(y, inner, columns)
    product = b.matmul(left, right) if inner else b.mul(left, right)
    shape = [*product.shape[:-2], *(lengths[label] for label in (*rows, *columns))]
    return _Labelled(b.reshape(product, shape), [*batch, *rows, *columns])
