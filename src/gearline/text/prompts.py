"""Turns a prompt, or the messages of a chat, into tokens."""

from __future__ import annotations

import json
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import numpy as np
from tokenizers import Tokenizer

from gearline.errors import InvalidInput, InvalidModel
from gearline.text.tokenising import check_text
from gearline.validation import is_count

_CHARACTERS_PER_TOKEN = 32  # far more than any language needs. A longer text is refused before it is tokenised
_SHORTEST_LIMIT = 1 << 16


class Prompts:
    """Any number of threads may use it. `variables` are what a template knows of the tokenizer, such as `bos_token`."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, template: str, variables: Mapping[str, str]) -> None:
        self._tokenizer, self._vocabulary, self._source, self._variables = tokenizer, vocabulary, template, variables
        self._specials = {x.content: n for n, x in tokenizer.get_added_tokens_decoder().items() if x.special}
        longest_first = sorted(self._specials, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def of_text(self, prompt: object, limit: float) -> list[int]:
        """A text gets the tokenizer's special tokens, and ids are used as they are."""
        if isinstance(prompt, str):
            return self._checked(_encoded(self._tokenizer, _within(prompt, limit), add_special_tokens=True))
        ids = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if not isinstance(ids, list | tuple) or not all(is_count(token, 0) for token in ids):
            raise InvalidInput(f"A prompt must be a string or a list of token ids, not {prompt!r:.80}.")
        return self._checked([*map(int, ids)])

    def of_chat(self, messages: object, variables: Mapping[str, Any], limit: int) -> list[int]:
        """Only the template writes special tokens. What looks like one in a message stays text, and forges no turn."""
        mark = secrets.token_hex(8)  # which nobody can guess, and no filter of a template changes

        def defused(text: str) -> str:
            return self._special.sub(lambda found: f"{found[0][0]}{mark}{found[0][1:]}", text)

        given = _with_texts({**variables, "messages": _checked_messages(messages)}, defused)
        if mark not in (text := self._rendered(given, limit)):
            return self._checked(_encoded(self._tokenizer, text, add_special_tokens=False))
        ids = []
        for number, part in enumerate(self._special.split(text)):
            plain = part.replace(mark, "")
            ids += [self._specials[part]] if number % 2 else _encoded(self._plain, plain, add_special_tokens=False)
        return self._checked(ids)

    @cached_property
    def _plain(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True  # as text
        return tokenizer

    @cached_property
    def _template(self) -> jinja2.Template:
        """With the settings and the functions that Transformers gives templates."""
        extensions = [jinja2.ext.loopcontrols, _Generation]
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions
        )
        sandbox.filters["tojson"] = lambda x, ensure_ascii=False, **style: json.dumps(
            x, ensure_ascii=ensure_ascii, **style
        )
        sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: time.strftime(form))
        try:
            return sandbox.from_string(self._source)
        except (jinja2.TemplateError, RecursionError) as error:
            raise InvalidModel(f"The model's chat template cannot be read: {error}") from None

    def _rendered(self, given: Mapping[str, Any], limit: int) -> str:
        if not self._source:
            raise InvalidInput("The model has no chat template. Give it a prompt in place of messages.")
        template, parts, size = self._template, [], 0
        try:
            for part in template.generate({**self._variables, "add_generation_prompt": True, **given}):
                parts.append(part)
                if (size := size + len(part)) > _most_characters(limit):
                    break
        except Exception as error:  # a template can raise nearly anything
            raise InvalidInput(f"The chat template has failed on these messages: {error!s:.500}") from None
        return _within("".join(parts), limit)

    def _checked(self, ids: list[int]) -> list[int]:
        if ids and max(ids) >= self._vocabulary:
            raise InvalidInput(f"The prompt has the token {max(ids)}, but the model knows only {self._vocabulary}.")
        return ids


class _Generation(jinja2.ext.Extension):
    """The tag `generation`, which marks the assistant's turns for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _most_characters(tokens: float) -> float:
    return max(tokens * _CHARACTERS_PER_TOKEN, _SHORTEST_LIMIT)


def _within(text: str, limit: float) -> str:
    if len(text) > (most := _most_characters(limit)):
        raise InvalidInput(
            f"The prompt has over {most:,} characters, and the model's context is {limit} tokens.", max_length=limit
        )
    check_text(text, "The prompt")
    return text


def _encoded(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    try:  # only the form for batches lets other threads run meanwhile
        return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
    except Exception as error:  # as from a vocabulary that has no token for what is unknown
        raise InvalidInput(f"The tokenizer has failed on the prompt: {error}.") from None


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[:1])


def _checked_messages(messages: object) -> Sequence[Mapping[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidInput('A chat is a list of at least one message, such as [{"role": "user", "content": "Hi"}].')
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise InvalidInput(f'Message {index} must be a dict with the strings "role" and "content".', index=index)
    return messages


def _with_texts(value: Any, change: Callable[[str], str], room: int = 32) -> Any:
    """A copy in which all strings are changed."""
    if not room:
        raise InvalidInput("The messages are nested too deeply.")
    if isinstance(value, Mapping):
        return {_with_texts(key, change): _with_texts(item, change, room - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_texts(item, change, room - 1) for item in value]
    return change(value) if isinstance(value, str) else value
