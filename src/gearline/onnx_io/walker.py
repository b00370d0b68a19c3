"""Converts node after node, and decides for each whether it is native, deferred, on the host, or a blocker."""

from __future__ import annotations

import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from gearline.errors import Error, Unsupported
from gearline.graph.core import Alias, ShapeError, SourceNode, Type, Value
from gearline.graph.dtypes import is_storable
from gearline.onnx_io import converters  # noqa: F401  (fills the registry)
from gearline.onnx_io.boundary import OnnxTypes, as_value, fed_inputs, lacks_rank
from gearline.onnx_io.constants import attributes, initializers
from gearline.onnx_io.containers import container_converter, leaves
from gearline.onnx_io.control import CONTROL_CONVERTERS, Taken
from gearline.onnx_io.custom import HOST_OPERATORS, call_function
from gearline.onnx_io.deferral import Demand, demand_for
from gearline.onnx_io.fallback import call_host, inferred_types, prepared, role_of
from gearline.onnx_io.functions import GRADIENT, instantiate, opsets_of, splice, standard_body
from gearline.onnx_io.order import domain_of, needed_nodes, node_name, reads, subgraphs, walk
from gearline.onnx_io.placement import Placements, host_refusal, lacks_native_form
from gearline.onnx_io.registry import CONVERTERS, Context, NeedsValue, NotNative
from gearline.onnx_io.schemas import (
    EARLY_OPERATORS,
    NEWEST_OPSETS,
    OLDEST_OPSET,
    BadNode,
    BadShapes,
    Rules,
    is_outdated,
    rules_for,
)
from gearline.onnx_io.signatures import check_supported
from gearline.onnx_io.source import Source
from gearline.onnx_io.stored import cut_out

Scope = MutableMapping[str, Value]
Results = Sequence[Value | None]


class _Blocked(Exception):
    """A node has no results, for a reason that is on record."""


