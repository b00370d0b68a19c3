"""The run loop: calls a program's machine code, and answers whatever it stops for."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gearline.errors import InternalError, OutOfMemory
from gearline.program.abi import Context, Status
from gearline.program.record import Program, Results
from gearline.runtime import stages
from gearline.runtime.admission import admission
from gearline.runtime.arrays import DATA_POINTERS, Array, DType, address_of, dtype_named, empty
from gearline.runtime.context import SLICE_NANOSECONDS, RunContext
from gearline.runtime.feeds import Inputs
from gearline.runtime.host_calls import HostCalls
from gearline.runtime.image import LoadedImage
from gearline.runtime.outputs import callers_array, check_out, detached
from gearline.runtime.regions import Regions
from gearline.runtime.shapes import Shape, bind_extents
from gearline.runtime.workspace import Workspace
from gearline.system import budget, deadline
from gearline.system.deadline import stop_if_abandoned

# Looking up a member of an enum takes a noticeable share of a small run.
_POSITION, _SEED, _DONE = int(Context.POSITION), int(Context.SEED), int(Status.DONE)
_DETAIL, _SLICE, _HOST_CALL = int(Context.DETAIL), int(Context.SLICE), int(Status.HOST_CALL)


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
    """Where a run's shape arithmetic ended, and the outputs it found. A run with equal shapes starts there."""

    shapes: list[Shape]
    position: int
    outputs: list[_Output]
    has_all_outputs: bool  # and in the graph's order
    empty: Callable[[Shape, DType], Array]  # NumPy's own, which is quicker, if the outputs are too small to count


@dataclass(slots=True)
class _Run:
    """The state of a run that returns to Python before its end."""

    shapes: list[Shape]
    objects: dict[int, object]
    out: Mapping[str, Array]
    results: dict[str, Array]
    shortcut: _Shortcut | None
    timeout: float | None
    started: float
    workspace: Workspace | None = None
    host_results: dict[int, list[Array]] = field(default_factory=dict)  # each site's latest, only to keep them alive


