"""Rewrites, while a module is traced, the calls that `torch.onnx` would get wrong or refuse."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import _reduction, functional


class Corrections(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A context for the traced call. No rewrite changes what PyTorch computes."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **kwargs or {})


def _attention(*args: Any, **keywords: Any) -> Tensor:
    """Fixes the result's strides. They depend on whether the mask has a gradient, which differs between two traces."""
    result = functional.scaled_dot_product_attention(*args, **keywords)
    return result.clone(memory_format=torch.contiguous_format) if torch.is_grad_enabled() else result


def _reshaped(method: Callable[..., Tensor], x: Tensor, *shape: Any, **keywords: Any) -> Tensor:
    """Writes out a -1 that stands for a fixed length. Derived from lengths that vary, it would seem to vary too."""
    result = method(x, *shape, **keywords)
    lengths = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
    for axis, length in enumerate(lengths):
        if isinstance(length, int) and length == -1 and isinstance(result.shape[axis], int):
            return method(x, (*lengths[:axis], result.shape[axis], *lengths[axis + 1 :]))
    return result


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, qkv_weight: Tensor, qkv_bias: Tensor,
    weight: Tensor, bias: Tensor, mask: Tensor | None = None, need_weights: bool = True, average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Writes out what `MultiheadAttention` calls without gradients. The exporter has no translation for it."""
    layers = zip((query, key, value), qkv_weight.split(width), qkv_bias.split(width), strict=True)
    q, k, v = (functional.linear(*layer).unflatten(-1, (heads, -1)).transpose(1, 2) for layer in layers)
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:  # of type 1, it hides keys of each batch. Any value but 0 hides.
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask) != 0, -torch.inf)
    shares = scores.softmax(-1)
    result = functional.linear((shares @ v).transpose(1, 2).flatten(2), weight, bias)
    return result, (shares.mean(1) if average else shares) if need_weights else None


def _fused_encoder_layer(x: Tensor, width: int, heads: int, *others: Any) -> Tensor:
    """The same for `TransformerEncoderLayer`."""
    attention, (gelu, norm_first, epsilon), norms, dense = others[:4], others[4:7], others[7:11], others[11:15]
    mask, mask_type = (*others[15:], None, None)[:2]
    attention += mask, False, False, mask_type

    def attended(x: Tensor) -> Any:
        return _fused_attention(x, x, x, width, heads, *attention)[0]

    def fed_forward(x: Tensor) -> Any:
        return functional.linear(
            (functional.gelu if gelu else torch.relu)(functional.linear(x, *dense[:2])), *dense[2:]
        )

    for block, norm in (attended, norms[:2]), (fed_forward, norms[2:]):
        arguments = (width,), *norm, epsilon
        if norm_first:
            x = x + block(functional.layer_norm(x, *arguments))
        else:
            x = functional.layer_norm(x + block(x), *arguments)
    return x


def _cross_entropy(
    scores: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None,
    size_average: bool | None,
    ignore_index: int,
    reduce: bool | None,
    reduction: str,
    label_smoothing: float,
) -> Tensor:
    """Writes out label smoothing, which the exporter ignores, and probabilities as targets."""
    if size_average is not None or reduce is not None:
        reduction = _reduction.legacy_get_string(size_average, reduce)
    if not label_smoothing and not target.is_floating_point():
        return functional.cross_entropy(scores, target, weight, ignore_index=ignore_index, reduction=reduction)
    axis = min(scores.ndim - 1, 1)
    surprises = -scores.log_softmax(axis)
    if weight is not None:
        surprises = surprises * weight.reshape(-1, *[1] * (scores.ndim - 2))
    if target.is_floating_point():
        counted, hits = torch.ones_like(surprises.select(axis, 0)), (surprises * target).sum(axis)
        shares = counted
    else:
        counted = target != ignore_index
        classes = target * counted
        hits = surprises.gather(axis, classes.unsqueeze(axis)).squeeze(axis)
        shares = counted if weight is None else counted * weight[classes]
    losses = torch.where(counted.bool(), (1 - label_smoothing) * hits + label_smoothing * surprises.mean(axis), 0)
    return losses if reduction == "none" else losses.sum() / (shares.sum() if reduction == "mean" else 1)


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.scaled_dot_product_attention: _attention,
    functional.cross_entropy: _cross_entropy,
    **{method: functools.partial(_reshaped, method) for method in (Tensor.view, Tensor.reshape, torch.reshape)},
    torch._native_multi_head_attention: _fused_attention,
    torch._transformer_encoder_layer_fwd: _fused_encoder_layer,
}
