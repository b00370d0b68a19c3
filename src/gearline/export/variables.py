"""The exported functions `reset`, `truncate`, `get_variable` and `set_variable`, of a model that has variables."""

from __future__ import annotations

from collections.abc import Iterator

from gearline.codegen.values import Pointer, Val
from gearline.export.builder import Common, Runtime
from gearline.export.cells import Held, copy_cell, copy_rows, free_all
from gearline.export.interface import Cell, Code, Tensor
from gearline.graph.dtypes import I32, I64, U64
from gearline.program.abi import LONGEST_AXIS, Context


def modules(common: Common) -> list[str]:
    return [_reset(common), _truncate(common), _get(common), _set(common)]


def _reset(common: Common) -> str:
    k = Runtime(common, "model")
    free_all(k, model := k.claim_model())
    for value in Held.all(k, model, common.values):
        shape = tuple(0 if isinstance(n, str) else n for n in value.x.shape)
        if default := common.program.defaults.get(value.x.name):
            value.cell[Cell.DATA], shape = model[common.context + Context.WEIGHTS] + default.offset, default.shape
        for axis, length in enumerate(shape):
            value.cell[Cell.SHAPE + axis] = length
        value.cell[Cell.ROWS] = value.length
    return k.module("reset")


def _truncate(common: Common) -> str:
    k = Runtime(common, "model", "length")
    model, length = k.claim_model(), k.parameters[1]
    growing = [value for value in Held.all(k, model, common.values) if value.x.growing]
    k.refuse_if(length < 0, model, Code.INVALID_ARGUMENT, "The length must not be negative, but is ", length, ".")
    if not growing:
        k.refuse_if(length >= 0, model, Code.INVALID_INPUT, "None of the variables has a growing axis to truncate.")
    for value in growing:
        for have in (value.cell[Cell.SHAPE + axis] for axis in value.x.growing):
            message = f"Variable {value.x.name!r} cannot be truncated to ", length, ": its length is ", have, "."
            k.refuse_if(have < length, model, Code.INVALID_INPUT, *message)
        with k.when(value.cell[Cell.BLOCK].eq(0) & value.cell[Cell.DATA].ne(0)):  # it lies in the weights
            value.move(value.length)
    for value in growing:
        for axis in value.x.growing:
            if value.axis is None:  # it has no spare rows, so the rest must close up
                (runs, row), data = value.around(axis), value.cell[Cell.DATA]
                copy_rows(k, data, data, runs, length * row, [length * row, value.cell[Cell.SHAPE + axis] * row])
            value.cell[Cell.SHAPE + axis] = length
    return k.module("truncate")


def _get(common: Common) -> str:
    k = Runtime(common, "model", "variable", "tensor")
    model, tensor = k.claim_model(), k.words(k.parameters[2])
    for value in _chosen(k, model):
        for axis, length in enumerate(value.shape):
            tensor[Tensor.SHAPE + axis] = length
        tensor[Tensor.BYTES] = size = value.bytes
        _require_room(k, model, Code.SMALL_OUTPUT, value, tensor, size)
        (runs, row), data = value.around(value.axis), value.cell[Cell.DATA]
        with k.when(data.eq(0) & (size > 0)):
            k.c("memset", tensor[Tensor.DATA], 0, size)
        with k.when(data.ne(0)):
            used = value.length * row
            copy_rows(k, tensor[Tensor.DATA], data, runs, used, [used, value.cell[Cell.ROWS] * row])
    return k.module("get_variable")


def _set(common: Common) -> str:
    k = Runtime(common, "model", "variable", "tensor")
    model, tensor, cell = k.claim_model(), k.words(k.parameters[2]), k.local(I64, Cell.WORDS)
    for value in _chosen(k, model):
        given = Held(k, model, value.x, cell)
        for axis, dim in enumerate(value.x.shape):
            cell[Cell.SHAPE + axis] = length = tensor[Tensor.SHAPE + axis]
            low, high = (dim, dim) if isinstance(dim, int) else (0, LONGEST_AXIS)
            found = f"Variable {value.x.name!r} cannot have length ", length, f" on axis {axis}"
            rule = f", but must have {dim}." if isinstance(dim, int) else "."
            k.refuse_if((length < low) | (length > high), model, Code.INVALID_INPUT, *found, rule)
        _require_room(k, model, Code.INVALID_INPUT, value, tensor, given.bytes)
        cell[Cell.DATA], cell[Cell.BLOCK], cell[Cell.ROWS] = tensor[Tensor.DATA], value.cell[Cell.BLOCK], given.length
        given.move(given.length)
        copy_cell(k, value.cell, cell)
    return k.module("set_variable")


def _chosen(k: Runtime, model: Pointer) -> Iterator[Held]:
    """Checks the arguments, and opens a branch for each variable that the caller may have meant."""
    number, values = k.parameters[1].to(I32).to(I64), Held.all(k, model, k.common.values)
    unknown = "There is no variable ", number, f": the model has {len(values)}."
    k.refuse_if((number < 0) | (number >= len(values)), model, Code.INVALID_ARGUMENT, *unknown)
    k.refuse_if(k.parameters[2].eq(0), model, Code.INVALID_ARGUMENT, "The tensor is NULL.")
    for position, value in enumerate(values):
        with k.when(number.eq(position)):
            yield value


def _require_room(k: Runtime, model: Pointer, code: Code, value: Held, tensor: Pointer, size: Val) -> None:
    room = k.select(tensor[Tensor.DATA].eq(0), 0, tensor[Tensor.CAPACITY])
    message = f"Variable {value.x.name!r} takes ", size, " bytes, but the tensor's data has room for ", room, "."
    k.refuse_if(room.to(U64) < size.to(U64), model, code, *message)
