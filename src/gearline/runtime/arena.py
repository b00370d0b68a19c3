"""Finds the work memory that a run would need, by running only the program's shape arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Mapping

from gearline.errors import InternalError, InvalidInput
from gearline.program.abi import LONGEST_AXIS, Context, Status
from gearline.program.record import Program
from gearline.runtime.context import RunContext
from gearline.runtime.image import LoadedImage
from gearline.runtime.shapes import bind_extents
from gearline.validation import unknown_name


def arena_bytes(program: Program, image: LoadedImage, threads: int, dims: Mapping[str, int]) -> int:
    """The bytes of work memory for these dims. One left out takes its upper bound, or that of the largest gear."""
    tensors = [slot for slot in program.inputs if slot.extents is not None]
    names = list(dict.fromkeys(dim for slot in tensors for dim in slot.shape or () if isinstance(dim, str)))
    for name in dims:
        if name not in names:
            raise InvalidInput(
                f"{unknown_name('dim', name, names)} The dims of its inputs are {names}.", dim=name, expected=names
            )
    given = {name: _length(name, dims, program) for name in dims}
    # NV12 has only even widths, so under an odd bound the greatest is one less.
    nv12 = [slot for slot in tensors if program.preprocess.get(slot.name, {}).get("format") == "NV12"]
    even = {width for slot in nv12 for width in (slot.shape or ())[-1:]} - given.keys()

    def lengths(binding: Mapping[str, int]) -> dict[str, int]:
        found = {name: _length(name, {**binding, **given}, program) for name in names}
        return {name: length - length % 2 if name in even else length for name, length in found.items()}

    # Where no gear fits, the plan is left to say so.
    bindings = program.gears.extremes(given) or program.gears.bindings[:1] or [{}]
    return max(_planned(program, image, threads, lengths(binding)) for binding in bindings)


def _planned(program: Program, image: LoadedImage, threads: int, lengths: Mapping[str, int]) -> int:
    """Sums the requests of a run that has no data and no memory, and is abandoned before its first task."""
    tensors = [slot for slot in program.inputs if slot.extents is not None]
    shapes = [tuple(lengths[dim] if isinstance(dim, str) else dim for dim in slot.shape or ()) for slot in tensors]

    context = RunContext(program, image, threads)
    words = context.words
    for register, length in bind_extents("Input", zip(tensors, shapes, strict=True), program.ranges).items():
        words[register] = length
    words[Context.POSITION] = 0
    sizes: dict[int, int] = {}
    while True:
        status = image.run(context.pointer)
        if status == Status.NEED_MEMORY:
            region = program.regions[words[Context.DETAIL]]
            words[region.capacity] = sizes[region.address] = words[region.size]
        elif status == Status.NEED_RESULTS and program.results[words[Context.DETAIL]].at_entry:
            return sum(sizes.values())
        elif status == Status.FAULT:
            raise context.fault()
        elif status != Status.SLICE_OVER:
            raise InternalError(f"The model's code returned status {status} before it had planned its memory.")


def _length(name: str, dims: Mapping[str, int], program: Program) -> int:
    if name in dims:
        try:
            return operator.index(dims[name])
        except TypeError:
            raise InvalidInput(
                f"The length of dim {name!r} must be an integer, not {dims[name]!r}.", dim=name
            ) from None
    _, greatest = program.ranges.get(name, (0, LONGEST_AXIS))
    if greatest >= LONGEST_AXIS:
        raise InvalidInput(
            f"Dim {name!r} has no upper bound. Give its length, or bound it with the option `dims`.", dim=name
        )
    return greatest
