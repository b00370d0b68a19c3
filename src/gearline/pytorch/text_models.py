"""Exports Transformers' text models, with the files, inputs and outputs that Optimum's exports have."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from gearline.errors import InvalidModel
from gearline.onnx_io.source import Source
from gearline.pytorch.checkpoints import Checkpoint, load_checkpoint
from gearline.pytorch.exporting import export_error
from gearline.pytorch.inference import for_inference

Part = tuple[Callable[..., Any], dict[str, Any], dict[str, Any]]  # a function, its example and its dynamic shapes

# Lengths in the examples. They differ, so that the tracer takes none for another.
_BATCH, _TOKENS, _PAST = 2, 7, 5


def export_text_model(name: str, settings: Mapping[str, Any], files: Sequence[Path], task: str) -> Iterator[Source]:
    """One model, or for an encoder-decoder its encoder, its first decoder and the one with a past."""
    heads, parts = _TASKS[task]
    checkpoint = load_checkpoint(name, settings, files, heads)
    for part in parts(name, checkpoint.model):
        yield _exported(name, checkpoint, part)


def _exported(name: str, checkpoint: Checkpoint, part: Part) -> Source:
    function, example, shapes = part

    class Wrapper(torch.nn.Module):  # type: ignore[misc]
        def forward(self, **inputs: Any) -> Any:
            return function(**inputs)

    wrapper = Wrapper()
    wrapper.model = checkpoint.model
    source = for_inference(wrapper, example, shapes, name)
    used = {tensor.name.removeprefix("model.") for tensor in source.model.graph.initializer}
    if missing := sorted(used & checkpoint.missing):
        kind = type(checkpoint.model).__name__
        raise InvalidModel(f"{name} is not a {kind}: it lacks {len(missing)} of its weights, such as {missing[0]!r}.")
    return source


def _encoder(output: str) -> Callable[[str, Any], Iterator[Part]]:
    def parts(_: str, model: Any) -> Iterator[Part]:
        names = ["input_ids", "attention_mask"]
        if getattr(model.config, "type_vocab_size", 0) > 1:
            names.append("token_type_ids")
        model.config.use_cache = False
        example, axes = torch.ones(_BATCH, _TOKENS, dtype=torch.int64), {0: "batch", 1: "sequence"}
        function = lambda **inputs: {output: model(**inputs, return_dict=True)[output]}  # noqa: E731
        yield function, dict.fromkeys(names, example), dict.fromkeys(names, axes)

    return parts


def _generator(name: str, model: Any) -> Iterator[Part]:
    """A decoder takes one token, since that is all that `Generator` compiles."""
    token, text = (torch.ones(1, length, dtype=torch.int64) for length in (1, _TOKENS))
    try:
        with torch.no_grad():
            states = model.get_encoder()(input_ids=text)[0] if model.config.is_encoder_decoder else None
            past = _step(model, token.expand(1, _PAST), [], states)["present"]
    except Exception as error:
        raise export_error(name, error) from error
    own = dict.fromkeys(("key", "value"), {2: "past"})  # noqa: RUF024
    if states is None:
        step = lambda input_ids, past_key_values: _step(model, input_ids, past_key_values)  # noqa: E731
        yield step, {"input_ids": token, "past_key_values": past}, {"past_key_values": [own] * len(past)}
        return

    def encode(input_ids: torch.Tensor) -> dict[str, Any]:
        return {"last_hidden_state": model.get_encoder()(input_ids=input_ids)[0]}

    def first(input_ids: torch.Tensor, encoder_hidden_states: torch.Tensor) -> dict[str, Any]:
        layers = _step(model, input_ids, [], encoder_hidden_states)["present"]
        return {"present": [{"encoder": layer["encoder"]} for layer in layers]}

    def later(input_ids: torch.Tensor, past_key_values: list[Any]) -> dict[str, Any]:
        unread = states.new_zeros(1, past_key_values[0]["encoder"]["key"].shape[2], states.shape[2])
        outputs = _step(model, input_ids, past_key_values, unread)
        return outputs | {"present": [{"decoder": layer["decoder"]} for layer in outputs["present"]]}

    both = {"decoder": own, "encoder": {kind: {2: "source"} for kind in own}}
    yield encode, {"input_ids": text}, {"input_ids": {1: "source"}}
    yield first, {"input_ids": token, "encoder_hidden_states": states}, {"encoder_hidden_states": {1: "source"}}
    yield later, {"input_ids": token, "past_key_values": past}, {"past_key_values": [both] * len(past)}


def _step(model: Any, ids: torch.Tensor, past: list[Any], states: torch.Tensor | None = None) -> dict[str, Any]:
    """Runs a decoder, with its caches as plain tensors. They keep all rows, and the mask applies any window."""
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # its old name
    if states is None:
        cache = _cache(past)
        return {"logits": model(input_ids=ids, use_cache=True, **{keyword: cache})[0], "present": _layers(cache)}
    own, cross = (_cache([layer[side] for layer in past]) for side in ("decoder", "encoder"))
    cache = transformers.EncoderDecoderCache(own, cross)
    outputs = model(decoder_input_ids=ids, encoder_outputs=(states,), use_cache=True, **{keyword: cache})
    layers = zip(_layers(own), _layers(cross), strict=True)
    return {"logits": outputs[0], "present": [{"decoder": a, "encoder": b} for a, b in layers]}


def _cache(layers: list[dict[str, torch.Tensor]]) -> Any:
    return transformers.DynamicCache([(layer["key"], layer["value"]) for layer in layers])


def _layers(cache: Any) -> list[dict[str, torch.Tensor]]:
    return [{"key": layer.keys, "value": layer.values} for layer in cache.layers]


_TASKS = {
    "embed": (("MODEL_FOR_TEXT_ENCODING_MAPPING", "MODEL_MAPPING"), _encoder("last_hidden_state")),
    "score": (("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",), _encoder("logits")),
    "decode": (("MODEL_FOR_CAUSAL_LM_MAPPING",), _generator),
    "encode and decode": (("MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",), _generator),
}
