"""A progress bar on standard error."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(activity: str) -> Iterator[Callable[[str, int, int], None]]:
    """On a terminal, shows a bar until the block ends. Call the result with a stage, its steps done and in all."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda stage, done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn(activity), BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("")
        # A bar that is full would stop its clock, and more stages may follow.
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total + 1)
