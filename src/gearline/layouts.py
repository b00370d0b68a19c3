"""Converts arrays between axis orders, such as NCHW and NHWC, and blocked layouts, such as NC1HWC0."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gearline.errors import InvalidInput, InvalidOption
from gearline.graph.dtypes import Array
from gearline.graph.layouts import ArrayMoves, Conversion, is_plain, plain_form

__all__ = ["convert"]


def convert(x: Any, source: str, destination: str, *, shape: Sequence[int] | None = None) -> Array:
    """A new, C-contiguous array with the elements of `x` in another layout.

    Args:
        x: An array in the layout `source`.
        source: The name of a layout: any order of the axes NCHW or NCDHW, ND, or a blocked layout.
        destination: The same.
        shape: The result's shape, which a blocked source needs because padding hides it. Between two blocked
            layouts, the shape in the axes that the source is made from.
    """
    array, moves = np.asarray(x), ArrayMoves()
    plain = source if is_plain(source) else destination if is_plain(destination) else plain_form(source)
    lengths = None if shape is None else _lengths(shape)
    if plain != source:
        if lengths is None:
            raise InvalidOption(f"{source} is padded, so the way back needs shape=, the tensor's shape in {plain}.")
        back = Conversion.between(plain, source, lengths, array.itemsize)
        if array.shape != back.result:
            raise InvalidInput(
                f"With shape={list(lengths)} in {plain}, {array.dtype} in {source} has the shape {list(back.result)}, "
                f"but this array has {list(array.shape)}."
            )
        array = back.backward(moves, array)
    result: Array = Conversion.between(plain, destination, array.shape, array.itemsize).forward(moves, array)
    if plain == source and lengths not in (None, array.shape, result.shape):
        raise InvalidInput(f"shape={shape!r} fits neither this array, {list(array.shape)}, nor the result.")
    return result.copy() if np.may_share_memory(result, x) else np.asarray(result, order="C")


def _lengths(shape: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, shape))
        if min(lengths, default=0) >= 0:
            return lengths
    except TypeError:
        pass
    raise InvalidOption(f"shape must list lengths, but is {shape!r}.")
