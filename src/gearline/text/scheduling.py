"""Continuous batching: one thread runs steps, which conversations join and leave.

Each step has the next token of all that are decoding, and then pieces of prompts up to a budget. A conversation takes
pages as it grows. If there are none, the youngest gives up its own and waits, and later reads its tokens again. A row's
bits depend on nothing else in its step, so none of this shows in the results.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

import numpy as np

from gearline.errors import Busy, Error
from gearline.program.steps import PAGE
from gearline.runtime.arrays import Array
from gearline.serving.queueing import RunQueue
from gearline.system.deadline import stop_if_abandoned
from gearline.system.fork import after_fork
from gearline.system.memory import allocate
from gearline.text.pages import Holding, Pages, pages_for
from gearline.text.stepping import Span, Stepper

CLOSED = "The generator is closed. Open it again."

MOST_RUNNING = 64
PIECE = 512  # tokens of prompts in one step
SHORT_PIECE = 64  # the same while others decode, who wait for each step
_MOST_LOGITS = 128  # rows of one span


class Conversation(ABC):
    """Tokens to run, and what becomes of their logits. Cancelling the future frees its pages.

    Attributes:
        tokens: All so far. `take` may add one.
        first_wanted: The first token whose logits are still needed. Those of all later ones are, too.
        source: The tokens for the encoder, if there is one.
        reused: How many of its first tokens it has found in the cache.
    """

    def __init__(self, tokens: list[int], first_wanted: int, source: Sequence[int] = ()) -> None:
        self.tokens, self.first_wanted, self.source = tokens, first_wanted, source
        self.future: Future[Any] = Future()  # pending to its end, so that it can be cancelled at any time
        self.future.add_done_callback(_tell_waiters)
        self.reused = 0
        self.stored = 0  # tokens in its pages
        self.own, self.cross = Holding(), Holding()
        self.runs_alone = False  # after a step with it has failed

    @abstractmethod
    def take(self, logits: Array) -> Any:
        """Is given the next rows of logits, which it may change. Gives its result, or None to go on."""

    @property
    def missing_pages(self) -> int:
        """What it still needs to run all its tokens."""
        return pages_for(len(self.tokens)) + pages_for(len(self.source)) - len(self.own.pages) - len(self.cross.pages)


class Scheduler:
    """Its thread starts on demand. Only that touches the pages and the running conversations.

    Attributes:
        runs: The steps so far.
        items: The spans in them.
        rows: The tokens in them.
    """

    def __init__(self, stepper: Stepper, pages: int, most_waiting: int) -> None:
        self.stepper, self._most_waiting = stepper, most_waiting
        memory = allocate(pages * stepper.page_bytes)  # the system backs a page only once it is used
        self._pool = np.frombuffer(memory, np.uint8).reshape(pages, stepper.page_bytes)
        self._thread = RunQueue(1, 1, "The generator", CLOSED)
        self.runs = self.items = self.rows = 0
        self._restart()
        after_fork(self._restart)

    def _restart(self) -> None:
        self._lock = threading.Lock()
        self.pages = Pages(len(self._pool))
        self._waiting: deque[Conversation] = deque()
        self._running: list[Conversation] = []  # the oldest first
        self._is_working = False

    def submit(self, conversation: Conversation) -> None:
        with self._lock:
            self._thread.require_open()
            if len(self._waiting) >= self._most_waiting:
                self._waiting = deque(each for each in self._waiting if not each.future.done())
            if len(self._waiting) >= self._most_waiting:
                raise Busy(
                    f"The generator has {self._most_waiting} requests waiting, which is all that it takes. "
                    "Try again when some have finished.",
                    limit=self._most_waiting,
                )
            if not self._is_working:
                self._thread.submit(self._work, counted=False)
                self._is_working = True
            self._waiting.append(conversation)

    def close(self) -> None:
        """Refuses new conversations, waits for those that it has, and releases the memory."""
        self._thread.close()
        self._pool = np.empty((0, 0), np.uint8)
        for model in self.stepper.models.values():
            model.close()

    def _work(self) -> None:
        try:
            while self._admit():
                stop_if_abandoned()
                if batch := self._batch():
                    self._step(batch)
        except BaseException as error:  # the process is ending, or the fault is our own. Nobody may be left waiting
            with self._lock:
                left, self._waiting, self._running = [*self._running, *self._waiting], deque(), []
                self.pages, self._is_working = Pages(self.pages.count), False
            for conversation in left:
                fail(conversation.future, error)

    def _admit(self) -> bool:
        """Lets conversations in, in their order, while the pages of all prompts fit. Says whether any run."""
        for conversation in [each for each in self._running if each.future.done()]:
            self._leave(conversation)
        with self._lock:
            while self._waiting and len(self._running) < MOST_RUNNING:
                if not (first := self._waiting[0]).future.done():
                    self._reuse(first)
                    promised = sum(each.missing_pages + 1 for each in self._running)  # and one to grow into
                    if first.missing_pages + promised > self.pages.available:
                        self._release(first)
                        break
                    self._running.append(first)
                self._waiting.popleft()
            self._is_working = bool(self._running)
            return self._is_working

    def _reuse(self, conversation: Conversation) -> None:
        if not conversation.source:  # with an encoder, equal tokens do not give equal keys
            found = self.pages.reuse(conversation.own, conversation.tokens, conversation.first_wanted)
            if found:
                conversation.stored = conversation.reused = conversation.own.named * PAGE

    def _batch(self) -> list[tuple[Conversation, Span]]:
        """The spans of the next step. Their pages are published at once, since a step stores before it reads."""
        suspects = [each for each in self._running if each.runs_alone][:1]
        decoding = [each for each in suspects or self._running if len(each.tokens) - each.stored == 1]
        for conversation in decoding:
            while conversation in self._running and not self._grow(conversation, len(conversation.tokens)):
                self._send_back(self._running[-1])
        batch = [(each, self._span(each, 1)) for each in decoding if each in self._running]
        reading = [each for each in suspects or self._running if each in self._running and each not in decoding]
        if self.runs % 2:  # so that neither a long prompt holds up short ones, nor many short ones a long one
            reading.sort(key=lambda each: len(each.tokens) - each.stored)
        room = SHORT_PIECE if batch else PIECE
        for conversation in reading:
            self._reuse(conversation)
            end = min(conversation.stored + room, conversation.first_wanted + _MOST_LOGITS)
            end = len(conversation.tokens) if end >= len(conversation.tokens) else end // PAGE * PAGE
            if (count := end - conversation.stored) <= 0:
                continue
            if self._grow(conversation, end):
                batch.append((conversation, self._span(conversation, count)))
                room -= count
            elif not batch:
                self._send_back(self._running[-1])
                break
        return batch

    def _grow(self, conversation: Conversation, tokens: int) -> bool:
        pages = self.pages
        return pages.grow(conversation.cross, len(conversation.source)) and pages.grow(conversation.own, tokens)

    def _span(self, conversation: Conversation, count: int) -> Span:
        start, end, own = conversation.stored, conversation.stored + count, conversation.own
        conversation.stored = end
        if not conversation.source:
            self.pages.publish(own, conversation.tokens, end)
        wanted = max(end - conversation.first_wanted, 0)
        return Span(
            conversation.tokens[start:end], start, own.pages, wanted, conversation.source, conversation.cross.pages
        )

    def _step(self, batch: list[tuple[Conversation, Span]]) -> None:
        try:
            logits = self.stepper.run([span for _, span in batch], self._pool)
        except Error as error:
            self._recover([conversation for conversation, _ in batch], error)
            return
        self.runs, self.items, row = self.runs + 1, self.items + len(batch), 0
        for conversation, span in batch:
            self.rows += len(span.tokens)
            if span.wanted:
                conversation.first_wanted, conversation.runs_alone = conversation.stored, False
                self._deliver(conversation, logits[row : (row := row + span.wanted)])

    def _deliver(self, conversation: Conversation, logits: Array) -> None:
        try:
            result = conversation.take(logits)
        except Exception as error:
            self._leave(conversation)
            fail(conversation.future, error)
            return
        if result is not None:
            self._leave(conversation)
            with suppress(InvalidStateError):
                conversation.future.set_result(result)

    def _recover(self, batch: list[Conversation], error: Error) -> None:
        """After a failed step, each of its conversations is tried alone, so that only one at fault gets the error."""
        for conversation in batch:
            conversation.runs_alone = True
        if len(batch) == 1:
            self._leave(batch[0])
        while self._running:  # any may have taken pages that the step was to fill
            self._send_back(self._running[-1])
        self.pages.forget()
        if len(batch) == 1:
            fail(batch[0].future, error)

    def _send_back(self, conversation: Conversation) -> None:
        self._leave(conversation)
        with self._lock:
            self._waiting.appendleft(conversation)

    def _leave(self, conversation: Conversation) -> None:
        self._running.remove(conversation)
        self._release(conversation)

    def _release(self, conversation: Conversation) -> None:
        conversation.stored = 0
        self.pages.release(conversation.own)
        self.pages.release(conversation.cross)


def _tell_waiters(future: Future[Any]) -> None:
    """`concurrent.futures.wait` takes a cancelled future for done only once its executor has seen it."""
    if future.cancelled():
        future.set_running_or_notify_cancel()


def fail(future: Future[Any], error: BaseException) -> None:
    with suppress(InvalidStateError):  # it has been cancelled meanwhile
        future.set_exception(error)
