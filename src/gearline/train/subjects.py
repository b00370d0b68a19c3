"""What a trainer trains: a model with its weights chosen, and the ways back from the variables to that model."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from gearline.errors import InvalidOption
from gearline.graph.dtypes import Array, is_float
from gearline.onnx_io.order import walk
from gearline.onnx_io.source import Source, read_model
from gearline.system.writing import PathLike
from gearline.train.exporters import layer_name, untrainable
from gearline.train.lora import Adapters, LoRA, Uses, targeted
from gearline.train.modes import for_inference
from gearline.train.untangle import untangled
from gearline.train.weights import choose_weights


@dataclass(frozen=True)
class Choice:
    """The options of `Trainer` that say what is trained, and in which mode."""

    trainable: Sequence[str] | None
    frozen: Sequence[str]
    lora: LoRA | None
    seed: int
    dropout: bool
    batch_statistics: bool

    def __post_init__(self) -> None:
        if not isinstance(self.lora, LoRA | None):
            message = f'lora must be a LoRA, such as LoRA(rank=8, targets=["query", "value"]), not {self.lora!r}.'
            raise InvalidOption(message, option="lora")


class Subject:
    """A model to train.

    Attributes:
        source: The model with its adapters. Its Dropout and BatchNormalization nodes are in their form for inference.
        weights: The initializers to train, if the loss depends on them.
        held: Running statistics that stay as they are.
    """

    def __init__(
        self, source: Source, weights: set[str], held: set[str], layers: Mapping[str, str], choice: Choice
    ) -> None:
        """`layers` has the name of the weight of each layer that gets an adapter."""
        self.held = held
        self._adapters = Adapters(choice.lora, source, layers, choice.seed) if choice.lora else None
        self.source = self._adapted(source)
        self.weights = weights.difference(layers.values()).union(self._adapters.names if self._adapters else ())

    def _adapted(self, source: Source) -> Source:
        return self._adapters.added_to(source) if self._adapters else source

    def for_inference(self) -> Source:
        """The model for inference, without adapters."""
        raise NotImplementedError

    def for_evaluation(self) -> Source:
        """The model for inference, with its adapters."""
        return self._adapted(self.for_inference())

    def parts(self) -> Iterator[str]:
        """The kind of each part of the model, by which a checkpoint knows it."""
        raise NotImplementedError

    def merged(self, variables: Mapping[str, Array]) -> dict[str, Array]:
        """The variables, and the weights of the adapted layers with their adapters merged in."""
        adapters = self._adapters
        return (
            {**variables, **dict(adapters.merged(x, variables) for x in adapters.layers)} if adapters else {**variables}
        )

    def state_dict(self, variables: Mapping[str, Array], tracked: Mapping[str, int]) -> dict[str, Any]:
        """See `Trainer.state_dict`. `tracked` counts the batches that have moved each running statistic."""
        raise _needs_module("state_dict")

    def save_adapter(self, variables: Mapping[str, Array], tracked: Mapping[str, int], folder: PathLike) -> None:
        raise _needs_module("save_adapter")

    def drop_pages(self) -> None:
        """Lets go of the memory of the original weights, if they can be read again."""


def _needs_module(method: str) -> InvalidOption:
    return InvalidOption(
        f"{method} needs a trainer that was given a PyTorch module, since an export renames, transposes and drops "
        "parameters. For an ONNX model there are `export` and `variables`."
    )


class FileSubject(Subject):
    """An ONNX model."""

    def __init__(self, given: str | PathLike | bytes | onnx.ModelProto, choice: Choice) -> None:
        self._plain = source = untangled(read_model(given, copy=True))
        for_inference(source)
        trainable = () if choice.lora and choice.trainable is None else choice.trainable
        weights, held = choose_weights(source, trainable, choice.frozen)
        layers = _layers(source) if choice.lora else {}
        layers = {name: layers[name] for name in targeted(choice.lora, layers)} if choice.lora else {}
        super().__init__(source, weights, held, layers, choice)
        if not choice.lora and (lost := untrainable(source.model.graph)):
            advice = "To train all parameters, give the trainer the PyTorch module."
            warnings.warn(f"The export has made some weights untrainable. {' '.join(lost)} {advice}", stacklevel=4)

    def for_inference(self) -> Source:
        return self._plain

    def parts(self) -> Iterator[str]:
        return (f"{node.op_type} nodes" for node in walk(self.source.model.graph.node))


def _layers(source: Source) -> dict[str, str]:
    """The weight of each linear or convolutional layer."""
    graph, layers = source.model.graph, dict[str, str]()
    uses = Uses(graph)
    for x in graph.initializer:
        for node, layout in uses.of(x.name):
            if layout and (layout == "kernel" or len(x.dims) == 2) and is_float(source.array(x).dtype):
                layers[x.name if (name := layer_name(x.name, node)) in layers else name] = x.name
                break
    return layers
