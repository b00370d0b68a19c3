"""What `Trainer.fit` can call between loops. With several ranks, these three act on rank 0 alone."""

from __future__ import annotations

import importlib.util
import json
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np

from gearline.casting import astype
from gearline.errors import InvalidOption
from gearline.graph.dtypes import F64, Array
from gearline.system.writing import PathLike, checked_path, writing
from gearline.validation import check_flags, checked_count, optional_count

if TYPE_CHECKING:
    from gearline.train.tensorboard import EventFile
    from gearline.train.trainer import Trainer

COLUMNS = ("step", "loss", "gradient_norm", "learning_rate")

History = dict[str, Array]  # for each column, an element for each step
Callback = Callable[["Trainer", History], object]


def history_of(loops: Sequence[Array]) -> History:
    steps, *others = np.concatenate([np.empty((0, len(COLUMNS))), *loops]).T.copy()
    return dict(zip(COLUMNS, (steps.astype(np.int64), *others), strict=True))


class Listener:
    """Calls one callback during a fit, with the history that it has not seen yet."""

    def __init__(self, callback: Callback) -> None:
        self.every = optional_count("A callback's `every`", getattr(callback, "every", None))
        self._callback, self._heard = callback, 0

    def tell(self, trainer: Trainer, loops: Sequence[Array]) -> None:
        history, self._heard = history_of(loops[self._heard :]), len(loops)
        if len(history["step"]):
            self._callback(trainer, history)


def listeners_for(callbacks: object) -> list[Listener]:
    if not isinstance(callbacks, list | tuple) or not all(map(callable, callbacks)):
        raise InvalidOption(f"callbacks must be a list of functions of a trainer and a history, not {callbacks!r}.")
    return [Listener(callback) for callback in callbacks]


class Progress:
    """Prints the mean loss and the speed since the last line, to standard error unless `file` is given."""

    def __init__(self, every: int = 100, *, file: TextIO | None = None) -> None:
        self.every, self._file = checked_count("every", every), file
        self._last: tuple[int, float] | None = None

    def __call__(self, trainer: Trainer, history: History) -> None:
        step, now, count = trainer.global_step, time.perf_counter(), len(history["step"])
        line = f"step {step}: loss {history['loss'].mean():.4g}, learning rate {history['learning_rate'][-1]:.3g}"
        if self._last and self._last[0] == step - count:
            line += f", {(now - self._last[1]) / count * 1e3:.3g} ms a step"
        self._last = step, now
        if trainer.rank == 0:
            print(line, file=self._file or sys.stderr, flush=True)


class Summary:
    """Appends a line of JSON for each step to a file. Every so many steps it does that, and adds `Trainer.summaries`.

    With `tensorboard`, the path is a folder, which gets an event file of scalars and histograms.
    """

    def __init__(self, path: PathLike, every: int = 100, *, tensorboard: bool = False) -> None:
        check_flags(tensorboard=tensorboard)
        if tensorboard and not importlib.util.find_spec("tensorboardX"):
            message = 'TensorBoard\'s format needs tensorboardX: pip install "gearline[tensorboard]".'
            raise InvalidOption(message, option="tensorboard")
        self.every, self._path, self._tensorboard = checked_count("every", every), checked_path(path), tensorboard
        self._events: EventFile | None = None

    def __call__(self, trainer: Trainer, history: History) -> None:
        if trainer.rank == 0:
            columns = (column.tolist() for column in history.values())
            rows = [dict(zip(history, row, strict=True)) for row in zip(*columns, strict=True)]
            tensors = {name: astype(x, F64) for name, x in trainer.summaries.items()}
            with writing(self._path), np.errstate(all="ignore"):
                (self._write_events if self._tensorboard else self._write_lines)(rows, tensors)

    def _write_lines(self, rows: list[dict[str, Any]], tensors: dict[str, Array]) -> None:
        if tensors:
            rows[-1]["summaries"] = {name: _statistics(x) for name, x in tensors.items()}
        with self._path.open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    def _write_events(self, rows: list[dict[str, Any]], tensors: dict[str, Array]) -> None:
        from gearline.train.tensorboard import EventFile

        self._events = self._events or EventFile(self._path)
        for name, x in tensors.items():
            rows[-1][f"summaries/{name}"] = x.item() if x.size == 1 else x[np.isfinite(x)]
        for row in rows:
            self._events.write(row.pop("step"), row)
        self._events.flush()


def _statistics(x: Array) -> dict[str, Any]:
    """Describes a tensor's finite elements. JSON has no others."""
    finite = x[np.isfinite(x)]
    figures = {name: float(getattr(finite, name)()) for name in ("min", "mean", "max", "std") if finite.size}
    return {"shape": x.shape, "not_finite": x.size - finite.size, **figures}


class Checkpoint:
    """Saves the trainer. The text `{step}` in the path stands for the global step."""

    def __init__(self, path: PathLike, every: int = 1000) -> None:
        self.every, self._path = checked_count("every", every), checked_path(path)

    def __call__(self, trainer: Trainer, history: History) -> None:
        if trainer.rank == 0:
            trainer.save(str(self._path).replace("{step}", str(trainer.global_step)))
