"""The two kinds of conversation: one that writes an answer, and one that scores a text."""

from __future__ import annotations

import queue
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from gearline.runtime.arrays import Array
from gearline.text.detokenising import Detokeniser
from gearline.text.sampling import Sampler, Sampling, largest, log_softmax
from gearline.text.scheduling import Conversation

if TYPE_CHECKING:
    from concurrent.futures import Future

    from gearline.text.grammars import Constraint


@dataclass(frozen=True)
class Completion:
    """An answer.

    Attributes:
        text: Without special tokens, and without the stop string.
        tokens: The ids that the model has picked, with its end token if it came to that.
        finish_reason: "stop" after an end token, a stop string or a whole JSON value, and else "length".
        prompt_tokens: How many tokens the prompt has.
        cached_tokens: How many of those were in the cache already.
        logprobs: If they were asked for, each token's log-probability under the model itself, before any sampling.
        top_logprobs: With those, for each token the likeliest ids and their log-probabilities.
    """

    text: str
    tokens: list[int]
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None


class Answer(Conversation):
    """Writes a token a step.

    Attributes:
        listener: Hears each token's text, which may be empty, on the scheduler's thread.
        picked, logprobs, top_logprobs, pieces: Of each token so far. They only grow, and do so in this order.
        most: The most tokens that it will pick.
    """

    def __init__(
        self, prompt: list[int], source: Sequence[int], most: int, sampling: Sampling, ends: Collection[int],
        text: Detokeniser, constraint: Constraint | None,
    ) -> None:  # fmt: skip
        super().__init__(prompt, len(prompt) - 1, source)
        self.listener: Callable[[str], object] | None = None
        self.picked: list[int] = []
        self.pieces: list[str] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.prompt_tokens, self._cached = len(source or prompt), 0
        self.most, self._alternatives, self._sampler = most, sampling.logprobs, Sampler(sampling, prompt)
        self._ends, self._text, self._constraint = ends, text, constraint

    def take(self, logits: Array) -> Completion | None:
        row, constraint = logits[0], self._constraint
        logprobs = None if self._alternatives is None else log_softmax(row)
        if not self.picked:
            self._cached = self.reused
        if constraint:
            constraint.restrict(row)
        self.tokens.append(token := self._sampler.pick(row))
        self.picked.append(token)
        if logprobs is not None:
            top = largest(logprobs, self._alternatives).tolist() if self._alternatives else []
            self.logprobs.append(float(logprobs[token]))
            self.top_logprobs.append(dict(zip(top, logprobs[top].tolist(), strict=True)))
        is_end = token in self._ends
        piece = "" if is_end else self._text.add(token)
        stops = is_end or self._text.is_stopped or bool(constraint and constraint.advance(token))
        is_last = stops or len(self.picked) == self.most
        self.pieces.append(piece + self._text.finish() if is_last else piece)
        if self.listener:
            self.listener(self.pieces[-1])
        if not is_last:
            return None
        scores = () if logprobs is None else (self.logprobs, self.top_logprobs)
        reason: Literal["stop", "length"] = "stop" if stops else "length"
        return Completion("".join(self.pieces), self.picked, reason, self.prompt_tokens, self._cached, *scores)


class Score(Conversation):
    """Gives the sum of the log-probabilities of all tokens but the first."""

    def __init__(self, tokens: list[int]) -> None:
        super().__init__(tokens[:-1], 0)
        self._following, self._logprobs = tokens[1:], list[float]()

    def take(self, logits: Array) -> float | None:
        done = len(self._logprobs)
        following = self._following[done : done + len(logits)]
        self._logprobs += (float(log_softmax(row)[token]) for row, token in zip(logits, following, strict=True))
        return float(np.sum(self._logprobs)) if len(self._logprobs) == len(self._following) else None


class Stream:
    """The pieces of an answer's text, as they come. Closing or dropping it stops the answer, and frees its cache.

    Attributes:
        completion: The whole answer, once the pieces have ended. Until then, None.
    """

    def __init__(self, answer: Answer) -> None:
        self.completion: Completion | None = None
        self._future: Future[Completion] = answer.future
        self._pieces = pieces = queue.SimpleQueue[str | None]()
        answer.listener = lambda piece: pieces.put(piece) if piece else None  # neither may hold on to the stream
        self._future.add_done_callback(lambda _: pieces.put(None))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if not self._future.cancelled() and (piece := self._pieces.get()) is not None:
            return piece
        self._pieces.put(None)
        try:
            self.completion = self._future.result()
        except CancelledError:
            raise StopIteration from None
        raise StopIteration

    def close(self) -> None:
        self._future.cancel()

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
