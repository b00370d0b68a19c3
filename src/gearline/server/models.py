"""The kinds of model that are served, each with the queue in which its requests are merged."""

from __future__ import annotations

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from gearline.api.info import ValueInfo, input_infos, output_infos
from gearline.program.abi import LONGEST_AXIS
from gearline.program.record import Program
from gearline.runtime.arrays import Array
from gearline.runtime.executor import CLOSED
from gearline.server.errors import invalid
from gearline.server.exchange import Exchange
from gearline.serving.batching import Batcher, Item
from gearline.serving.queueing import default_width
from gearline.system.cpus import usable_cpus
from gearline.text import Embedder, Reranker
from gearline.text.tokenising import Row

Tensors = dict[str, Any]

# A merged run of tensor requests has at most this many rows and input bytes. More gains nothing, and costs latency.
_BATCH_ROWS, _BATCH_BYTES = 32, 1 << 20
_BRIEF_BODY = 4096  # bytes, which take less time to tokenise than to hand to a thread and back
_BYTES_PER_NUMBER, _BYTES_PER_ROW = 16, 512  # of a result and its JSON; of a text's bookkeeping
_STRINGS, _FLOATS = np.dtype(object), np.dtype(np.float32)


class Counted(Protocol):
    """What merges a model's requests. It counts the runs so far, and the items in them."""

    runs: int
    items: int


class Served(ABC):
    """A model under its name. All kinds take and give tensors, for the Open Inference Protocol.

    Attributes:
        pending: The requests that it has waiting or running.
        objection: Why it cannot take tensors, if so.
    """

    inputs: Sequence[ValueInfo]
    outputs: Sequence[ValueInfo]
    objection = ""

    def __init__(self, name: str, batcher: Counted) -> None:
        self.name, self.batcher, self.pending = name, batcher, 0

    @abstractmethod
    async def infer(self, exchange: Exchange, feeds: Tensors) -> Tensors:
        """The outputs for arrays of the right types. The request has joined the queue."""


class TensorModel(Served):
    """Any compiled model. It keeps no reference to the program, so that a session can unload it."""

    batcher: Batcher[Tensors, Tensors]

    def __init__(self, name: str, program: Program, run: Callable[[Tensors], Tensors]) -> None:
        self.inputs, self.outputs, self._run = input_infos(program), output_infos(program), run
        if program.state.variables:
            self.objection = "it has variables, which would carry one client's data into another's answers"
        self._most_rows = _mergeable_rows(program)
        cpus = usable_cpus()
        # A lane for each CPU, since a request that is large enough to run alone must not hold up the others.
        lanes = cpus if self._most_rows > 1 else default_width(cpus)
        super().__init__(name, Batcher(self._run_merged, lanes, CLOSED))

    async def infer(self, exchange: Exchange, feeds: Tensors) -> Tensors:
        size = sum(array.nbytes for array in feeds.values())
        exchange.reserve(size)
        rows = {len(array) if array.ndim else 0 for array in feeds.values()}
        # Inputs that disagree on their rows must fail, and with another such request they could add up to agree.
        count = rows.pop() if len(rows) == 1 else 0
        share = max(count / self._most_rows, size / _BATCH_BYTES) if count else 1
        group = frozenset((name, array.shape[1:]) for name, array in feeds.items())
        (outputs,) = await asyncio.wrap_future(self.batcher.submit([Item(feeds, share, group)]))
        return dict(outputs)

    def _run_merged(self, requests: list[Tensors]) -> list[Tensors]:
        if len(requests) == 1:
            return [self._run(requests[0])]
        outputs = self._run({name: np.concatenate([feeds[name] for feeds in requests]) for name in requests[0]})
        ends = itertools.accumulate((len(next(iter(feeds.values()))) for feeds in requests), initial=0)
        return [{name: array[start:end] for name, array in outputs.items()} for start, end in itertools.pairwise(ends)]


