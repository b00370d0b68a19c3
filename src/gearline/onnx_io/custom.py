"""The operators that users register. One with a kernel is an ordinary converter; the others run on the host."""

from __future__ import annotations

import copy
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from gearline import plugins
from gearline.casting import astype
from gearline.errors import InvalidInput, InvalidOption, Unsupported
from gearline.graph.core import Graph, ShapeError, Value
from gearline.graph.dims import Dim, Expr
from gearline.graph.dtypes import Array, DType, is_storable
from gearline.onnx_io.boundary import tensor_proto
from gearline.onnx_io.fallback import call_host
from gearline.onnx_io.host_operators import OPERATORS
from gearline.onnx_io.order import domain_of, node_name, walk
from gearline.onnx_io.registry import CONVERTERS, Context
from gearline.onnx_io.stored import Stored
from gearline.ops.control import Host
from gearline.ops.custom import Custom

Key = tuple[str, str]  # a domain and an operator's name
ShapeRule = Callable[..., Any]
Declared = tuple[DType, list["Dim | None"]]  # None for a length that depends on values


@dataclass(frozen=True)
class HostOperator:
    """One that `overlaps` is called twice: with its inputs and `node=NAME`, and then without them for its results.

    Both calls get the same `ticket=NUMBER`, which no other node of the model has.
    """

    rule: ShapeRule
    function: Callable[..., Any]
    overlaps: bool = False


@dataclass(frozen=True, eq=False)
class Registered:
    """What `register_op` was given, and by which plug-in."""

    key: Key
    rule: ShapeRule
    function: Callable[..., Any] | None
    kernel: Callable[..., None] | None
    plugin: plugins.Plugin | None


HOST_OPERATORS: dict[Key, HostOperator] = {}
_registered: dict[Key, Registered] = {}


def is_registered(domain: str, op_type: str) -> bool:
    return (domain, op_type) in _registered


def _is_known(key: Key) -> bool:
    return key in CONVERTERS or key in OPERATORS or key in _registered or onnx.defs.has(key[1], key[0])


def register(
    key: Key, rule: ShapeRule, function: Callable[..., Any] | None, kernel: Callable[..., None] | None
) -> None:
    (domain, op_type), plugin, old = key, plugins.loading.get(), _registered.get(key)
    if onnx.defs.has(op_type, domain):
        raise InvalidOption(f"{op_type} of the domain {domain!r} is built in. Give your operator a domain of its own.")
    # Installed plug-ins are loaded late, so what they replaced would depend on the models that came before.
    if plugin and plugin.installed and _is_known(key) and not (old and old.plugin == plugin):
        if not old or (old.plugin and old.plugin.installed):
            message = f"{domain}::{op_type} of the plug-in {plugin.name!r} is ignored: that operator exists already."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return
    if not old and _is_known(key):
        plugins.replaced.add(key)
    operator = _registered[key] = Registered(key, rule, function, kernel, plugin)
    CONVERTERS.pop(key, None)
    HOST_OPERATORS.pop(key, None)
    if kernel is not None:
        CONVERTERS[key] = functools.partial(_call_kernel, operator)
    elif function is not None:
        HOST_OPERATORS[key] = HostOperator(rule, function)


def find_operators(nodes: Iterable[onnx.NodeProto]) -> None:
    """Loads the installed plug-ins if a node's operator is unknown. Other models do not pay for the search."""
    if not all(map(_is_known, {(domain_of(node), node.op_type) for node in walk(nodes)})):
        plugins.load_installed()


def registered_in(graph: Graph) -> tuple[str, ...]:
    """The registered operators in the graph's stored ONNX, as "domain::name". A run will need them again."""
    ops = (node.op for part in graph.walk() for node in part.nodes) if _registered else ()
    models = (onnx.ModelProto.FromString(op.model) for op in ops if isinstance(op, Host))
    used = {(domain_of(node), node.op_type) for model in models for node in walk(model.graph.node)}
    return tuple(sorted(map("::".join, used & _registered.keys())))


def plugins_of(names: Iterable[str]) -> dict[str, str]:
    """For those of these operators that a plug-in has registered, its name."""
    known = {"::".join(key): operator.plugin for key, operator in _registered.items()}
    return {name: plugin.name for name in names if (plugin := known.get(name))}


def require_registered(names: Sequence[str], sources: Mapping[str, str]) -> list[Registered]:
    """The operators that a file needs. `sources` names their plug-ins, which serves only the error."""
    if not set(names) <= set(map("::".join, _registered)):
        plugins.load_installed()
    known = {"::".join(key): operator for key, operator in _registered.items()}
    if missing := sorted(set(names) - known.keys()):
        listed = ", ".join(name + (f" of the plug-in {sources[name]!r}" if name in sources else "") for name in missing)
        raise Unsupported(
            f"The file needs operators that are not registered: {listed}. "
            "Install their plug-in, name it with --plugin, or call gearline.register_op first.",
            missing=missing,
            plugins=sorted({sources[name] for name in missing if name in sources}),
        )
    return [known[name] for name in names]


