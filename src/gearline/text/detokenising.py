"""Turns tokens into text as they come. No piece splits a character, or shows the start of a stop string."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property

from tokenizers import Tokenizer, decoders

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MOST_CONTEXT = 8  # tokens


class Detokeniser:
    """A token's text can depend on the one before, as a leading space does. So each is decoded after some context.

    Attributes:
        is_stopped: Whether a stop string has come. It is no part of the text.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], stops: Sequence[str]) -> None:
        """`before` are the tokens of a text that this one continues."""
        self._decode, self._stops, self.is_stopped = tokenizer.decode, stops, False
        tails = (list(before[-count:]) for count in range(1, min(len(before), _MOST_CONTEXT) + 1))
        self._window = next((tail for tail in tails if _is_whole(self._decode(tail))), [])
        self._context, self._shown = len(self._window), len(self._decode(self._window))  # tokens; characters
        self._held = ""

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        new = text.rstrip(_INCOMPLETE)[self._shown :]
        self._shown += len(new)
        if new and len(text) == self._shown and (own := self._decode(self._window[self._context :])):
            self._window = self._window[self._context :]
            self._context, self._shown = len(self._window), len(own)
        return self._released(new) if self._stops else new

    def finish(self) -> str:
        """What has been held back. A character that the end has cut in two is left out."""
        return self._held

    def _released(self, new: str) -> str:
        text = self._held + new
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.is_stopped, self._held = True, ""
            return text[: min(found)[1]]
        possible = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        self._held = text[(cut := next(possible, len(text))) :]
        return text[:cut]


def _is_whole(text: str) -> bool:
    return bool(text) and _INCOMPLETE not in text


class Spellings:
    """The bytes of single tokens, of which some are only part of a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __getitem__(self, token: int) -> bytes:
        tokenizer, name = self._tokenizer, self._tokenizer.id_to_token(token) or ""
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        once, twice = (tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        if _INCOMPLETE in once and isinstance(tokenizer.decoder, decoders.ByteLevel):
            return bytes(self._byte_values.get(character, 0) for character in name)
        return str(twice[len(once) :]).encode()  # which keeps a leading space

    @cached_property
    def _byte_values(self) -> dict[str, int]:
        """GPT-2's alphabet, in which the bytes that are not printable have the characters from 256 on."""
        plain = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
        others = (byte for byte in range(256) if byte not in plain)
        return {chr(byte): byte for byte in plain} | {chr(256 + n): byte for n, byte in enumerate(others)}
