"""The run loop: calls a program's machine code, and answers whatever it stops for."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gearline.errors import InternalError, OutOfMemory, Timeout
from gearline.program.abi import Context, Status
from gearline.program.deadline import limited
from gearline.program.record import Program, Results
from gearline.runtime.arrays import Array, DType, address_of, dtype_named, empty
from gearline.runtime.context import SLICE_NANOSECONDS, RunContext
from gearline.runtime.feeds import Inputs
from gearline.runtime.host_calls import HostCalls
from gearline.runtime.image import LoadedImage
from gearline.runtime.outputs import callers_array, check_out, detached
from gearline.runtime.regions import Regions
from gearline.runtime.shapes import Shape, bind_extents

# Looking up a member of an enum takes a noticeable share of a small run.
_POSITION, _SEED, _DONE = int(Context.POSITION), int(Context.SEED), int(Status.DONE)


@dataclass(frozen=True)
class Loaded:
    """What all instances of a program share."""

    program: Program
    image: LoadedImage
    inputs: Inputs
    host_calls: HostCalls
    random_bits: Callable[[int], int]


class _Output(NamedTuple):
    name: str
    shape: Shape
    dtype: DType
    address: int


@dataclass(frozen=True)
class _Shortcut:
    """How far a run got on its inputs' shapes alone. The next run with equal shapes starts there."""

    shapes: list[Shape]
    position: int
    outputs: list[_Output]
    has_all_outputs: bool  # and in the graph's order


@dataclass
class _Run:
    """What a run that stops on its way must remember."""

    shapes: list[Shape]
    objects: dict[int, object]
    out: Mapping[str, Array]
    results: dict[str, Array]
    shortcut: _Shortcut | None
    timeout: float | None
    started: float = field(default_factory=time.monotonic)
    host_results: dict[int, list[Array]] = field(default_factory=dict)  # each site's latest, only to keep them alive


class Instance:
    """A context and its work memory, good for one run at a time."""

    def __init__(self, loaded: Loaded, threads: int) -> None:
        self.in_use = threading.RLock()
        self._loaded = loaded
        self._context = RunContext(loaded.program, loaded.image, threads)
        self._regions = Regions(loaded.program.regions, self._context.words)
        self._input_addresses = list(enumerate(slot.address for slot in loaded.inputs.tensors))
        self._shortcut: _Shortcut | None = None
        self.words = self._context.words
        self.host_log: list[tuple[int, int, int]] | None = None  # in a traced run: each call's site, start and end

    def run(self, feeds: Mapping[str, Any], out: Mapping[str, Array] | None, timeout: float | None) -> dict[str, Any]:
        """Written for the commonest run: shapes as before, one native call, and nothing more to answer."""
        loaded, context, words = self._loaded, self._context, self._context.words
        # Only a run that succeeds leaves a shortcut, so a failure can leave the registers in any state.
        shortcut, self._shortcut = self._shortcut, None
        try:
            arrays = loaded.inputs.arrays(feeds)
            objects = loaded.inputs.objects(feeds) if loaded.inputs.opaque else {}
            if out is not None:
                named = {slot.name: array for slot, array in zip(loaded.inputs.tensors, arrays, strict=True)}
                out = check_out(out, loaded.program.outputs, named)

            shapes = []
            for index, register in self._input_addresses:
                array = arrays[index]
                words[register] = address_of(array)
                shapes.append(array.shape)
            words[_SEED] = loaded.random_bits(63)

            results: dict[str, Any] = {}
            if shortcut is not None and shortcut.shapes == shapes:
                words[_POSITION] = shortcut.position
                for name, shape, dtype, register in shortcut.outputs:
                    array = callers_array(out, name, shape) if out and name in out else np.empty(shape, dtype)
                    words[register] = address_of(array)
                    results[name] = array
            else:
                shortcut = None
                self._start(shapes)

            status = loaded.image.run(context.pointer) if timeout is None else Status.SLICE_OVER
            if status != _DONE or shortcut is None or not shortcut.has_all_outputs:
                run = _Run(shapes, objects, out or {}, results, shortcut, timeout)
                self._finish(run, status)
                results, shortcut = self._collect(run), run.shortcut
        except MemoryError as error:
            raise OutOfMemory(f"The run needs more memory than there is. {error}") from None
        if not (self._regions.worth_trimming and self._regions.trim()):
            self._shortcut = shortcut
        return results

    def _start(self, shapes: list[Shape]) -> None:
        words, loaded = self._context.words, self._loaded
        inputs = zip(loaded.inputs.tensors, shapes, strict=True)
        for register, length in bind_extents("Input", inputs, loaded.program.ranges).items():
            words[register] = length
        words[_POSITION] = 0

    def _finish(self, run: _Run, status: int) -> None:
        """Answers `status`, and carries on to the end. Python handles Ctrl-C each time round."""
        words, timeout = self._context.words, run.timeout
        try:
            while status != _DONE:
                self._answer(run, status)
                if timeout is not None:
                    left = timeout - (time.monotonic() - run.started)
                    if left <= 0:
                        raise Timeout(f"The run was stopped at its time limit of {timeout} s.")
                    words[Context.SLICE] = int(min(left * 1e9 + 1, SLICE_NANOSECONDS))
                status = self._loaded.image.run(self._context.pointer)
        finally:
            words[Context.SLICE] = SLICE_NANOSECONDS

    def _answer(self, run: _Run, status: int) -> None:
        program, words = self._loaded.program, self._context.words
        detail = words[Context.DETAIL]
        if status == Status.NEED_RESULTS:
            self._provide_results(run, program.results[detail])
        elif status == Status.NEED_MEMORY:
            run.shortcut = None  # the part it skips may have worked out addresses in memory that now moves
            self._regions.provide(program.regions[detail])
        elif status == Status.HOST_CALL:
            start = time.monotonic_ns()
            with limited(run.started, run.timeout):
                run.host_results[detail] = self._loaded.host_calls.answer(detail, words, run.objects)
            if self.host_log is not None:
                self.host_log.append((detail, start, time.monotonic_ns()))
        elif status == Status.FAULT:
            raise self._context.fault()
        elif status != Status.SLICE_OVER:
            raise InternalError(f"The model's code returned the unknown status {status}.")

    def _provide_results(self, run: _Run, request: Results) -> None:
        slots, words = self._loaded.program.outputs, self._context.words
        outputs = []
        for slot in (slots[index] for index in sorted(request.outputs)):
            shape = tuple(words[register] for register in slot.extents or ())
            dtype = dtype_named(slot.dtype or "")
            array = callers_array(run.out, slot.name, shape) if slot.name in run.out else empty(shape, dtype)
            words[slot.address] = address_of(array)
            run.results[slot.name] = array
            outputs.append(_Output(slot.name, shape, dtype, slot.address))
        if request.at_entry:
            run.shortcut = _Shortcut(run.shapes, words[_POSITION], outputs, len(outputs) == len(slots))

    def _collect(self, run: _Run) -> dict[str, Any]:
        return {
            slot.name: detached(run.objects[slot.address]) if slot.extents is None else run.results[slot.name]
            for slot in self._loaded.program.outputs
        }
