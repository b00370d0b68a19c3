"""Trains a PyTorch module: exports a private copy of it, and gives the variables back under the module's names."""

from __future__ import annotations

import copy
import functools
import itertools
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.utils import _pytree as pytree

from gearline.errors import InvalidOption, Unsupported
from gearline.graph.dtypes import Array
from gearline.onnx_io.source import Source
from gearline.pytorch.exporting import Exported, export_error, export_module
from gearline.system import memory
from gearline.system.writing import PathLike, nameless_file, writing
from gearline.train.autograd import marking_gradients
from gearline.train.lora import targeted
from gearline.train.modes import for_inference
from gearline.train.peft import save_adapter
from gearline.train.protos import STATISTICS, is_a
from gearline.train.subjects import Choice, Subject
from gearline.train.untangle import flattened
from gearline.train.weights import matching

_ALIGNMENT = 64
_COUNTER = "num_batches_tracked"


class ModuleSubject(Subject):
    """A PyTorch module. The caller's own is only read, once, so it may load what `state_dict` gives at any time."""

    def __init__(self, module: nn.Module, example_inputs: object, dynamic_shapes: object, choice: Choice) -> None:
        self._dtypes = {name: x.dtype for name, x in _tensors(module).items()}
        self._shapes = dynamic_shapes
        self._inference: Source | None = None
        _check_shared_memory(module)
        with torch.inference_mode(False):
            self._module, self._pages = _copied(module)
            blank = functools.partial(torch.empty_like, device="cpu")  # an export reads no values
            self._inputs = pytree.tree_map_only(torch.Tensor, blank, example_inputs)
            self._module.forward = _for_export(self._module.forward)
            weights, layers = _choose(self._module, choice)
            _set_modes(self._module, choice)
            with marking_gradients(self._module):
                exported = export_module(self._module, self._inputs, dynamic_shapes)
        source = flattened(exported.source)
        for_inference(source)
        used = {x.name for x in source.model.graph.initializer}
        if choice.lora:  # once more, for a target whose layers are all unused
            layers = {name: layers[name] for name in targeted(choice.lora, [x for x in layers if layers[x] in used])}
        super().__init__(source, weights, used - _moving_statistics(self._module, exported, source), layers, choice)

    def for_inference(self) -> Source:
        """Exports the module again, since any part of it may depend on the mode."""
        if self._inference is None:
            self._inference = flattened(export_module(self._module.eval(), self._inputs, self._shapes).source)
        return self._inference

    def parts(self) -> Iterator[str]:
        return (f"{type(x).__name__} modules" for x in self._module.modules())

    def state_dict(self, variables: Mapping[str, Array], tracked: Mapping[str, int]) -> dict[str, Any]:
        state: dict[str, Any] = self._module.state_dict(keep_vars=True)
        own = _tensors(self._module)
        values = {id(own[name]): x for name, x in self.merged(variables).items() if name in own}
        counts = {id(own[key]): n for name, n in tracked.items() if (key := _counter_of(name)) in own}
        made: dict[int, torch.Tensor] = {}  # so that tied weights are one tensor
        for name, x in state.items():
            if isinstance(x, torch.Tensor) and id(x) not in made:
                value = torch.from_numpy(values[id(x)]) if id(x) in values else x.detach()
                made[id(x)] = value.to(self._dtypes.get(name, x.dtype), copy=True)
                if id(x) in counts:
                    made[id(x)] += counts[id(x)]
        state.update({name: made.get(id(x), x) for name, x in state.items()})
        self.drop_pages()
        return state

    def save_adapter(self, variables: Mapping[str, Array], tracked: Mapping[str, int], folder: PathLike) -> None:
        if not self._adapters:
            raise InvalidOption("save_adapter needs a trainer with the option `lora`.", option="lora")
        own = _tensors(self._module)
        trained = {id(own[name]) for name in variables if name in own}
        others = [name for name, x in own.items() if id(x) in trained]
        state = self.state_dict(variables, tracked) if others else {}
        save_adapter(folder, self._module, self._adapters, variables, others, state)

    def drop_pages(self) -> None:
        memory.drop_pages(memoryview(self._pages))


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers, under all their names."""
    named = module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)
    return dict(itertools.chain(*named))


def _counter_of(statistic: str) -> str:
    return statistic[: statistic.rfind(".") + 1] + _COUNTER


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.detach().to("cpu", torch.float32 if _is_half(x) else x.dtype)


def _for_export(forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward` with its 16-bit inputs widened as its weights are."""

    @functools.wraps(forward)
    def widened(*args: Any, **keywords: Any) -> Any:
        args, keywords = pytree.tree_map_only(_is_half, torch.Tensor.float, (args, keywords))
        return forward(*args, **keywords)

    return widened


def _is_half(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16)


def _check_shared_memory(module: nn.Module) -> None:
    owners: dict[int, str] = {}
    for name, x in module.named_parameters():
        if nn.parameter.is_lazy(x) or x.is_meta:
            raise Unsupported(f"The parameter {name!r} has no values yet. Load them, or run a lazy module once.")
        if x.numel() and (first := owners.setdefault(x.data_ptr(), name)) != name:
            message = f"{first!r} and {name!r} are two parameters in the same memory."
            raise Unsupported(f"{message} To tie them, assign the one parameter to both modules.")


