"""Runs feeds whose shapes ONNX Runtime accepts though the model declares others, on a second compile of the model.

Axes that share a name may differ in length, as in a merged decoder's first step, and a scalar may come as [1]. The
model as declared stays the first choice, since its code is faster for knowing which lengths are equal.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gearline.api.model import Model
from gearline.compat.loading import Shapes
from gearline.errors import InvalidInput

Run = Callable[[Model], dict[str, Any]]


@dataclass(frozen=True)
class _Variant:
    shapes: Shapes
    model: Model


class Variants:
    def __init__(self, model: Model, compile_for: Callable[[Shapes], Model]) -> None:
        self._compile_for = compile_for
        self._declared = _Variant({x.name: x.shape for x in model.inputs if x.shape is not None}, model)
        self._defaults = {name: default.shape for name, default in model.program.defaults.items()}
        self._scalars = [name for name, shape in self._declared.shapes.items() if not shape]
        # By the scalars that come as vectors. Names are only ever split further, so recompiling comes to an end.
        self._others: dict[tuple[str, ...], _Variant] = {}

    def run(self, feeds: Mapping[str, Any], run: Run) -> dict[str, Any]:
        vectors = tuple(name for name in self._scalars if _shape(feeds.get(name)) == (1,))
        if not vectors:
            try:
                return run(self._declared.model)
            except InvalidInput:
                if self._separated(self._declared.shapes, feeds) is None:
                    raise
        variant = self._others.get(vectors)
        shapes = variant.shapes if variant else {**self._declared.shapes, **dict.fromkeys(vectors, (1,))}
        if (finer := self._separated(shapes, feeds)) or variant is None:
            variant = self._others[vectors] = _Variant(finer or shapes, self._compile_for(finer or shapes))
        return run(variant.model)

    def _separated(self, shapes: Shapes, feeds: Mapping[str, Any]) -> Shapes | None:
        """The shapes with a new name for each further length that a name has. None if no name has two."""
        names: dict[str, dict[int, str]] = {}
        result: dict[str, list[int | str]] = {}
        for name, declared in shapes.items():
            result[name] = list(declared)
            if (given := _shape(feeds[name]) if name in feeds else self._defaults.get(name)) is None:
                continue
            if len(given) != len(declared):
                return None
            for axis, (dim, length) in enumerate(zip(declared, given, strict=True)):
                if isinstance(dim, str):
                    known = names.setdefault(dim, {length: dim})
                    result[name][axis] = known.setdefault(length, f"{dim} of {name}[{axis}]")
                elif dim != length:
                    return None
        return result if any(len(known) > 1 for known in names.values()) else None


def _shape(feed: Any) -> tuple[int, ...] | None:
    try:
        return tuple(np.shape(feed))
    except ValueError:  # a ragged list, which the run will refuse
        return None
