"""The option `keep_source`: a file carries its ONNX model and options, and is compiled again where it does not fit.

The model lies after the weights, so a processor that the code does fit never reads it.
"""

from __future__ import annotations

import dataclasses
import io
import json
import warnings
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gearline.errors import InvalidFile, InvalidOption, Unsupported
from gearline.images import AippFile, from_records, to_records
from gearline.program import file
from gearline.program.record import KeptSource, Origin, Program
from gearline.system.encryption import keeping_secret

if TYPE_CHECKING:
    from gearline.compiler.model_cache import Given
    from gearline.compiler.options import Options

# The first two belong to the processor that the file was compiled for. The others are stored in their own way.
_APART = ("target", "choices", "measured", "preprocess")


def serialised(source: Given) -> bytes:
    """The model with all its external data in it."""
    import onnx
    from google.protobuf.message import EncodeError

    from gearline.onnx_io.source import read_model
    from gearline.onnx_io.stored import embed_data

    parsed, model = read_model(source), onnx.ModelProto()
    model.CopyFrom(parsed.model)
    embed_data(parsed, model)
    try:
        return bytes(model.SerializeToString(deterministic=True))
    except (EncodeError, ValueError):
        raise Unsupported("keep_source cannot store a model of over 2 GB. Compile one file for each target.") from None


def with_source(program: Program, model: bytes, options: Options) -> Program:
    """Weights that calibration has rounded follow the model, since no other processor has the samples."""
    recipe, kept = _recipe(options), model
    if coded := options.measured.coded:
        parts = {f"{key}.{name}": x for key, w in coded.items() for name, x in w._asdict().items() if x is not None}
        np.savez(archive := io.BytesIO(), **parts)
        recipe, kept = recipe | {"model_bytes": len(model)}, model + archive.getvalue()
    source = KeptSource(program.weights.nbytes, zlib.crc32(kept), recipe)
    origin = Origin(None, len(kept), lambda: kept, program.origin.secret)
    return dataclasses.replace(program, source=source, origin=origin)


def recompiled(program: Program, source: KeptSource, misfit: InvalidFile) -> Program:
    """Compiles a file's kept source for this processor. `misfit` says why the file's own code will not do."""
    from gearline.compiler.model_cache import cached_program
    from gearline.system.disk_cache import model_cache

    kept, folder = file.kept_source(program), model_cache().folder
    model = kept[: source.recipe.get("model_bytes")]

    def build() -> Program:
        from gearline.compiler import stages

        options, reason = _options(source.recipe, kept[len(model) :]), str(misfit).partition(". ")[0]
        notice = f"{reason}. Compiling its source for this processor; the result is kept in {folder}."
        warnings.warn(notice, RuntimeWarning, stacklevel=6)
        return stages.build(model, options)

    with keeping_secret(program.origin.secret):
        return cached_program(folder, model, {"target": "host", "recipe": source.recipe, "crc": source.crc32}, build)


def _recipe(options: Options) -> dict[str, Any]:
    plain = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    images = options.for_import.boundary.preprocess
    recipe = {
        "options": {name: value for name, value in plain.items() if name not in _APART},
        "aipp": vars(images) if isinstance(images, AippFile) else None,
        "images": {} if isinstance(images, AippFile) else to_records(images),
        "kept": sorted(options.measured.kept),
        "ranges": [[layer.nodes, layer.weights, *span] for layer, span in options.measured.ranges.items()],
    }
    return dict(json.loads(json.dumps(recipe, default=_for_json)))


def _for_json(value: Any) -> object:
    """Converts what JSON cannot take: in checked options, only other spellings of dicts, types, numbers and lists."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else list(value)


def _options(recipe: Mapping[str, Any], archive: bytes) -> Options:
    """Rebuilds the stored options. One that this release lacks is refused, since it could change the results."""
    from gearline.compiler.options import Options, still_known
    from gearline.passes.precision import Layer, Precision
    from gearline.passes.rounding import Coded

    try:
        preprocess = AippFile(**recipe["aipp"]) if recipe["aipp"] else from_records(recipe["images"])
        ranges = {Layer(tuple(nodes), tuple(shape)): (low, high) for nodes, shape, low, high in recipe["ranges"]}
        plain = recipe["options"] | {"disable": still_known(recipe["options"]["disable"])}
        parts = dict(np.load(io.BytesIO(archive))) if archive else {}
        keys = [name.removesuffix(".codes") for name in parts if name.endswith(".codes")]
        coded = {key: Coded(*(parts.get(f"{key}.{name}") for name in Coded._fields)) for key in keys}  # type: ignore[arg-type]
        measured = Precision(kept=frozenset(recipe["kept"]), ranges=ranges, coded=coded)
        return Options(**plain, preprocess=preprocess, measured=measured)
    except (AttributeError, InvalidOption, KeyError, TypeError, ValueError) as error:
        raise InvalidFile(f"The file's source has options that this release cannot follow: {error}") from None
