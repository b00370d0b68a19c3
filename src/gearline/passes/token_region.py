"""Finds the part of a graph that can run on packed tokens, and the places where results leave it.

The region starts at the products with weights and at the attentions, and goes on through all that treats each token
alone. Anything else may read it in only two ways, which both say in advance which positions they need: a *selection*
picks some tokens, and a *gate* multiplies tokens by weights, or chooses between them and something else.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.ops.attention import Attention
from gearline.ops.elementwise import Map
from gearline.ops.gather import Gather, Pick
from gearline.ops.movement import Reshape, Slice
from gearline.ops.products import MatMul
from gearline.ops.reduce import Reduce
from gearline.ops.scatter import Scatter
from gearline.passes.attention_masks import extras_of, first_mask
from gearline.passes.axes import Place, carried
from gearline.passes.broadcasts import unspread
from gearline.passes.token_grid import Grid, Spot


class Obstacle(Exception):
    """Says why a graph's tokens cannot be packed."""

    def __init__(self, node: Node | None, reason: str) -> None:
        super().__init__(f"node {node.origin[-1]!r} {reason}" if node and node.origin else reason)
        self.node, self.reason = node, reason


@dataclass(frozen=True)
class Gate:
    """A node whose result does not depend on a token where its input `weights` is zero, or with `inverted` is not."""

    weights: int
    tokens: int
    spot: Spot  # in the weights, if they have the rank of the result
    inverted: bool = False


