"""ONNX Runtime's Tokenizer, with which scikit-learn's text pipelines start."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from gearline.graph.core import ShapeError
from gearline.graph.dtypes import I64, U8, Array
from gearline.onnx_io.boundary import declared_shape, tensor_proto
from gearline.onnx_io.host_operators import patterns
from gearline.onnx_io.host_operators.strings import case_changes
from gearline.onnx_io.host_operators.table import MICROSOFT, OWN, STRING, Prepared, check_strings, padded, prepares

_Cutter = Callable[[str], list[str]]
_START, _END = "\x02", "\x03"
_LEAST_ROOM = 4096


@prepares("Tokenizer", MICROSOFT)
def tokenizer(
    x: onnx.TypeProto,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] | None = None,
    tokenexp: str = "",
) -> Prepared:
    check_strings(x)
    cut = _cutter(separators, tokenexp, mincharnum)

    def run(texts: Array) -> Any:
        if texts.ndim not in (1, 2):
            raise ValueError("the input must have 1 or 2 axes")
        if not texts.size:
            return texts.reshape(*texts.shape[:-1], 0)
        rows = list(map(cut, texts.ravel().tolist()))
        return padded([[_START, *row, _END] for row in rows] if mark and any(rows) else rows, texts.shape, pad_value)

    shape = declared_shape(x)
    return Prepared(run, [tensor_proto(STRING, None if shape is None else [None] * (len(shape) + 1))])


@prepares("Utf8", OWN)
def utf8(x: onnx.TypeProto, *, case_change_action: str | None = None, locale: str = "") -> Prepared:
    """The bytes of all texts in a row, and where each ends. Padding lets texts of many lengths share one shape.

    With `case_change_action` it does the work of a StringNormalizer first, which makes one empty text of none.
    """
    check_strings(x)
    change = dict(zip(("LOWER", "UPPER"), case_changes(locale), strict=True)).get(case_change_action or "", str)
    nothing = [""] if case_change_action else []

    def run(texts: Array) -> Any:
        data, ends = bytearray(), []
        for text in texts.ravel().tolist() or nothing:
            data += change(text).encode("utf-8", "surrogatepass")
            ends.append(len(data))
        room = _LEAST_ROOM << (len(data) // _LEAST_ROOM).bit_length()
        return np.ndarray(room, U8, data.ljust(room)), np.array(ends, I64)

    return Prepared(run, [tensor_proto(U8, [None]), tensor_proto(I64, [None])])


def _cutter(separators: Sequence[str] | None, tokenexp: str, least: int) -> _Cutter:
    if least < 1:
        raise ShapeError(f"mincharnum must be positive, but is {least}")
    if not (tokenexp if separators is None else separators):
        raise ShapeError("one of separators and tokenexp is required, and may not be empty")
    if tokenexp == "." if separators is None else list(separators) == [""]:
        if least > 1:
            raise ShapeError(f"mincharnum must be 1 where each character is a token, but is {least}")
        return list
    if separators is None:
        return _matches(tokenexp, least)
    splitters = list(map(_between, separators))

    def cut(text: str) -> list[str]:
        tokens = [text]
        for splitter in splitters:
            tokens = [part for token in tokens for part in splitter(token) if len(part) >= least]
        return tokens

    return cut


def _matches(pattern: str, least: int) -> _Cutter:
    if quick := patterns.plain(pattern):
        return quick.findall if least == 1 else lambda text: [x for x in quick.findall(text) if len(x) >= least]
    search = patterns.compiled("tokenexp", pattern, longest=True).search

    def cut(text: str) -> list[str]:
        data, position, tokens = text.encode(), 0, []
        while position <= len(data) and (match := search(data, position)):
            start, position = match.span()
            if len(token := data[start:position].decode()) >= least:
                tokens.append(token)
            else:
                position = _next_character(data, start)
        return tokens

    return cut


def _between(separator: str) -> _Cutter:
    if quick := patterns.plain(separator, borders=False):
        return quick.split
    search = patterns.compiled("the separator", separator, longest=True).search

    def cut(text: str) -> list[str]:
        data, position, parts = text.encode(), 0, []
        while position <= len(data) and (match := search(data, position)):
            start, end = match.span()
            parts.append(data[position:start].decode())
            position = end if end > start else _next_character(data, start)
        return [*parts, data[position:].decode()]

    return cut


def _next_character(data: bytes, position: int) -> int:
    position += 1
    while position < len(data) and data[position] & 0xC0 == 0x80:
        position += 1
    return position
