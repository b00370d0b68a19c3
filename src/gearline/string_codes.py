"""Integer codes that stand for strings, so that machine code can move and compare them.

The compiler numbers the strings that a model's tables hold, from 0. Any other string gets a negative code.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

MARK = "__codes"  # the attribute of the CategoryMapper that gives a tensor of strings its codes
MENTION = "the string with the code "  # how machine code speaks of a string, in an error's message

_MENTIONED = re.compile(rf"{MENTION}(-?\d+)")
_HASH_BITS = (1 << 47) - 1


class StringCodes(dict[object, int]):
    """The code of each string. A gap in a column, None or NaN, counts as its text. Other keys raise `KeyError`."""

    def __missing__(self, key: object) -> int:
        if type(key) is str:
            return ~(hash(key) & _HASH_BITS)  # not one number for all, so that an error can tell which was at fault
        if key is None or (type(key) is float and key != key):
            return self[str(key)]
        raise KeyError(key)


def mentioned_string(message: str, tables: Iterable[StringCodes], fed: Iterable[str]) -> tuple[str, str] | None:
    """The message with the string itself in place of its code, and that string. None if it speaks of no known code."""
    if not (found := _MENTIONED.search(message)):
        return None
    code = int(found[1])
    if code < 0:
        unknown = StringCodes()
        strings = (string for string in fed if unknown[string] == code)
    else:
        strings = (str(string) for table in tables for string, own in table.items() if own == code)
    return next(((message.replace(found[0], repr(string)), string) for string in strings), None)
