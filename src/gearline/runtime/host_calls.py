"""Carries values between machine code and the parts of a model that run in Python."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gearline.errors import Error, InternalError, InvalidInput, reworded
from gearline.program.record import HostCall, Program, Slot
from gearline.runtime.arrays import DENSE, DType, address_of, copy_from, dense, dtype_named
from gearline.runtime.outputs import nested
from gearline.runtime.shapes import Shape, extents_for, shape_reader
from gearline.string_codes import StringCodes, mentioned_string
from gearline.system import budget

# Such a function may say more of itself, in the attributes that `fallback/reference.py` describes.
HostFunction: TypeAlias = Callable[[list[object]], list[object]]
Host: TypeAlias = Callable[[Program, HostCall], HostFunction]


class HostCalls:
    """A program's call sites, shared by all its instances."""

    def __init__(self, program: Program, host: Host) -> None:
        self._program = program
        self._host = host
        self._functions: dict[int, HostFunction] = {}
        self._input_extents = {register for slot in program.inputs for register in slot.extents or ()}
        self._sites = list(map(_Site, program.host_calls))

    def function(self, site: int) -> HostFunction:
        if site not in self._functions:
            # Threads that race here each prepare one and all use the first. A lock could be left held by a fork.
            with budget.reported("Preparing the host engine"):
                self._functions.setdefault(site, self._host(self._program, self._program.host_calls[site]))
        return self._functions[site]

    def answer(self, number: int, words: memoryview, objects: dict[int, object]) -> None:
        """Makes a call, and files its results in `objects`: the tensors too, since the context now points into them."""
        site, arguments = self._sites[number], []
        for address, dtype, shape_in in site.inputs:
            # A copy, since the callee may keep or return its argument, and the arena's bytes are soon reused.
            arguments.append(objects[address] if dtype is None else copy_from(words[address], shape_in(words), dtype))
        function = self._functions.get(number) or self.function(number)
        token = nested.set(True)
        try:
            values = function(arguments)
        finally:
            nested.reset(token)
        if shapes := self.receive(number, values, words, objects):
            self.bind(number, shapes, words)

    def receive(self, number: int, values: list[Any], words: memoryview, objects: dict[int, object]) -> list[Shape]:
        """Files a call's results, and gives the shapes of the tensors among them, which are not bound yet."""
        site, shapes = self._sites[number], []
        if len(values) != len(site.outputs):
            raise InternalError(f"Nodes {list(site.call.nodes)} gave {len(values)} results, not {len(site.outputs)}.")
        for position, address, dtype, plain_dtype in site.outputs:
            value = values[position]
            if dtype is not None:
                if type(value) is not np.ndarray or value.dtype is not plain_dtype or value.flags.num & DENSE != DENSE:
                    value = dense(np.asarray(value), dtype)
                words[address] = address_of(value)
                shapes.append(value.shape)
            objects[address] = value
        return shapes

    def tables(self, site: int) -> Sequence[StringCodes]:
        """If all that a call does is to give each of its inputs of strings their codes, the table for each."""
        return getattr(self.function(site), "tables", ())

    def new_results(self) -> set[int]:
        """The numbers of the opaque results that their calls make anew each time, and that no other call reads."""
        calls = self._program.host_calls
        new = {
            calls[site].outputs[position].address
            for site, function in self._functions.copy().items()
            for position in getattr(function, "new", ())
        }
        return new.difference(slot.address for call in calls for slot in call.inputs)

    def explained(self, error: Error, fed: Iterable[object]) -> Error:
        """The error with the string in place of its code, if it mentions one."""
        tables = (table for function in self._functions.copy().values() for table in getattr(function, "codes", ()))
        strings = (string for x in fed if isinstance(x, np.ndarray) and x.dtype == object for string in x.flat)
        found = mentioned_string(str(error), tables, strings)
        return reworded(error, found[0], value=found[1]) if found else error

    def bind(self, number: int, shapes: Sequence[Shape], words: memoryview) -> None:
        site = self._sites[number]
        for register, length in site.extents(tuple(shapes)):
            # The inputs' lengths have sized buffers already, so they cannot change now.
            if register in self._input_extents and words[register] != length:
                raise InvalidInput(
                    f"{site.role} one has length {length} on an axis where the inputs imply {words[register]}.",
                    node=site.call.nodes[0],
                    expected=words[register],
                    given=length,
                )
            words[register] = length


class _Site:
    """What can be worked out once about the values of a call. An opaque one has None for its dtype."""

    def __init__(self, call: HostCall) -> None:
        self.call = call
        self.role = f"With these inputs, of the results of {', '.join(call.nodes)},"
        self.extents = extents_for(self.role, [slot for slot in call.outputs if slot.extents is not None], {})
        self.inputs = [(slot.address, _dtype(slot), shape_reader(slot)) for slot in call.inputs]
        self.outputs = [
            (position, slot.address, _dtype(slot), None if slot.dtype == "bool" else _dtype(slot))
            for position, slot in enumerate(call.outputs)
        ]


def _dtype(slot: Slot) -> DType | None:
    return None if slot.extents is None else dtype_named(slot.dtype or "")
