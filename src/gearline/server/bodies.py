"""Reads the fields of a JSON request, and writes JSON answers."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import orjson
from starlette.responses import Response

from gearline.server.errors import invalid

T = TypeVar("T")

_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "an array", dict: "an object"}


class Fields:
    """A JSON object. A field that is null counts as absent. `path` is the object's place in the request, for errors.

    Parsed JSON takes up to 30 times the room of its text. So keep what is needed, and drop this before any wait.
    """

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise invalid(f"{f'`{path}`' if path else 'The body'} must be a JSON object.", path or None)
        self._values, self._prefix = value, f"{path}." if path else ""

    @classmethod
    def parse(cls, data: bytes | bytearray) -> Fields:
        try:
            return cls(json.loads(data))  # which, unlike orjson, takes the NaN and Infinity that tritonclient sends
        except (ValueError, RecursionError) as error:
            raise invalid(f"The body is not valid JSON: {error}.") from None

    def only(self, known: Collection[str]) -> Fields:
        """Refuses other fields by name, since to ignore one would be to answer another question."""
        for name, value in self._values.items():
            if name not in known and value is not None:
                name = f"{self._prefix}{name:.80}"
                raise invalid(f"The parameter {name!r} is not supported. These are: {', '.join(known)}.", name)
        return self

    def optional(self, name: str, kind: type[T]) -> T | None:
        value = self._values.get(name)
        if value is not None and kind is not object and type(value) is not kind:
            raise invalid(f"`{self._prefix}{name}` must be {_KINDS[kind]}.", self._prefix + name)
        return value

    def required(self, name: str, kind: type[T]) -> T:
        if (value := self.optional(name, kind)) is None:
            raise invalid(f"`{self._prefix}{name}` is missing.", self._prefix + name)
        return value

    def within(self, name: str) -> Fields:
        """An inner object, which is empty if absent."""
        return Fields(self.optional(name, dict) or {}, self._prefix + name)


def to_json(value: Any) -> bytes:
    """NumPy arrays may stand in it, and are written with the fewest digits that give their values back."""
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")
