"""OpenAI's routes for completions and for chats."""

from __future__ import annotations

import itertools
import secrets
import time
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from gearline.server.bodies import Fields, json_response, to_json
from gearline.server.errors import invalid, refusal_for
from gearline.server.events import EventStream
from gearline.server.exchange import Endpoint, Exchange
from gearline.server.generating import GeneratingModel, completions, progress
from gearline.server.openai import error_body
from gearline.text import Completion
from gearline.text.answers import Answer

# These go to the generator as they are, which checks them.
_SAMPLING = (
    "max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "ignore_eos",
    "presence_penalty", "frequency_penalty", "repetition_penalty",
)  # fmt: skip
_SHARED = "model", "stream", "stream_options", "n", "logprobs", "logit_bias", "response_format", "user", *_SAMPLING
_CHAT = "messages", "max_completion_tokens", "top_logprobs", "chat_template_kwargs"
# What is not supported, with the values that clients send to say that they do not want it.
_NEUTRAL = {"echo": False, "best_of": 1, "suffix": "", "store": False, "tools": [], "tool_choice": "none"}
_NEUTRAL_IN_MESSAGE: dict[str, Any] = {"tool_calls": [], "annotations": []}
_USUAL_TOKENS = 16  # of a completion, by the protocol
_MOST_CHOICES = 128
_LOWEST_LOGPROB = -9999.0  # since JSON has no infinity


@dataclass(frozen=True)
class _Request:
    model: GeneratingModel
    prompts: Sequence[object]
    keywords: Mapping[str, Any]
    repeats: int
    streams: bool
    wants_usage: bool


async def _complete(exchange: Exchange) -> Response:
    return await _answer(exchange, _read(exchange, chat=False), chat=False)


async def _chat(exchange: Exchange) -> Response:
    return await _answer(exchange, _read(exchange, chat=True), chat=True)


def _read(exchange: Exchange, *, chat: bool) -> _Request:
    fields = _only(Fields.parse(exchange.body), (*(_CHAT if chat else ["prompt"]), *_SHARED), _NEUTRAL)
    model = exchange.model(fields.optional("model", str), GeneratingModel)
    exchange.join_queue(model)
    keywords = {name: fields.optional(name, object) for name in _SAMPLING}
    keywords |= {"logit_bias": _biases(fields), "json_schema": _schema(fields)}
    if chat:
        prompts: Sequence[object] = [_messages(fields.required("messages", list))]
        keywords |= {"logprobs": _chat_logprobs(fields), "template": fields.optional("chat_template_kwargs", dict)}
        if (most := fields.optional("max_completion_tokens", int)) is not None:
            keywords["max_tokens"] = most
    else:
        given = fields.required("prompt", object)
        prompts = given if isinstance(given, list) and given and type(given[0]) is not int else [given]
        keywords["logprobs"] = fields.optional("logprobs", int)
        keywords["max_tokens"] = _USUAL_TOKENS if keywords["max_tokens"] is None else keywords["max_tokens"]
    if (repeats := fields.optional("n", int)) is not None and not 1 <= repeats <= _MOST_CHOICES:
        raise invalid(f"`n` must be from 1 to {_MOST_CHOICES}.", "n")
    usage = _only(fields.within("stream_options"), ["include_usage"], {"include_obfuscation": False})
    streams, wants_usage = fields.optional("stream", bool), usage.optional("include_usage", bool)
    return _Request(model, prompts, keywords, repeats or 1, bool(streams), bool(wants_usage))


def _only(fields: Fields, known: Collection[str], neutral: Mapping[str, object]) -> Fields:
    return fields.only([*known, *(name for name, value in neutral.items() if fields.optional(name, object) == value)])


def _biases(fields: Fields) -> dict[int, Any]:
    given = fields.optional("logit_bias", dict) or {}
    if not all(token.isdecimal() and len(token) < 10 for token in given):
        raise invalid("The keys of `logit_bias` must be token ids.", "logit_bias")
    return {int(token): bias for token, bias in given.items()}


def _schema(fields: Fields) -> Mapping[str, Any] | None:
    if fields.optional("response_format", dict) is None:
        return None
    form = fields.within("response_format").only(["type", "json_schema"])
    match form.required("type", str):
        case "text":
            return None
        case "json_object":
            return {"type": "object"}
        case "json_schema":
            return form.within("json_schema").only(["name", "description", "schema", "strict"]).required("schema", dict)
    raise invalid('`response_format.type` must be "text", "json_object" or "json_schema".', "response_format.type")


