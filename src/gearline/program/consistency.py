"""Checks that the parts of a description agree, so that the runtime can follow its numbers and names unchecked.

Whether they also agree with the machine code, nothing can tell.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from gearline.program import abi
from gearline.program.description import Malformed
from gearline.program.dtypes import dtype_named
from gearline.program.record import Program, Slot

_MOST_AXES = 32
_MOST_STAGES = 1 << 16


def check(program: Program, blob_bytes: int) -> None:
    """`blob_bytes` is the size of the file's weights and kept source, which the program has been read without."""
    _check_image(program)
    _check_tables(program)
    if program.source:
        _within([program.source.offset], blob_bytes + 1, "the offset of the source")
    _check_boundary(program, program.source.offset if program.source else blob_bytes)
    _check_state(program)


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise Malformed(problem)


def _within(numbers: Iterable[int], end: int, what: str) -> None:
    for number in numbers:
        if not 0 <= number < end:
            raise Malformed(f"{what} is {number}, and must be from 0 to {end - 1}")


def _check_shape(shape: tuple[int | str, ...], dtype: str | None, name: str) -> None:
    lengths = [length for length in shape if isinstance(length, int)]
    _within(lengths, abi.LONGEST_AXIS + 1, f"a length of {name!r}")
    _require(len(shape) <= _MOST_AXES, f"{name!r} has {len(shape)} axes")
    size = math.prod(filter(None, lengths)) * (dtype_named(dtype).itemsize if dtype else 1)
    _require(size < 1 << 63, f"{name!r} is larger than any memory")


def _check_image(program: Program) -> None:
    image = program.image
    _require(abi.RUN in image.symbols, f"the image lacks {abi.RUN}")
    _require({abi.HELP, abi.WORKER, abi.INVITE} <= image.symbols.keys(), "the image lacks a function for threads")
    _within(image.symbols.values(), len(image.code), "a function's offset")
    _within(image.imports.values(), len(image.code) - abi.WORD + 1, "an import's offset")
    _require(all(name.isascii() and name.isidentifier() for name in image.imports), "an import has no C name")
    words, rest = divmod(len(program.context), abi.WORD)
    _require(words >= len(abi.Context) and not rest, "the context is cut short")


def _check_tables(program: Program) -> None:
    slots = [*program.inputs, *program.outputs, *(x for call in program.host_calls for x in call.inputs + call.outputs)]
    for slot in slots:
        _check_slot(slot)
    registers = [
        *(register for slot in slots if slot.extents is not None for register in (slot.address, *slot.extents)),
        *(register for region in program.regions for register in (region.size, region.address, region.capacity)),
        *(register for task in program.tasks for register in (task.flops, task.traffic)),
        *(register for fault in program.faults for register in fault.dims.values()),
        *(part for fault in program.faults for part in fault.message if isinstance(part, int)),
    ]
    _within(registers, len(program.context) // abi.WORD, "a register")
    _within((index for request in program.results for index in request.outputs), len(program.outputs), "an output")
    outer = (site for request in program.results for site in (*request.early_calls, request.last_call))
    _within((site for site in outer if site is not None), len(program.host_calls), "a host call")
    stored = (call.model for call in program.host_calls if call.mode != "collective")
    _within(stored, len(program.attachments), "an attachment")
    _within((other for task in program.tasks for other in task.waits), len(program.tasks), "an awaited task")
    _within([program.stages - 1], _MOST_STAGES, "the last stage")


def _check_slot(slot: Slot) -> None:
    _check_shape(slot.shape or (), slot.dtype, slot.name)
    if slot.extents is not None:
        is_numeric = slot.dtype and slot.dtype != "object"
        _require(is_numeric and slot.shape is not None, f"{slot.name!r} has extents, but no numeric type or no shape")
        _require(len(slot.extents) == len(slot.shape or ()), f"{slot.name!r} does not have an extent for each axis")


def _check_boundary(program: Program, weight_bytes: int) -> None:
    inputs = {slot.name: slot for slot in program.inputs}
    for name, (low, high) in (*program.ranges.items(), *program.gears.general.items()):
        _require(0 <= low <= high <= abi.LONGEST_AXIS, f"dim {name!r} has the range {low} to {high}")
    for gear in program.gears.bindings:
        _within(gear.values(), abi.LONGEST_AXIS + 1, "a gear's length")
    for name, default in program.defaults.items():
        dtype = inputs[name].dtype if name in inputs else None
        _require(dtype and dtype != "object", f"{name!r} has a default, but is no numeric input")
        _check_shape(default.shape, dtype, name)
        size = math.prod(default.shape) * dtype_named(dtype or "").itemsize
        _within([default.offset], weight_bytes - size + 1, f"the offset of the default of {name!r}")
    _require(program.pooled_bytes >= 0, "pooled_bytes is negative")


def _check_state(program: Program) -> None:
    state = program.state
    inputs, outputs = ({slot.name for slot in slots} for slots in (program.inputs, program.outputs))
    for x in state.variables:
        _check_shape(x.shape, x.dtype, x.name)
        _require(x.dtype and x.name in inputs, f"variable {x.name!r} is no input")
        _require(x.result is None or x.result in outputs, f"the next value of {x.name!r} is no output")
        _require(all(source.input in inputs for source in x.sources), f"variable {x.name!r} follows no input")
        _within((*x.growing, *(source.axis for source in x.sources)), len(x.shape), f"an axis of {x.name!r}")
        if x.growth is not None:
            _require(x.growing and 0 <= x.growth < len(state.growths), f"variable {x.name!r} has no way to grow")
    for number, growth in enumerate(state.growths):
        has_members = any(x.growth == number for x in state.variables)
        _require(has_members and growth.extent in inputs and growth.result in outputs, f"growth {number} is incomplete")
