"""A program as JSON, with its binary parts stored elsewhere. Keys are the names of the records' fields.

Reading follows the records' annotations, and checks each value against them. A key that no record has is ignored, and
one that is absent takes its field's default, so releases can add fields and still read each other's files.
"""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

from gearline.program.record import Origin, Program

Fetch = Callable[[str, "Reference"], bytes]  # it is told the name of the part, for its errors
_Read = Callable[[Any, Fetch], Any]


@dataclasses.dataclass(frozen=True)
class Reference:
    """Where the container keeps a binary part."""

    offset: int
    size: int
    crc32: int


class Malformed(ValueError):
    """A description that no release writes."""


def describe(program: Program, store: Callable[[bytes], Reference]) -> bytes:
    """The program as JSON, without its weights. `store` puts each binary part in the file."""
    fields = {name: value for name, value in vars(program).items() if name not in ("weights", "origin")}
    text = json.dumps(
        fields, separators=(",", ":"), default=lambda value: store(value) if isinstance(value, bytes) else vars(value)
    )
    return text.encode()


def rebuild(description: bytes, fetch: Fetch, weights: memoryview) -> Program:
    """The reverse of `describe`."""
    try:
        fields = json.loads(description)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"it is not JSON ({error})") from None
    program: Program = _reader(Program, "it")(_expect(fields, dict, "it") | {"weights": weights}, fetch)
    return program


def _expect(value: Any, kind: type, name: str) -> Any:
    if type(value) is not kind:
        raise Malformed(f"{name} has {value!r:.40} in place of a value of type {kind.__name__}")
    return value


@functools.cache
def _reader(kind: Any, name: str) -> _Read:
    """Makes a value of the annotated type from JSON's. `name` is that of the field."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda value, fetch: value
    if kind is bytes:
        return lambda value, fetch: fetch(name, _reader(Reference, name)(value, fetch))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return _record_reader(kind, name)
    if origin is None:
        return lambda value, fetch: value if type(value) is kind else _expect(value, kind, name)
    if origin is Literal:
        return lambda value, fetch: value if value in arguments else _refuse(f"{name} has the unknown {value!r:.40}")
    if origin is dict:
        read = _reader(arguments[1], name)
        return lambda value, fetch: {key: read(item, fetch) for key, item in _expect(value, dict, name).items()}
    if origin is tuple:  # all have items of one type
        read, count = _reader(arguments[0], name), None if arguments[-1] is ... else len(arguments)

        def read_tuple(value: Any, fetch: Fetch) -> tuple[Any, ...]:
            if count not in (None, len(_expect(value, list, name))):
                raise Malformed(f"{name} has a list of {len(value)} in place of {count}")
            return tuple([read(item, fetch) for item in value])

        return read_tuple
    # A union: of types that JSON has as they are, and at most one other, which comes first.
    first, others = _reader(arguments[0], name), arguments[1:]
    return lambda value, fetch: value if type(value) in others else first(value, fetch)


def _record_reader(record: type, name: str) -> _Read:
    fields: list[Any] = [field for field in dataclasses.fields(record) if field.type is not Origin]
    readers = {field.name: _reader(field.type, field.name) for field in fields}
    required = {f.name for f in fields if f.default is dataclasses.MISSING and f.default_factory is dataclasses.MISSING}

    def read(value: Any, fetch: Fetch) -> Any:
        if not required <= _expect(value, dict, name).keys():
            raise Malformed(f"{name} lacks {', '.join(sorted(required - value.keys()))}")
        return record(**{key: readers[key](item, fetch) for key, item in value.items() if key in readers})

    return read


def _refuse(problem: str) -> None:
    raise Malformed(problem)