def _chat_logprobs(fields: Fields) -> int | None:
    count = fields.optional("top_logprobs", int)
    if fields.optional("logprobs", bool):
        return count or 0
    if count:
        raise invalid("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    return None


def _messages(given: list[Any]) -> list[dict[str, str]]:
    messages = []
    for index, item in enumerate(given):
        path = f"messages[{index}]"
        fields = _only(Fields(item, path), ["role", "content", "name"], _NEUTRAL_IN_MESSAGE)
        if (role := fields.required("role", str)) not in ("system", "developer", "user", "assistant"):
            raise invalid(f"The role {role!r:.80} is not supported.", f"{path}.role")
        if isinstance(content := fields.required("content", object), list):
            content = "\n".join(_text(Fields(part, f"{path}.content[{n}]")) for n, part in enumerate(content))
        if not isinstance(content, str):
            raise invalid(f"`{path}.content` must be a string, or an array of parts.", f"{path}.content")
        named = {"name": name} if (name := fields.optional("name", str)) else {}
        messages.append({"role": "system" if role == "developer" else role, "content": content, **named})
    return messages


def _text(part: Fields) -> str:
    if (kind := part.required("type", str)) != "text":
        raise invalid(f"A message's part of type {kind!r:.80} is not supported.", "messages")
    return part.only(["type", "text"]).required("text", str)


async def _answer(exchange: Exchange, request: _Request, *, chat: bool) -> Response:
    param = "messages" if chat else "prompt"
    answers = await request.model.start(exchange, request.prompts, request.keywords, param, request.repeats)
    writer = (_ChatWriter if chat else _Writer)(request, answers)
    if request.streams:
        return EventStream(writer.events())
    results = await completions(answers)
    choices = [writer.choice(number, slice(0, None), result) for number, result in enumerate(results)]
    return json_response(writer.body(choices, usage=writer.usage(results)))


class _Writer:
    """Writes completions, whole or in chunks."""

    PREFIX, KIND, CHUNK_KIND = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: _Request, answers: Sequence[Answer]) -> None:
        self._request, self._answers, self._spellings = request, answers, request.model.engine.spellings
        self._offsets = [0] * len(answers)
        kind = self.CHUNK_KIND if request.streams else self.KIND
        self._head = {"id": f"{self.PREFIX}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time())}

    def body(self, choices: list[Any], **more: Any) -> dict[str, Any]:
        return {**self._head, "model": self._request.model.name, "choices": choices, **more}

    def usage(self, results: Sequence[Completion]) -> dict[str, Any]:
        firsts, written = results[:: self._request.repeats], sum(len(each.tokens) for each in results)
        read, cached = sum(each.prompt_tokens for each in firsts), sum(each.cached_tokens for each in firsts)
        counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}

    def choice(self, number: int, tokens: slice, result: Completion | None) -> dict[str, Any]:
        text = "".join(self._answers[number].pieces[tokens])
        logprobs = None if self._request.keywords["logprobs"] is None else self._logprobs(number, tokens)
        end = {"logprobs": logprobs, "finish_reason": result and result.finish_reason}
        return {"index": number, **self._content(text), **end}

    async def events(self) -> AsyncGenerator[bytes, None]:
        results, no_usage = dict[int, Completion](), {"usage": None} if self._request.wants_usage else {}
        for choice in self._openings():
            yield to_json(self.body([choice], **no_usage))
        try:
            async for number, tokens, result in progress(self._answers):
                yield to_json(self.body([self.choice(number, tokens, result)], **no_usage))
                if result:
                    results[number] = result
        except Exception as error:  # the status has been sent
            yield to_json(error_body(refusal_for(error)))
            return
        if self._request.wants_usage:
            yield to_json(self.body([], usage=self.usage([results[number] for number in sorted(results)])))
        yield b"[DONE]"

    def _openings(self) -> list[dict[str, Any]]:
        return []

    def _content(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _logprobs(self, number: int, tokens: slice) -> dict[str, Any]:
        answer = self._answers[number]
        *offsets, self._offsets[number] = itertools.accumulate(
            map(len, answer.pieces[tokens]), initial=self._offsets[number]
        )
        tops = (reversed(top.items()) for top in answer.top_logprobs[tokens])  # the likelier of equal names stays
        return {
            "tokens": [*map(self._name, answer.picked[tokens])],
            "token_logprobs": [max(value, _LOWEST_LOGPROB) for value in answer.logprobs[tokens]],
            "top_logprobs": [{self._name(token): max(value, _LOWEST_LOGPROB) for token, value in top} for top in tops],
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        return self._spellings[token].decode(errors="backslashreplace")


class _ChatWriter(_Writer):
    PREFIX, KIND, CHUNK_KIND = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _openings(self) -> list[dict[str, Any]]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": number, **opening} for number in range(len(self._answers))]

    def _content(self, text: str) -> dict[str, Any]:
        if self._request.streams:
            return {"delta": {"content": text}}
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _logprobs(self, number: int, tokens: slice) -> dict[str, Any]:
        answer = self._answers[number]
        entries = zip(answer.picked[tokens], answer.logprobs[tokens], answer.top_logprobs[tokens], strict=True)
        content = [
            self._entry(token, value) | {"top_logprobs": [self._entry(*other) for other in top.items()]}
            for token, value, top in entries
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self._name(token),
            "logprob": max(logprob, _LOWEST_LOGPROB),
            "bytes": [*self._spellings[token]],
        }


ENDPOINTS = [Endpoint("POST", "/v1/completions", _complete), Endpoint("POST", "/v1/chat/completions", _chat)]
