"""Regular expressions in RE2's syntax, which ONNX prescribes. Python's differ in `\\w`, `\\pL`, `$` and more."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from gearline.graph.core import ShapeError

# One character, or one class of them. Python reads these as RE2 does, and finds them much sooner.
_ESCAPED = r"\\[!-/:-@\[-`{-~ntr]"
_CLASS = rf"""\[\^?(?:a-z|A-Z|0-9|\\[wd]|{_ESCAPED}|[\w ,;:!?.'"#@$%/()])+-?\]"""
_ONE = rf"""[\w \t\n\r,;:!'"#@%&/<>=~`-]|{_ESCAPED}|\\[wdWDsS]|{_CLASS}"""
# A run of one class, perhaps between the borders of words. Its greedy match is also its longest, and is never empty.
_RUN = re.compile(
    rf"(?P<before>\\b)?(?P<copies>(?P<one>{_ONE})(?P=one)*)(?P<more>\+|(?P=one)\*|\{{(?P<least>[1-9]\d?),\}})?"
    r"(?P<after>\\b)?",
    re.ASCII,
)


class Run(NamedTuple):
    """A pattern that matches each longest run of `members` with `least` characters, unless a spoiler touches it."""

    members: frozenset[int]
    least: int
    spoilers: frozenset[int]


def plain(pattern: str, *, borders: bool = True) -> re.Pattern[str] | None:
    """The pattern for Python's `re`, if it means the same there. Such a one never matches an empty string."""
    if not (run := _RUN.fullmatch(pattern)) or (not borders and (run["before"] or run["after"])):
        return None
    return re.compile(pattern.replace(run["one"], _in_python(run["one"])), re.ASCII)


def run_of_bytes(pattern: str) -> Run | None:
    """The pattern in terms of the bytes of UTF-8, if it is such a run."""
    if not (run := _RUN.fullmatch(pattern)) or not run["more"] or bool(run["before"]) != bool(run["after"]):
        return None
    members, word = _bytes(run["one"]), _bytes(r"\w")
    least = len(run["copies"]) // len(run["one"]) - 1 + int(run["least"] or 1)
    if not run["before"]:
        return Run(members, least, frozenset())
    return Run(members, least, word - members) if members <= word else None


def separating_bytes(pattern: str) -> frozenset[int] | None:
    """The bytes of UTF-8 that a separator takes, if it is one character or class, perhaps with `+`."""
    found = re.fullmatch(rf"({_ONE})\+?", pattern, re.ASCII)
    return _bytes(found[1]) if found else None


def _bytes(character: str) -> frozenset[int]:
    """Such a class has all characters beyond ASCII or none, so each of their bytes can stand for one."""
    matches = re.compile(_in_python(character), re.ASCII).fullmatch
    return frozenset(byte for byte in range(256) if matches(chr(byte)))


def _in_python(character: str) -> str:
    """RE2 does not count the vertical tab as a space."""
    return {r"\s": r"[\t\n\f\r ]", r"\S": r"[^\t\n\f\r ]"}.get(character, character)


def compiled(name: str, pattern: str, *, longest: bool = False) -> Any:
    """It matches UTF-8 bytes. With `longest` it takes the longest match, and not the first alternative that fits."""
    import re2

    options = re2.Options()
    options.longest_match, options.log_errors, options.never_capture = longest, False, True
    try:
        return re2.compile(pattern.encode(errors="surrogateescape"), options)
    except re2.error as error:
        raise ShapeError(f"{name} {pattern!r} is no regular expression of RE2: {error}") from None
