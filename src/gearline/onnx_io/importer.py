"""Turns a whole ONNX model into a graph of core operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx

from gearline.errors import InvalidModel
from gearline.graph.core import Graph, Value
from gearline.graph.dims import Shape
from gearline.graph.dtypes import Array
from gearline.images import Image
from gearline.onnx_io.adapters import Adapters, Boundary
from gearline.onnx_io.boundary import InputTypes, OnnxTypes, type_text
from gearline.onnx_io.coded_strings import has_strings, with_coded_strings
from gearline.onnx_io.constants import initializers
from gearline.onnx_io.containers import Container
from gearline.onnx_io.custom import find_operators, plugins_of, registered_in
from gearline.onnx_io.deferral import Demand
from gearline.onnx_io.fallback import call_host, without_shapes
from gearline.onnx_io.functions import opsets_of, without_functions
from gearline.onnx_io.host_operators.table import OWN
from gearline.onnx_io.labels import with_numbered_classes
from gearline.onnx_io.order import domain_of, needed_nodes, node_name, reads, walk
from gearline.onnx_io.placement import Engine, Placements, refusal
from gearline.onnx_io.registry import Context
from gearline.onnx_io.schemas import NEWEST_OPSETS
from gearline.onnx_io.source import Source
from gearline.onnx_io.stored import cut_out
from gearline.onnx_io.texts import with_native_counts
from gearline.onnx_io.walker import Walker
from gearline.validation import unknown_in_option

_NOT_A_TENSOR = "it gives the output {!r}, a {}, which machine code cannot hold"


@dataclass(frozen=True)
class ImportOptions:
    shapes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    outputs: Sequence[str] | None = None
    freeze: bool = False
    engines: Sequence[str] = ("native", "host")
    boundary: Boundary = field(default_factory=Boundary)
    strict_concat: bool = False
    rewrites_strings: bool = True  # whether machine code takes over the moving, looking up and counting of strings


@dataclass(frozen=True)
class Imported:
    graph: Graph  # its inputs have their ONNX names
    output_names: tuple[str, ...]
    defaults: dict[str, Array]
    registered: tuple[str, ...] = ()  # the users' operators that a run needs
    images: Mapping[str, Image] = field(default_factory=dict)  # the preprocessing of inputs
    layouts: Mapping[str, tuple[str, str, Shape]] = field(default_factory=dict)  # as `Adapters.layouts` gives them
    plugins: Mapping[str, str] = field(default_factory=dict)  # for those of `registered` that came from one, its name


@dataclass(frozen=True)
class Survey:
    """What an import finds out, even of a model that cannot run."""

    placements: Placements
    values: Mapping[str, Value]  # by their names in the model's own graph
    demand: Demand  # what the deferred nodes wait for


def import_model(source: Source, options: ImportOptions) -> Imported:
    job = _Import(source, options)
    if job.walker.placements.blockers:
        raise refusal(job.walker.placements.blockers)
    graph = job.interpreted() if options.engines[0] == "host" else job.compiled()
    registered = registered_in(graph)
    return Imported(graph, job.outputs, job.defaults, registered, job.images, job.layouts, plugins_of(registered))


def survey(source: Source, options: ImportOptions) -> Survey:
    job = _Import(source, options)
    return Survey(job.walker.placements, job.scope, job.walker.demand)


def _opsets(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> dict[str, int]:
    """As in ONNX Runtime, a model that imports any domain has the newest version of those that it forgot to."""
    opsets = {domain: version for owner in (*model.functions, model) for domain, version in opsets_of(owner).items()}
    forgotten = {domain_of(node) for node in walk(nodes)} - opsets.keys() if opsets else ()
    newest = {"com.microsoft": 1, OWN: 1, **NEWEST_OPSETS}
    return {domain: n for domain, n in newest.items() if domain in forgotten} | opsets


class _Import:
    """Converts all that can be converted before a run."""

    def __init__(self, source: Source, options: ImportOptions) -> None:
        self._source, self._strict_concat, model = source, options.strict_concat, source.model
        self.outputs = tuple(options.outputs or [value.name for value in model.graph.output])
        self._output_types = {value.name: value.type for value in model.graph.output}
        self.scope = initializers(source, model.graph)
        self.defaults: dict[str, Array] = {}
        self._inputs = self._declare_inputs(options)
        options.boundary.outputs.check_names(self.outputs)

        for owner in (model.graph, *model.functions):
            for _ in walk(owner.node):  # refuses deep nesting before anything recurses into it
                pass
        if options.outputs:
            known = {*self.scope, *(name for node in model.graph.node for name in node.output if name)}
            if unknown := [name for name in options.outputs if name not in known]:
                raise unknown_in_option("outputs", unknown[0], known)
        self._nodes = needed_nodes(list(with_numbered_classes(without_functions(model))), self.outputs, self.scope)
        for node in self._nodes:
            if taken := [name for name in node.output if name in self.scope]:
                raise InvalidModel(
                    f"Node {node_name(node)!r} writes {taken[0]!r}, which is an input or initializer.",
                    node=node_name(node),
                    value=taken[0],
                )
        if options.outputs:
            used = {*self.outputs, *(name for node in self._nodes for name in reads(node))}
            self._inputs = [x for x in self._inputs if x.name in used]
            self.defaults = {name: data for name, data in self.defaults.items() if name in used}

        find_operators(self._nodes)
        if options.rewrites_strings and tuple(options.engines) == ("native", "host") and has_strings(self._inputs):
            for rewrite in with_native_counts, with_coded_strings:
                self._nodes = needed_nodes(rewrite(source, self._nodes, self.scope), self.outputs, self.scope)

        self.walker = Walker(source, _opsets(model, self._nodes), "host" in options.engines)
        self.images, self.layouts = self._adapters.images(self._inputs), self._adapters.layouts
        self._inputs, self.defaults = self._adapters.fed(self._inputs, self.defaults)
        self._given = dict(self.scope)
        self._b = self._enter(self.scope)
        self.walker.convert(self._b, self._nodes, self.scope)
        self._hand_over()

    def _declare_inputs(self, options: ImportOptions) -> list[Value]:
        model, types, inputs = self._source.model, InputTypes(options.shapes, options.ranges), dict[str, Value]()
        for declared in model.graph.input:
            if declared.name in inputs:
                raise InvalidModel(f"The model has two inputs named {declared.name!r}.", input=declared.name)
            default = self.scope.get(declared.name)
            if default is not None and (options.freeze or model.ir_version < 4 or default.opaque):
                continue
            x = inputs[declared.name] = self.scope[declared.name] = Value(types.of(declared), declared.name)
            if default is not None and default.data is not None:
                if x.type.dtype != default.dtype:
                    raise InvalidModel(
                        f"Input {x.name!r} is a {x.type}, but its default value is a {default.type}.", input=x.name
                    )
                self.defaults[x.name] = default.data
        self._adapters = Adapters(options.boundary, inputs, self.defaults, types)
        types.check_options()
        return list(inputs.values())

    def _enter(self, scope: dict[str, Value]) -> Context:
        """Starts a graph from what a run feeds, and puts the inputs that are made from that into `scope`."""
        b = Context(Graph(list(self._inputs)))
        b.strict_concat = self._strict_concat
        convolutional = bool(self.images) and any(
            "Conv" in node.op_type or "Pool" in node.op_type for node in walk(self._nodes)
        )
        scope.update(self._adapters.enter(b, convolutional=convolutional))
        return b

    def _leave(self, b: Context, results: Mapping[str, Value]) -> Graph:
        b.graph.outputs = [self._adapters.leave(b, name, results[name]) for name in self.outputs]
        return b.graph

    def _hand_over(self) -> None:
        """Outputs that exist only at import, such as a known sequence or constant strings, are made on the host."""
        walker, b = self.walker, self._b
        engine: Engine | None = "host" if walker.host_allowed else None
        writers = {name: node for node in self._nodes for name in node.output}
        for name in self.outputs:
            x, writer = self.scope.get(name), writers.get(name) or onnx.helper.make_node("Constant", [], [name])
            if x is None:  # deferred, so its declaration is all there is to go by
                if (declared := self._declared(name)).WhichOneof("value") not in (None, "tensor_type"):
                    reason = _NOT_A_TENSOR.format(name, type_text(declared))
                    walker.placements.record(writer, engine, reason, deferred=True)
                continue
            if not (isinstance(x, Container) or (x.opaque and x.data is not None)):
                continue
            walker.placements.record(writer, engine, _NOT_A_TENSOR.format(name, x.type))
            b.origin = (node_name(writer),)
            stored = cut_out(self._source, walker.opsets, [], [name], self.scope)
            (self.scope[name],) = call_host(b, "reference", stored, [OnnxTypes().of(x)])

    def compiled(self) -> Graph:
        """The graph so far, and then one node that compiles and runs all deferred nodes."""
        b, walker = self._b, self.walker
        results = dict(self.scope)
        if names := [name for name in dict.fromkeys(self.outputs) if name not in results]:
            stored = cut_out(self._source, walker.opsets, walker.deferred, names, self.scope, walker.demand.shapes)
            constants = [name for name, x in stored.inputs.items() if x in walker.demand.values]
            b.origin = tuple(dict.fromkeys(map(node_name, walker.deferred)))
            values = call_host(b, "specialise", stored, [self._declared(name) for name in names], constants)
            results.update(zip(names, values, strict=True))
        return self._leave(b, results)

    def interpreted(self) -> Graph:
        """A graph of one node, which runs the whole model by the NumPy meaning of the core operators."""
        b, names, types = self._enter(self._given), list(dict.fromkeys(self.outputs)), OnnxTypes()
        b.origin = tuple(dict.fromkeys(map(node_name, self._nodes))) or ("the model",)
        stored = cut_out(self._source, self.walker.opsets, self._nodes, names, self._given)
        known = [types.of(self.scope[name]) if name in self.scope else self._declared(name) for name in names]
        results = dict(zip(names, call_host(b, "interpret", stored, known), strict=True))
        return self._leave(b, results)

    def _declared(self, name: str) -> onnx.TypeProto:
        """The kind of a deferred output, for users to read. No machine code relies on it."""
        return without_shapes(self._output_types.get(name, onnx.TypeProto()))
