"""The compiler's stages, in order."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import replace

import onnx

from gearline.codegen.cache import cached_objects
from gearline.codegen.link import link
from gearline.compiler.gears import Declared, for_all_gears, gearing
from gearline.compiler.options import Options
from gearline.compiler.precision import named_nodes
from gearline.compiler.progress import report
from gearline.compiler.variables import declare_variables, next_values, with_next_values
from gearline.engines.contents import layers_of
from gearline.engines.native import Emitter
from gearline.engines.overlap import Overlap
from gearline.errors import OutOfMemory
from gearline.images import to_records
from gearline.onnx_io.importer import Imported, ImportOptions, import_model
from gearline.onnx_io.marks import read_marks
from gearline.onnx_io.order import node_name, walk
from gearline.onnx_io.source import Source, read_model
from gearline.passes.pipeline import Settings, optimise
from gearline.program.record import Default, Program

Given = str | os.PathLike[str] | bytes | onnx.ModelProto | Source
Passes = Callable[[Imported, Settings], Imported]


def build(source: Given, options: Options, passes: Passes | None = None) -> Program:
    """`passes` takes the place of the pipeline, for a caller that makes another graph of the imported one."""
    try:
        return _build(source, options, passes)
    except MemoryError as error:
        raise OutOfMemory(f"The compile needs more memory than there is. {error}") from None


def _build(given: Given, options: Options, passes: Passes | None) -> Program:
    target = options.processor
    report("read")
    source = given if isinstance(given, Source) else read_model(given)
    report("import")
    kept = options.measured.kept | named_nodes("keep_precision", source.model, options.keep_precision)
    settings = Settings(target, frozenset(options.disable), options.choices, replace(options.lowering, kept=kept))
    marks = read_marks(source.model, options.marks, streams=options.streams != 1)
    settings = replace(settings, marks=marks)
    pairs = next_values(source.model, options.state or {})

    def declare(wanted: ImportOptions) -> Declared:
        imported = import_model(source, with_next_values(wanted, source.model, pairs))
        # Before the passes, which could move a cache's concatenation into another layout.
        return declare_variables(imported, pairs, options.outputs or (), settings)

    gears, geared = options.checked_gears, None
    imported, state = declare(for_all_gears(options.for_import, gears))
    layers = layers_of(imported.graph, ((node_name(node), node.op_type) for node in walk(source.model.graph.node)))
    if probe := options.measured.probe:
        probe.graph = imported.graph
    if gears.bindings and not probe:  # what calibration measures holds for all gears
        agreeing = replace(settings, choices=replace(settings.choices, packings={}))
        geared = gearing(gears, options.for_import, (imported, state), declare, lambda g: optimise(g, agreeing, report))
    elif passes:
        imported = passes(imported, settings)
    else:
        optimise(imported.graph, settings, report)
    if probe and probe.kind == "ranges":
        imported = replace(imported, output_names=(*imported.output_names, *probe.layers))
    report("plan")
    overlap = Overlap(marks, options.streams, options.weight_pool)
    emitter = Emitter(imported.graph, imported.output_names, target, options.disable, overlap, geared)
    defaults = {name: Default(data.shape, emitter.weights.add(data)) for name, data in imported.defaults.items()}
    report("generate code")
    image = link(cached_objects(emitter.modules(), target, functools.partial(report, "generate code")), target)
    report("pack weights")
    model = source.model
    program = Program(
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
        options={
            "engines": tuple(options.engines),
            "disable": tuple(options.disable),
            "registered": imported.registered,
            "precision": (options.precision, *filter(None, [options.weights])),
            "gears": gears.record(),
            "kept": tuple(sorted(kept)),
            "preprocess": to_records(imported.images),
        },
        state=state,
        seed=None if options.seed is None else int(options.seed),
        regions=tuple(emitter.asm.regions),
        results=tuple(emitter.results),
        host_calls=tuple(emitter.host_calls),
        faults=tuple(emitter.asm.faults),
        tasks=emitter.tasks,
        stages=emitter.stages,
        image=image,
        context=emitter.asm.context.tobytes(),
        plan=emitter.plan(image),
        contents=emitter.recorder.packed(layers, emitter.input_symbols),
        attachments=tuple(emitter.attachments),
        weights=emitter.weights.blob(source.drop_pages),
    )
    report("done")
    return program
