"""Adds what follows an encoder to its ONNX graph, so that pooling and normalisation are compiled with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from onnx import TensorProto, helper, numpy_helper

from gearline.errors import InvalidModel, InvalidOption, Unsupported
from gearline.onnx_io.boundary import declared_shape, fed_inputs
from gearline.onnx_io.functions import opsets_of
from gearline.onnx_io.order import defined_in, unused_name
from gearline.onnx_io.source import Source, read_model
from gearline.text.encoder import FEEDS, IDS, MASK, POOLED
from gearline.text.settings import Module, kept_dimensions, poolings_of

_OWN_POOLING = "sentence_embedding"  # the output of a graph that was exported with all its modules
_TOKEN_VECTORS = ("last_hidden_state", "token_embeddings")
_ACTIVATIONS = {"Identity": "Identity", "ReLU": "Relu", "Sigmoid": "Sigmoid", "Tanh": "Tanh"}
_AXES_ARE_INPUTS = {"ReduceSum": 13, "Unsqueeze": 13, "ReduceMax": 18, "ReduceL2": 18}  # from these opsets on


class Head:
    """An encoder's graph, to which nodes are added. The weights stay in their files."""

    def __init__(self, address: str) -> None:
        self._source, self._address = read_model(address), address
        self._graph = graph = self._source.model.graph
        self._opset, self._taken = opsets_of(self._source.model).get("", 0), defined_in(graph)
        self.outputs = {value.name: declared_shape(value.type) for value in graph.output}
        self._inputs = {value.name: value for value in fed_inputs(graph)}
        if IDS not in self._inputs or not self._inputs.keys() <= {*FEEDS}:
            raise Unsupported(
                f"An encoder takes {IDS}, and may take {', '.join(FEEDS[1:])}. {address} takes {list(self._inputs)}."
            )
        self._share_dims()

    def _share_dims(self) -> None:
        """Says that all inputs have one shape, which files that leave their axes unnamed do not."""
        declared = declared_shape(self._inputs[IDS].type) or ["", ""]
        if len(declared) != 2:
            raise Unsupported(f"{IDS} must have the shape [batch, sequence], but in {self._address} it has {declared}.")
        if declared[0] == declared[1] != 1 and isinstance(declared[0], str):
            declared = ["", ""]
        self._shape = [length or name for length, name in zip(declared, ("batch", "sequence"), strict=True)]
        for value in self._inputs.values():
            value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, self._shape))

    def add(self, op_type: str, *inputs: str | np.ndarray[Any, Any], **attributes: Any) -> str:
        """Adds a node, in the form that the model's opset has. Arrays become constants."""
        if "axes" in attributes and self._opset >= _AXES_ARE_INPUTS.get(op_type, 0):
            inputs = (*inputs, np.array(attributes.pop("axes"), np.int64))
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        output = unused_name(f"head/{op_type}_{len(self._graph.node)}", self._taken)
        self._graph.node.append(helper.make_node(op_type, names, [output], output, **attributes))
        return output

    def floats(self, name: str) -> str:
        return self.add("Cast", name, to=TensorProto.FLOAT)

    def mask(self, name: str) -> str:
        """An input of zeros and ones, as floats. It is added if the graph lacks it."""
        if name not in self._inputs:
            self._inputs[name] = helper.make_tensor_value_info(name, TensorProto.INT64, self._shape)
            self._graph.input.append(self._inputs[name])
        return self.floats(name)

    def finished(self, result: str) -> Source:
        del self._graph.output[:]
        self._graph.output.add(name=result)
        return self._source

    def _constant(self, array: np.ndarray[Any, Any]) -> str:
        name = unused_name(f"head/constant_{len(self._graph.initializer)}", self._taken)
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name


