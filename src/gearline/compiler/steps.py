"""Turns a decoder's graph for one token into a *step*, which `program/steps.py` describes.

The graph of one token defines the model, so a row's result cannot depend on the rows beside it or on how a prompt is
cut. Three rewrites follow each other, and none knows a family of models:

1. Each attention's keys and values are replaced by the one row that this token adds (`passes/cached_keys.py`).
2. All nodes are mapped over the rows, with each row's own position in place of the past's length
   (`passes/vectorise.py`). That covers masks, windows, biases and rotary embeddings as the model writes them.
3. Each attention stores its new rows in the pool, and reads its span's pages there (`ops/paged.py`).
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from gearline.errors import InvalidModel, Unsupported
from gearline.graph import dims
from gearline.graph.core import Graph, Node, Type, Value
from gearline.graph.dims import Dim, Symbol
from gearline.graph.dtypes import F16, F32, I8, I64, U8, DType
from gearline.onnx_io.importer import Imported
from gearline.ops.attention import Attention, VisibleKeys
from gearline.ops.build import GraphBuilder
from gearline.ops.chain import Chain
from gearline.ops.elementwise import Map
from gearline.ops.paged import PagedAttention, PageFormat, StorePages
from gearline.ops.symbols import Require
from gearline.passes.attention import attention
from gearline.passes.cached_keys import NewRows, distinct_heads, known_lengths, resized
from gearline.passes.float32_intermediates import float32_intermediates
from gearline.passes.merge_equals import common_subexpressions, equal_constants
from gearline.passes.movements import movements
from gearline.passes.rewrite import Settings, dead_code
from gearline.passes.vectorise import Vectoriser, refusal
from gearline.program import steps
from gearline.program.steps import CROSS, OWN, PAGE, Cache

_DTYPES = dict(zip(steps.CACHE_TYPES, (F32, F16, I8), strict=True))
_MOST = 1 << 31
# Only what finding the attentions needs. Folding would hide quantised weights from the backend's passes.
_BEFORE = dead_code, float32_intermediates, known_lengths, equal_constants, movements, common_subexpressions, attention


@dataclass(frozen=True)
class _Layer:
    """An attention, whose node has been given the keys and values to store in place of those to read."""

    cache: Cache
    format: PageFormat
    keys: Dim  # how many one token reads


def declare_step(imported: Imported, cache_type: str, settings: Settings) -> Imported:
    """The graph's first input is the token, and its first output the logits. Other outputs are the next caches."""
    graph = imported.graph
    if cache_type not in _DTYPES or any(x.opaque for x in (*graph.inputs, *graph.outputs)):
        raise InvalidModel(f"A model with the metadata {steps.METADATA!r} must be a decoder on plain tensors.")
    symbols = {symbol.name: symbol for x in graph.inputs for symbol in dims.symbols_of(*x.shape)}
    if (past := symbols.get(steps.PAST)) is None:
        raise InvalidModel(f"A model with the metadata {steps.METADATA!r} must have the dim {steps.PAST!r}.")
    for name, y in zip(imported.output_names[1:], graph.outputs[1:], strict=True):
        if any(past in dims.symbols_of(n) and n != past.dim + 1 for n in y.shape):
            raise Unsupported(f"The model cannot generate text: {name!r} must gain a row a token, but is {y.type}.")
    del graph.outputs[1:]
    for step in _BEFORE:
        step(graph, settings)
    step_graph = _Step(graph, past, symbols.get(steps.SOURCE), _DTYPES[cache_type]).graph
    return dataclasses.replace(imported, graph=step_graph, output_names=(steps.LOGITS,), defaults={})


