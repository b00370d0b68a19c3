"""What the benchmarks of single features share: their flags, their ways to measure, and their way into the docs."""

import argparse
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

from benchmarks.catalogue import DEFAULT_ROOT

DOCS = Path(__file__).parent.parent / "docs"
NONE = "n/a"

Result = TypeVar("Result")


def parser_for(description: str | None, *, models: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if models:
        parser.add_argument("--root", type=Path, default=DEFAULT_ROOT, help="where benchmarks.models put the models")
    parser.add_argument("--publish", action="store_true", help="also rewrite the figures in the docs")
    return parser


def in_new_process(function: Callable[..., Result], *arguments: object) -> Result:
    """So that one measurement's idle threads and memory stay out of another's figures."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def in_turns(calls: Sequence[Callable[[int], object]], rounds: int, repeats: int = 1) -> list[float]:
    """The median milliseconds of each call, which is given a running number. A busy spell hits them all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            for _ in range(repeats):
                start = time.perf_counter()
                call(len(own))
                own.append(time.perf_counter() - start)
    return [statistics.median(own) * 1e3 for own in times]


def table(header: Sequence[str], rows: Iterable[Sequence[object]], words: int = 1) -> str:
    """The first `words` columns hold text; the others hold numbers, and are set to the right."""
    rule = ["---"] * words + ["--:"] * (len(header) - words)
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, rule, *rows))


def figure(value: float | None) -> str:
    if value is None:
        return NONE
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def with_section(page: str, name: str, text: str) -> str:
    """Replaces what stands between <!-- NAME --> and <!-- /NAME -->."""
    if not (found := re.search(f"<!-- {name} -->(.*?)<!-- /{name} -->", page, re.DOTALL)):
        raise SystemExit(f"The page has no section from <!-- {name} --> to <!-- /{name} -->.")
    return f"{page[: found.start(1)]}\n\n{text}\n\n{page[found.end(1) :]}"


def show(given: argparse.Namespace, name: str, text: str, page: str = "performance.md") -> None:
    print(text, end="\n\n", flush=True)
    if given.publish:
        (DOCS / page).write_text(with_section((DOCS / page).read_text("utf-8"), name, text), "utf-8")
