"""Carries into an export what PyTorch's autograd knows, and an ONNX graph does not: where gradients stop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree as pytree

from gearline.errors import Unsupported
from gearline.train.modes import OPSET, STOP_GRADIENT, TRAINING


@contextmanager
def marking_gradients(module: torch.nn.Module) -> Iterator[None]:
    """While this lasts, a trace of the module has a node wherever a gradient stops.

    At the end it raises `Unsupported` if a gradient follows a rule that the graph does not show.
    """
    forward, rules = module.forward, set[str]()

    @functools.wraps(forward)
    def marked(*args: Any, **keywords: Any) -> Any:
        with _Marks(rules):
            result = forward(*args, **keywords)
        rules.update(_custom_functions(result))
        return result

    module.forward = marked
    try:
        with torch.enable_grad():
            yield
    finally:
        module.forward = forward
    if rules:
        raise Unsupported(
            f"{type(module).__name__} has gradients of its own, which an export loses: {', '.join(sorted(rules))}. "
            "Write those parts with plain operators, or freeze all parameters before them."
        )


class _Marks(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, rules: set[str]) -> None:
        super().__init__()
        self._rules = rules

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if torch.is_grad_enabled() and name != "detach":
            y = func(*args, **kwargs)
            return self._looked_up(y, *args, **kwargs) if func is torch.nn.functional.embedding else y
        # The first argument may be changed in place, so it goes in as it is, and the results are marked instead.
        first, (rest, kwargs) = args[:1], pytree.tree_map_only(_has_gradient, _stopped, (args[1:], kwargs))
        y = func(*first, *rest, **kwargs)
        if not any(map(_has_gradient, pytree.tree_leaves(first))):
            return y
        return pytree.tree_map_only(torch.Tensor, lambda x: x if x is first[0] else _stopped(x), y)

    def _looked_up(
        self, rows: torch.Tensor, indices: torch.Tensor, table: torch.Tensor, padding_idx: int | None, **options: Any
    ) -> torch.Tensor:
        """The result of an embedding, whose row `padding_idx` gets no gradient."""
        if rows.requires_grad and options["scale_grad_by_freq"]:
            self._rules.add("scale_grad_by_freq")
        if not rows.requires_grad or padding_idx is None:
            return rows
        return torch.where((indices == padding_idx % table.shape[0]).unsqueeze(-1), _stopped(rows), rows)


def _has_gradient(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


def _stopped(x: torch.Tensor) -> torch.Tensor:
    if not x.is_floating_point():
        return x
    with torch.no_grad():
        return torch.onnx.ops.symbolic(f"{TRAINING}::{STOP_GRADIENT}", [x], dtype=x.dtype, shape=x.shape, version=OPSET)


def _custom_functions(result: object) -> Iterator[str]:
    """The name of each `torch.autograd.Function` on the way of the result's gradients."""
    pending = [x.grad_fn for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                yield f"the autograd function {type(node).__name__.removesuffix('Backward')}"
