"""The run loop: calls a program's machine code, and answers whatever it stops for."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gearline.errors import InternalError, InvalidInput, OutOfMemory
from gearline.program.abi import Context, Status
from gearline.program.record import Program, Results
from gearline.runtime import stages
from gearline.runtime.admission import admission
from gearline.runtime.arrays import DATA_POINTERS, LARGE, Array, DType, address_of, dtype_named
from gearline.runtime.context import SLICE_NANOSECONDS, RunContext
from gearline.runtime.feeds import Inputs
from gearline.runtime.host_calls import HostCalls
from gearline.runtime.image import LoadedImage
from gearline.runtime.outer_calls import EarlyCalls, LastCall
from gearline.runtime.outputs import Recycler, callers_array, check_out, detached
from gearline.runtime.regions import Regions
from gearline.runtime.shapes import Shape, extents_for, shape_reader
from gearline.runtime.workspace import Workspace
from gearline.string_codes import MENTION
from gearline.system import deadline
from gearline.system.deadline import stop_if_abandoned

# Looking up a member of an enum takes a noticeable share of a small run.
_POSITION, _SEED, _DONE = int(Context.POSITION), int(Context.SEED), int(Status.DONE)
_DETAIL, _SLICE, _HOST_CALL = int(Context.DETAIL), int(Context.SLICE), int(Status.HOST_CALL)
_TRACE, _SLICE_OVER, _NEED_RESULTS = int(Context.TRACE), int(Status.SLICE_OVER), int(Status.NEED_RESULTS)


@dataclass(frozen=True)
class Loaded:
    """What all instances of a program share."""

    program: Program
    image: LoadedImage
    inputs: Inputs
    host_calls: HostCalls
    random_bits: Callable[[int], int]


_Output = tuple[str, Shape, DType, int]  # its name, shape and dtype, and the register for its address


class _Request:
    """What can be worked out once about a request for results."""

    def __init__(self, program: Program, request: Results, has_early_calls: bool) -> None:
        slots = [program.outputs[index] for index in sorted(request.outputs)]
        self.outputs = [(slot.name, shape_reader(slot), dtype_named(slot.dtype or ""), slot.address) for slot in slots]
        self.has_all_outputs = len(slots) == sum(slot.extents is not None for slot in program.outputs)
        # A shortcut makes an array for each entry, and would free the first of two with one name while it is in use.
        are_distinct = len({slot.name for slot in slots}) == len(slots)
        self.is_start = are_distinct and (bool(request.early_calls) if has_early_calls else request.at_entry)


@dataclass(slots=True)
class _Shortcut:
    """Where a run's shape arithmetic ended, and the outputs it found. A run with equal shapes starts there."""

    shapes: list[Shape]
    position: int
    outputs: list[_Output]
    has_all_outputs: bool  # that are tensors, and in the graph's order
    empty: Callable[[Shape, DType], Array]  # NumPy's own, which is quicker, if the outputs are too small to count


@dataclass(slots=True)
class _Run:
    """The state of a run that returns to Python before its end."""

    shapes: list[Shape]
    objects: dict[int, object]
    out: Mapping[str, Array] | None
    results: dict[str, Array]
    shortcut: _Shortcut | None
    early: EarlyCalls | None  # if those calls have been made already
    timeout: float | None
    started: float
    workspace: Workspace | None = None


