"""Gearline as an `onnx.backend.base.Backend`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from gearline.api.check import check
from gearline.api.create import compile
from gearline.api.model import Model
from gearline.api.operators import newest_opset, run_node
from gearline.errors import InvalidInput, InvalidModel, InvalidOption


class Prepared(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Runs on a dict, a list in the order of the inputs that have no default, or a lone array."""
        if not isinstance(inputs, Mapping):
            values = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            names = [value.name for value in self.model.inputs]
            if len(values) < len(names):
                names = [name for name in names if name not in self.model.program.defaults]
            if len(values) != len(names):
                raise InvalidInput(f"The model's inputs are {names}, but {len(values)} values were given.")
            inputs = dict(zip(names, values, strict=True))
        return _named(self.model.run(inputs, **kwargs))


class Backend(base.Backend):
    """Runs models for ONNX's tools. Keywords are the options of `gearline.compile`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.split(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            return cls.supports_device(device) and check(model, engines=kwargs.get("engines", ("native", "host"))).ok
        except InvalidModel:
            return False

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        cls._require(device)
        # ONNX's test runner passes a case's tolerances on to the backend.
        return Prepared(
            compile(model, **{name: value for name, value in kwargs.items() if name not in ("rtol", "atol")})
        )

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        cls._require(device)
        values = [inputs[name] for name in node.input if name] if isinstance(inputs, Mapping) else list(inputs)
        results = run_node(node, values, kwargs.get("opset_version") or newest_opset(node.domain))
        return _named(dict(zip(filter(None, node.output), results, strict=True)))

    @classmethod
    def _require(cls, device: str) -> None:
        if not cls.supports_device(device):
            raise InvalidOption(f"The device must be 'CPU', not {device!r}.")


def _named(results: dict[str, Any]) -> tuple[Any, ...]:
    named: tuple[Any, ...] = base.namedtupledict("Outputs", list(results))(*results.values())
    return named


backend = Backend
