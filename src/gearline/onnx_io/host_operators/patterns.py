"""Regular expressions in RE2's syntax, which ONNX prescribes. Python's differ in `\\w`, `\\pL`, `$` and more."""

from __future__ import annotations

import re
from typing import Any

from gearline.graph.core import ShapeError

# One character or one class of them, perhaps repeated. Python reads these as RE2 does, and finds them much sooner.
_PLAIN = re.compile(r"(?:[\w ,;:!]|\\[.?!,;:|()]|\\[wd]|\[(?:a-z|A-Z|0-9|\\[wd]|[\w ,;:!?.'])+\])\+?", re.ASCII)


def plain(pattern: str) -> re.Pattern[str] | None:
    """The pattern for Python's `re`, if it means the same there. Such a one never matches an empty string."""
    return re.compile(pattern, re.ASCII) if _PLAIN.fullmatch(pattern) else None


def compiled(name: str, pattern: str, *, longest: bool = False) -> Any:
    """It matches UTF-8 bytes. With `longest` it takes the longest match, and not the first alternative that fits."""
    import re2

    options = re2.Options()
    options.longest_match, options.log_errors, options.never_capture = longest, False, True
    try:
        return re2.compile(pattern.encode(errors="surrogateescape"), options)
    except re2.error as error:
        raise ShapeError(f"{name} {pattern!r} is no regular expression of RE2: {error}") from None
