"""Dumps and profiles of the models behind `gearline.op`, which come and go with its calls."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeVar

from gearline.api.model import Model
from gearline.api.single_ops import compiled_ops
from gearline.errors import Error
from gearline.observe.dumps import Dump, file_stem, roles_of, step_filter
from gearline.observe.profile import Profile
from gearline.system.fork import hold_across_fork
from gearline.system.writing import made_folder

T = TypeVar("T")

_lock = threading.Lock()  # held to switch a block, or to watch one more model
hold_across_fork(_lock)


@contextmanager
def op_dumps(
    folder: str | os.PathLike[str], steps: str | Sequence[int] | None = None, mode: str = "output"
) -> Iterator[dict[str, Dump]]:
    """As `Model.dump`, for all calls of `gearline.op` inside the block. Each compiled operator has a folder of its own.

    It gives a dict that fills with the dumps by name: "Conv", and for other attributes, types or ranks "Conv-2".
    """
    step_filter(steps), roles_of(mode)  # so that a mistake raises here, and not in another thread's call
    root = made_folder(folder)
    with _watching(lambda name, model: model.dump(root / file_stem(name), None, steps, mode)) as dumps:
        yield dumps


def op_profiles() -> AbstractContextManager[dict[str, Profile]]:
    """As `Model.profile`, for all calls of `gearline.op` inside the block. Names are as for `op_dumps`."""
    return _watching(lambda _, model: model.profile())


@contextmanager
def _watching(start: Callable[[str, Model], AbstractContextManager[T]]) -> Iterator[dict[str, T]]:
    """Enters `start`'s block for each model just before its first run, and leaves all of them at the end."""
    records: dict[str, T] = {}
    seen, counts = set[Model](), Counter[str]()

    def watch(op_type: str, model: Model) -> None:
        with _lock:
            if compiled_ops.watch is watch and model not in seen:
                counts[op_type] += 1
                name = op_type if counts[op_type] == 1 else f"{op_type}-{counts[op_type]}"
                records[name] = stack.enter_context(start(name, model))
                seen.add(model)

    with _lock:
        if compiled_ops.watch:
            raise Error("Single operators are being dumped or profiled already. End that `with` block first.")
        stack, compiled_ops.watch = ExitStack(), watch
    try:
        with stack:
            try:
                yield records
            finally:
                with _lock:
                    compiled_ops.watch = lambda *_: None  # no more models join, and no other block starts yet
    finally:
        compiled_ops.watch = None
