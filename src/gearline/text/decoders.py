"""Finds a source's decoder, and edits it into the ONNX model of one token that `compiler/steps.py` takes.

This module alone knows the names that exporters give to files and inputs.
"""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gearline.api.create import compile
from gearline.api.model import Model
from gearline.errors import InvalidModel, Unsupported
from gearline.onnx_io.boundary import declared_shape, element_type
from gearline.onnx_io.order import walk
from gearline.onnx_io.source import Source, read_model
from gearline.program import steps
from gearline.text.calibrating import calibrated_step
from gearline.text.exporting import with_onnx
from gearline.text.repository import Repository

IDS, STATES = "input_ids", "encoder_hidden_states"
_MASK, _SOURCE_MASK, _BRANCH = "attention_mask", "encoder_attention_mask", "use_cache_branch"
_POSITIONS = "position_ids", "cache_position"
_DECODERS = "model.onnx", "decoder_with_past_model.onnx", "decoder_model_merged.onnx"
_OWN = "gearline/"  # starts the names of the values that are added


def compiled_step(
    repository: Repository,
    file: str | None,
    context: int,
    cache_type: str,
    options: Mapping[str, Any],
    texts: list[list[int]] | None = None,
) -> dict[str, Model]:
    """The "model", and with an "encoder" also the "projector" of its states to keys and values.

    Unless `texts` is None, the weights are calibrated: on those tokens, or if there are none on the model's own.
    """
    repository = with_onnx(repository, "decode")
    address = repository.onnx_file(file, _DECODERS)
    source = read_model(address)
    crossed = as_one_token(source.model, cache_type, _head_size(repository))
    ranges = {steps.PAST: (0, context - 1)} | ({steps.SOURCE: (1, context)} if crossed else {})
    if texts is not None:
        build = functools.partial(compile, source, dims=ranges)
        recipe = [cache_type, _head_size(repository)]
        return {"model": calibrated_step(address, build, recipe, options, context, texts)}
    models = {}
    if crossed:
        encoder, first = (
            read_model(_sibling(repository, address, name)) for name in ("encoder_model", _first(address))
        )
        models["encoder"] = compile(_as_encoder(encoder), **options)
        models["projector"] = compile(_as_projector(first, crossed), outputs=crossed, **options)
    return {"model": compile(source, dims=ranges, **options), **models}


def _head_size(repository: Repository) -> int | None:
    """onnxruntime-genai leaves this length of its caches open."""
    model = repository.setting("genai_config.json", "model", dict) or {}
    decoder = model.get("decoder")
    size = decoder.get("head_size") if isinstance(decoder, dict) else repository.setting("config.json", "head_dim", int)
    return size if isinstance(size, int) else None


def _first(address: str) -> str:
    """The decoder for the first token, which makes the keys and values of the encoder's."""
    return "decoder_model_merged" if "_merged" in posixpath.basename(address) else "decoder_model"


def _sibling(repository: Repository, address: str, stem: str) -> str:
    """Another part of the model, in the same folder and with the same suffix, such as "_quantized"."""
    (own,) = (name for name in repository.files if name.endswith(".onnx") and repository.address(name) == address)
    folder, name = posixpath.split(own)
    return repository.address(posixpath.join(folder, re.sub(r"^decoder\w*?_model(_merged)?", stem, name)))


def as_one_token(model: onnx.ModelProto, cache_type: str, head_size: int | None = None) -> list[str]:
    """Leaves only the token and the caches as inputs. Gives the names of those that hold an encoder's tokens."""
    graph = model.graph
    _choose_branch(graph, cached=True)
    constants = {tensor.name for tensor in graph.initializer}
    inputs = {x.name: x for x in graph.input if x.name not in constants}
    caches = [x for name, x in inputs.items() if name.startswith("past")]
    if IDS not in inputs or not caches:
        raise InvalidModel(
            f"A decoder takes {IDS!r} and past keys and values, but this model takes {list(inputs)}. "
            "Export it with `optimum-cli export onnx --task text-generation-with-past`."
        )
    for name in inputs.keys() - {IDS, STATES, _MASK, _SOURCE_MASK, *_POSITIONS, *(x.name for x in caches)}:
        raise Unsupported(f"The model takes the input {name!r}, which a Generator cannot give it.", input=name)

    _set_shape(inputs[IDS], [1, 1])
    nodes, lengths = _Nodes(graph), dict[str, str]()
    for x in caches:
        dim = steps.SOURCE if ".encoder." in x.name else steps.PAST
        axis = _fix_cache(x, dim, head_size)
        if dim not in lengths:
            lengths[dim] = nodes.add("Gather", nodes.add("Shape", x.name), nodes.constant([axis]))
    one = nodes.constant([1])
    for name, x in inputs.items():
        if name in _POSITIONS:
            rank = len(declared_shape(x.type) or (1, 1))
            nodes.replace(x, nodes.add("Reshape", lengths[steps.PAST], nodes.constant([1] * rank)))
        elif name in (_MASK, _SOURCE_MASK):
            length = nodes.add("Add", lengths[steps.PAST], one) if name == _MASK else lengths[steps.SOURCE]
            nodes.replace(x, nodes.add("Expand", one, nodes.add("Concat", one, length, axis=0)))
        elif name == STATES:  # a merged decoder's steps read at most its shape
            width = (declared_shape(x.type) or [1])[-1]
            sizes = one, lengths[steps.SOURCE], nodes.constant([width if isinstance(width, int) else 1])
            nodes.replace(x, nodes.add("Expand", one, nodes.add("Concat", *sizes, axis=0)))
    graph.input.sort(key=lambda x: x.name != IDS)
    graph.output.sort(key=lambda y: y.name != "logits")
    for node in walk(graph.node):  # pages make this way of bounding a cache needless
        if node.op_type == "GroupQueryAttention":
            for attribute in (each for each in node.attribute if each.name == "sliding_window_cache"):
                attribute.i = 0
    model.metadata_props.add(key=steps.METADATA, value=cache_type)
    return [x.name for x in caches if ".encoder." in x.name]


