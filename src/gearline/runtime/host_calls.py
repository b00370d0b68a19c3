"""Carries values between machine code and the parts of a model that run in Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from gearline.errors import InternalError, InvalidInput
from gearline.program.record import HostCall, Program, Slot
from gearline.runtime.arrays import Array, address_of, copy_from, dense, dtype_named
from gearline.runtime.outputs import nested
from gearline.runtime.shapes import bind_extents

HostFunction: TypeAlias = Callable[[list[object]], list[object]]
Host: TypeAlias = Callable[[Program, HostCall], HostFunction]


class HostCalls:
    """A program's call sites, shared by all its instances."""

    def __init__(self, program: Program, host: Host) -> None:
        self._program = program
        self._host = host
        self._functions: dict[int, HostFunction] = {}
        self._input_extents = {register for slot in program.inputs for register in slot.extents or ()}

    def answer(self, site: int, words: memoryview, objects: dict[int, object]) -> list[Array]:
        """Makes the call. The context now points into the arrays returned, so they must be kept."""
        call = self._program.host_calls[site]
        if site not in self._functions:
            # Threads that race here each prepare one and all use the first. A lock could be left held by a fork.
            self._functions.setdefault(site, self._host(self._program, call))
        token = nested.set(True)
        try:
            values = self._functions[site]([_read(slot, words, objects) for slot in call.inputs])
        finally:
            nested.reset(token)
        if len(values) != len(call.outputs):
            raise InternalError(f"Nodes {list(call.nodes)} gave {len(values)} results, not {len(call.outputs)}.")

        tensors = []
        for slot, value in zip(call.outputs, values, strict=False):
            if slot.extents is None:
                objects[slot.address] = value
            else:
                tensors.append((slot, dense(np.asarray(value), dtype_named(slot.dtype or ""))))
        return self._bind(call, tensors, words) if tensors else []

    def _bind(self, call: HostCall, tensors: list[tuple[Slot, Array]], words: memoryview) -> list[Array]:
        role = f"With these inputs, of the results of {', '.join(call.nodes)},"
        for register, length in bind_extents(role, [(slot, array.shape) for slot, array in tensors], {}).items():
            # The inputs' lengths have sized buffers already, so they cannot change now.
            if register in self._input_extents and words[register] != length:
                raise InvalidInput(
                    f"{role} one has length {length} on an axis where the inputs imply {words[register]}.",
                    node=call.nodes[0],
                    expected=words[register],
                    given=length,
                )
            words[register] = length
        for slot, array in tensors:
            words[slot.address] = address_of(array)
        return [array for _, array in tensors]


def _read(slot: Slot, words: memoryview, objects: dict[int, object]) -> object:
    if slot.extents is None:
        return objects[slot.address]
    # A copy, since the callee may keep or return its argument, and the arena's bytes are soon reused.
    shape = tuple([words[register] for register in slot.extents])
    return copy_from(words[slot.address], shape, dtype_named(slot.dtype or ""))
