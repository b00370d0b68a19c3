"""Compiles a stored model when a run first needs it, for the ranks and values of that run."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gearline.errors import InvalidInput, InvalidModel, reworded
from gearline.onnx_io.boundary import declared_shape, tensor_proto, type_text
from gearline.onnx_io.stored import EXACT_SHAPE

Function: TypeAlias = Callable[[list[Any]], list[Any]]  # from a model's inputs to its outputs, both in order
Compiler: TypeAlias = Callable[[onnx.ModelProto], Function]

MOST_VERSIONS = 32


class Specialiser:
    """Keeps the `MOST_VERSIONS` versions of the model that were used last."""

    def __init__(self, model: onnx.ModelProto, constants: Collection[str], compiler: Compiler) -> None:
        self._model, self._compiler = model, compiler
        self._constant = [value.name in constants for value in model.graph.input]
        self._exact = [value.doc_string == EXACT_SHAPE for value in model.graph.input]
        self._versions: OrderedDict[Hashable, Function] = OrderedDict()
        self._lock = threading.Lock()  # never held while compiling: threads that race each compile, and one wins

    def __call__(self, values: list[Any]) -> list[Any]:
        key = tuple(map(_key, values, self._constant, self._exact))
        with self._lock:
            if (version := self._versions.get(key)) is not None:
                self._versions.move_to_end(key)
        if version is None:
            version = self._compile(values)
            with self._lock:
                version = self._versions.setdefault(key, version)
                if len(self._versions) > MOST_VERSIONS:
                    self._versions.popitem(last=False)
        return version([value for value, constant in zip(values, self._constant, strict=True) if not constant])

    def _compile(self, values: list[Any]) -> Function:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        del model.graph.input[:]
        for declared, x, constant, exact in zip(
            self._model.graph.input, values, self._constant, self._exact, strict=True
        ):
            if constant:
                model.graph.initializer.append(numpy_helper.from_array(x, declared.name))
            else:
                model.graph.input.add(name=declared.name, type=_type_of(x, declared.type, exact=exact))
        try:
            return self._compiler(model)
        except InvalidModel as error:  # the model passed every check that does not depend on these values
            raise reworded(error, str(error), InvalidInput) from None


def _key(x: Any, constant: bool, exact: bool) -> Hashable:
    if isinstance(x, np.ndarray):
        return x.dtype, x.shape if constant or exact else x.ndim, x.tobytes() if constant else None
    return type(x).__name__


def _type_of(x: Any, declared: onnx.TypeProto, *, exact: bool) -> onnx.TypeProto:
    """What was declared, completed by what the value shows."""
    known = type_text(declared) != "unknown"
    if isinstance(x, np.ndarray) and (not known or declared.HasField("tensor_type")):
        lengths = declared_shape(declared)
        if exact or lengths is None or len(lengths) != x.ndim:
            return tensor_proto(x.dtype, x.shape if exact else [None] * x.ndim)
        return tensor_proto(x.dtype, lengths)
    if known:
        return declared
    return (helper.make_optional_type_proto if x is None else helper.make_sequence_type_proto)(onnx.TypeProto())
