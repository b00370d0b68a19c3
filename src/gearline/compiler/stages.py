"""The compiler's stages, in order."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx

from gearline.codegen.cache import cached_objects
from gearline.codegen.link import link
from gearline.compiler.gears import Declared, for_all_gears, gearing
from gearline.compiler.options import Options
from gearline.compiler.precision import named_nodes
from gearline.compiler.progress import report
from gearline.compiler.variables import declare_variables, next_values, with_next_values
from gearline.engines.contents import layers_of
from gearline.engines.gears import Gearing
from gearline.engines.native import Emitter
from gearline.engines.overlap import Overlap
from gearline.images import to_records
from gearline.onnx_io.importer import Imported, ImportOptions, import_model
from gearline.onnx_io.marks import read_marks
from gearline.onnx_io.order import node_name, walk
from gearline.onnx_io.source import Source, read_model
from gearline.passes.pipeline import Settings, optimise
from gearline.program import budget
from gearline.program.contents import Layer
from gearline.program.record import CompiledWith, Default, Image, Program
from gearline.program.variables import StatePlan

Given = str | os.PathLike[str] | bytes | onnx.ModelProto | Source
Passes = Callable[[Imported, Settings], Imported]


@dataclass(frozen=True)
class _Optimised:
    """A model that is ready to be planned."""

    imported: Imported  # with gears, its graph only gives the inputs and outputs
    state: StatePlan
    layers: Sequence[Layer]
    gearing: Gearing | None = None


def build(source: Given, options: Options, passes: Passes | None = None) -> Program:
    """`passes` takes the place of the pipeline, for a caller that makes another graph of the imported one."""
    with budget.reported("The compile"):
        return _build(source, options, passes)


def _build(given: Given, options: Options, passes: Passes | None) -> Program:
    target = options.processor
    report("read")
    source = given if isinstance(given, Source) else read_model(given)
    report("import")
    settings = _settings(source.model, options)
    model = _optimised(source, options, settings, passes or _pipeline)
    report("plan")
    graph, names = model.imported.graph, model.imported.output_names
    overlap = Overlap(settings.marks, options.streams, options.weight_pool)
    emitter = Emitter(graph, names, target, options.disable, overlap, model.gearing)
    report("generate code")
    image = link(cached_objects(emitter.modules(), target, functools.partial(report, "generate code")), target)
    report("pack weights")
    program = _program(source, options, settings, model, emitter, image)
    report("done")
    return program


def _settings(model: onnx.ModelProto, options: Options) -> Settings:
    kept = options.measured.kept | named_nodes("keep_precision", model, options.keep_precision)
    marks = read_marks(model, options.marks, streams=options.streams != 1)
    lowering = replace(options.lowering, kept=kept)
    return Settings(options.processor, frozenset(options.disable), options.choices, lowering, marks=marks)


def _pipeline(imported: Imported, settings: Settings) -> Imported:
    probe = settings.precision.probe
    if probe:
        probe.graph = imported.graph
    optimise(imported.graph, settings, report)
    if probe and probe.kind == "ranges":
        return replace(imported, output_names=(*imported.output_names, *probe.layers))
    return imported


def _optimised(source: Source, options: Options, settings: Settings, passes: Passes) -> _Optimised:
    pairs, gears = next_values(source.model, options.state or {}), options.checked_gears

    def declare(wanted: ImportOptions) -> Declared:
        imported = import_model(source, with_next_values(wanted, source.model, pairs))
        # Before the passes, which could move a cache's concatenation into another layout.
        return declare_variables(imported, pairs, options.outputs or (), settings)

    imported, state = declare(for_all_gears(options.for_import, gears))
    layers = layers_of(imported.graph, ((node_name(node), node.op_type) for node in walk(source.model.graph.node)))
    if not gears.bindings or options.measured.probe:  # what calibration measures holds for all gears
        return _Optimised(passes(imported, settings), state, layers)
    agreeing = replace(settings, choices=replace(settings.choices, packings={}))
    geared = gearing(gears, options.for_import, (imported, state), declare, lambda g: optimise(g, agreeing, report))
    return _Optimised(imported, state, layers, geared)


def _program(
    source: Source, options: Options, settings: Settings, optimised: _Optimised, emitter: Emitter, image: Image
) -> Program:
    target, model, imported = options.processor, source.model, optimised.imported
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
        dim_names={
            value.name: tuple(axis.dim_param for axis in value.type.tensor_type.shape.dim)
            for value in (*model.graph.output, *model.graph.input)
            if any(axis.dim_param for axis in value.type.tensor_type.shape.dim)
        },
        options=CompiledWith(
            engines=tuple(options.engines),
            disable=tuple(options.disable),
            precision=options.precision,
            weights=options.weights,
            kept=tuple(sorted(settings.precision.kept)),
            calibrated=options.calibrated,
        ),
        gears=options.checked_gears,
        preprocess=to_records(imported.images),
        registered=imported.registered,
        state=optimised.state,
        seed=None if options.seed is None else int(options.seed),
        regions=tuple(emitter.asm.regions),
        results=tuple(emitter.results),
        host_calls=tuple(emitter.host_calls),
        faults=tuple(emitter.asm.faults),
        tasks=emitter.tasks,
        stages=emitter.stages,
        pooled_bytes=emitter.pooled_bytes,
        image=image,
        context=emitter.asm.context.tobytes(),
        plan=emitter.plan(image),
        contents=emitter.recorder.packed(optimised.layers, emitter.input_symbols),
        attachments=tuple(emitter.attachments),
        weights=emitter.weights.blob(source.drop_pages),
    )