class Instance:
    """A context and its work memory, good for one run at a time."""

    def __init__(self, loaded: Loaded, threads: int) -> None:
        self._loaded = loaded
        self._context = RunContext(loaded.program, loaded.image, threads)
        self._regions = Regions(loaded.program.regions, self._context.words)
        self._input_addresses = list(enumerate(slot.address for slot in loaded.inputs.tensors))
        program, inputs, host_calls = loaded.program, loaded.inputs, loaded.host_calls
        self._input_extents = extents_for("Input", inputs.tensors, program.ranges)
        self._early: EarlyCalls | None = None
        self._last: LastCall | None = None
        for request in () if program.gears.bindings else program.results:  # only the plan knows which gear will run
            if request.early_calls:
                self._early = EarlyCalls(request.early_calls, program, inputs, host_calls)
            if request.last_call is not None:
                self._last = LastCall(request.last_call, program, host_calls)
        self._requests = [_Request(program, request, self._early is not None) for request in program.results]
        self._has_opaque_outputs = any(slot.extents is None for slot in program.outputs)
        self._output_places: list[tuple[str, int | None, bool]] = []
        self._shortcut: _Shortcut | None = None
        self._recycler = Recycler(len(program.outputs))
        self.words = self._context.words
        self.resume = loaded.image.run  # a stepper puts its own in this place
        self.host_log: list[tuple[int, int, int]] | None = None  # in a traced run: each call's site, start and end

    @property
    def held_bytes(self) -> int:
        sizes: dict[int, int] = {}
        for region in self._loaded.program.regions:
            sizes[region.address] = max(sizes.get(region.address, 0), self.words[region.capacity])
        return sum(sizes.values()) + self._recycler.held_bytes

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
            if out is not None:
                out = check_out(out, loaded.program.outputs, self._named(arrays))

            shapes = []
            for index, register in self._input_addresses:
                array = arrays[index]
                words[register] = DATA_POINTERS[id(array) >> 3] or address_of(array)
                shapes.append(array.shape)
            words[_SEED] = loaded.random_bits(63)

            early = self._early
            if early is None:
                objects = loaded.inputs.objects(feeds) if loaded.inputs.opaque else {}
            elif words[_TRACE]:  # a traced run shows each call where the plan has it
                objects, early, shortcut = loaded.inputs.objects(feeds), None, None
            else:
                objects = early.make(feeds, words, shapes)

            results: dict[str, Any] = {}
            if shortcut is not None and shortcut.shapes == shapes and workspace is None:
                words[_POSITION] = shortcut.position
                for name, shape, dtype, register in shortcut.outputs:
                    array = callers_array(out, name, shape) if out and name in out else shortcut.empty(shape, dtype)
                    words[register] = DATA_POINTERS[id(array) >> 3] or address_of(array)
                    results[name] = array
            else:
                shortcut = None
                self._start(shapes, early)

            at_once = timeout is None and workspace is None
            status = self.resume(context.pointer) if at_once else _SLICE_OVER
            if status == _HOST_CALL and (last := self._last) and words[_DETAIL] == last.site and not words[_TRACE]:
                last.make(words, objects)
                status = _DONE
            if status != _DONE or shortcut is None or not shortcut.has_all_outputs:
                run = _Run(shapes, objects, out, results, shortcut, early, timeout, started or time.perf_counter())
                if workspace is None:
                    self._finish(run, status)
                else:
                    self._finish_in(workspace, run, arrays)
                results, shortcut = self._collect(results, objects), run.shortcut
            elif self._has_opaque_outputs:
                results = self._collect(results, objects)
        except InvalidInput as error:
            if MENTION not in str(error):
                raise
            fed = loaded.inputs.objects(feeds).values()
            raise loaded.host_calls.explained(error, fed) from None
        except MemoryError as error:
            raise OutOfMemory(f"The run needs more memory than there is. {error}") from None
        if not (self._regions.worth_trimming and self._regions.trim()):
            self._shortcut = shortcut
        return results

    def _named(self, arrays: list[Array]) -> dict[str, Array]:
        return {slot.name: array for slot, array in zip(self._loaded.inputs.tensors, arrays, strict=True)}

    def _start(self, shapes: list[Shape], early: EarlyCalls | None) -> None:
        """`shapes` are those of the inputs, and then of what the early calls gave."""
        words, count = self.words, len(self._input_addresses)
        for register, length in self._input_extents(tuple(shapes[:count])):
            words[register] = length
        if early is not None:
            early.bind(shapes[count:], words)
        words[_POSITION] = 0

    def _finish_in(self, workspace: object, run: _Run, inputs: list[Array]) -> None:
        others = {f"input {name!r}": array for name, array in self._named(inputs).items()}
        others |= {f"out[{name!r}]": array for name, array in (run.out or {}).items()}
        with Workspace.lent(workspace, others, self._loaded.program.regions, self.words) as run.workspace:
            self._finish(run, Status.SLICE_OVER)
        run.shortcut = None  # it would lead into the caller's memory

    def _finish(self, run: _Run, status: int) -> None:
        """Answers `status`, and carries on to the end. Python handles Ctrl-C each time round."""
        words, timeout = self.words, run.timeout
        try:
            while status != _DONE:
                if status != _HOST_CALL:
                    self._answer(run, status)
                elif self._last and words[_DETAIL] == self._last.site and not words[_TRACE]:
                    self._last.make(words, run.objects)
                    break
                elif run.early is None or words[_DETAIL] not in run.early.sites:
                    self._call_host(run, words[_DETAIL])
                stop_if_abandoned()
                if timeout is not None:
                    left = deadline.seconds_left(run.started, timeout)
                    words[_SLICE] = int(min(left * 1e9 + 1, SLICE_NANOSECONDS))
                status = self.resume(self._context.pointer)
        finally:
            words[_SLICE] = SLICE_NANOSECONDS

    def _call_host(self, run: _Run, site: int) -> None:
        start = 0 if self.host_log is None else time.perf_counter_ns()
        token = deadline.limit.set(None if run.timeout is None else (run.started, run.timeout))
        try:
            self._loaded.host_calls.answer(site, self.words, run.objects)
        finally:
            deadline.limit.reset(token)
        if self.host_log is not None:
            self.host_log.append((site, start, time.perf_counter_ns()))

    def _answer(self, run: _Run, status: int) -> None:
        program, words = self._loaded.program, self._context.words
        detail = words[_DETAIL]
        if status == _NEED_RESULTS:
            if run.workspace and program.results[detail].at_entry and not run.workspace.fits():
                self._start(run.shapes, run.early)
            else:
                self._provide_results(run, self._requests[detail])
        elif status == Status.NEED_MEMORY:
            run.shortcut = None  # the part it skips may have worked out addresses in memory that now moves
            if not (run.workspace and run.workspace.provide(program.regions[detail])):
                self._regions.provide(program.regions[detail])
        elif status == Status.STAGE:
            with admission.lent():
                stages.reached(detail)
        elif status == Status.FAULT:
            raise self._context.fault()
        elif status != _SLICE_OVER:
            raise InternalError(f"The model's code returned the unknown status {status}.")

    def _provide_results(self, run: _Run, request: _Request) -> None:
        words, results, out = self.words, run.results, run.out
        outputs: list[_Output] = []
        make: Callable[[Shape, DType], Array] = np.empty
        for name, shape_in, dtype, register in request.outputs:
            shape = shape_in(words)
            if not 0 <= math.prod(shape) * dtype.itemsize < LARGE or 0 in shape:
                make = self._recycler.empty
            if (array := results.get(name)) is None:  # a graph may list an output twice
                array = results[name] = callers_array(out, name, shape) if out and name in out else make(shape, dtype)
            words[register] = address_of(array)
            outputs.append((name, shape, dtype, register))
        if request.is_start and run.early is self._early:
            run.shortcut = _Shortcut(run.shapes, words[_POSITION], outputs, request.has_all_outputs, make)

    def _collect(self, results: dict[str, Array], objects: dict[int, object]) -> dict[str, Any]:
        collected: dict[str, Any] = {}
        for name, address, is_new in self._output_places or self._find_output_places():
            if address is None:
                collected[name] = results[name]
            else:
                collected[name] = objects[address] if is_new else detached(objects[address])
        return collected

    def _find_output_places(self) -> list[tuple[str, int | None, bool]]:
        """For each output its name, its number if it is opaque, and whether nothing else can share its memory."""
        slots, new = self._loaded.program.outputs, self._loaded.host_calls.new_results()
        uses = Counter(slot.address for slot in slots)
        self._output_places = [
            (x.name, x.address if x.extents is None else None, x.address in new and uses[x.address] == 1) for x in slots
        ]
        return self._output_places