def embedding_model(address: str, modules: Sequence[Module], pooling: str | None, normalize: bool | None) -> Source:
    """A model that gives one vector for each row. `pooling` and `normalize` replace what the modules say."""
    head = Head(address)
    own = next((module for module in modules if module.kind == "Pooling"), None)
    modes = [pooling] if pooling else poolings_of(own) if own else []
    later = [module for module in modules[1:] if module is not own]
    if normalize is not None and later and later[-1].kind == "Normalize":
        later.pop()
    if modes:
        tokens, pools_prompt = _token_vectors(head, address), own is None or own.config.get("include_prompt", True)
        parts = [_pooled(head, tokens, mode, pools_prompt) for mode in modes]
        vector = parts[0] if len(parts) == 1 else head.add("Concat", *parts, axis=1)
        for module in later:
            vector = _applied(head, module, vector)
        if own and (kept := kept_dimensions(own.repository)):
            vector = head.add("Slice", vector, *(np.array([n], np.int64) for n in (0, kept, 1)))
    elif _OWN_POOLING in head.outputs and normalize is not False:
        vector = head.floats(_OWN_POOLING)
    else:
        raise InvalidOption(
            f"No sentence-transformers file says how the token vectors of {address} are pooled, and a guess would give "
            'wrong vectors. Set `pooling` to "mean", "cls" or "last", as the model\'s card says.',
            option="pooling",
        )
    return head.finished(_normalised(head, vector) if normalize else vector)


def scoring_model(address: str) -> Source:
    head = Head(address)
    name = "logits" if "logits" in head.outputs else next(iter(head.outputs), "")
    return head.finished(head.floats(name))


def _token_vectors(head: Head, address: str) -> str:
    likely = (name for name, shape in head.outputs.items() if len(shape or ()) == 3 and name != "logits")
    if (name := next((name for name in _TOKEN_VECTORS if name in head.outputs), next(likely, None))) is None:
        raise Unsupported(
            f"{address} gives no token vectors, but {list(head.outputs)}. Export it for the task feature-extraction."
        )
    return head.floats(name)


def _pooled(head: Head, tokens: str, mode: str, pools_prompt: bool) -> str:
    """Rows are padded on the right. Each pooling but two is a sum of the tokens with its own weights."""
    if mode == "cls" and pools_prompt:
        return head.add("Gather", tokens, np.array(0, np.int64), axis=1)
    mask = real = head.mask(MASK)
    if not pools_prompt:
        mask = head.add("Mul", real, head.mask(POOLED))
    if mode == "max":
        counts = head.add("Cast", head.add("Unsqueeze", mask, axes=[2]), to=TensorProto.BOOL)
        return head.add("ReduceMax", head.add("Where", counts, tokens, _float(-np.inf)), axes=[1], keepdims=0)
    weights, along = mask, np.array(1, np.int64)
    if mode in ("cls", "last"):
        number = head.add("CumSum", mask, along, reverse=int(mode == "last"))
        weights = head.floats(head.add("Less", number, _float(1.5)))
    elif mode == "weightedmean":
        weights = head.add("CumSum", real, along)
    weights = head.add("Unsqueeze", weights if weights == mask else head.add("Mul", weights, mask), axes=[2])
    sums = head.add("ReduceSum", head.add("Mul", tokens, weights), axes=[1], keepdims=0)
    total = head.add("ReduceSum", weights, axes=[1], keepdims=0)
    return head.add("Div", sums, head.add("Sqrt", total) if mode == "mean_sqrt_len_tokens" else total)


def _applied(head: Head, module: Module, vector: str) -> str:
    if module.kind == "Normalize":
        return _normalised(head, vector)
    if module.kind == "Dropout":
        return vector
    name, file = module.repository.name, module.file("model.safetensors")
    activation = str(module.config.get("activation_function", "Tanh")).rpartition(".")[2]
    if module.kind != "Dense" or activation not in _ACTIVATIONS:
        step = f"{module.kind} with {activation}" if module.kind == "Dense" else module.kind
        raise Unsupported(f"{name} has the sentence-transformers module {step}, which Gearline lacks.")
    try:
        layer = {
            key: x.astype(np.float32) for key, x in safetensors.numpy.load_file(module.repository.path(file)).items()
        }
        vector = head.add("MatMul", vector, layer.pop("linear.weight").T)
    except (safetensors.SafetensorError, KeyError, OSError, TypeError) as error:
        raise InvalidModel(f"The file {file} of {name} does not hold a Dense module: {error!r}.") from None
    if "linear.bias" in layer:
        vector = head.add("Add", vector, layer.pop("linear.bias"))
    if layer or module.config.get("use_residual"):
        raise Unsupported(f"The Dense module {module.folder} of {name} is more than a linear layer and an activation.")
    return head.add(_ACTIVATIONS[activation], vector)


def _normalised(head: Head, vector: str) -> str:
    return head.add("Div", vector, head.add("Max", head.add("ReduceL2", vector, axes=[1], keepdims=1), _float(1e-12)))


def _float(value: float) -> np.ndarray[Any, Any]:
    return np.array(value, np.float32)
