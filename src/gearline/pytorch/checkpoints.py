"""Builds one of Transformers' own models from a repository's configuration and weights, and runs none of its code.

Transformers is never shown the repository. It could find Python there, or an adapter that names another repository.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from gearline.errors import Error, InvalidModel, Unsupported

# Settings that choose code. Those ending in "implementation" may name a kernel on the Hub.
_CODE = ("auto_map", "custom_pipelines", "implementation", "implementation_internal", "kernels", "kernel_config")


@dataclass(frozen=True)
class Checkpoint:
    """A model in float32 and in eval mode. The parameters that are `missing` from the files have random values."""

    model: Any
    missing: frozenset[str]


def load_checkpoint(name: str, settings: Mapping[str, Any], files: Sequence[Path], heads: Sequence[str]) -> Checkpoint:
    """`heads` are names of Transformers' tables of models, such as "MODEL_MAPPING". The first that has one is used."""
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise Unsupported(f"Transformers has no model of the type {kind!r:.80}, and the code of {name} is never run.")
    if "Model" in str(settings.get("auto_map")):
        classes, message = settings.get("architectures"), f"{name} has code of its own, which is never run."
        if not (isinstance(classes, list) and classes and hasattr(transformers, str(classes[0]))):
            raise Unsupported(f"{message} Export it to ONNX yourself, and pass that folder.")
        warnings.warn(f"{message} Transformers' {classes[0]} takes its place.", RuntimeWarning, stacklevel=1)
    if settings.get("quantization_config"):
        raise Unsupported(f"{name} is quantised for PyTorch. Use its float original, with the option `weights`.")
    tensors = {key: x for path in files for key, x in _tensors(name, path).items()}
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(_without_code(settings))
        tables = [table for head in heads if type(config) in (table := getattr(transformers, head))]
        if not tables:
            raise Unsupported(f"{name} is a model of the type {kind!r}, which Transformers does not offer for this.")
        with _quietly():
            model, report = tables[0][type(config)].from_pretrained(
                None,
                config=config,
                state_dict=tensors,
                dtype=torch.float32,
                attn_implementation="eager",  # which always builds the mask, whatever the lengths
                output_loading_info=True,
            )
    except Error:
        raise
    except Exception as error:  # each model checks its settings in its own way
        raise InvalidModel(f"Transformers cannot load {name}. {type(error).__name__}: {error}") from error
    return Checkpoint(model.eval(), frozenset(report["missing_keys"]))


def _tensors(name: str, path: Path) -> dict[str, torch.Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return {key: x.detach() for key, x in torch.load(path, map_location="cpu", weights_only=True).items()}
    except Exception as error:  # an unpickler may raise anything
        message = f"The file {path.name} of {name} is damaged, or holds more than tensors ({type(error).__name__})."
        raise InvalidModel(message, path=path.name) from error


def _without_code(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_code(value) if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if not key.endswith(_CODE)
    }


@contextmanager
def _quietly() -> Iterator[None]:
    """Transformers would draw a bar, and list the weights of every head that is not used, such as a pooler's."""
    level, has_bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
        if has_bars:
            transformers.logging.enable_progress_bar()
