"""Reads an attention's masks: writes the nodes that find, in each run, which keys they hide from all queries.

The *bias* of a query and a key is what the masks make of a score of 0. A key is hidden if its bias is at most
`_HIDDEN`, while the query has another whose bias is at least `_OPEN`. Its weight is then exactly 0, provided that the
scores themselves differ by less than that gap. Exporters' masks, of which the mildest is -10000, assume the same.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Literal

from gearline.graph.core import Node, Value
from gearline.graph.dims import Shape
from gearline.graph.dtypes import F32
from gearline.ops.attention import Attention, VisibleKeys
from gearline.ops.build import GraphBuilder
from gearline.ops.chain import Chain, NestedChain, Term
from gearline.ops.elementwise import Map
from gearline.passes.broadcasts import unspread, with_rank
from gearline.passes.rewrite import number

_HIDDEN, _OPEN = -9000, -1000
_DEEPEST = 6  # maps in a row that attention computes for each score
_SHIFTS = {("add", 0), ("add", 1), ("sub", 0), ("where", 1), ("where", 2), *itertools.product(("max", "min"), (0, 1))}


def extras_of(node: Node) -> list[Value]:
    assert isinstance(node.op, Attention)
    return node.inputs[3 : 3 + node.op.chain.extras]


def first_mask(chain: Chain, extras: Sequence[Value], fed: Container[Value]) -> int | None:
    """The first step that applies a mask, if what it and the later ones do is understood. Earlier ones make the score.

    `fed` has the values that depend on the graph's inputs. One of the masks must, and must tell keys apart.
    """
    rest, first, by_key = iter(extras), None, False
    for n, (op, position, count) in enumerate(chain.steps):
        others = [unspread(x) for x in itertools.islice(rest, count)]
        scales = (op.function, position) in (("mul", 0), ("mul", 1), ("div", 0))
        if first is None and (scales or not any(x in fed or set(x.shape[-2:]) - {1} for x in others)):
            continue
        if scales:
            factor = number(others[0]) or math.nan
            if not 0 < (factor if op.function == "mul" else 1 / factor) <= 1:
                return None
        elif (op.function, position) not in _SHIFTS:
            return None
        first = n if first is None else first
        by_key |= any(x in fed and x.shape[-1:] not in ((), (1,)) for x in others)
    return first if by_key else None


@dataclass(frozen=True)
class Masks:
    """An attention's masks, taken apart so that nothing of the size `[batch, queries, keys]` need be stored."""

    chain: NestedChain
    leaves: tuple[Value, ...]  # its extras, which broadcast to `[batch, ..., queries, keys]` and have that rank
    first: int

    @classmethod
    def of(cls, b: GraphBuilder, node: Node, fed: Container[Value], front: Shape) -> Masks:
        """`front` are the axes that the first axis of the scores is split into, or gets before it."""
        assert isinstance(node.op, Attention)
        leaves: dict[Value, int] = {}

        def term(x: Value, room: int) -> Term:
            x = unspread(x)
            mapped = x.made_by(Map) if room and x in fed and x.rank > 1 and 1 not in x.shape[-2:] else None
            if mapped and mapped[0].function != "bitcast":
                return mapped[0], tuple(term(y, room - 1) for y in mapped[1])
            return leaves.setdefault(x, len(leaves))

        def split(x: Value) -> Value:
            first, *rest = (x := with_rank(b, x, node.output.rank)).shape
            return b.reshape(x, (*((1,) * len(front) if first == 1 else front), *rest))

        chain, extras = node.op.chain, extras_of(node)
        first, terms = first_mask(chain, extras, fed), tuple(term(x, _DEEPEST) for x in extras)
        assert first is not None
        return cls(NestedChain(chain.steps, terms), tuple(map(split, leaves)), first)

    def seen(self, b: GraphBuilder) -> Value:
        """Whether some query may see each key, as bool that broadcasts to `[batch, sequence]`."""
        bias = self._bias(b, "max")
        visible = b.map("not", b.map("less_equal", bias, _HIDDEN))
        return _by_token(b, "max", visible, bias.rank - 1)

    def peaks(self, b: GraphBuilder) -> Value:
        """For each query, a bias that some key has at least in each head. It broadcasts to `[batch, sequence]`."""
        bias = self._bias(b, "min")
        return _by_token(b, "min", b.reduce("max", bias, [-1]), bias.rank - 2)

    def visible_keys(self, b: GraphBuilder) -> Value | None:
        """`VisibleKeys`, if the masks are the same for all heads and differ among a text's queries, as causal ones."""
        by_query = any(x.shape[-2] != 1 for x in self.leaves)
        by_head = any(set(x.shape[1:-2]) - {1} for x in self.leaves)
        return b.emit(VisibleKeys(self.chain), *self.leaves) if by_query and not by_head else None

    def _bias(self, b: GraphBuilder, side: Literal["min", "max"]) -> Value:
        """A lower or an upper bound on the bias. Bounding a term that is added over all heads saves their work."""
        zero, skipped = len(self.leaves), sum(count for _, _, count in self.chain.steps[: self.first])
        masking = Chain(self.chain.steps[self.first :])

        def value(term: Term, added: bool) -> Value:
            if isinstance(term, tuple):
                op, operands = term
                return b.emit(op, *(value(x, added and op.function in ("add", "where")) for x in operands))
            x = b.constant(0, F32) if term == zero else self.leaves[term]
            heads = [axis for axis in range(1, x.rank - 2) if x.shape[axis] != 1]
            return b.reduce(side, x, heads) if added and x.dtype == F32 else x

        whole: Term = masking.apply(zero, self.chain.terms[skipped:], lambda op, operands: (op, tuple(operands)))
        return value(whole, added=True)


def sees_nothing(b: GraphBuilder, peaks: Value) -> Value:
    """Whether a query has no open key, so that those which are masked may count after all."""
    return b.map("not", b.map("less_equal", _OPEN, peaks))


def _by_token(b: GraphBuilder, function: Literal["min", "max"], x: Value, axis: int) -> Value:
    others = [i for i in range(1, x.rank) if i != axis and x.shape[i] != 1]
    return b.reshape(b.reduce(function, x, others), (x.shape[0], x.shape[axis]))
