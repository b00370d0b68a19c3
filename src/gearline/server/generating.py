"""A served `Generator`, and the answers of one request on their way from its scheduler to the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gearline.api.info import ValueInfo
from gearline.errors import InvalidInput, InvalidModel, InvalidOption
from gearline.server.errors import Refusal, invalid
from gearline.server.exchange import Exchange
from gearline.server.models import Served, Tensors, check_count
from gearline.text import Completion, Generator
from gearline.text.answers import Answer

_BYTES_PER_TOKEN, _BYTES_PER_LOGPROB = 48, 512  # as Python's objects, and then as JSON
_STRINGS = np.dtype(object)


class GeneratingModel(Served):
    def __init__(self, name: str, generator: Generator) -> None:
        super().__init__(name, generator.engine.scheduler)
        self.engine = generator.engine
        self.inputs = [ValueInfo("text_input", _STRINGS, ("texts",))]
        self.outputs = [ValueInfo("text_output", _STRINGS, ("texts",))]

    async def infer(self, exchange: Exchange, feeds: Tensors) -> Tensors:
        if "text_input" not in feeds or feeds["text_input"].ndim != 1:
            raise invalid("The request must have the input 'text_input', with one axis.")
        answers = await self.start(exchange, list(feeds["text_input"]), {}, "text_input")
        return {"text_output": np.array([each.text for each in await completions(answers)], _STRINGS)}

    async def start(
        self, exchange: Exchange, prompts: Sequence[object], keywords: Mapping[str, Any], param: str, repeats: int = 1
    ) -> list[Answer]:
        """Checks all, and then starts all. They are chats if `param` is "messages", and stop when the exchange ends."""
        check_count(exchange, len(prompts) * repeats, param)
        made = self._answers(prompts, keywords, param, repeats, exchange.service.limits.tokens)
        try:
            answers = await asyncio.to_thread(list, made)
        except InvalidOption as error:
            option = error.parameters.get("option")
            raise invalid(str(error), "response_format" if option == "json_schema" else option) from None
        except InvalidInput as error:
            code = "context_length_exceeded" if "max_length" in error.parameters else error.code
            raise Refusal(400, code, str(error), param) from None
        except InvalidModel as error:
            raise Refusal(500, error.code, str(error)) from None
        size = _BYTES_PER_TOKEN + (0 if (count := keywords.get("logprobs")) is None else count + 1) * _BYTES_PER_LOGPROB
        exchange.reserve(sum(each.prompt_tokens * _BYTES_PER_TOKEN + each.most * size for each in answers))
        for answer in answers:
            exchange.callback(self._end, exchange, answer)
            self.engine.scheduler.submit(answer)
        return answers

    def _answers(
        self, prompts: Sequence[object], keywords: Mapping[str, Any], param: str, repeats: int, limit: int
    ) -> Iterator[Answer]:
        tokens, seed = 0, keywords.get("seed")
        for prompt in prompts:
            for repeat in range(repeats):
                own = {**keywords, "seed": seed + repeat} if repeat and seed is not None else keywords
                yield (answer := self.engine.answer(prompt, own, chat=param == "messages"))
                if (tokens := tokens + answer.prompt_tokens) > limit:
                    raise invalid(f"The request has more tokens than the limit of {limit}. Split it.", param)

    def _end(self, exchange: Exchange, answer: Answer) -> None:
        answer.future.cancel()
        if answer.picked:
            exchange.service.metrics.tokens.labels(self.name).inc(answer.prompt_tokens + len(answer.picked))


async def completions(answers: Sequence[Answer]) -> list[Completion]:
    return [await asyncio.wrap_future(answer.future) for answer in answers]


async def progress(answers: Sequence[Answer]) -> AsyncIterator[tuple[int, slice, Completion | None]]:
    """Whenever an answer has gone on: its number, its new tokens, and at its end the result. None waits for this."""
    loop, changed = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the server has stopped
            loop.call_soon_threadsafe(changed.set)

    for answer in answers:
        answer.listener = wake
        answer.future.add_done_callback(wake)
    shown = dict.fromkeys(range(len(answers)), 0)
    while shown:
        changed.clear()
        for number, start in list(shown.items()):
            answer = answers[number]
            result = answer.future.result() if answer.future.done() else None
            shown[number] = end = len(answer.pieces)
            if result:
                del shown[number]
            if result or end > start:
                yield number, slice(start, end), result
        if shown:
            await changed.wait()