def _copied(module: nn.Module) -> tuple[nn.Module, mmap.mmap]:
    """A copy of a module whose tensors lie in a mapped file, so that they take no memory while nothing reads them.

    16-bit floats become float32, as master weights must be. The compiler stores frozen matrices in 16 bits again.
    """
    tensors, places = list(itertools.chain(module.parameters(), module.buffers())), []
    with writing("A temporary copy of the weights"), nameless_file() as file:
        for x in tensors:
            places.append((file.tell(), (wide := _widened(x)).dtype))
            file.write(wide.reshape(-1).contiguous().view(torch.uint8).numpy().data)
            file.write(bytes(-file.tell() % _ALIGNMENT))
        file.write(bytes(_ALIGNMENT))  # an empty file cannot be mapped
        file.flush()
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    # A tensor that a hook computes, as the old weight_norm does, cannot be copied with its history.
    computed = (x for part in module.modules() for x in vars(part).values() if isinstance(x, torch.Tensor))
    memo: dict[int, Any] = {id(x): _widened(x).clone() for x in computed}
    for x, (offset, dtype) in zip(tensors, places, strict=True):
        y = torch.frombuffer(pages, dtype=dtype, offset=offset, count=x.numel() or 1)[: x.numel()].reshape(x.shape)
        memo[id(x)] = nn.Parameter(y, x.requires_grad) if isinstance(x, nn.Parameter) else y
    try:
        return copy.deepcopy(module, memo), pages
    except Exception as error:
        raise export_error(type(module).__name__, error) from error


def _choose(module: nn.Module, choice: Choice) -> tuple[set[str], dict[str, str]]:
    """The parameters to train, and the weight of each of LoRA's targets. Only these still require a gradient."""
    parameters = {name: x for name, x in module.named_parameters() if x.is_floating_point()}
    firsts, aliases = {id(x): name for name, x in parameters.items()}, defaultdict[str, list[str]](list)
    for name, x in module.named_parameters(remove_duplicate=False):
        aliases[firsts.get(id(x), name)].append(name)
    if choice.trainable is not None:
        weights = matching("trainable", choice.trainable, parameters, aliases)
    else:
        weights = {name for name, x in parameters.items() if x.requires_grad and not choice.lora}
    weights -= matching("frozen", choice.frozen, parameters, aliases)

    layers = {
        name: firsts[id(x.weight)] for name, x in module.named_modules() if _adaptable(x) and id(x.weight) in firsts
    }
    layers = {name: layers[name] for name in targeted(choice.lora, layers)} if choice.lora else {}
    for layer, weight in layers.items():
        if len({id(module.get_submodule(name.rpartition(".")[0])) for name in aliases[weight]}) > 1:
            message = (
                f"The LoRA target {layer!r} has a tied weight, {aliases[weight]}, so its adapter could not be merged."
            )
            raise Unsupported(f"{message} Leave it out.", option="targets")
    adapted = set(layers.values())
    for name, x in parameters.items():
        x.requires_grad_(name in weights or name in adapted)
    return weights, layers


def _adaptable(layer: nn.Module) -> bool:
    """Whether PEFT would compute the same adapter. MultiheadAttention never calls its own kind of linear layer."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return bool(layer.groups == 1 and layer.padding_mode == "zeros")
    linear = isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"  # Transformers' transposed one
    return linear and not isinstance(layer, NonDynamicallyQuantizableLinear)


def _set_modes(module: nn.Module, choice: Choice) -> None:
    for name, part in module.named_modules():
        if isinstance(part, _DropoutNd):
            part.training &= choice.dropout
        elif isinstance(part, _BatchNorm):
            part.training &= choice.batch_statistics
        elif isinstance(part, _InstanceNorm) and part.training and part.track_running_stats:
            raise Unsupported(
                f"The running statistics of the instance norm {name!r} cannot be trained. Call its eval()."
            )


def _moving_statistics(module: nn.Module, exported: Exported, source: Source) -> set[str]:
    """The running statistics of the batch norms that are in training mode. The export has all in inference form.

    A layer's second call reads the statistics through an Identity, which is taken out here.
    """
    originals: dict[str, str] = {}
    for node in source.model.graph.node:
        if is_a(node, "Identity"):
            originals[node.output[0]] = originals.get(node.input[0], node.input[0])
        for position in STATISTICS if is_a(node, "BatchNormalization") else ():
            node.input[position] = originals.get(node.input[position], node.input[position])
    signature, own = exported.program.graph_signature, _tensors(module)
    written = *signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()
    changed = {name: id(own.get(name)) for name in (each.removeprefix("module.") for each in written)}
    kept = {id(x) for part in module.modules() if isinstance(part, _BatchNorm) for x in part.buffers()}
    if others := [name for name, tensor in changed.items() if tensor not in kept]:
        raise Unsupported(
            f"The module's forward changes {others}, but a trainer keeps no such state besides that of batch norms. "
            "Call eval() on the part that does it."
        )
    return {name for name, x in own.items() if id(x) in changed.values()}
