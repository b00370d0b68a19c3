"""The compiler's stages, in order."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import onnx

from gearline.compiler.gears import Declared, GearedEmitter, for_all_gears, gear_graphs
from gearline.compiler.options import Options
from gearline.compiler.padding import declare_padding
from gearline.compiler.precision import named_nodes
from gearline.compiler.progress import report
from gearline.compiler.variables import declare_variables, next_values, with_next_values
from gearline.errors import Stage, during
from gearline.graph.core import Graph
from gearline.images import to_records
from gearline.onnx_io.boundary import declared_shape
from gearline.onnx_io.custom import plugins_of
from gearline.onnx_io.importer import Imported, ImportOptions, import_model
from gearline.onnx_io.lanes import assign_lanes
from gearline.onnx_io.marks import read_marks
from gearline.onnx_io.order import node_name, walk
from gearline.onnx_io.source import Source, read_model
from gearline.passes.independent_rows import has_independent_rows
from gearline.passes.pipeline import optimise
from gearline.passes.rewrite import Settings
from gearline.plan.backend import Backend
from gearline.plan.debug_info import layers_of
from gearline.plan.emitter import Emitter
from gearline.plan.overlap import Overlap
from gearline.program.debug_info import Layer
from gearline.program.record import CompiledWith, Default, Image, Origin, Program
from gearline.program.variables import StatePlan
from gearline.system import budget, encryption

Given = str | os.PathLike[str] | bytes | onnx.ModelProto | Source


@dataclass(frozen=True)
class Unit:
    """A model on its way through the compiler."""

    source: Source
    options: Options
    settings: Settings
    imported: Imported  # with gears, its graph only gives the inputs and outputs
    state: StatePlan
    layers: Sequence[Layer]
    gear_graphs: Iterable[Graph] | None = None
    independent_rows: bool = False


@contextmanager
def _stage(name: Stage) -> Iterator[None]:
    with during(name), budget.reported("The compile"):
        yield


def build(given: Given, options: Options, backend: Backend | None = None) -> Program:
    """Compiles a model, by default with the backend that the options name."""
    backend = backend or options.backend
    unit = read(given, options)
    independent = not unit.state.variables and has_independent_rows(unit.imported.graph)
    return generate(_optimised(replace(unit, independent_rows=independent), backend), backend)


@_stage("import")
def read(given: Given, options: Options) -> Unit:
    """Imports a model. No pass has run on its graph."""
    report("read")
    source = given if isinstance(given, Source) else read_model(given)
    report("import")
    settings = _settings(source.model, options)
    imported, state = _declared(source, options, settings, for_all_gears(options.for_import, options.checked_gears))
    layers = layers_of(imported.graph, ((node_name(node), node.op_type) for node in walk(source.model.graph.node)))
    return Unit(source, options, settings, imported, state, layers)


@_stage("generate")
def generate(unit: Unit, backend: Backend) -> Program:
    """Makes the plan and the machine code of a graph on which the backend's passes have run."""
    report("plan")
    options, imported = unit.options, unit.imported
    overlap = Overlap(unit.settings.marks, options.streams, options.weight_pool)
    arguments = imported.graph, imported.output_names, backend, options.disable, overlap
    gears = options.checked_gears
    emitter = GearedEmitter(gears, unit.gear_graphs, *arguments) if unit.gear_graphs else Emitter(*arguments)
    report("generate code")
    image = emitter.link(functools.partial(report, "generate code"))
    report("pack weights")
    program = _program(unit, emitter, image)
    report("done")
    return program


def _settings(model: onnx.ModelProto, options: Options) -> Settings:
    kept = options.measured.kept | named_nodes("keep_precision", model, options.keep_precision)
    marks = read_marks(model, options.marks, streams=options.streams != 1)
    lowering = replace(options.lowering, kept=kept)
    return Settings(options.processor, frozenset(options.disable), options.choices, lowering, marks, options.padding)


