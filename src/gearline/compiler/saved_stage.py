"""The file of a compile that was stopped after a stage: a header, a description in JSON, and the arrays.

It holds the compiler's own records, which change from release to release. So only the one that wrote it reads it.
"""

from __future__ import annotations

import dataclasses
import json
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx

import gearline
from gearline.compiler import records
from gearline.compiler.model_cache import package_digest
from gearline.compiler.options import Options
from gearline.errors import Error, InvalidFile, InvalidOption, Unsupported, during
from gearline.onnx_io.source import STAGE_MAGIC
from gearline.passes.choices import Choices
from gearline.program.abi import ALIGNMENT
from gearline.system import memory
from gearline.system.reading import PathOrBuffer, opened
from gearline.system.writing import saving

# The magic, the release, the hash of its source code, the description's size, and the checksum of all that follows.
_HEADER = struct.Struct("<8s 32s 32s Q I")

# The options that a compile may still set when it goes on: after any stage, and if no pass has run yet.
_OPEN = ("seed", "streams", "weight_pool")
_OPEN_AFTER_IMPORT = (*_OPEN, "target", "precision", "weights", "keep_precision", "disable", "choices")


def save(path: str | os.PathLike[str], after: str, model: onnx.ModelProto, options: Options, fields: object) -> None:
    """Writes the records in `fields`, with the options and the outline of the model that they come from."""
    options = dataclasses.replace(options, choices=Choices(options.choices.picks))
    if after != "import":  # the passes have relied on this processor, whatever "host" means where the compile goes on
        options = dataclasses.replace(options, target=options.processor)
    writer = records.Writer()
    document = writer.document((options, _outline(model).SerializeToString(), fields)) | {"after": after}
    text = json.dumps(document, separators=(",", ":")).encode()
    text += b" " * (-(_HEADER.size + len(text)) % ALIGNMENT)

    def body() -> Iterator[bytes | memoryview]:
        yield text
        for array in writer.arrays:
            yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            yield bytes(-array.nbytes % ALIGNMENT)

    checksum = 0
    for part in body():
        checksum = zlib.crc32(part, checksum)
    with saving(path) as file:
        file.write(_HEADER.pack(STAGE_MAGIC, *_release(), len(text), checksum))
        file.writelines(body())


class SavedStage:
    """A file that has been read and verified. `after` names its stage."""

    @during("load")
    def __init__(self, source: PathOrBuffer) -> None:
        file = opened(source)
        self._subject = file.subject
        file.read_into(contents := memory.allocate(file.size), 0)
        if len(contents) < _HEADER.size:
            raise self._refusal("is truncated")
        _, version, digest, size, checksum = _HEADER.unpack_from(contents)
        if ((version := version.rstrip(b"\0")), digest) != _release():
            theirs, ours = version.decode(errors="replace"), gearline.__version__
            other = f"Gearline {theirs}, and this is {ours}" if theirs != ours else f"another build of Gearline {ours}"
            raise self._refusal(f"was saved by {other}", expected=ours, given=theirs)
        if zlib.crc32(body := contents[_HEADER.size :]) != checksum:
            raise self._refusal("is damaged or truncated: its checksum is wrong")
        with self.well_formed():
            self._document, self._block = json.loads(bytes(body[:size])), body[size:].toreadonly()
            self.after = str(self._document["after"])
        self._options: Options = self._read()[0]

    def options(self, given: Options) -> Options:
        """The options that it was saved with, and those of `given` that are not at their defaults."""
        usual, changes = Options(), {}
        for field in dataclasses.fields(Options):
            value = getattr(given, field.name)
            if _comparable(value) != _comparable(getattr(usual, field.name)):
                changes[field.name] = value
        for name in changes:
            if name not in (_OPEN_AFTER_IMPORT if self.after == "import" else _OPEN):
                raise self.too_late("tune" if name == "choices" else name)
        with self.well_formed():
            saved = dataclasses.replace(self._options)  # which validates them
        return dataclasses.replace(saved, **changes)

    def too_late(self, option: str) -> InvalidOption:
        message = (
            f"{self._subject} was saved after {self.after}, which has settled {option}. Give that when you save it."
        )
        return InvalidOption(message, option=option)

    def contents(self) -> tuple[bytes, Mapping[str, Any]]:
        """The model's outline, and new copies of the records, which passes may change."""
        _, model, fields = self._read()
        return model, fields

    @contextmanager
    def well_formed(self) -> Iterator[None]:
        """Blames the file for what goes wrong in a block that interprets it."""
        with during("load"):
            try:
                yield
            except (MemoryError, Unsupported):  # the second for a missing plug-in
                raise
            except Exception as error:
                raise self._refusal(f"is not well formed ({error!r})") from None

    def _read(self) -> tuple[Options, bytes, Mapping[str, Any]]:
        with self.well_formed():
            options, model, fields = records.Reader(self._document, self._block).root
            return options, model, fields

    def _refusal(self, problem: str, **parameters: Any) -> Error:
        return InvalidFile(f"{self._subject} {problem}. Save the stage again.", path=self._subject, **parameters)


def _release() -> tuple[bytes, bytes]:
    return gearline.__version__.encode()[:32], bytes.fromhex(package_digest())


def _comparable(value: object) -> object:
    """Makes the spellings of one option equal."""
    if isinstance(value, list | tuple):
        return tuple(value) or None
    return None if value == {} else value


def _outline(model: onnx.ModelProto) -> onnx.ModelProto:
    """What later stages read of a model: its descriptions, inputs, outputs and nodes, without their weights."""
    heavy = "graph", "functions", "training_info"
    outline = onnx.ModelProto(**{field.name: x for field, x in model.ListFields() if field.name not in heavy})
    outline.graph.CopyFrom(_graph_outline(model.graph))
    return outline


def _graph_outline(graph: onnx.GraphProto) -> onnx.GraphProto:
    bare = onnx.GraphProto(name=graph.name, doc_string=graph.doc_string, input=graph.input, output=graph.output)
    bare.initializer.extend(onnx.TensorProto(name=tensor.name) for tensor in graph.initializer)
    for node in graph.node:
        copy = bare.node.add(**{field.name: x for field, x in node.ListFields() if field.name != "attribute"})
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                copy.attribute.add(name=attribute.name, type=attribute.type, g=_graph_outline(attribute.g))
    return bare
