"""Packs the tokens of a padded batch into one run of rows, so that no work is spent on padding.

Each run first finds the positions that it can drop: those that every attention's masks hide and no result reads. The
packed code still applies the masks, so keeping more positions is always right, and keeping all of a row's *is* the
padded code. That is how a row with an unusual mask is run, with no second copy of the code or of the weights.
"""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np

from gearline.errors import InvalidInput, Unsupported
from gearline.graph import dims
from gearline.graph.core import Graph, Node, Type, Value
from gearline.graph.dims import Dim, Symbol
from gearline.graph.dtypes import BOOL, I64, Array, is_float
from gearline.graph.listeners import decline
from gearline.ops.attention import Attention
from gearline.ops.build import GraphBuilder
from gearline.ops.elementwise import Map
from gearline.ops.gather import Gather, Pick
from gearline.ops.movement import Expand, Reshape, Slice
from gearline.ops.packed_tokens import NumberTokens, PackedAttention, Unpack
from gearline.ops.scatter import Scatter
from gearline.ops.symbols import Bind
from gearline.passes.attention_masks import Masks, extras_of, sees_nothing
from gearline.passes.broadcasts import unspread, with_rank
from gearline.passes.lineage import hand_over, hand_packed
from gearline.passes.rewrite import Settings, dead_code
from gearline.passes.token_grid import Grid, Spot
from gearline.passes.token_region import Gate, Obstacle, Region

_DEEPEST = 32  # operators before the first product that are moved onto the packed tokens


def pack_tokens(graph: Graph, settings: Settings) -> None:
    """Takes the outermost graph. Unless `settings.padding` names a mask, no output changes."""
    mask = next((x for x in graph.inputs if x.name == settings.padding), None)
    if not (grid := Grid(*mask.shape) if mask else _masked_grid(graph)):
        return
    try:
        if mask and not all(dims.bounds(n)[1] >= least for n, least in zip(grid.shape, (1, 2), strict=True)):
            _zero_outputs(graph, Region(grid, set()), mask)  # a gear may have nothing to pack
        else:
            _Packer(graph, Region.of(graph, grid, unpacks_outputs=bool(mask)), mask).pack()
    except Obstacle as obstacle:
        if mask:
            node = obstacle.node.origin[-1] if obstacle.node and obstacle.node.origin else None
            raise Unsupported(
                f"The padding of {mask.name!r} cannot be skipped: {obstacle}.", node=node, option="padding"
            ) from None
        decline("pack_tokens", obstacle.node, f"it {obstacle.reason}")


def _masked_grid(graph: Graph) -> Grid | None:
    """The batch and the sequence of the first attention, if they are those of an input and it has some mask."""
    node = next((node for node in graph.nodes if isinstance(node.op, Attention)), None)
    if not node or not any(x.data is None for x in extras_of(node)):
        return None
    length = node.inputs[1].shape[-2]
    grids = (Grid(*x.shape[:2]) for x in graph.inputs if not x.opaque and x.shape[1:2] == (length,) and x.size != 0)
    return next(grids, None) if length == node.output.shape[-2] != 1 else None


def _zero_outputs(graph: Graph, region: Region, mask: Value) -> None:
    """Clears the masked positions of the outputs that were never packed. A fixed length could be any other's too."""
    b = GraphBuilder(graph)
    for n, y in enumerate(graph.outputs):
        sure = not (region.is_late(y) and dims.is_static(region.grid.length))
        if not y.opaque and y not in region.spots and y.shape[:2] == mask.shape and sure:
            b.origin = y.producer.origin if y.producer else ()
            graph.outputs[n] = b.where(b.unsqueeze(b.cast(mask, BOOL), *range(2, y.rank)), y, 0)