@dataclass(frozen=True)
class Walker:
    """Only the model's own graph can defer nodes. In a subgraph, `NeedsValue` passes to the node that owns it."""

    source: Source
    opsets: Mapping[str, int]
    host_allowed: bool
    placements: Placements = field(default_factory=Placements)
    deferred: list[onnx.NodeProto] = field(default_factory=list)
    demand: Demand = field(default_factory=Demand)
    nested: bool = False
    standard: bool = False  # in one of ONNX's function bodies, which is of use only if all of it is native

    def convert(self, b: Context, nodes: Sequence[onnx.NodeProto], scope: Scope) -> None:
        """Puts the nodes' results into `scope`, but for those that wait for a deferred node or a blocker."""
        waiting: set[str] = set()
        stack = list(reversed(nodes))
        while stack:
            node = stack.pop()
            results: Results | Taken | None = None
            if waiting and not waiting.isdisjoint(reads(node)):
                self._defer(node, "it follows a node that waits for a run")
            else:
                results = self._place(b, node, scope)
            if results is None:
                waiting.update(node.output)
            elif isinstance(results, Taken):
                stack += reversed(needed_nodes(splice(results.graph, node), filter(None, node.output), scope))
            else:
                for name, value in zip(node.output, results, strict=False):
                    if name and value is not None:
                        value = b.shallow(value) if isinstance(value.type, Type) else value
                        scope[name], value.name = value, value.name or name
                if not self.standard:
                    _label(node, scope)
        if waiting and self.nested:
            raise _Blocked

    def _place(self, b: Context, node: onnx.NodeProto, scope: Scope) -> Results | Taken | None:
        try:
            try:
                with b.attempt():
                    results = self._native(b, node, scope)
                self.placements.record(node, "native")
                return results
            except NeedsValue as need:
                if self.nested:
                    raise
                given = {leaf for name in reads(node) for leaf in leaves(scope[name])}
                if demand := demand_for(need.value, given, has_subgraphs=any(subgraphs(node))):
                    self.demand.values |= demand.values
                    self.demand.shapes |= demand.shapes
                    self._defer(node, f"it is compiled for {demand}")
                    return None
                reason = "the form of its work depends on values that it computes itself"
            except NotNative as refusal:
                if self.standard:
                    raise
                reason = refusal.reason
            return self._on_host(b, node, scope, reason)
        except ShapeError as error:
            if self.standard:
                raise
            raise BadShapes(node, error) from error.__cause__
        except Unsupported as error:
            self.placements.record(node, None, str(error))
        except _Blocked:
            self._survey([node], "it waits for a blocker")  # the conversion may not have reached all its subgraphs
        return None

    def _rules(self, node: onnx.NodeProto) -> Rules | None:
        """Checks what can be checked of a node without its inputs."""
        domain = domain_of(node)
        if domain not in self.opsets:
            raise BadNode(node, f"the model imports no opset for the domain {domain or 'ai.onnx'!r}")
        if self.opsets[domain] > (newest := NEWEST_OPSETS.get(domain, self.opsets[domain])):
            raise Unsupported(
                f"its meaning in opset {self.opsets[domain]} is not known: onnx {onnx.__version__} ends at {newest}. "
                "Update onnx, or export the model with an earlier opset"
            )
        rules = rules_for(domain, node.op_type, self.opsets[domain])
        if rules is not None and not self.standard:
            if is_outdated(rules):
                raise Unsupported(
                    f"its meaning in opset {self.opsets[domain]} is older than opset {OLDEST_OPSET}. "
                    "Update the model with onnx.version_converter"
                )
            rules.check_form(node)
        elif rules is None:
            if domain == "" and onnx.defs.has(node.op_type) and node.op_type not in EARLY_OPERATORS:
                raise BadNode(node, f"there is no such operator in opset {self.opsets[domain]}")
            check_supported(node)
        return rules

    def _enter(self, b: Context, node: onnx.NodeProto) -> None:
        b.origin, b.op_type, b.opset = (node_name(node),), node.op_type, self.opsets[domain_of(node)]
        b.wanted = tuple(map(bool, node.output))

    def _native(self, b: Context, node: onnx.NodeProto, scope: Scope) -> Results | Taken:
        rules, key = self._rules(node), (domain_of(node), node.op_type)
        inputs = [scope[name] if name else None for name in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        if rules is not None and not self.standard and node.op_type != "Identity":  # inlining adds those, of any type
            rules.check_types(node, inputs)
        reason = lacks_native_form(key, rules)
        if (not reason or key in HOST_OPERATORS) and node.op_type != "Identity":
            for x in inputs:
                if x is not None and lacks_rank(x):
                    raise NeedsValue(x)
        if reason:
            raise NotNative(reason)
        self._enter(b, node)
        control = CONTROL_CONVERTERS.get(node.op_type) if key[0] == "" else None
        converter = control or container_converter(key)
        if converter is None and (opaque := [x for x in inputs if x is not None and x.opaque]):
            raise NotNative(f"it reads a {opaque[0].type}, which machine code cannot hold")
        if (converter := converter or CONVERTERS.get(key)) is None:
            assert rules is not None
            return self._by_definition(b, node, rules, scope)

        def inline(inner: Context, graph: onnx.GraphProto, arguments: Sequence[Value]) -> list[Value]:
            given = initializers(self.source, graph)
            given |= {value.name: x for value, x in zip(fed_inputs(graph), arguments, strict=True)}
            names = [value.name for value in graph.output]
            results = replace(self, nested=True)._outputs(inner, graph.node, names, ChainMap(given, scope))
            self._enter(inner, node)
            return results

        leading: list[Any] = [inline] * bool(control)
        if key == GRADIENT:
            leading = [next((functools.partial(inline, b, graph) for graph in subgraphs(node)), None)]
        results = _call(converter, [b, *leading, *inputs], attributes(self.source, node), rules)
        return results if isinstance(results, Taken) else _checked(node, results)

    def _outputs(self, b: Context, nodes: Sequence[onnx.NodeProto], names: Sequence[str], scope: Scope) -> list[Value]:
        self.convert(b, needed_nodes(nodes, names, scope), scope)
        return [scope[name] for name in names]

    def _by_definition(self, b: Context, node: onnx.NodeProto, rules: Rules, scope: Scope) -> Results:
        types = OnnxTypes()
        given = [types.of(scope[name]) if name else onnx.TypeProto() for name in node.input]
        try:
            body = standard_body(rules.schema, b.opset, node, given)
        except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
            raise ShapeError(f"ONNX's definition of the operator refuses it: {error}") from None
        if body is None:
            raise NotNative("ONNX does not define this use of it in terms of other operators")
        inner = replace(self, opsets={**self.opsets, **opsets_of(body)}, nested=True, standard=True)
        local = ChainMap[str, Value]({}, scope)
        inner._outputs(b, instantiate(body, node), [name for name in node.output if name], local)
        return [local.get(name) for name in node.output]

    def _on_host(self, b: Context, node: onnx.NodeProto, scope: Scope, reason: str) -> Results:
        key = domain_of(node), node.op_type
        if refusal := host_refusal(key, self._rules(node), reason, allowed=self.host_allowed):
            raise Unsupported(refusal)
        self._survey([inner for graph in subgraphs(node) for inner in graph.node], f"it is in {node_name(node)!r}")
        self._enter(b, node)
        names = [name for name in node.output if name]
        stored = cut_out(self.source, self.opsets, [node], names, scope)
        if key in HOST_OPERATORS:
            inputs = [scope[name] if name else None for name in node.input]
            values = call_function(b, HOST_OPERATORS[key], stored, inputs, attributes(self.source, node))
        else:
            own = prepared(self.source, node, stored.model.graph)
            values = call_host(
                b, "reference", stored, (own and own.types) or inferred_types(stored), role=role_of(node)
            )
        self.placements.record(node, "host", reason)
        by_name = dict(zip(names, values, strict=True))
        return [by_name.get(name) for name in node.output]

    def _defer(self, node: onnx.NodeProto, reason: str) -> None:
        self.deferred.append(node)
        self._survey([node], reason)

    def _survey(self, nodes: Sequence[onnx.NodeProto], reason: str) -> None:
        """Judges nodes that are converted only at run time, as far as that can be done without their inputs."""
        for node in walk(nodes):
            try:
                rules, key = self._rules(node), (domain_of(node), node.op_type)
                lack = lacks_native_form(key, rules)
                if lack and (refusal := host_refusal(key, rules, lack, allowed=self.host_allowed)):
                    raise Unsupported(refusal)
                self.placements.record(node, "host" if lack else "native", lack or reason, deferred=True)
            except Unsupported as error:
                self.placements.record(node, None, str(error))


def _label(node: onnx.NodeProto, scope: Scope) -> None:
    """Tells the values that a run computes which of the model's tensors they are."""
    layer = SourceNode(node_name(node), node.op_type, tuple(node.input), tuple(node.output))
    for names, writer in ((layer.inputs, None), (layer.outputs, layer)):
        for name in names:
            value = scope.get(name)
            if value is not None and value.data is None and not value.opaque and (writer or not value.holds):
                value.holds.append(Alias(name, writer))


def _call(converter: Callable[..., Any], arguments: list[Any], keywords: dict[str, Any], rules: Rules | None) -> Any:
    try:
        return converter(*arguments, **keywords)
    except (Error, NeedsValue, NotNative, _Blocked, MemoryError):
        raise
    except Exception as error:
        try:
            inspect.signature(converter).bind(*arguments, **keywords)
        except TypeError as mismatch:
            if rules is not None:  # the schema allows it, so it is newer than the converter
                raise NotNative(f"its converter {mismatch}") from None
            raise ShapeError(f"its inputs and attributes do not fit the operator: {mismatch}") from None
        shown = ", ".join(str(x.type) for x in arguments if isinstance(x, Value))
        plain = {name: value for name, value in keywords.items() if isinstance(value, int | float | str | list)}
        raise ShapeError(f"it cannot work on ({shown}) with the attributes {plain}: {error!r}") from error


def _checked(node: onnx.NodeProto, results: Value | Results) -> Results:
    values = [results] if isinstance(results, Value) else list(results)
    for position, name in enumerate(node.output):
        x = values[position] if position < len(values) else None
        if x is None:
            if name:
                raise NotNative(f"its output {name!r} has no native form")
        elif isinstance(x.type, Type) and not is_storable(x.dtype):
            if x.data is None:
                raise NotNative(f"it gives a {x.type}, which machine code cannot hold")
            values[position] = as_value(x.data)
    return values
