"""The interface of a *step*: a decoder that is compiled to take tokens of many conversations in one run.

Each token is a *row*. A conversation's rows are neighbours, and make up a *span*. Its keys and values lie in *pages* of
one pool, which the caller owns and each run writes to. `compiler/steps.py` makes such a model, and `text/` runs it.
"""

from __future__ import annotations

from typing import NamedTuple

METADATA = "gearline.step"  # of an ONNX model that is to become a step. Its value is one of `CACHE_TYPES`
CACHE_TYPES = ("f32", "f16", "int8")
PAGE = 32  # tokens: whole vectors on any target

# The dims of the ONNX model, which takes one token: the tokens before it, and those that its encoder has read.
PAST, SOURCE = "past", "source"

TOKENS = "tokens"  # [rows]
POSITIONS = "positions"  # [rows]
WANTED = "wanted"  # [results]: the rows that get logits
SPANS = "spans"  # [spans + 1]: the first row of each, and the end of the last
LONGEST = "longest"  # uint8 [rows of the longest span, 0]
POOL = "pool"  # uint8 [pages, bytes]
LOGITS = "logits"  # float32 [results, vocabulary]


class Cache(NamedTuple):
    """The names of the inputs that say where in the pool one kind of keys and values lie."""

    pages: str  # [spans, most pages]: each span's, in order
    lengths: str  # [spans]: how many keys each has, with those that this run stores
    slots: str  # [keys to store]: `page * PAGE + place`


OWN = Cache("pages", "lengths", "slots")
# For cross-attention. The ONNX model's inputs with the dim `SOURCE` stay, and hold only what this run is to store.
CROSS = Cache("source_pages", "source_lengths", "source_slots")
SOURCE_LENGTHS = "row_source_lengths"  # [rows]
