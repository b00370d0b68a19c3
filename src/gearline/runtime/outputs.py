"""Finds the arrays that a run writes its results to: new ones, or the caller's."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Collection, Mapping
from contextvars import ContextVar

import numpy as np

from gearline.errors import InvalidInput
from gearline.program.record import Slot
from gearline.runtime.arrays import Array, DType, dtype_named, empty
from gearline.validation import unknown_name

# Whether a run is part of another, such as one round of a loop. Only the outermost needs to detach its outputs.
nested: ContextVar[bool] = ContextVar("nested", default=False)

_MAPPED = 32 << 20  # glibc returns blocks from this size on to the system, whose clearing costs more than filling them


class Recycler:
    """Makes arrays for outputs. The memory of the latest huge ones that the caller has let go of serves again."""

    def __init__(self, most: int) -> None:
        self._spare: deque[Array] = deque(maxlen=most)

    @property
    def held_bytes(self) -> int:
        return sum(block.nbytes for block in self._spare.copy())

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        if (size := math.prod(shape) * dtype.itemsize) < _MAPPED:
            return empty(shape, dtype)
        spare = [self._spare.popleft() for _ in range(len(self._spare))]
        spare.sort(key=lambda block: (block.nbytes < size, block.nbytes))
        if spare and size <= spare[0].nbytes < 2 * size:
            self._spare.extend(spare[1:])
            block = spare[0]
        else:
            spare.clear()
            block = empty((size,), np.dtype(np.uint8))
        lent = np.frombuffer(block.data, np.uint8)  # every view of the result refers to this
        weakref.finalize(lent, self._spare.append, block)
        return np.ndarray(shape, dtype, lent)


def check_out(out: Mapping[str, Array], outputs: tuple[Slot, ...], inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Checks the option `out`, but for its shapes, and returns a copy that the caller cannot change."""
    if not isinstance(out, Mapping):
        raise InvalidInput(f"`out` maps the names of outputs to arrays: pass a dict, not {type(out).__name__}.")
    slots = {slot.name: slot for slot in outputs}
    in_use = {f"input {name!r}": array for name, array in inputs.items()}
    for name, array in out.items():
        subject = f"out[{name!r}]"
        check_output_name(name, slots)
        slot = slots[name]
        if slot.extents is None or slot.dtype is None:
            raise InvalidInput(
                f"Output {name!r} is not a numeric tensor of known rank, so leave it out of `out`.", output=name
            )
        if not isinstance(array, np.ndarray):
            raise InvalidInput(f"{subject} must be a NumPy array, not {type(array).__name__}.", output=name)
        if array.dtype != dtype_named(slot.dtype):
            raise InvalidInput(
                f"{subject} must have dtype {slot.dtype}, but has {array.dtype}.",
                output=name,
                expected=slot.dtype,
                given=str(array.dtype),
            )
        if not array.flags.carray:
            raise InvalidInput(
                f"{subject} must be writable, aligned and C-contiguous, as np.empty makes it.", output=name
            )
        for other, values in in_use.items():
            if np.may_share_memory(array, values):
                raise InvalidInput(f"{subject} overlaps {other}. Give it memory of its own.", output=name)
        in_use[subject] = array
    return dict(out)


def check_output_name(name: str, outputs: Collection[str]) -> None:
    if name not in outputs:
        raise InvalidInput(
            f"{unknown_name('output', name, outputs)} The model's outputs are {list(outputs)}.",
            output=name,
            expected=list(outputs),
        )


def callers_array(out: Mapping[str, Array], name: str, shape: tuple[int, ...]) -> Array:
    array = out[name]
    if array.shape != shape:
        raise InvalidInput(
            f"out[{name!r}] must have shape {list(shape)} for these inputs, but has {list(array.shape)}.",
            output=name,
            expected=shape,
            given=array.shape,
        )
    return array


def detached(value: object) -> object:
    """Copies an opaque output, so that it shares no memory with the feeds or with the model's constants."""
    return value if nested.get() else _copy(value)


def _copy(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, list):
        if value and _is_map_of_floats(value[0]):  # a sequence's items have one type
            return list(map(dict.copy, value))
        return list(map(_copy, value))
    if isinstance(value, dict):
        return value.copy() if _is_map_of_floats(value) else {key: _copy(item) for key, item in value.items()}
    return value


def _is_map_of_floats(value: object) -> bool:
    return isinstance(value, dict) and isinstance(next(iter(value.values()), None), float)