class _Packer:
    """Rewrites a graph. `_before` writes what decides on the positions to keep, and `_after` all from then on."""

    def __init__(self, graph: Graph, region: Region, mask: Value | None) -> None:
        self._graph, self._region, self._grid, self._mask = graph, region, region.grid, mask
        self._before = GraphBuilder(Graph([], [node for node in graph.nodes if node not in region.later]))
        self._after = b = GraphBuilder(Graph([]))
        self._origin = b.origin = self._before.origin = next(iter(region.later)).origin
        self._needed: list[Value] = []  # bool that broadcasts to the grid
        self._masks: dict[object, tuple[Masks, Value | None]] = {}
        self._may_be_nan: set[Masks] = set()  # where a query sees no key at all
        self._packed: dict[tuple[Value, Spot], Value] = {}
        self._replaced: dict[Value, Value] = {}

        undecided = Value(Type(BOOL, self._grid.shape))
        sizes, self._starts, self._tokens, *places = b.emit_all(NumberTokens(), undecided, undecided)
        slots, length = undecided.size, self._grid.length
        most = {"tokens": slots, "longest text": length, "pairs of tokens": slots * length}
        symbols = tuple(
            Symbol(name, 0, min(dims.bounds(n)[1], dims.LONGEST), typical=dims.typical(n)) for name, n in most.items()
        )
        # Unasked, a run's work memory still follows from its shapes, so that a caller's workspace can hold it.
        b.emit_all(Bind(symbols, () if mask else tuple(most.values())), sizes)
        self._count, self._longest, self._pairs = (symbol.dim for symbol in symbols)
        self._rows, self._positions = (b.slice(x, 0, 0, self._count) for x in places)

    def pack(self) -> None:
        graph, region, b = self._graph, self._region, self._after
        for node in region.later:
            b.origin = self._before.origin = node.origin
            if node in region.selections:
                self._replace(node.output, self._selected(node))
                continue
            if node.outputs and (spot := region.spots.get(node.outputs[0])):
                packed = self._attention(node) if isinstance(node.op, Attention) else self._twin(node, spot, _DEEPEST)
                self._note(node.output, spot, packed)
            if gate := region.gates.get(node):
                self._open(node, gate)
            b.graph.nodes.append(node)  # with its padding. It stays only if a result needs that.
        self._before.origin = self._origin
        if self._mask:
            self._needed.append(real := self._before.cast(self._mask, BOOL))
            shown = b.where(real, self._tokens, -1)
        b.graph.nodes[0].inputs = self._decision()
        graph.nodes = [*self._before.graph.nodes, *b.graph.nodes]
        if self._mask:
            _zero_outputs(graph, region, self._mask)
            b.graph = graph
            graph.outputs = [self._output(y, shown) if y in region.spots else y for y in graph.outputs]
        graph.replace(self._replaced)
        dead_code(graph)

    def _note(self, x: Value, spot: Spot, packed: Value) -> None:
        self._packed[x, spot] = packed
        if x.holds:
            hand_packed(x, packed, self._grid.padding_moves(x.shape, spot, self._count))

    def _replace(self, old: Value, new: Value) -> None:
        self._replaced[old] = new
        hand_over(old, new)

    def _output(self, y: Value, tokens: Value) -> Value:
        assert y.producer
        self._after.origin = y.producer.origin
        return self._unpacked(y, tokens)

    def _decision(self) -> list[Value]:
        """The inputs of `NumberTokens`."""
        b, all_masks = self._before, [masks for masks, _ in self._masks.values()]
        seen = [masks.seen(b) for masks in all_masks]
        if self._mask and not all(_hides_masked(self._graph, self._mask, x) for x in seen):
            raise Obstacle(None, "an attention does not hide the keys at which it is 0")
        either = functools.partial(b.map, "or")
        keep = functools.reduce(either, [*seen, *self._needed])
        whole = [b.constant(False)]
        for masks in all_masks:
            peaks = masks.peaks(b)
            whole.append(b.map("and", keep, sees_nothing(b, peaks)))
            if masks in self._may_be_nan and not self._mask:  # which the padded code spreads through the row
                whole.append(b.map("not", b.less(-math.inf, peaks)))
        return [b.expand(x, self._grid.shape) for x in (keep, functools.reduce(either, whole))]

    def _need(self, flags: Value, spot: Spot) -> None:
        """Keeps the tokens that have any flag. The flags may have the length 1 in place of the batch."""
        b = self._before
        flags = b.reduce("max", flags, [i for i, n in enumerate(flags.shape) if i not in spot.axes and n != 1])
        if spot.row and flags.shape[spot.row.axis] == 1:
            flags = b.expand(flags, [self._grid.batch if i == spot.row.axis else n for i, n in enumerate(flags.shape)])
        flags = self._grid.tokens_first(b, flags, flags.shape, spot, self._grid.shape)
        flags = b.reduce("max", flags, [i for i, n in enumerate(flags.shape) if i > 1 and n != 1])
        self._needed.append(b.reshape(flags, self._grid.shape))

    # Into the region

    def _twin(self, node: Node, spot: Spot, room: int) -> Value:
        """The packed result of a node that treats each token alone."""
        b, op, y = self._after, node.op, node.output
        spots, inputs = self._region.operand_spots(node, spot), []
        assert spots
        for position, (x, own) in enumerate(zip(node.inputs, spots, strict=True)):
            if own and x not in self._region.spots and (isinstance(op, Map) or (isinstance(op, Pick) and position)):
                rank = y.rank if isinstance(op, Map) else max(i.rank for i in node.inputs[1:])
                if x.rank != rank or any(x.shape[axis] == 1 for axis in own.axes):
                    shape = (1,) * (rank - x.rank) + x.shape
                    builder = b if self._region.is_late(x) else self._before
                    x = builder.expand(x, [y.shape[i] if i in own.axes else n for i, n in enumerate(shape)])
            if own and position and isinstance(op, Gather | Pick) and not self._region.is_late(node.inputs[position]):
                self._need_faults(x, own, node.inputs[0].shape[op.axis if isinstance(op, Gather) else position - 1])
            inputs.append(self._operand(x, own, room) if own else x)
        if isinstance(op, Reshape | Expand | Slice):
            op = dataclasses.replace(op, shape=self._grid.packed_shape(y.shape, spot, self._count))
        b.origin = node.origin
        return b.emit(op, *inputs)

    def _need_faults(self, indices: Value, spot: Spot, length: Dim) -> None:
        """Keeps the tokens whose index is out of range, so that the run fails as it does with padding."""
        if not self._mask:
            b = self._before
            indices = b.cast(indices, I64)
            self._need(b.map("or", b.less(indices, -length), b.map("less_equal", length, indices)), spot)

    def _operand(self, x: Value, spot: Spot, room: int) -> Value:
        spot = self._region.spots.get(x, spot)
        if (x, spot) not in self._packed:
            wide, node = x.size != dims.product(self._grid.shape), x.producer
            if wide and room and node and self._moves(node, spot):
                self._note(x, spot, self._twin(node, spot, room - 1))
            else:
                self._packed[x, spot] = self._picked(x, spot)
                floats = wide and is_float(x.dtype) and x in self._region.fed and not self._region.is_late(x)
                if floats and not self._mask:  # the padded code spreads what is not finite through the row
                    self._need(self._before.map("isnan", self._before.sub(x, x)), spot)
        return self._packed[x, spot]

    def _moves(self, node: Node, spot: Spot) -> bool:
        """Whether a node before the region, such as the lookup of embeddings, is better done on packed tokens."""
        if node in self._region.later or node.output not in self._region.fed:
            return False
        table = node.inputs[0].data if isinstance(node.op, Gather | Pick) and not self._mask else None
        if table is not None and is_float(table.dtype) and not _is_finite(table):
            return False
        return self._region.operand_spots(node, spot) is not None

    def _picked(self, x: Value, spot: Spot) -> Value:
        b, grid = self._after, self._grid
        places = (b.reshape(each, (1, self._count)) for each in (self._rows, self._positions))
        tokens = b.pick(grid.tokens_first(b, x, x.shape, spot, grid.shape), *places)
        return grid.put_back(b, tokens, x.shape, spot, grid.packed_shape(x.shape, spot, self._count))

    def _attention(self, node: Node) -> Value:
        b, y, op, batch = self._after, node.output, node.op, self._grid.batch
        assert isinstance(op, Attention)
        spot = self._region.attention_spot(y)
        # The batch gets an axis of its own, if it shares one with the heads or has none.
        front = (batch,) if y.rank > 2 and y.shape[0] == batch else (batch, y.shape[0] // batch)
        if (key := (op.chain, front, *extras_of(node))) not in self._masks:
            masks = Masks.of(self._before, node, self._region.fed, front)
            self._masks[key] = masks, None if op.gain is None else masks.visible_keys(self._before)
        masks, visible = self._masks[key]
        if not op.guarded:
            self._may_be_nan.add(masks)
        q, k, v = (self._operand(x, spot, _DEEPEST) for x in node.inputs[:3])
        b.origin = node.origin
        group = op.group if y.rank > 3 else 1
        inner = Attention(masks.chain, op.guarded, group, op.gain if visible else None, op.drops)
        inputs = (b.unsqueeze(x, *range(len(front) - 1)) for x in (q, k, v))
        kept = [b.reshape(x, (*front, *x.shape[1:])) for x in node.inputs[3 + op.chain.extras :][: op.drops]]
        extras = *masks.leaves, *kept, *filter(None, [visible])
        packed = PackedAttention(inner, self._longest, self._pairs)
        result = b.emit(packed, *inputs, self._starts, self._positions, *extras)
        return b.reshape(result, self._grid.packed_shape(y.shape, spot, self._count))

    # Out of the region

    def _by_token(self, x: Value) -> Value:
        """A packed value as `[tokens, ...]`."""
        spot = self._region.spots[x]
        tokens = self._grid.tokens_first(self._after, self._packed[x, spot], x.shape, spot, (1, self._count))
        return self._after.reshape(tokens, tokens.shape[1:])

    def _unpacked(self, x: Value, tokens: Value) -> Value:
        b = self._after
        return self._grid.put_back(
            b, b.emit(Unpack(), self._by_token(x), tokens), x.shape, self._region.spots[x], x.shape
        )

    def _open(self, node: Node, gate: Gate) -> None:
        """Gives a gate its tokens back with zeros for padding, and keeps all that it lets through."""
        b = self._before
        flags = b.cast(with_rank(b, unspread(node.inputs[gate.weights]), node.output.rank), BOOL)
        self._need(b.map("not", flags) if gate.inverted else flags, gate.spot)
        node.inputs[gate.tokens] = self._unpacked(node.inputs[gate.tokens], self._tokens)

    def _selected(self, node: Node) -> Value:
        """Selects from the tokens' numbers, in place of the tokens."""
        op, (x, *indices), grid = node.op, node.inputs, self._grid
        count, spot = self._region.leading_axes(x), self._region.spots[x]
        assert count
        lead = x.shape[:count]
        own = Slice(op.starts[:count], op.steps[:count], op.shape[:count]) if isinstance(op, Slice) else op

        def select(b: GraphBuilder, numbers: Value) -> Value:
            spread = b.reshape(numbers, (*grid.shape, *[1] * (count - len(spot.axes))))
            return b.emit(own, grid.put_back(b, spread, lead, spot, lead), *indices[:count])

        b, slots = self._before, dims.product(grid.shape)
        taken = select(b, b.iota(slots))
        flags = b.emit(Scatter(), b.full([slots], False, BOOL), b.full(taken.shape, True, BOOL), taken)
        self._needed.append(b.reshape(flags, grid.shape))
        b = self._after
        rows = b.reshape(self._by_token(x), (self._count, *x.shape[count:]))
        result = b.pick(rows, select(b, self._tokens), *indices[count:])
        if isinstance(op, Slice):
            return b.emit(Slice((0,) * count + op.starts[count:], (1,) * count + op.steps[count:], op.shape), result)
        return result


def _is_finite(table: Array) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.isfinite(table.sum(dtype=np.float32)))


def _hides_masked(graph: Graph, mask: Value, seen: Value) -> bool:
    """Tries a mask with one real token in each row. True also if that cannot be tried at compile time."""
    symbols = dims.symbols_of(*(length for x in graph.inputs for length in x.type.shape or ()))
    lengths = {symbol: int(min(max(symbol.low, 2), symbol.high)) for symbol in symbols}

    @functools.cache
    def array(x: Value) -> Array:
        if x.data is not None:
            return x.data
        node = x.producer
        if x.opaque or (node and node.op.effects) or not symbols >= dims.symbols_of(*x.shape):
            raise InvalidInput
        if node:
            if not (op := node.op.at(lengths)).is_static:
                raise InvalidInput
            return op.evaluate(*map(array, node.inputs))[node.outputs.index(x)]
        sample = np.zeros([dims.static(dims.substitute(length, lengths)) for length in x.shape], x.dtype)
        if x is mask:
            sample[:, 0] = 1
        return sample

    try:
        return not array(seen)[:, 1:].any()
    except (InvalidInput, IndexError, ValueError, RecursionError):  # the guards, which are not checked, would fail
        return True
