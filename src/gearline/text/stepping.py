"""Runs one step of a compiled decoder: turns spans of conversations into the feeds of `program/steps.py`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gearline.api.model import Model
from gearline.errors import InvalidFile
from gearline.program import steps
from gearline.program.steps import CROSS, OWN, PAGE, Cache
from gearline.runtime.arrays import Array

_TABLE_UNIT = 8  # pages. While the table keeps its shape, a run skips the arithmetic of sizes


class Span(NamedTuple):
    """The next tokens of one conversation."""

    tokens: Sequence[int]
    position: int  # of the first
    pages: Sequence[int]
    wanted: int  # how many of the last tokens get logits
    source: Sequence[int] = ()  # an encoder's tokens, which are read and stored when the position is 0
    source_pages: Sequence[int] = ()


class Stepper:
    """A decoder's compiled parts: the "model", and for an encoder-decoder the "encoder" and the "projector"."""

    def __init__(self, models: Mapping[str, Model]) -> None:
        self.models, self._model = models, models["model"]
        inputs = {x.name: x for x in self._model.inputs}
        if steps.POOL not in inputs or (CROSS.pages in inputs) != ("encoder" in models):
            raise InvalidFile("The compiled model is not the decoder of a Generator.")
        self.page_bytes = int((inputs[steps.POOL].shape or ())[1])
        self.vocabulary = int((self._model.outputs[0].shape or ())[1])
        self._no_source = {
            x.name: np.empty([n if isinstance(n, int) else 0 for n in x.shape or ()], x.dtype)
            for x in inputs.values()
            if "projector" in models and any(y.name == x.name for y in models["projector"].outputs)
        }

    def run(self, spans: Sequence[Span], pool: Array) -> Array:
        """The logits of the wanted tokens, in order."""
        logits: Array = self._model.run(self.feeds(spans, pool))[steps.LOGITS]
        return logits

    def feeds(self, spans: Sequence[Span], pool: Array) -> dict[str, Array]:
        tokens, positions, slots, wanted, starts, lengths = [], [], [], [], [0], []  # type: ignore[var-annotated]
        for span in spans:
            own = range(span.position, span.position + len(span.tokens))
            tokens += span.tokens
            positions += own
            slots += _slots(span.pages, own)
            wanted += range(len(tokens) - span.wanted, len(tokens))
            starts.append(len(tokens))
            lengths.append(own.stop)
        lists = {steps.TOKENS: tokens, steps.POSITIONS: positions, steps.WANTED: wanted, steps.SPANS: starts}
        feeds = {name: np.array(items, np.int64) for name, items in lists.items()}
        feeds |= _cache_feeds(OWN, [span.pages for span in spans], lengths, slots)
        feeds[steps.LONGEST] = np.empty((max(len(span.tokens) for span in spans), 0), np.uint8)
        feeds[steps.POOL] = pool
        return feeds | self._source_feeds(spans) if self._no_source else feeds

    def _source_feeds(self, spans: Sequence[Span]) -> dict[str, Array]:
        new, lengths = [span for span in spans if span.position == 0], [len(span.source) for span in spans]
        slots = itertools.chain.from_iterable(_slots(span.source_pages, range(len(span.source))) for span in new)
        feeds = _cache_feeds(CROSS, [span.source_pages for span in spans], lengths, list(slots))
        feeds[steps.SOURCE_LENGTHS] = feeds[CROSS.lengths].repeat([len(span.tokens) for span in spans])
        encoded = [self._encoded(span.source) for span in new]
        for name, nothing in self._no_source.items():
            parts = [each[name] for each in encoded]
            feeds[name] = np.concatenate(parts, nothing.shape.index(0)) if parts else nothing
        return feeds

    def _encoded(self, tokens: Sequence[int]) -> dict[str, Array]:
        encoder, projector = self.models["encoder"], self.models["projector"]
        states = next(iter(encoder.run({encoder.inputs[0].name: [tokens]}).values()))
        return projector.run({projector.inputs[0].name: states})


def _slots(pages: Sequence[int], positions: range) -> list[int]:
    return [pages[position // PAGE] * PAGE + position % PAGE for position in positions]


def _cache_feeds(cache: Cache, pages: list[Sequence[int]], lengths: list[int], slots: list[int]) -> dict[str, Array]:
    table = np.zeros((len(pages), -(-max(map(len, pages)) // _TABLE_UNIT) * _TABLE_UNIT), np.int64)
    for row, own in enumerate(pages):
        table[row, : len(own)] = own
    return {cache.pages: table, cache.lengths: np.array(lengths, np.int64), cache.slots: np.array(slots, np.int64)}