def _fix_cache(x: onnx.ValueInfoProto, dim: str, head_size: int | None) -> int:
    """Gives a cache a batch of 1 and this dim as its length, and says which axis has that."""
    shape = declared_shape(x.type) or []
    open_axes = [axis for axis, length in enumerate(shape) if axis and isinstance(length, str)]
    if not open_axes or (open_axes[1:] and (open_axes[1:] != [len(shape) - 1] or not head_size)):
        raise Unsupported(
            f"The model cannot generate text: {x.name!r} has the shape {shape}, which is not that of a cache of keys "
            "or values with one length that grows.",
            input=x.name,
        )
    known = {0: 1, len(shape) - 1: head_size or 0, open_axes[0]: dim}
    _set_shape(x, [known[axis] if axis in (0, *open_axes) else length for axis, length in enumerate(shape)])
    return open_axes[0]


def _set_shape(x: onnx.ValueInfoProto, shape: list[Any]) -> None:
    x.type.CopyFrom(helper.make_tensor_type_proto(x.type.tensor_type.elem_type, shape))


def _choose_branch(graph: onnx.GraphProto, *, cached: bool) -> None:
    """Replaces the `If` of one of Optimum's merged decoders by one of its branches."""
    for node in [node for node in graph.node if node.op_type == "If" and node.input[0] == _BRANCH]:
        branch = helper.get_node_attr_value(node, "then_branch" if cached else "else_branch")
        outputs = zip(branch.output, node.output, strict=True)
        graph.initializer.extend(branch.initializer)
        graph.node.extend(branch.node)
        graph.node.extend(helper.make_node("Identity", [y.name], [name]) for y, name in outputs if y.name != name)
        graph.node.remove(node)
    for x in [x for x in graph.input if x.name == _BRANCH]:
        graph.input.remove(x)


def _as_encoder(source: Source) -> Source:
    """Takes only the tokens of one text."""
    graph = source.model.graph
    nodes = _Nodes(graph)
    for x in list(graph.input):
        if x.name == IDS:
            _set_shape(x, [1, steps.SOURCE])
        elif x.name == _MASK:
            nodes.replace(x, nodes.add("Expand", nodes.constant([1]), nodes.add("Shape", IDS)))
    return source


def _as_projector(source: Source, crossed: list[str]) -> Source:
    """Gives the caches of the encoder's tokens under the names by which the decoder takes them."""
    graph = source.model.graph
    _choose_branch(graph, cached=False)
    nodes = _Nodes(graph)
    for x in list(graph.input):
        if x.name in crossed:
            graph.input.remove(x)
        elif x.name == STATES:
            _set_shape(x, [1, steps.SOURCE, *(declared_shape(x.type) or [])[2:]])
        elif x.name == _SOURCE_MASK:
            lengths = nodes.add("Gather", nodes.add("Shape", STATES), nodes.constant([0, 1]))
            nodes.replace(x, nodes.add("Expand", nodes.constant([1]), lengths))
        elif x.name == IDS:  # of which only the shape matters
            nodes.replace(x, nodes.add("Reshape", nodes.constant([0]), nodes.constant([1, 1])))
    graph.node.extend(helper.make_node("Identity", [f"present.{x.partition('.')[2]}"], [x]) for x in crossed)
    return source


class _Nodes:
    """Adds nodes to a graph. The importer sorts them."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{_OWN}{op_type}{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def constant(self, numbers: list[int]) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(numbers, np.int64)))

    def replace(self, x: onnx.ValueInfoProto, value: str) -> None:
        """Makes an input the result of a node."""
        to = helper.np_dtype_to_tensor_dtype(element_type(x.type) or np.dtype(np.int64))
        self._graph.node.append(helper.make_node("Cast", [value], [x.name], f"{_OWN}{x.name}", to=to))
        self._graph.input.remove(x)
