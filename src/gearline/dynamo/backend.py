"""`torch.compile(module, backend="gearline")`: the entry point, and the choice between Gearline and PyTorch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gearline.compiler.options import Options
from gearline.dynamo.boundary import Boundary
from gearline.dynamo.compiled import CompiledGraph
from gearline.errors import InvalidInput, InvalidOption, Unsupported
from gearline.validation import check_flags, optional_count, suggestion

# Those of `compile` that make sense for a graph whose inputs and outputs the user never sees.
_OPTIONS = ("freeze", "threads", "precision", "weights", "keep_precision", "engines", "disable", "tune", "cache")


def backend(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Gives the function that stands in for one of Dynamo's graphs. It compiles in its first call."""
    checked = _checked(options or {})
    try:
        return _WithFallback(CompiledGraph(Boundary(graph, example_inputs), checked), graph)
    except Unsupported as reason:
        _warn(reason)
        return _WithFallback(None, graph)


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    for name in options.keys() - set(_OPTIONS):
        raise InvalidOption(f"The backend has no option {name!r}{suggestion(name, _OPTIONS)}", option=name)
    check_flags(freeze=options.get("freeze", False))
    Options(**{name: value for name, value in options.items() if name not in ("threads", "tune", "cache")})
    if not options.get("freeze") and (options.get("weights") or options.get("precision", "f32") != "f32"):
        raise InvalidOption('Only frozen weights can be rounded: add "freeze": True to the options.', option="freeze")
    return {**options, "threads": optional_count("threads", options.get("threads")) or torch.get_num_threads()}


class _WithFallback:
    """Runs a graph in Gearline, and what Gearline refuses in PyTorch."""

    def __init__(self, compiled: CompiledGraph | None, graph: torch.fx.GraphModule) -> None:
        self._compiled = compiled
        self._graph, self._has_warned = graph, False

    def __call__(self, *args: Any) -> Any:
        reason: Exception | None = None
        if compiled := self._compiled:
            try:
                return compiled.run(args)
            except Unsupported as error:
                reason, self._compiled = error, None
            except InvalidInput as error:
                reason = error
        results = self._graph(*args)  # for a bad input, such as an index out of range, this raises PyTorch's own error
        if reason and not self._has_warned:
            self._has_warned = True
            _warn(reason)
        return results


def _warn(reason: Exception) -> None:
    warnings.warn(f"A graph runs in PyTorch, and not in Gearline. {reason}", RuntimeWarning, stacklevel=1)
