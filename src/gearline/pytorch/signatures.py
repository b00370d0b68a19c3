"""Flattens a module's arguments and results into named tensors, which is all that an ONNX graph takes and gives."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from gearline.errors import InvalidOption, Unsupported
from gearline.pytorch.corrections import Corrections


class FlatModule(torch.nn.Module):  # type: ignore[misc]
    """A module as a function from tensors to tensors. Other arguments keep the values of the example.

    An integer is an input too, if `dynamic_shapes` has an entry for it.

    Attributes:
        examples: The example of each input, by name.
        axes: For each input, its entry of `dynamic_shapes`.
        traced: A call leaves `output_names` in this. The exporter would undo a change to the module itself.
    """

    def __init__(self, module: torch.nn.Module, example_inputs: object, dynamic_shapes: object) -> None:
        super().__init__()
        self.module, self.training = module, False  # the module keeps its own mode
        self._positional, arguments = _arguments(module, example_inputs)
        shapes = _by_name(dynamic_shapes, list(arguments))
        leaves, self._structure = pytree.tree_flatten_with_path(arguments)
        fed = {
            place: (path, leaf)
            for place, (path, leaf) in enumerate(leaves)
            if isinstance(leaf, torch.Tensor) or (type(leaf) is int and _entry(shapes, path))
        }
        self._places = list(fed)
        self._leaves = [None if place in fed else leaf for place, (_, leaf) in enumerate(leaves)]
        self.examples = {_name(path): _stand_in(leaf) for path, leaf in fed.values()}
        self.axes = [_entry(shapes, path) for path, _ in fed.values()]
        self.traced = SimpleNamespace(output_names=[])

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        leaves = list(self._leaves)
        for place, tensor in zip(self._places, tensors, strict=True):
            leaves[place] = tensor
        keywords = pytree.tree_unflatten(leaves, self._structure)
        with Corrections():
            result = self.module(*[keywords.pop(name) for name in self._positional], **keywords)
        outputs = {name: leaf for name, leaf in named_results(result) if isinstance(leaf, torch.Tensor)}
        if not outputs:
            raise Unsupported(f"forward returns {type(result).__name__}, in which PyTorch finds no tensor.")
        self.traced.output_names = list(outputs)
        return tuple(outputs.values())


def named_results(result: object) -> list[tuple[str, Any]]:
    """The leaves of what `forward` returns: "output", or "output.0" in a tuple, or "logits" under that key."""
    leaves = pytree.tree_flatten_with_path(result)[0]
    keyed = bool(leaves and leaves[0][0]) and not isinstance(leaves[0][0][0], pytree.SequenceKey)
    return [(_name(path if keyed else (pytree.MappingKey("output"), *path)), leaf) for path, leaf in leaves]


def _stand_in(x: torch.Tensor | int) -> torch.Tensor | int:
    """The exporter reads no values, and would take one tensor that is given twice for one input."""
    return x if isinstance(x, int) else torch.empty(x.shape, dtype=x.dtype, device=x.device)


def _name(path: pytree.KeyPath) -> str:
    """Joins the keys, indices and attribute names that lead to a leaf."""
    return ".".join(str(key).strip(".[']") for key in path)


def _arguments(module: torch.nn.Module, example_inputs: object) -> tuple[list[str], dict[str, Any]]:
    """The names of the arguments that go by position, and all arguments by name."""
    if isinstance(example_inputs, torch.Tensor):
        example_inputs = (example_inputs,)
    if not isinstance(example_inputs, tuple | list | Mapping):
        message = "A PyTorch module needs example_inputs: a tuple of arguments for its forward, or a dict of keywords"
        raise InvalidOption(f"{message}, not {type(example_inputs).__name__}.", option="example_inputs")
    args, keywords = ((), dict(example_inputs)) if isinstance(example_inputs, Mapping) else (example_inputs, {})
    signature = inspect.signature(module.forward)
    try:
        bound = signature.bind(*args, **keywords)
    except TypeError as error:
        message = f"example_inputs do not fit the forward of {type(module).__name__}: {error}."
        raise InvalidOption(message, option="example_inputs") from None
    names: list[str] = []
    for name, value in bound.arguments.items() if args else ():
        is_many = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}.{number}" for number in range(len(value))] if is_many else [name]
    return names, dict(zip(names, args, strict=True)) | keywords


def _by_name(dynamic_shapes: object, names: list[str]) -> dict[str, Any]:
    if dynamic_shapes is None:
        return dict.fromkeys(names)
    if isinstance(dynamic_shapes, Mapping) and dynamic_shapes.keys() <= set(names):
        return dict.fromkeys(names) | dict(dynamic_shapes)
    if isinstance(dynamic_shapes, tuple | list) and len(dynamic_shapes) == len(names):
        return dict(zip(names, dynamic_shapes, strict=True))
    message = f"dynamic_shapes must be a tuple with an entry for each of {names}, or a dict with some of these keys"
    raise InvalidOption(f"{message}, not {dynamic_shapes!r}.", option="dynamic_shapes", expected=names)


def _entry(shapes: Any, path: pytree.KeyPath) -> Any:
    """What `shapes`, which is nested like the arguments, has for the tensor at `path`."""
    try:
        for key in path:
            shapes = shapes and key.get(shapes)
    except (LookupError, AttributeError, TypeError):
        raise InvalidOption(f"dynamic_shapes has no entry for {_name(path)!r}.", option="dynamic_shapes") from None
    return shapes or None
