"""Lets observers follow a model's runs, which then go one task at a time."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any, Protocol

from gearline.observe.stepper import Observer, Sight, Stepper
from gearline.program.debug_info import DebugInfo
from gearline.runtime.arrays import Array
from gearline.runtime.context import NoRoom
from gearline.runtime.executor import Executor


class Probe(Protocol):
    def observer(self, feeds: Mapping[str, Any], *, again: bool) -> Observer | None:
        """For a run that starts, or that starts `again` in this thread because a cache had to grow."""

    def finish(self) -> None:
        """The `with` block has ended."""


class Probes:
    """Stands in for `Executor.run` while any probe is on, so that other runs pay nothing for them."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self.stepper = executor, Stepper(executor)
        self.active: list[Probe] = []
        self._thread = threading.local()

    def run(
        self, feeds: Mapping[str, Any], out: Mapping[str, Array] | None, timeout: float | None, workspace: object = None
    ) -> dict[str, Any]:
        again, self._thread.again = getattr(self._thread, "again", False), False
        observers = [observer for probe in self.active.copy() if (observer := probe.observer(feeds, again=again))]
        try:
            if observers:
                return self.stepper.run(observers, feeds, out, timeout, workspace)
            return self._executor.run(feeds, out, timeout, workspace)
        except Exception as error:
            self._thread.again = isinstance(error, NoRoom)
            raise


def named_tensor(debug_info: DebugInfo, sight: Sight, number: int, array: Array) -> tuple[str, Array]:
    """The model's tensor that is all of a value, or else the value as the kernel has it, and no name."""
    for held in debug_info.values[number].holds:
        if (tensor := sight.tensor(array, held)) is not None and tensor.size == array.size:
            return held.name, tensor
    return "", array
