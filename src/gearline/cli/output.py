"""Writes results to standard output, and all else to standard error.

Names come from models, so text is never read as markup, and control characters never reach the terminal.
"""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence

from gearline.system.terminal import progress as progress

_UNLIMITED = 1 << 16  # the width of a pipe, whose reader wants a row to stay on one line


def escape_what_cannot_be_encoded() -> None:
    """A pipe or a file may have a legacy encoding, as is Windows' default. Standard error escapes already."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def plain(value: object) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(value))


def say(text: str = "") -> None:
    print(plain(text))


def notice(text: str) -> None:
    print("\n".join(map(plain, text.split("\n"))), file=sys.stderr)


def show_json(report: object) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def show_table(rows: Sequence[Mapping[str, object]], *, left: Collection[str]) -> None:
    """Prints rows under their keys as headings. Columns that are not in `left` hold numbers."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    if not rows:
        return
    table = Table(box=None, pad_edge=False)
    for heading in rows[0]:
        is_text = heading in left
        table.add_column(Text(heading), justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text)
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row.values()))
    Console(width=None if sys.stdout.isatty() else _UNLIMITED).print(table)


def size_text(size: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} bytes"


def shape_text(shape: Iterable[object] | None) -> str:
    return "unknown" if shape is None else f"[{', '.join(map(str, shape))}]"