def _mergeable_rows(program: Program) -> int:
    """The most rows of a merged run. That is 1 unless rows are independent and any number of them is allowed."""
    if not (program.independent_rows and program.inputs) or program.defaults or program.gears.bindings:
        return 1
    batch = (program.inputs[0].shape or (1,))[0]
    least, most = (batch, batch) if isinstance(batch, int) else program.ranges.get(batch, (0, LONGEST_AXIS))
    return max(min(most, _BATCH_ROWS), 1) if least <= 1 else 1


class _TextModel(Served):
    def __init__(self, name: str, model: Embedder | Reranker) -> None:
        super().__init__(name, model.encoder.batcher)
        self._submit = model.encoder.submit

    async def _results(
        self, exchange: Exchange, rows: Iterable[Row], count: int, width: int
    ) -> tuple[list[Array], int]:
        """A result of `width` numbers for each of `count` rows, and their tokens. All are checked before any runs."""
        limits = exchange.service.limits
        exchange.reserve(count * (width * _BYTES_PER_NUMBER + _BYTES_PER_ROW))
        if len(exchange.body) <= _BRIEF_BODY and count <= _BATCH_ROWS:
            listed, tokens = _within_tokens(rows, limits.tokens)
        else:
            listed, tokens = await asyncio.to_thread(_within_tokens, rows, limits.tokens)
        exchange.reserve(sum(row.ids.nbytes for row in listed))
        results = await asyncio.wrap_future(self._submit(listed))
        exchange.service.metrics.tokens.labels(self.name).inc(tokens)
        return results, tokens


def check_count(exchange: Exchange, count: int, param: str) -> None:
    if count > (limit := exchange.service.limits.texts):
        raise invalid(f"The request has {count} texts, which is over the limit of {limit}. Split it.", param)


def _within_tokens(rows: Iterable[Row], limit: int) -> tuple[list[Row], int]:
    listed, tokens = [], 0
    for row in rows:
        if (tokens := tokens + len(row.ids)) > limit:
            raise invalid(f"The request has more tokens than the limit of {limit}. Split it.")
        listed.append(row)
    return listed, tokens


class EmbeddingModel(_TextModel):
    def __init__(self, name: str, embedder: Embedder) -> None:
        super().__init__(name, embedder)
        self.embedder = embedder
        self.inputs = [ValueInfo("text", _STRINGS, ("texts",))]
        self.outputs = [ValueInfo("embedding", _FLOATS, ("texts", embedder.dimensions))]

    async def embed(self, exchange: Exchange, rows: Iterable[Row], count: int) -> tuple[list[Array], int]:
        return await self._results(exchange, rows, count, self.embedder.dimensions)

    async def infer(self, exchange: Exchange, feeds: Tensors) -> Tensors:
        texts = _texts(exchange, feeds, "text")
        vectors, _ = await self.embed(exchange, self.embedder.rows(texts), len(texts))
        return {"embedding": np.array(vectors, _FLOATS).reshape(len(texts), self.embedder.dimensions)}


class RerankingModel(_TextModel):
    def __init__(self, name: str, reranker: Reranker) -> None:
        super().__init__(name, reranker)
        self._reranker = reranker
        self.inputs = [ValueInfo("query", _STRINGS, (1,)), ValueInfo("documents", _STRINGS, ("documents",))]
        self.outputs = [ValueInfo("score", _FLOATS, ("documents",))]

    async def score(
        self, exchange: Exchange, query: str, documents: Sequence[str], truncate: bool | None = None
    ) -> tuple[Array, int]:
        rows = self._reranker.rows(query, documents, truncate)
        logits, tokens = await self._results(exchange, rows, len(documents), 1)
        return np.array(logits, _FLOATS).reshape(-1), tokens

    async def infer(self, exchange: Exchange, feeds: Tensors) -> Tensors:
        if len(queries := _texts(exchange, feeds, "query")) != 1:
            raise invalid(f"Input 'query' must hold one text, not {len(queries)}.")
        return {"score": (await self.score(exchange, queries[0], _texts(exchange, feeds, "documents")))[0]}


def _texts(exchange: Exchange, feeds: Tensors, name: str) -> list[str]:
    if name not in feeds or feeds[name].ndim != 1:
        raise invalid(f"The request must have the input {name!r}, with one axis.")
    check_count(exchange, len(feeds[name]), name)
    return list(feeds[name])
