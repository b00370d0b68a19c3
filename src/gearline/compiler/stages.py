"""The compiler's stages, in order."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import onnx

from gearline.compiler import saved_stage
from gearline.compiler.gears import Declared, GearedEmitter, for_all_gears, gear_graphs, optimised_in_turn
from gearline.compiler.options import Options
from gearline.compiler.padding import declare_padding
from gearline.compiler.precision import named_nodes
from gearline.compiler.progress import report
from gearline.compiler.saved_stage import SavedStage
from gearline.compiler.steps import declare_step
from gearline.compiler.variables import declare_variables, next_values, with_next_values
from gearline.errors import InvalidOption, Stage, during
from gearline.graph.checks import verify
from gearline.graph.core import Graph
from gearline.images import to_records
from gearline.onnx_io.boundary import declared_shape
from gearline.onnx_io.custom import require_registered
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
from gearline.program.steps import METADATA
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
    passes_done: int = 0  # of the backend's


@contextmanager
def _stage(name: Stage) -> Iterator[None]:
    with during(name), budget.reported("The compile"):
        yield


def build(given: Given | SavedStage, options: Options, backend: Backend | None = None) -> Program:
    """Compiles a model, by default with the backend that the options name."""
    backend = backend or options.backend
    unit = _begun(given, options)
    with _stage("generate"), backend.working_ahead():
        return generate(_optimised(unit, backend), backend)


def stop_points(backend: Backend) -> dict[str, int]:
    """The stages after which a compile can stop, with how many passes have then run. A pass counts at its last run."""
    names = [step.__name__ for step in backend.passes]
    return {"import": 0, **{name: number for number, name in enumerate(names, 1)}, "optimise": len(names)}


def build_until(after: str, given: Given | SavedStage, options: Options, path: str | os.PathLike[str]) -> None:
    """Compiles a model up to one of `stop_points`, and saves that for `build` to go on from."""
    unit, stop = _begun(given, options), stop_points(options.backend)[after]
    if stop < unit.passes_done:
        raise InvalidOption(f"The stage was saved later than {after}, so it cannot stop there.", option="after")
    unit = _optimised(unit, options.backend, stop)
    unit = replace(unit, gear_graphs=unit.gear_graphs and list(unit.gear_graphs))
    fields = {name: value for name, value in vars(unit).items() if name not in ("source", "options", "settings")}
    with _stage("save"):
        saved_stage.save(path, after, unit.source.model, options, fields)
    report("done")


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
    report("pack weights")  # while the backend is still at work on the kernels
    defaults = {name: Default(data.shape, emitter.weights.add(data)) for name, data in imported.defaults.items()}
    weights = emitter.weights.blob(unit.source.drop_pages)
    report("generate code")
    image = emitter.link(functools.partial(report, "generate code"))
    program = _program(unit, emitter, image, defaults, weights)
    report("done")
    return program


def _begun(given: Given | SavedStage, options: Options) -> Unit:
    """Takes up a saved stage. Or imports a model, and notes what only its unoptimised graph shows."""
    if isinstance(given, SavedStage):
        return _resumed(given, options)
    unit = read(given, options)
    return replace(unit, independent_rows=not unit.state.variables and has_independent_rows(unit.imported.graph))


@_stage("import")
def _resumed(stage: SavedStage, options: Options) -> Unit:
    report("read")
    outline, fields = stage.contents()
    with stage.well_formed():
        source = read_model(outline)
    settings = _settings(source.model, options)
    with stage.well_formed():
        unit = Unit(source, options, settings, **fields)
        for graph in unit.imported.graph, *(unit.gear_graphs or ()):
            verify(graph, stage.after)
    with during("load"):
        require_registered(unit.imported.registered, unit.imported.plugins)
    return unit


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
    for cache_type in (entry.value for entry in source.model.metadata_props if entry.key == METADATA):
        imported = declare_step(imported, cache_type, settings)
    if options.padding is not None:
        declare_padding(imported.graph, options.padding)
    assign_lanes(imported.graph, settings.marks)
    return declare_variables(imported, pairs, options.outputs or (), settings)


def _optimised(unit: Unit, backend: Backend, stop: int | None = None) -> Unit:
    """Runs the passes that have not run yet, up to `stop`."""
    options, settings, imported, probe = unit.options, unit.settings, unit.imported, unit.settings.precision.probe
    passes = backend.passes[unit.passes_done : stop]

    @_stage("optimise")
    def run_passes(graph: Graph, settings: Settings) -> None:
        if passes:
            optimise(graph, settings, passes, report)

    graphs, unit = unit.gear_graphs, replace(unit, gear_graphs=None, passes_done=unit.passes_done + len(passes))
    if options.checked_gears.bindings and not probe:  # what calibration measures holds for all gears
        agreeing = replace(settings, choices=replace(settings.choices, packings={}))
        declare = functools.partial(_declared, unit.source, options, settings)
        graphs = graphs or gear_graphs(options.checked_gears, options.for_import, (imported, unit.state), declare)
        return replace(unit, gear_graphs=optimised_in_turn(graphs, functools.partial(run_passes, settings=agreeing)))
    if probe:
        probe.graph = imported.graph
    run_passes(imported.graph, settings)
    if probe and probe.kind == "inputs":
        return replace(unit, imported=replace(imported, output_names=(*imported.output_names, *probe.layers)))
    return unit


def _program(unit: Unit, emitter: Emitter, image: Image, defaults: dict[str, Default], weights: memoryview) -> Program:
    source, options, settings, imported = unit.source, unit.options, unit.settings, unit.imported
    target, model, boundary = options.processor, source.model, options.for_import.boundary
    return Program(
        target=target.name,
        architecture=target.architecture,
        system=target.system,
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
            tuning=dict(options.choices.picks) or None,
        ),
        gears=emitter.gears if isinstance(emitter, GearedEmitter) else options.checked_gears,
        input_layouts={name: outer for name, (outer, _) in boundary.inputs.layouts.items()},
        output_layouts={name: outer for name, (outer, _) in boundary.outputs.layouts.items()},
        preprocess=to_records(imported.images),
        registered=imported.registered,
        plugins=dict(imported.plugins),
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
        weights=weights,
        origin=Origin(secret=encryption.secret.get()),
    )