@dataclass(frozen=True, eq=False)
class Use:
    """A registered kernel with one node's attributes. It takes only the inputs that the node has."""

    operator: Registered
    given: tuple[bool, ...]
    attributes: Mapping[str, Any]
    dtypes: tuple[DType, ...]

    @property
    def has_function(self) -> bool:
        return self.operator.function is not None

    def write_kernel(self, k: Any, sources: Sequence[Any], outputs: Sequence[Any]) -> None:
        assert self.operator.kernel is not None
        self.operator.kernel(k, *self._with_gaps(sources), *outputs, **self.attributes)

    def evaluate(self, arrays: Sequence[Array]) -> list[Array]:
        assert self.operator.function is not None
        try:
            results = as_results(self.operator.function(*self._with_gaps(arrays), **self.attributes))
            return [astype(x, dtype).copy() for x, dtype in zip(results, self.dtypes, strict=True)]
        except Exception as error:
            raise InvalidInput(f"the function of {self.operator.key[1]} failed: {error!r}") from error

    def _with_gaps(self, inputs: Sequence[Any]) -> list[Any]:
        remaining = iter(inputs)
        return [next(remaining) if is_given else None for is_given in self.given]


def _call_kernel(operator: Registered, b: Context, /, *inputs: Value | None, **attributes: Any) -> list[Value]:
    declared = apply_rule(b, operator.rule, inputs, attributes)
    if any(None in shape for _, shape in declared):
        raise ShapeError("a kernel needs all lengths of its outputs in advance, but the shape rule gives None")
    dtypes = tuple(dtype for dtype, _ in declared)
    shapes = tuple(tuple(n for n in shape if n is not None) for _, shape in declared)
    use = Use(operator, tuple(x is not None for x in inputs), attributes, dtypes)
    return b.emit_all(Custom(b.op_type, dtypes, shapes, use), *(x for x in inputs if x is not None))


def as_results(answer: Any) -> list[Array]:
    """What a user's function returned: one array, or several."""
    return [np.asarray(x) for x in (answer if isinstance(answer, tuple | list) else [answer])]


def call_function(
    b: Context, operator: HostOperator, stored: Stored, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
) -> list[Value]:
    """The outputs that have names, guarded to have the shapes that the rule promises."""
    declared = list(itertools.compress(apply_rule(b, operator.rule, inputs, attributes), b.wanted))
    types = [tensor_proto(dtype, [None] * len(shape)) for dtype, shape in declared]
    if operator.overlaps:
        start, stored = _in_two_calls(stored, b.random_key()[0])
        call_host(b, "reference", start, [])
    results = []
    for x, (_, shape) in zip(call_host(b, "reference", stored, types, waits=operator.overlaps), declared, strict=True):
        lengths = [have if want is None else want for have, want in zip(x.shape, shape, strict=True)]
        results.append(b.fit(x, lengths, "the lengths that the function and its shape rule give"))
    return results


def _in_two_calls(stored: Stored, ticket: Dim) -> tuple[Stored, Stored]:
    start, wait = copy.deepcopy(stored.model), copy.deepcopy(stored.model)
    name = node_name(stored.model.graph.node[-1])
    for model in start, wait:
        model.graph.node[-1].name = name
        model.graph.node[-1].attribute.append(onnx.helper.make_attribute("ticket", ticket))
    start.graph.node[-1].attribute.append(onnx.helper.make_attribute("node", name))
    del start.graph.output[:], start.graph.node[-1].output[:]
    del wait.graph.input[:], wait.graph.initializer[:], wait.graph.node[-1].input[:]
    return Stored(start, stored.inputs), Stored(wait, {})


def apply_rule(
    b: Context, rule: ShapeRule, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
) -> list[Declared]:
    """The element type and the shape of each output, by a user's rule."""
    if opaque := [x for x in inputs if x is not None and x.opaque]:
        raise ShapeError(f"a registered operator takes only numeric tensors, not a {opaque[0].type}")
    try:
        answer = rule(*(x and x.tensor for x in inputs), **attributes)
        pairs = answer if isinstance(answer, list) else [answer]
        declared = [(np.dtype(dtype), [_length(b, n) for n in shape]) for dtype, shape in pairs]
    except ShapeError:
        raise
    except Exception as error:
        raise ShapeError(f"its shape rule failed with {type(error).__name__}: {error}") from error
    if len(declared) < len(b.wanted):
        raise ShapeError(f"the node has {len(b.wanted)} outputs, but its shape rule gives {len(declared)}")
    if wrong := [dtype for dtype, _ in declared if not is_storable(dtype)]:
        raise ShapeError(f"its shape rule gives the element type {wrong[0]}, which machine code cannot hold")
    return declared


def _length(b: Context, length: Any) -> Dim | None:
    return None if length is None else b.length(length if isinstance(length, Expr) else length.__index__())
