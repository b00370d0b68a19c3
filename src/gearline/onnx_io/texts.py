"""Rewrites a Tokenizer, a Flatten and a TfIdfVectorizer in a row, so that machine code cuts and counts the texts.

All that is left to the host is to join their UTF-8. A tokenizer that a table of bytes cannot express stays as it is.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper

from gearline.graph.core import ShapeError, Value, constant
from gearline.graph.dtypes import F32, I64, U8, Array
from gearline.onnx_io.constants import attributes
from gearline.onnx_io.host_operators import patterns
from gearline.onnx_io.host_operators.ngrams import Ngrams, ngrams
from gearline.onnx_io.host_operators.table import MICROSOFT, OWN
from gearline.onnx_io.order import domain_of, node_name
from gearline.onnx_io.registry import Context, converts
from gearline.onnx_io.source import Source
from gearline.ops.ngrams import Byte, CountNgrams, Tokenise, trie

_CASES = "NONE", "LOWER", "UPPER"


@converts("CountTokens", domain=OWN)
def count_tokens(
    b: Context, text: Value, ends: Value, *tables: Value, least: int, singly: int, **counting: int
) -> Value:
    tokens, counts = b.emit_all(Tokenise(least, bool(singly)), text, ends, *tables[:2])
    op = CountNgrams(counting["width"], counting["skips"], counting["pad"], bool(counting["adds"]))
    # Texts are padded to the longest, and padding that is in the pool counts, as in ONNX Runtime.
    lengths = counts if op.pad < 0 else b.expand(b.reduce("max", counts, [0]), counts.shape)
    return b.emit(op, tokens, ends, counts, lengths, *tables[2:])


def with_native_counts(
    source: Source, nodes: Sequence[onnx.NodeProto], scope: MutableMapping[str, Value]
) -> list[onnx.NodeProto]:
    """The nodes, of which some may now be dead. The tables that the new ones read are added to `scope`."""
    writers = {name: node for node in nodes for name in node.output}
    result: list[onnx.NodeProto] = []
    for node in nodes:
        flatten = _is(node, "", "TfIdfVectorizer") and writers.get(node.input[0])
        keeps_rows = flatten and _is(flatten, "", "Flatten") and all(axis.i == 1 for axis in flatten.attribute)
        tokenizer = flatten and keeps_rows and writers.get(flatten.input[0])
        new = None
        if tokenizer and _is(tokenizer, MICROSOFT, "Tokenizer") and _is_column(tokenizer.input[0], writers, scope):
            with suppress(ShapeError, TypeError):  # the importer says what is wrong with the nodes as they are
                new = _counting(source, tokenizer, node, scope)
        if new:
            _absorb(source, new[0], writers, scope)
        result += new or [node]
    return result


def _is(node: onnx.NodeProto, domain: str, op_type: str) -> bool:
    return (domain_of(node), node.op_type, len(node.input), len(node.output)) == (domain, op_type, 1, 1)


def _is_column(name: str, writers: Mapping[str, onnx.NodeProto], scope: Mapping[str, Value]) -> bool:
    """Whether a tensor is known to have the shape [texts] or [texts, 1]."""
    while (node := writers.get(name)) and (_is(node, "", "StringNormalizer") or _is(node, "", "Identity")):
        name = node.input[0]
    shape = _new_shape(node, scope) if node else scope[name].type.shape
    return shape is not None and len(shape) > 0 and shape[1:] in ((), (1,))


def _absorb(
    source: Source, utf8: onnx.NodeProto, writers: Mapping[str, onnx.NodeProto], scope: Mapping[str, Value]
) -> None:
    """Lets the node that joins the texts also flatten them and change their case, where other nodes do only that."""
    node, changes = writers.get(utf8.input[0]), {}
    if node and _is(node, "", "StringNormalizer"):
        changes = {"case_change_action": "NONE"} | attributes(source, node)
        changes.pop("is_case_sensitive", None)
        if changes.keys() - {"case_change_action", "locale"} or changes["case_change_action"] not in _CASES:
            return
        node = writers.get(node.input[0])
    while node and _new_shape(node, scope) == (-1,):
        utf8.input[0] = node.input[0]
        utf8.attribute.extend(itertools.starmap(helper.make_attribute, changes.items()))
        node, changes = writers.get(node.input[0]), {}


def _new_shape(node: onnx.NodeProto, scope: Mapping[str, Value]) -> tuple[int, ...] | None:
    """The shape that a Reshape asks for, if that is a constant."""
    if (domain_of(node), node.op_type, len(node.input)) != ("", "Reshape", 2) or node.input[1] not in scope:
        return None
    lengths = scope[node.input[1]].data
    return None if lengths is None else tuple(lengths.ravel().tolist())


def _counting(
    source: Source, tokenizer: onnx.NodeProto, counter: onnx.NodeProto, scope: MutableMapping[str, Value]
) -> list[onnx.NodeProto] | None:
    cutting, given = attributes(source, tokenizer), attributes(source, counter)
    if (cut := _cut(**cutting)) is None or not given.get("pool_strings"):
        return None
    (meanings, least, singly), counted, y = cut, ngrams(**given), counter.output[0]
    tables, pad = _tables(counted, cutting["pad_value"])
    names = [f"{y}::table{number}" for number in range(1 + len(tables))]
    scope.update({name: constant(table, name) for name, table in zip(names, (meanings, *tables), strict=True)})
    text = [f"{y}::text", f"{y}::ends"]
    settings: dict[str, Any] = {"least": least, "singly": int(singly), "pad": pad, "adds": int(counted.adds)}
    settings |= {"width": counted.width, "skips": counted.skips}
    return [
        helper.make_node("Utf8", tokenizer.input, text, node_name(tokenizer), domain=OWN),
        helper.make_node("CountTokens", [*text, *names], [y], node_name(counter), domain=OWN, **settings),
    ]


def _cut(
    *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] | None = None, tokenexp: str = ""
) -> tuple[Array, int, bool] | None:
    """What each byte means, how many characters a token needs, and whether each character is one."""
    if mark or mincharnum < 1:
        return None
    if tokenexp == "." if separators is None else list(separators) == [""]:
        return (np.full(256, Byte.MEMBER, U8), 1, True) if mincharnum == 1 else None
    if separators is not None:
        classes = [patterns.separating_bytes(separator) for separator in separators]
        if not classes or None in classes:
            return None
        breaks = frozenset(itertools.chain.from_iterable(filter(None, classes)))
        return np.array([Byte.BREAK if byte in breaks else Byte.MEMBER for byte in range(256)], U8), mincharnum, False
    if (run := patterns.run_of_bytes(tokenexp)) is None:
        return None
    meanings = np.full(256, Byte.BREAK, U8)
    meanings[list(run.spoilers)], meanings[list(run.members)] = Byte.SPOILER, Byte.MEMBER
    return meanings, max(run.least, mincharnum), False


def _tables(counted: Ngrams, pad: str) -> tuple[list[Array], int]:
    """The tries of the tokens and of the n-grams, the column and weight of each node of that, and the pad's token."""
    grams = {
        gram if n > 1 else (gram,): number for n in counted.lengths for gram, number in counted.pools[n - 1].items()
    }
    strings = list(dict.fromkeys(itertools.chain.from_iterable(grams)))
    token_edges, nodes = trie(string.encode(errors="surrogateescape") for string in strings)
    tokens = dict(zip(strings, nodes, strict=True))
    edges, nodes = trie(map(tokens.__getitem__, gram) for gram in grams)
    size, numbers = max(nodes, default=0) + 1, list(grams.values())
    columns, weights = np.full(size, -1, I64), np.zeros(size, F32)
    columns[nodes], weights[nodes] = counted.columns[numbers], counted.scales[numbers]
    return [token_edges, edges, columns, weights], tokens.get(pad, -1)