@_stage("import")
def _declared(source: Source, options: Options, settings: Settings, wanted: ImportOptions) -> Declared:
    """Imports a model and declares its variables. That precedes the passes, which could transpose a cache."""
    pairs = next_values(source.model, options.state or {})
    imported = import_model(source, with_next_values(wanted, source.model, pairs))
    if options.padding is not None:
        declare_padding(imported.graph, options.padding)
    assign_lanes(imported.graph, settings.marks)
    return declare_variables(imported, pairs, options.outputs or (), settings)


@_stage("optimise")
def _optimised(unit: Unit, backend: Backend) -> Unit:
    options, settings, imported, probe = unit.options, unit.settings, unit.imported, unit.settings.precision.probe
    if options.checked_gears.bindings and not probe:  # what calibration measures holds for all gears
        agreeing = replace(settings, choices=replace(settings.choices, packings={}))
        declare = functools.partial(_declared, unit.source, options, settings)
        each = functools.partial(_stage("optimise")(optimise), settings=agreeing, passes=backend.passes, report=report)
        graphs = gear_graphs(options.checked_gears, options.for_import, (imported, unit.state), declare, each)
        return replace(unit, gear_graphs=graphs)
    if probe:
        probe.graph = imported.graph
    optimise(imported.graph, settings, backend.passes, report)
    if probe and probe.kind == "inputs":
        return replace(unit, imported=replace(imported, output_names=(*imported.output_names, *probe.layers)))
    return unit


def _program(unit: Unit, emitter: Emitter, image: Image) -> Program:
    source, options, settings, imported = unit.source, unit.options, unit.settings, unit.imported
    target, model, boundary = options.processor, source.model, options.for_import.boundary
    defaults = {name: Default(data.shape, emitter.weights.add(data)) for name, data in imported.defaults.items()}
    return Program(
        target=target.name,
        architecture=target.architecture,
        features=tuple(sorted(target.features)),
        inputs=emitter.inputs,
        outputs=emitter.outputs,
        ranges={symbol.name: (int(symbol.low), int(symbol.high)) for symbol in emitter.input_symbols},
        defaults=defaults,
        metadata={entry.key: entry.value for entry in model.metadata_props},
        about={
            "producer_name": model.producer_name,
            "graph_name": model.graph.name,
            "domain": model.domain,
            "description": model.doc_string,
            "graph_description": model.graph.doc_string,
            "version": str(model.model_version),
        },
        declared_shapes={
            value.name: tuple(shape)
            for value in (*model.graph.output, *model.graph.input)
            if (shape := declared_shape(value.type))
        },
        options=CompiledWith(
            engines=tuple(options.engines),
            disable=tuple(options.disable),
            precision=options.precision,
            weights=options.weights,
            kept=tuple(sorted(settings.precision.kept)),
            calibrated=options.calibrated,
            padding=options.padding,
        ),
        gears=emitter.gears if isinstance(emitter, GearedEmitter) else options.checked_gears,
        input_layouts={name: outer for name, (outer, _) in boundary.inputs.layouts.items()},
        output_layouts={name: outer for name, (outer, _) in boundary.outputs.layouts.items()},
        preprocess=to_records(imported.images),
        registered=imported.registered,
        plugins=plugins_of(imported.registered),
        state=unit.state,
        seed=None if options.seed is None else int(options.seed),
        regions=tuple(emitter.asm.regions),
        results=tuple(emitter.results),
        host_calls=tuple(emitter.host_calls),
        faults=tuple(emitter.asm.faults),
        tasks=emitter.tasks,
        stages=emitter.stages,
        pooled_bytes=emitter.pooled_bytes,
        independent_rows=unit.independent_rows,
        image=image,
        context=emitter.asm.context.tobytes(),
        plan=emitter.asm.steps.tobytes(),
        contents=emitter.debug_info.packed(unit.layers, emitter.input_symbols),
        attachments=tuple(emitter.attachments),
        weights=emitter.weights.blob(source.drop_pages),
        origin=Origin(secret=encryption.secret.get()),
    )