class _Step:
    def __init__(self, graph: Graph, past: Symbol, source: Symbol | None, dtype: DType) -> None:
        self.graph, self._inputs = Graph([]), dict[str, Value]()
        self._b = b = GraphBuilder(self.graph)
        rows, spans, self._longest = (Symbol(name, 1, _MOST).dim for name in ("rows", "span count", "span length"))
        self._stored_sources = Symbol("source rows", 0, _MOST).dim
        layers = self._keep_new_rows(graph, past, source, dtype)

        tokens, positions = (self._input(name, rows) for name in (steps.TOKENS, steps.POSITIONS))
        wanted = self._input(steps.WANTED, Symbol("results", 0, _MOST, typical=1).dim)
        self._input(steps.SPANS, starts := Symbol("span starts", 2, _MOST).dim)
        b.same(starts, spans + 1, "the starts of the spans, and one more than their count,")
        self._input(steps.LONGEST, self._longest, 0, dtype=U8)
        lengths, bounds = {past: positions}, {past: self._cache_inputs(OWN, spans, rows) - 1}
        if source:
            lengths[source] = self._input(steps.SOURCE_LENGTHS, rows)
            bounds[source] = self._cache_inputs(CROSS, spans, self._stored_sources)
        self._ends = dict.fromkeys((OWN, CROSS), 0)  # of the layers so far. A page is of one kind or the other
        sizes = (sum(x.format.heads * x.format.head_bytes for x in layers.values() if x.cache == c) for c in self._ends)
        self._input(steps.POOL, Symbol("pool pages", 1, _MOST).dim, max(sizes), dtype=U8)
        self.graph.inputs = [*self._inputs.values()]

        self._rows = vectoriser = Vectoriser(b, rows, lengths, bounds)
        token, guards = graph.inputs[0], [node for node in graph.nodes if isinstance(node.op, Require)]
        vectoriser.mapped[token] = b.cast(b.reshape(tokens, (rows, *token.shape)), token.dtype)
        last = next(reversed(layers))
        for node in graph.nodes:
            if node in layers:
                vectoriser.mapped[node.output] = self._attention(node, layers[node])
            elif node not in guards:
                vectoriser.add(node)
            if node is last:  # nothing later is stored, so only the wanted rows go on
                vectoriser.narrow(self._guarded(wanted, guards))
        logits = vectoriser.lifted(graph.outputs[0])
        self.graph.outputs = [b.cast(b.reshape(logits, (wanted.shape[0], logits.shape[-1])), F32)]
        dead_code(self.graph)

    def _input(self, name: str, *shape: Dim, dtype: DType = I64) -> Value:
        return self._inputs.setdefault(name, Value(Type(dtype, shape), name))

    def _cache_inputs(self, cache: Cache, spans: Dim, stored: Dim) -> Dim:
        """Declares them, and gives the most keys of a span."""
        width = Symbol(f"most {cache.pages}", 1, _MOST, typical=8).dim
        self._input(cache.pages, spans, width)
        self._input(cache.lengths, spans)
        self._input(cache.slots, stored)
        return width * PAGE

    def _keep_new_rows(self, graph: Graph, past: Symbol, source: Symbol | None, dtype: DType) -> dict[Node, _Layer]:
        new_rows, layers, fed = NewRows(graph, past), {}, dict[Value, Value]()
        b, nodes, graph.nodes = GraphBuilder(graph), graph.nodes, []
        for node in nodes:
            if isinstance(node.op, Attention):
                b.origin, (q, k, v), front = node.origin, node.inputs[:3], node.output.shape[:-2]
                is_own, keys = new_rows.reads_past(k) and new_rows.reads_past(v), k.shape[-2]
                if not dims.is_static(*node.output.shape, q.shape[-1]):
                    raise refusal(node, "is attention with a number of queries that is not fixed")
                if is_own:
                    k, v = (new_rows.last(b, x) for x in (k, v))
                elif source and keys == source.dim:
                    k, v = (resized(b, x, source, self._stored_sources, fed) for x in (k, v))
                else:
                    raise refusal(node, "is attention whose keys and values are not cached")
                k, v = (distinct_heads(b, b.expand(x, (*front, *x.shape[-2:])), node.op.group) for x in (k, v))
                node.inputs = [q, k, v, *node.inputs[3 : 3 + node.op.chain.extras]]
                form = PageFormat(dtype, *map(dims.static, (*k.shape[1:], v.shape[2])))
                layers[node] = _Layer(OWN if is_own else CROSS, form, keys)
            graph.nodes.append(node)
        dead_code(graph)
        for node in graph.nodes:
            if not set(graph.inputs[1:]).isdisjoint(node.inputs):
                raise refusal(node, "reads a state that is not the cache of an attention that could be fused")
        if not any(layer.cache == OWN for layer in layers.values()):
            raise Unsupported("The model cannot generate text: no attention reads its cache.")
        self._inputs.update({x.name: x for x in fed.values()})
        return layers

    def _attention(self, node: Node, layer: _Layer) -> Value:
        b, rows, form, cache = self._b, self._rows, layer.format, layer.cache
        b.origin, (q, k, v, *extras), y = node.origin, node.inputs, node.output
        assert isinstance(node.op, Attention)
        count, heads = self._inputs[steps.TOKENS].shape[0], dims.static(dims.product(y.shape[:-1]))

        def by_head(x: Value) -> Value:
            """`[rows, heads, n]`, where any length may be 1. Several queries of one token count as heads."""
            x = rows.lifted(x, y.rank)
            if dims.product(x.shape[1:-1]) != 1:
                x = b.expand(x, (x.shape[0], *y.shape[:-1], x.shape[-1]))
            return b.reshape(x, (x.shape[0], dims.product(x.shape[1:-1]), x.shape[-1]))

        size = form.heads * form.head_bytes
        pool = b.slice(self._inputs[steps.POOL], 1, self._ends[cache], size)
        self._ends[cache] += size
        if cache == OWN:
            k, v = (b.expand(b.squeeze(rows.lifted(x), 1), (count, *x.shape[1:])) for x in (k, v))
        stored = b.emit(StorePages(form), pool, self._inputs[cache.slots], k, v)

        chain, extras = _within(b, node.op.chain, [*map(by_head, extras)], rows.inside((1, layer.keys)))
        op = PagedAttention(Attention(chain, node.op.guarded, heads // form.heads), form, self._longest)
        places = (self._inputs[name] for name in (steps.SPANS, cache.pages, cache.lengths))
        queries, visible = b.expand(by_head(q), (count, heads, form.depth)), b.emit(VisibleKeys(chain), *extras)
        return b.reshape(b.emit(op, queries, pool, stored, *places, *extras, visible), (count, *y.shape))

    def _guarded(self, wanted: Value, guards: list[Node]) -> Value:
        """The wanted rows, which fail if their positions break a guard. No kernel of a step relies on one."""
        b = self._b
        for node in guards:
            assert isinstance(node.op, Require)
            b.origin = node.origin
            holds = b.expand(b.less(-1, self._rows.each(node.op.test)), self._inputs[steps.TOKENS].shape)
            wanted = b.checked(wanted, b.gather(holds, wanted, 0), "the conversation is too long for the model")
        return wanted


def _within(b: GraphBuilder, chain: Chain, extras: list[Value], inside: Value) -> tuple[Chain, list[Value]]:
    """A chain that also hides the keys which are filler to a row, such as those of the later rows of its span."""
    lone_mask = all(x.shape[-1] == 1 for x in extras[:-1])
    if chain.steps and chain.steps[-1][0].function == "add" and lone_mask:
        return chain, [*extras[:-1], b.where(inside, extras[-1], -math.inf)]
    return Chain((*chain.steps, (Map("where", F32), 1, 2))), [*extras, inside, b.full((1, 1, 1), -math.inf, F32)]
