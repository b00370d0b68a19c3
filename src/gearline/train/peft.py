"""Writes adapters as the folder that PEFT reads: a configuration, and the tensors under PEFT's names."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping

import safetensors.torch
import torch

from gearline.errors import Unsupported
from gearline.graph.dtypes import Array
from gearline.system.writing import PathLike, made_folder, saving_together
from gearline.train.lora import Adapters, factor_names

_PREFIX = "base_model.model."


def save_adapter(
    folder: PathLike,
    module: torch.nn.Module,
    adapters: Adapters,
    variables: Mapping[str, Array],
    others: Collection[str],
    state: Mapping[str, torch.Tensor],
) -> None:
    """`others` names the module's own tensors that were trained. Their modules are saved whole, from `state`."""
    whole, lora = _saved_whole(module, others), adapters.lora
    inside = tuple(f"{name}." for name in whole)
    layers = [layer for layer in adapters.layers if not f"{layer}.".startswith(inside)]  # `state` has the rest merged
    if not layers:
        raise Unsupported(f"All adapters lie in {whole}, which PEFT must save whole. Use `state_dict` instead.")
    tensors = {name: x.clone() for name, x in state.items() if name.startswith(inside)}
    for layer in layers:
        tensors.update(zip(factor_names(layer), map(torch.tensor, adapters.factors(layer, variables)), strict=True))
    configuration = {
        "peft_type": "LORA",
        "base_model_name_or_path": getattr(module, "name_or_path", None) or None,
        "r": int(lora.rank),
        "lora_alpha": float(lora.alpha),
        "lora_dropout": float(lora.dropout),
        "target_modules": layers,
        "modules_to_save": whole or None,
        "fan_in_fan_out": all(map(adapters.is_transposed, layers)),
        "bias": "none",
        "inference_mode": True,
    }
    data = safetensors.torch.save({_PREFIX + name: x.contiguous() for name, x in tensors.items()}, {"format": "pt"})
    path = made_folder(folder)
    with saving_together([path / "adapter_model.safetensors", path / "adapter_config.json"]) as (weights, settings):
        weights.write(data)
        settings.write(json.dumps(configuration, indent=2).encode() + b"\n")


def _saved_whole(module: torch.nn.Module, tensors: Collection[str]) -> list[str]:
    """The modules that own these tensors, and those that PEFT takes for them, since their names end alike."""
    if rooted := [name for name in tensors if "." not in name]:
        raise Unsupported(
            f"PEFT has no place for {rooted[0]!r}, which belongs to no submodule. Use `state_dict` instead."
        )
    owners = tuple({"." + name.rpartition(".")[0] for name in tensors})
    found = [name for name, _ in module.named_modules(remove_duplicate=False) if f".{name}".endswith(owners)]
    return [name for name in found if not any(name.startswith(f"{outer}.") for outer in found)]
