"""Keeps an answer within a JSON schema, through llguidance."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from gearline.errors import InvalidInput, InvalidOption, Unsupported
from gearline.runtime.arrays import Array


class Grammars:
    """A tokenizer as llguidance needs it. That takes a moment, so one serves all requests."""

    def __init__(self, tokenizer_json: str, vocabulary: int, ends: Sequence[int]) -> None:
        self._ends = list(ends)
        try:
            self._tokenizer = LLTokenizer(tokenizer_json, n_vocab=vocabulary, eos_token=next(iter(ends), None))
        except ValueError as error:
            raise Unsupported(f"json_schema does not work with this tokenizer: {error}", option="json_schema") from None

    def constraint(self, schema: Mapping[str, Any]) -> Constraint:
        # Free white space would let a model write nothing else until its tokens run out.
        style: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        try:
            grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema, allow_nan=False), defaults=style)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidOption(f"json_schema is not JSON: {error}.", option="json_schema") from None
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise InvalidOption(f"json_schema cannot be used: {matcher.get_error():.500}", option="json_schema")
        return Constraint(matcher, self._ends)


class Constraint:
    """One answer's place in its grammar."""

    def __init__(self, matcher: LLMatcher, ends: list[int]) -> None:
        self._matcher, self._ends = matcher, ends

    def restrict(self, logits: Array) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        allowed[self._ends] = self._matcher.is_accepting()
        logits[allowed == 0] = -np.inf

    def advance(self, token: int) -> bool:
        """Says whether nothing more can follow."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            raise InvalidInput(f"The answer could not be kept within json_schema: {reason:.500}", option="json_schema")
