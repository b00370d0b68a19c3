"""Reads what Linux reports in /proc and /sys."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def read(path: Path) -> str:
    """A small file's text, or "" if the system has no such file."""
    with suppress(OSError):
        return path.read_text(errors="surrogateescape").strip()
    return ""


def fields(path: str) -> dict[str, str]:
    """The lines "name: value" up to the first empty line, which in /proc/cpuinfo ends the first processor."""
    with Path(path).open(errors="replace") as lines:
        pairs = (line.partition(":") for line in itertools.takewhile(str.strip, lines))
        return {name.strip(): value.strip() for name, _, value in pairs}


def mappings() -> Iterator[tuple[range, bool, str]]:
    """For each of the process's memory mappings: its addresses, whether it is shared, and its file if it has one."""
    for line in filter(None, read(Path("/proc/self/maps")).split("\n")):
        span, permissions, _, _, _, *file = line.split(maxsplit=5)
        yield range(*(int(end, 16) for end in span.split("-"))), permissions.endswith("s"), "".join(file)
