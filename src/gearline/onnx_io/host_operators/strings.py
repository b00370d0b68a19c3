"""The operators that work on each string by itself."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from gearline.graph.dtypes import BOOL, I32, I64, Array
from gearline.onnx_io.attributes import check_choice
from gearline.onnx_io.boundary import declared_shape, tensor_proto
from gearline.onnx_io.host_operators import patterns
from gearline.onnx_io.host_operators.table import MICROSOFT, STRING, Prepared, padded, prepares

_WORD = 0xFFFFFFFF


@prepares("StringConcat")
def string_concat(x: onnx.TypeProto, y: onnx.TypeProto) -> Prepared:
    return Prepared(lambda left, right: np.asarray(left + right, STRING))


@prepares("RegexFullMatch")
def regex_full_match(x: onnx.TypeProto, *, pattern: str = "") -> Prepared:
    matches = patterns.compiled("the pattern", pattern).fullmatch
    return Prepared(lambda texts: np.array([bool(matches(t.encode())) for t in texts.flat], BOOL).reshape(texts.shape))


@prepares("StringSplit")
def string_split(x: onnx.TypeProto, *, delimiter: str = "", maxsplit: int = -1) -> Prepared:
    """Without a delimiter only spaces separate, as in ONNX Runtime. An empty string has no parts."""

    def split(text: str) -> list[str]:
        if not (text := text if delimiter else text.strip(" ")):
            return []
        if delimiter or maxsplit == 0:
            return text.split(delimiter or " ", maxsplit)
        return re.split(" +", text, maxsplit=max(maxsplit, 0))

    def run(texts: Array) -> Any:
        rows = list(map(split, texts.flat))
        return padded(rows, texts.shape, ""), np.array(list(map(len, rows)), I64).reshape(texts.shape)

    return Prepared(run)


@prepares("StringNormalizer")
def string_normalizer(
    x: onnx.TypeProto,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Prepared:
    check_choice("case_change_action", case_change_action, "NONE", "LOWER", "UPPER")
    lower, upper = case_changes(locale)
    change = {"LOWER": lower, "UPPER": upper}.get(case_change_action, str)
    compared = str if is_case_sensitive else lower
    stops = frozenset(map(compared, stopwords))

    def run(texts: Array) -> Any:
        if texts.shape[:-1] not in ((), (1,)) or not texts.ndim:
            raise ValueError("the input must have the shape [C] or [1, C]")
        kept = texts.tolist() if texts.ndim == 1 else texts.tolist()[0]
        if stops:
            kept = [text for text in kept if compared(text) not in stops]
        changed = list(map(change, kept)) or [""]
        return np.array(changed if texts.ndim == 1 else [changed], STRING)

    return Prepared(run)


def case_changes(locale: str) -> tuple[Callable[[str], str], Callable[[str], str]]:
    """Lower and upper case as the C library has them: one character for one, whatever stands around it."""
    language = re.split("[-_.@]", locale)[0]
    turkic, only_ascii = language in ("tr", "az"), locale in ("C", "POSIX")
    to_lower = {"İ": "i"} | ({"I": "\N{LATIN SMALL LETTER DOTLESS I}"} if turkic else {})
    to_upper = {"i": "İ"} if turkic else {}

    def changer(special: dict[str, str], *methods: Callable[[str], str]) -> Callable[[str], str]:
        def one(c: str) -> str:
            if only_ascii and not c.isascii():
                return c
            return special.get(c) or next((new for method in methods if len(new := method(c)) == 1), c)

        return lambda text: methods[0](text) if text.isascii() and not turkic else "".join(map(one, text))

    return changer(to_lower, str.lower), changer(to_upper, str.upper, str.title)


@prepares("MurmurHash3", MICROSOFT)
def murmur_hash(x: onnx.TypeProto, *, seed: int = 0, positive: int = 1) -> Prepared:
    """The hash of each string's UTF-8, or of each number's bytes."""
    dtype = np.dtype(np.uint32) if positive == 1 else I32

    def run(keys: Array) -> Any:
        data = (key.encode() if isinstance(key, str) else key.tobytes() for key in keys.flat)
        return np.array([_murmur(key, seed & _WORD) for key in data], np.uint32).view(dtype).reshape(keys.shape)

    shape = declared_shape(x)
    return Prepared(run, [tensor_proto(dtype, None if shape is None else [None] * len(shape))])


def _murmur(data: bytes, state: int) -> int:
    """MurmurHash3_x86_32."""

    def rotated(word: int, bits: int) -> int:
        return (word << bits | word >> (32 - bits)) & _WORD

    for start in range(0, len(data), 4):
        block = int.from_bytes(data[start : start + 4], "little")
        state ^= rotated(block * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD
        if start + 4 <= len(data):
            state = (rotated(state, 13) * 5 + 0xE6546B64) & _WORD
    state ^= len(data) & _WORD
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        state = (state ^ state >> shift) * factor & _WORD
    return state ^ state >> 16
