"""Rewrites, while a module is traced, the calls that `torch.onnx` would get wrong."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import _reduction, functional


class Corrections(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A context for the traced call. No rewrite changes what PyTorch computes."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **kwargs or {})


def _attention(*args: Any, **keywords: Any) -> torch.Tensor:
    """Fixes the result's strides. They depend on whether the mask has a gradient, which differs between two traces."""
    return functional.scaled_dot_product_attention(*args, **keywords).clone(memory_format=torch.contiguous_format)


def _cross_entropy(
    scores: torch.Tensor,
    target: torch.Tensor,
    *,
    weight: torch.Tensor | None,
    size_average: bool | None,
    ignore_index: int,
    reduce: bool | None,
    reduction: str,
    label_smoothing: float,
) -> torch.Tensor:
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
}
