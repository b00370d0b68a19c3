"""Runs rows of tokens through a compiled encoder, in batches that all callers share."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from gearline.api.create import compile
from gearline.api.model import Model
from gearline.errors import InvalidOption, Unsupported
from gearline.program.abi import LONGEST_AXIS
from gearline.runtime.arrays import Array
from gearline.runtime.executor import CLOSED
from gearline.serving.batching import Batcher, Item, lanes_for
from gearline.system.cpus import default_threads
from gearline.text.tokenising import Row

IDS, MASK, TYPES, POSITIONS = FEEDS = "input_ids", "attention_mask", "token_type_ids", "position_ids"
POOLED = "pooled_tokens"  # a second mask, which Gearline adds where the pooling leaves out the prompt

BATCH_TOKENS = 512  # enough rows for the products to be at full speed. More would only add to the latency
_ROWS_PER_REQUEST, _REQUESTS_AHEAD = 256, 3


def compile_encoder(source: Any, options: Mapping[str, Any]) -> Model:
    """Compiles what `heads.py` has made, so that it skips padding if its graph allows that."""
    if isinstance(samples := options.get("calibration"), Iterator):  # they may be needed twice
        options = {**options, "calibration": list(samples)}
    if "padding" not in options and any(value.name == MASK for value in source.model.graph.input):
        try:
            return compile(source, padding=MASK, **options)
        except (InvalidOption, Unsupported) as error:
            if error.parameters.get("option") != "padding":
                raise
    return compile(source, **options)


class Encoder:
    """A model that takes [batch, sequence] tokens, and gives one result for each row.

    A row's result must not depend on its batch. So rows share a run only if the compiler has proved that they do not
    affect each other, and rows of different lengths only if it has also proved that padding affects nothing.
    """

    def __init__(self, model: Model) -> None:
        program = model.program
        if program.state.variables:
            raise Unsupported("An encoder cannot have variables, which would carry over from one text to the next.")
        if any(gear.keys() - program.gears.general.keys() for gear in program.gears.bindings):
            raise InvalidOption("Texts come in all lengths, so give `dims` a range for each dim in `gears`.")
        self.model, self._dtypes = model, {value.name: value.dtype for value in model.inputs}
        shape = next(value.shape for value in model.inputs if value.name == IDS) or ()
        ranges = [(n, n) if isinstance(n, int) else program.ranges.get(n, (0, LONGEST_AXIS)) for n in shape]
        (self._least_rows, most_rows), (self._shortest, self.longest) = ranges
        self._least_share = 1 / most_rows if program.independent_rows else 1
        self._skips_padding = program.options.padding == MASK
        cores = default_threads()  # a model that was given fewer threads must not take more by running twice at once
        lanes = 1 if model.info.threads < cores else lanes_for(cores) if self._least_share < 1 else cores
        self.batcher: Batcher[Row, Array] = Batcher(self._run, lanes, CLOSED)

    def submit(self, rows: Sequence[Row]) -> Future[list[Array]]:
        return self.batcher.submit([self._item(row) for row in rows])

    def results(self, rows: Iterable[Row], out: Array) -> Array:
        """Fills `out`. Rows are taken while those before them run, so tokenising costs no time of its own."""
        pending: deque[Future[list[Array]]] = deque()
        rows, done = iter(rows), 0
        try:
            while (more := list(itertools.islice(rows, _ROWS_PER_REQUEST))) or pending:
                if more:
                    pending.append(self.submit(more))
                if not more or len(pending) > _REQUESTS_AHEAD:
                    results = pending[0].result()
                    out[done : done + len(results)] = results
                    done += len(pending.popleft().result())
        finally:
            for future in pending:  # after an error or Ctrl-C
                future.cancel()
        return out

    def warm_up(self) -> None:
        """Makes a first run, which loads the code and starts the threads."""
        self._run([Row(np.zeros(1, np.int32))])

    def close(self) -> None:
        self.batcher.close()
        self.model.close()

    def _item(self, row: Row) -> Item[Row]:
        length = len(row.ids) if self._skips_padding else max(len(row.ids), self._shortest)
        return Item(row, max(length / BATCH_TOKENS, self._least_share), None if self._skips_padding else length)

    def _run(self, rows: list[Row]) -> list[Array]:
        filled = rows + rows[:1] * (self._least_rows - len(rows))
        lengths = np.array([len(row.ids) for row in filled])
        positions = np.arange(max(lengths.max(), self._shortest))
        mask = positions < lengths[:, None]
        feeds = {name: np.zeros(mask.shape, dtype) for name, dtype in self._dtypes.items()}
        feeds[IDS][mask] = np.concatenate([row.ids for row in filled])
        if MASK in feeds:
            feeds[MASK][...] = mask
        if POSITIONS in feeds:
            feeds[POSITIONS][...] = positions
        if POOLED in feeds:
            feeds[POOLED][...] = positions >= np.array([[row.unpooled] for row in filled])
        if TYPES in feeds:
            for types, row in zip(feeds[TYPES], filled, strict=True):
                types[: len(row.ids)] = row.types
        (result,) = self.model.run(feeds).values()
        return list(result[: len(rows)])