class Instance:
    """A context and its work memory, good for one run at a time."""

    def __init__(self, loaded: Loaded, threads: int) -> None:
        self._loaded = loaded
        self._context = RunContext(loaded.program, loaded.image, threads)
        self._regions = Regions(loaded.program.regions, self._context.words)
        self._input_addresses = list(enumerate(slot.address for slot in loaded.inputs.tensors))
        self._shortcut: _Shortcut | None = None
        self.words = self._context.words
        self.resume = loaded.image.run  # a stepper puts its own in this place
        self.host_log: list[tuple[int, int, int]] | None = None  # in a traced run: each call's site, start and end

    @property
    def held_bytes(self) -> int:
        sizes: dict[int, int] = {}
        for region in self._loaded.program.regions:
            sizes[region.address] = max(sizes.get(region.address, 0), self.words[region.capacity])
        return sum(sizes.values())

    def run(
        self,
        feeds: Mapping[str, Any],
        out: Mapping[str, Array] | None,
        timeout: float | None,
        workspace: object = None,
        started: float | None = None,
    ) -> dict[str, Any]:
        """Makes one run. The commonest is quickest: the same shapes as before, and one call of machine code."""
        loaded, context, words = self._loaded, self._context, self._context.words
        # Only a run that succeeds leaves a shortcut, so a failure can leave the registers in any state.
        shortcut, self._shortcut = self._shortcut, None
        try:
            arrays = loaded.inputs.arrays(feeds)
            objects = loaded.inputs.objects(feeds) if loaded.inputs.opaque else {}
            if out is not None:
                out = check_out(out, loaded.program.outputs, self._named(arrays))

            shapes = []
            for index, register in self._input_addresses:
                array = arrays[index]
                words[register] = DATA_POINTERS[id(array) >> 3] or address_of(array)
                shapes.append(array.shape)
            words[_SEED] = loaded.random_bits(63)

            results: dict[str, Any] = {}
            if shortcut is not None and shortcut.shapes == shapes and workspace is None:
                words[_POSITION] = shortcut.position
                for name, shape, dtype, register in shortcut.outputs:
                    array = callers_array(out, name, shape) if out and name in out else shortcut.empty(shape, dtype)
                    words[register] = DATA_POINTERS[id(array) >> 3] or address_of(array)
                    results[name] = array
            else:
                shortcut = None
                self._start(shapes)

            at_once = timeout is None and workspace is None
            status = self.resume(context.pointer) if at_once else Status.SLICE_OVER
            if status != _DONE or shortcut is None or not shortcut.has_all_outputs:
                run = _Run(shapes, objects, out or {}, results, shortcut, timeout, started or time.monotonic())
                if workspace is None:
                    self._finish(run, status)
                else:
                    self._finish_in(workspace, run, arrays)
                results, shortcut = self._collect(run), run.shortcut
        except MemoryError as error:
            raise OutOfMemory(f"The run needs more memory than there is. {error}") from None
        if not (self._regions.worth_trimming and self._regions.trim()):
            self._shortcut = shortcut
        return results

    def _named(self, arrays: list[Array]) -> dict[str, Array]:
        return {slot.name: array for slot, array in zip(self._loaded.inputs.tensors, arrays, strict=True)}

    def _start(self, shapes: list[Shape]) -> None:
        words, loaded = self._context.words, self._loaded
        inputs = zip(loaded.inputs.tensors, shapes, strict=True)
        for register, length in bind_extents("Input", inputs, loaded.program.ranges).items():
            words[register] = length
        words[_POSITION] = 0

    def _finish_in(self, workspace: object, run: _Run, inputs: list[Array]) -> None:
        others = {f"input {name!r}": array for name, array in self._named(inputs).items()}
        others |= {f"out[{name!r}]": array for name, array in run.out.items()}
        with Workspace.lent(workspace, others, self._loaded.program.regions, self.words) as run.workspace:
            self._finish(run, Status.SLICE_OVER)
        run.shortcut = None  # it would lead into the caller's memory

    def _finish(self, run: _Run, status: int) -> None:
        """Answers `status`, and carries on to the end. Python handles Ctrl-C each time round."""
        words, timeout = self._context.words, run.timeout
        try:
            while status != _DONE:
                if status == _HOST_CALL:
                    self._call_host(run, words[_DETAIL])
                else:
                    self._answer(run, status)
                stop_if_abandoned()
                if timeout is not None:
                    left = deadline.seconds_left(run.started, timeout)
                    words[_SLICE] = int(min(left * 1e9 + 1, SLICE_NANOSECONDS))
                status = self.resume(self._context.pointer)
        finally:
            words[_SLICE] = SLICE_NANOSECONDS

    def _call_host(self, run: _Run, site: int) -> None:
        start = time.monotonic_ns()
        token = deadline.limit.set(None if run.timeout is None else (run.started, run.timeout))
        try:
            run.host_results[site] = self._loaded.host_calls.answer(site, self.words, run.objects)
        finally:
            deadline.limit.reset(token)
        if self.host_log is not None:
            self.host_log.append((site, start, time.monotonic_ns()))

    def _answer(self, run: _Run, status: int) -> None:
        program, words = self._loaded.program, self._context.words
        detail = words[_DETAIL]
        if status == Status.NEED_RESULTS:
            if run.workspace and program.results[detail].at_entry and not run.workspace.fits():
                self._start(run.shapes)
            else:
                self._provide_results(run, program.results[detail])
        elif status == Status.NEED_MEMORY:
            run.shortcut = None  # the part it skips may have worked out addresses in memory that now moves
            if not (run.workspace and run.workspace.provide(program.regions[detail])):
                self._regions.provide(program.regions[detail])
        elif status == Status.STAGE:
            with admission.lent():
                stages.reached(detail)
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
            if (array := run.results.get(slot.name)) is None:  # a graph may list an output twice
                array = callers_array(run.out, slot.name, shape) if slot.name in run.out else empty(shape, dtype)
            words[slot.address] = address_of(array)
            run.results[slot.name] = array
            outputs.append(_Output(slot.name, shape, dtype, slot.address))
        # The shortcut makes an array for each entry, and would free the first of two with one name while it is in use.
        if request.at_entry and len({output.name for output in outputs}) == len(outputs):
            small = all(run.results[output.name].nbytes < budget.LEAST_COUNTED for output in outputs)
            has_all = len(outputs) == len(slots)
            run.shortcut = _Shortcut(run.shapes, words[_POSITION], outputs, has_all, np.empty if small else empty)

    def _collect(self, run: _Run) -> dict[str, Any]:
        return {
            slot.name: detached(run.objects[slot.address]) if slot.extents is None else run.results[slot.name]
            for slot in self._loaded.program.outputs
        }
