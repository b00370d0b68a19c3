"""The host calls that a run begins and ends with, made without the general run loop.

A pipeline that starts or ends with strings then needs one call of machine code, as a wholly numeric model does.
"""

from __future__ import annotations

import array
import operator
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gearline.program.abi import WORD
from gearline.program.record import Program
from gearline.runtime.arrays import Array, dtype_named, view_of
from gearline.runtime.feeds import Inputs
from gearline.runtime.host_calls import HostCalls
from gearline.runtime.shapes import Shape, extents_for, shape_reader

_CODES = -1  # the number under which a run keeps its codes alive


class EarlyCalls:
    """The calls that come before all tasks. One that only gives inputs their codes is done here, in one loop."""

    def __init__(self, sites: Sequence[int], program: Program, inputs: Inputs, host_calls: HostCalls) -> None:
        calls, fed = program.host_calls, {slot.address: slot for slot in inputs.opaque if slot.shape}
        self.sites, self._inputs, self._host_calls = frozenset(sites), inputs, host_calls
        coding = [n for n in sites if host_calls.tables(n) and all(x.address in fed for x in calls[n].inputs)]
        self._columns = [
            (fed[x.address].name, table.__getitem__, fed[x.address])
            for n in coding
            for x, table in zip(calls[n].inputs, host_calls.tables(n), strict=True)
        ]
        self._registers = [y.address for n in coding for y in calls[n].outputs]
        others = [n for n in sites if n not in coding]
        self._calls = [(n, host_calls.function(n), [x.address for x in calls[n].inputs]) for n in others]
        self._counts = [(n, sum(y.extents is not None for y in calls[n].outputs)) for n in (*coding, *others)]
        self._check = extents_for("Input", [slot for _, _, slot in self._columns], program.ranges)

        read = {slot.address for n, call in enumerate(calls) if n not in coding for slot in call.inputs}
        only_coded = {slot.address for _, _, slot in self._columns} - read - {slot.address for slot in program.outputs}
        self._wanted = [slot for slot in inputs.opaque if slot.address not in only_coded]

    def make(self, feeds: Mapping[str, Any], words: memoryview, shapes: list[Shape]) -> dict[int, object]:
        """Makes the calls, appends their results' shapes to `shapes`, and gives the run's objects."""
        objects = self._inputs.objects(feeds, self._wanted) if self._wanted else {}
        if self._columns:
            codes: list[int] = []
            starts = []
            for name, code, slot in self._columns:
                starts.append(start := len(codes))
                try:
                    x = feeds[name]
                    if type(x) is not np.ndarray:
                        x = np.array(x, object)
                    if x.size == 1:
                        codes.append(code(x.item()))
                    else:
                        codes += map(code, x.ravel().tolist())
                except (KeyError, TypeError, ValueError):  # it is missing, or needs a closer look
                    x = np.asarray(self._inputs.objects(feeds, [slot])[slot.address])
                    codes[start:] = map(code, x.ravel().tolist())
                shapes.append(x.shape)
            # Twice as quick as NumPy's own conversion. The padding gives even no codes an address.
            objects[_CODES] = packed = array.array("q", struct.pack(f"{len(codes)}q8x", *codes))
            address = packed.buffer_info()[0]
            for register, start in zip(self._registers, starts):  # noqa: B905  (the keyword takes a noticeable time)
                words[register] = address + start * WORD
        for site, function, arguments in self._calls:
            shapes += self._host_calls.receive(site, function([objects[x] for x in arguments]), words, objects)
        return objects

    def bind(self, shapes: Sequence[Shape], words: memoryview) -> None:
        """Checks and binds the shapes that `make` has appended."""
        self._check(tuple(shapes[: len(self._columns)]))
        start = 0
        for site, count in self._counts:
            self._host_calls.bind(site, shapes[start : start + count], words)
            start += count


class LastCall:
    """The call that comes after all tasks, and gives only opaque values."""

    def __init__(self, site: int, program: Program, host_calls: HostCalls) -> None:
        call = program.host_calls[site]
        tensors = [slot for slot in call.inputs if slot.extents is not None]
        self.site, self._function = site, host_calls.function(site)
        self._tensors = [(slot.address, shape_reader(slot), dtype_named(slot.dtype or "")) for slot in tensors]
        self._opaque = [(position, slot.address) for position, slot in enumerate(call.inputs) if slot.extents is None]
        self._outputs = list(enumerate(slot.address for slot in call.outputs))
        # Views of the tensors are kept for as long as their registers stay the same. They are read only then.
        self._registers_in = operator.itemgetter(0, *(n for x in tensors for n in (x.address, *(x.extents or ()))))
        self._registers: object = None
        self._views: list[Array] = []

    def make(self, words: memoryview, objects: dict[int, object]) -> None:
        """Files the results in `objects`."""
        if (registers := self._registers_in(words)) != self._registers:
            self._registers = None  # in case Ctrl-C strikes in between
            self._views = [view_of(words[at], shape_in(words), dtype) for at, shape_in, dtype in self._tensors]
            self._registers = registers
        arguments: list[object] = list(map(np.ndarray.copy, self._views))
        for position, address in self._opaque:
            arguments.insert(position, objects[address])
        values = self._function(arguments)
        for position, address in self._outputs:
            objects[address] = values[position]