@dataclass
class Region:
    grid: Grid
    fed: set[Value]  # the values that depend on the graph's inputs
    spots: dict[Value, Spot] = field(default_factory=dict)  # of the values that exist only in packed form
    later: dict[Node, None] = field(default_factory=dict)  # the nodes that must wait for the packing, in order
    selections: set[Node] = field(default_factory=set)
    gates: dict[Node, Gate] = field(default_factory=dict)
    _padded: set[Value] = field(default_factory=set)  # packed values that are needed with their padding too

    @classmethod
    def of(cls, graph: Graph, grid: Grid, *, unpacks_outputs: bool) -> Region:
        """Raises an `Obstacle` unless all of the graph's results can be had from its packed tokens."""
        region, barrier = cls(grid, set(graph.inputs)), None
        for node in graph.nodes:
            if not region.fed.isdisjoint(node.inputs):
                region.fed.update(node.outputs)
            reads_tokens = any(x in region.spots for x in node.inputs)
            if barrier and reads_tokens:
                raise Obstacle(barrier, "comes between the layers, and depends on their results")
            if reads_tokens or (not barrier and isinstance(node.op, Attention)):
                region._add_reader(node)
            elif not (barrier or any(map(region.is_late, node.inputs)) or region._starts_at(node)):
                continue
            region.later[node] = None
            barrier = barrier or (node if node.op.effects else None)  # it may bind the symbols of what follows
        if not region.spots:
            raise Obstacle(None, "no matrix product that runs in machine code reads the tokens one by one")
        if not unpacks_outputs:
            for y in graph.outputs:
                region._pad(
                    [y],
                    Obstacle(
                        y.producer, "gives an output for masked positions too. The option padding makes those zeros"
                    ),
                )
        return region

    def is_late(self, x: Value) -> bool:
        return x.producer in self.later

    def operand_spots(self, node: Node, spot: Spot) -> list[Spot | None] | None:
        """Where each input has the tokens that the result has at `spot`. None unless the node treats each alone.

        The spot of an input that is broadcast is that in the result.
        """
        op, y = node.op, node.outputs[0]
        if not op.pure or isinstance(op, Scatter) or len(node.outputs) > 1:
            return None
        if isinstance(op, Reshape):
            return [self.spots[node.inputs[0]]] if node.inputs[0] in self.spots else None
        spots: list[Spot | None] = []
        for position, x in enumerate(node.inputs):
            axes = {carried(node, position, axis): axis for axis, length in enumerate(x.shape) if length != 1}
            axes = {new: old for new, old in axes.items() if new in spot.axes}
            if not axes:
                spots.append(None)
            elif isinstance(op, Map) or (isinstance(op, Pick) and position):
                spots.append(spot)
            elif all(axis in axes and x.shape[axes[axis]] == y.shape[axis] for axis in spot.axes):
                row = spot.row and spot.row._replace(axis=axes[spot.row.axis])
                spots.append(Spot(row, spot.position._replace(axis=axes[spot.position.axis])))
            else:
                return None
        return spots if any(spots) else None

    def leading_axes(self, x: Value) -> int | None:
        """How many of a packed value's axes come first and hold nothing but the tokens, if they do."""
        count = max(self.spots[x].axes) + 1
        return count if dims.product(x.shape[:count]) == dims.product(self.grid.shape) else None

    def attention_spot(self, x: Value) -> Spot:
        return self.grid.spot(Place(0), Place(x.rank - 2))

    def _starts_at(self, node: Node) -> bool:
        if node.op.kind != "matmul" or node.inputs[0] not in self.fed:
            return False
        spot = self.grid.likely_spot(node.inputs[0])
        spot = spot and self.grid.follow(node, 0, spot)
        if spot and (operands := self.operand_spots(node, spot)) and operands[1] is None:
            self.spots[node.output] = spot
        return node.output in self.spots

    def _add_reader(self, node: Node) -> None:
        if isinstance(node.op, Attention):
            self._add_attention(node, node.op)
            return
        packed = {position: self.spots[x] for position, x in enumerate(node.inputs) if x in self.spots}
        results = {self.grid.follow(node, *item) if node.op.pure and node.outputs else None for item in packed.items()}
        if len(results) == 1 and (spot := results.pop()) and self.operand_spots(node, spot):
            self.spots[node.output] = spot
        elif self._selects(node):
            self.selections.add(node)
        elif gate := self._weighted_sum(node):
            self.gates[node] = gate
        else:
            self._pad(node.inputs, Obstacle(node, _how_it_mixes(node)))

    def _add_attention(self, node: Node, op: Attention) -> None:
        y, extras = node.output, extras_of(node)
        rows = y.shape[0] if y.rank > 2 else 1
        for x in node.inputs[:3]:
            own_rows = self.grid.batch == 1 or (x.rank == y.rank > 2 and x.shape[0] == rows)
            spot = self.attention_spot(x)
            if not own_rows or x.rank != y.rank or x.shape[-2] != self.grid.length or self.spots.get(x, spot) != spot:
                raise Obstacle(node, "is attention whose queries and keys are not both the tokens of the batch")
        if dims.exact_quotient(rows, self.grid.batch) is None:
            raise Obstacle(node, "is attention whose first axis is not the batch")
        if any(map(self.is_late, extras)):
            raise Obstacle(node, "is attention with a term that the layers before it compute for each pair of tokens")
        if first_mask(op.chain, extras, self.fed) is None:
            raise Obstacle(node, "is attention in which no mask from the inputs hides keys")
        self.spots[y] = self.attention_spot(y)

    def _selects(self, node: Node) -> bool:
        op, x = node.op, node.inputs[0]
        if not isinstance(op, Gather | Pick | Slice) or x not in self.spots or any(map(self.is_late, node.inputs[1:])):
            return False
        if (count := self.leading_axes(x)) is None:
            return False
        if isinstance(op, Slice):
            return 2 * dims.typical(dims.product(op.shape[:count])) <= dims.typical(dims.product(self.grid.shape))
        return isinstance(op, Pick) or op.axis < count

    def _is_weights(self, x: Value, spot: Spot, rank: int) -> bool:
        """Whether an input of a node is known in time, and can tell positions apart. `spot` is for this rank."""
        shape = (1,) * (rank - unspread(x).rank) + unspread(x).shape
        row, position = spot
        if row and row.axis == position.axis:
            plain = shape[row.axis] == dims.product(self.grid.shape)
        else:
            plain_rows = not row or (row.outer == 1 and shape[row.axis] in (1, self.grid.batch))
            plain = plain_rows and shape[position.axis] == self.grid.length
        return plain and x in self.fed and not self.is_late(x)

    def _weighted_sum(self, node: Node) -> Gate | None:
        """The gate that a product is, if it sums over the positions."""
        if not isinstance(node.op, MatMul):
            return None
        rank = node.output.rank
        for tokens, x in enumerate(node.inputs):
            spot = self.spots.get(x)
            if not spot or x.rank != rank or spot.position != Place(rank - 1 - tokens):
                continue
            own = Spot(spot.row, Place(rank - 2 + tokens))
            if not (spot.row and spot.row.axis >= rank - 2) and self._is_weights(node.inputs[1 - tokens], own, rank):
                return Gate(1 - tokens, tokens, own)
        return None

    def _elementwise_gate(self, node: Node) -> Gate | None:
        packed = [position for position, x in enumerate(node.inputs) if x in self.spots]
        if not isinstance(node.op, Map) or node.op.function not in ("mul", "where") or len(packed) > 1:
            return None
        (tokens,), spot = packed, self.spots[node.output]
        gate = Gate(1 - tokens, tokens, spot) if node.op.function == "mul" else Gate(0, tokens, spot, tokens == 2)
        return gate if self._is_weights(node.inputs[gate.weights], spot, node.output.rank) else None

    def _pad(self, values: Iterable[Value], otherwise: Obstacle) -> None:
        """Sees to it that these values exist with their padding, by finding gates on all ways to them."""
        pending = list(values)
        while pending:
            if (x := pending.pop()) not in self.spots or x in self._padded:
                continue
            self._padded.add(x)
            assert x.producer
            if gate := self._elementwise_gate(x.producer):
                self.gates[x.producer] = gate
            elif x.producer.op.kind in ("matmul", "attention"):
                raise otherwise
            else:
                pending += x.producer.inputs


def _how_it_mixes(node: Node) -> str:
    if isinstance(node.op, Reduce) and node.output.size == 1 and node.op.function in ("min", "max"):
        return (
            "takes the range of all tokens, masked or not, as per-tensor dynamic quantisation does. "
            'Compile the float model with precision="int8", which scales each token alone'
        )
    if isinstance(node.op, MatMul):
        return "multiplies tokens with each other, and is not part of an attention that could be fused"
    return "reads masked positions, or mixes them with others"
