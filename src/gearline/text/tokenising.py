"""Turns texts into the token ids of an encoder, within its maximum length."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, normalizers

from gearline.errors import InvalidInput, InvalidModel, InvalidOption

MOST_CHARACTERS = 1 << 20  # that are ever read of one text, or tokenised at once: each takes about 100 bytes meanwhile
_CHARACTERS_PER_TOKEN = 16  # more than any language needs, so one attempt at a long text is nearly always enough
_PROBE = "a 1"


def parsed_tokenizer(contents: str, subject: str) -> Tokenizer:
    """A tokenizer.json without the truncation and padding stored in it, which are whatever its last user had set."""
    try:
        tokenizer = Tokenizer.from_str(contents)
    except Exception as error:  # the library raises nothing more specific
        raise InvalidModel(f"The tokenizer.json of {subject} cannot be read: {error}.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def check_text(text: object, subject: str) -> None:
    if not isinstance(text, str):
        raise InvalidInput(f"{subject} must be a string, not {type(text).__name__}.")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidInput(f"{subject} has half a surrogate pair at character {error.start}.") from None


@dataclass(frozen=True, slots=True)
class Row:
    """The tokens of one text or pair."""

    ids: NDArray[np.int32]
    types: NDArray[np.int8] | int = 0
    unpooled: int = 0  # how many tokens at its start the pooling leaves out


class _Template(NamedTuple):
    """Where a tokenizer puts its special tokens: each piece is one of those, or the place of a text."""

    pieces: list[tuple[int | None, int, int]]  # the number of the text or None, a special token's id, and the type id
    specials: int

    @classmethod
    def of(cls, tokenizer: Tokenizer, texts: int) -> _Template:
        length = len(tokenizer.encode(_PROBE, add_special_tokens=False))
        whole, pieces, position, number = tokenizer.encode(_PROBE, _PROBE if texts == 2 else None), [], 0, 0
        while position < len(whole):
            special = whole.special_tokens_mask[position]
            pieces.append((None if special else number, whole.ids[position], whole.type_ids[position]))
            position, number = (position + 1, number) if special else (position + length, number + 1)
        if number != texts:
            raise InvalidModel("The tokenizer does not keep the texts that it is given, in order.")
        return cls(pieces, len(pieces) - texts)

    def row(self, *texts: list[int], unpooled: int = 0) -> Row:
        parts = [[token] if number is None else texts[number] for number, token, _ in self.pieces]
        ids, types = np.fromiter(itertools.chain.from_iterable(parts), np.int32), [kind for _, _, kind in self.pieces]
        return Row(ids, np.repeat(np.array(types, np.int8), [*map(len, parts)]) if any(types) else 0, unpooled)


class Tokeniser:
    """Gives the ids that Transformers gives, but reads only as much of a long text as can matter.

    Its own settings never change, so any number of threads may use it, each with or without truncation.
    """

    def __init__(self, tokenizer: Tokenizer, max_length: int, *, pairs: bool, lower_case: bool, keep_end: bool) -> None:
        if lower_case:
            own = [tokenizer.normalizer] if tokenizer.normalizer else []
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        self._tokenizer, self.max_length, self._keep_end = tokenizer, max_length, keep_end
        self._template = _Template.of(tokenizer, 2 if pairs else 1)
        self._vocabulary = max(tokenizer.get_vocab().values()) + 1
        self._room = max_length - self._template.specials
        if self._room < 1:
            raise InvalidOption(f"max_length is {max_length}, which the special tokens fill.", option="max_length")

    def texts(self, texts: Sequence[str], prompt: str, *, truncate: bool, pool_prompt: bool = True) -> Iterator[Row]:
        unpooled = 0
        if prompt and not pool_prompt:
            leading = [number for number, _, _ in self._template.pieces].index(0)
            unpooled = leading + len(next(self._ids([prompt], "")).ids)
        for index, (ids, is_whole) in enumerate(self._ids(texts, prompt)):
            if not truncate and (len(ids) > self._room or not is_whole):
                raise self._too_long(f"Text {index}", index, len(ids), is_whole)
            yield self._checked(self._template.row(self._cut(ids, self._room), unpooled=unpooled), index)

    def pairs(self, query: str, documents: Sequence[str], *, truncate: bool) -> Iterator[Row]:
        """Truncation shortens the longer of the two first."""
        first, is_query_whole = next(self._ids([query], ""))
        for index, (second, is_whole) in enumerate(self._ids(documents, "")):
            count, is_whole = len(first) + len(second), is_whole and is_query_whole
            if not truncate and (count > self._room or not is_whole):
                raise self._too_long(f"Document {index}, with the query,", index, count, is_whole)
            shorter = min(len(first), len(second), self._room // 2)
            kept = shorter if len(first) <= len(second) else self._room - shorter
            row = self._template.row(self._cut(first, kept), self._cut(second, self._room - kept))
            yield self._checked(row, index)

    def arrays(self, arrays: Sequence[Sequence[int]], *, truncate: bool) -> Iterator[Row]:
        """Ids that the caller has made, with their special tokens, which truncation keeps."""
        leading = [number for number, _, _ in self._template.pieces].index(0)
        trailing = self._template.specials - leading
        for index, ids in enumerate(arrays):
            if not set(map(type, ids)) <= {int} or (ids and not 0 <= min(ids) <= max(ids) < self._vocabulary):
                raise InvalidInput(f"Text {index} must hold token ids from 0 to {self._vocabulary - 1}.", index=index)
            if len(ids) > self.max_length:
                if not truncate:
                    raise self._too_long(f"Text {index}", index, len(ids) - self._template.specials, True)
                end = len(ids) - trailing
                ids = [*ids[:leading], *self._cut(ids[leading:end], self._room), *ids[end:]]
            yield self._checked(Row(np.array(ids, np.int32)), index)

    def _ids(self, texts: Sequence[str], prompt: str) -> Iterator[_Read]:
        """Without special tokens. Texts are taken a group at a time, since the library then uses all CPUs."""
        first_try = min(_CHARACTERS_PER_TOKEN * (self.max_length + 64), MOST_CHARACTERS)
        step = min(MOST_CHARACTERS // first_try, 256)
        for start in range(0, len(texts), step):
            group = [prompt + text for text in texts[start : start + step]]
            for text, ids in zip(group, self._encode(group, first_try), strict=True):
                read = first_try
                # Only tokens near a cut can differ from the whole text's, so those within the limit are right.
                while len(ids) < 2 * self.max_length + 64 and read < min(len(text), MOST_CHARACTERS):
                    read = min(4 * read, MOST_CHARACTERS)
                    (ids,) = self._encode([text], read)
                yield _Read(ids, len(text) <= read)

    def _encode(self, texts: list[str], characters: int) -> list[list[int]]:
        pieces = [text[-characters:] if self._keep_end else text[:characters] for text in texts]
        try:
            return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(pieces, add_special_tokens=False)]
        except Exception as error:  # as from a vocabulary that has no token for what is unknown
            raise InvalidInput(f"The tokenizer has failed on a text: {error}.") from None

    def _cut(self, ids: Sequence[int], count: int) -> list[int]:
        return list(ids[max(len(ids) - count, 0) :] if self._keep_end else ids[:count])

    def _checked(self, row: Row, index: int) -> Row:
        if len(row.ids) <= row.unpooled:
            raise InvalidInput(f"Text {index} has no tokens.", index=index)
        return row

    def _too_long(self, subject: str, index: int, count: int, is_whole: bool) -> InvalidInput:
        if count <= self._room:
            reason = f"has over {MOST_CHARACTERS:,} characters"
        else:
            reason = f"has {count + self._template.specials if is_whole else 'too many'} tokens"
        return InvalidInput(
            f"{subject} {reason}, and the model takes at most {self.max_length} tokens. Split it, or set `truncate`.",
            index=index,
            max_length=self.max_length,
        )


class _Read(NamedTuple):
    ids: list[int]
    is_whole: bool  # whether they cover all of the text
