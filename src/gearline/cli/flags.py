"""Options that several commands share."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
import os
import re
import typing
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from gearline.errors import InvalidOption

if TYPE_CHECKING:
    from gearline.images import Image

T = TypeVar("T")

Repeated = list[str] | None
AnyModel = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX file, hf://owner/repo/path.onnx, or a .gear file.")
]
ONNX_MODEL = "An ONNX file, or hf://owner/repo/path.onnx."
OnnxModel = Annotated[str, typer.Argument(metavar="MODEL", help=ONNX_MODEL)]
Json = Annotated[bool, typer.Option("--json", help="Report in JSON.")]
Threads = Annotated[int | None, typer.Option(min=1, help="The most threads for a run. By default, one for each core.")]


def option(panel: str, name: str, metavar: str | None, text: str, *other_names: str) -> Any:
    """An option that `--help` shows under the heading `panel`."""
    return typer.Option(name, *other_names, metavar=metavar, help=text, rich_help_panel=panel)


_opening = functools.partial(option, "Plug-ins and keys")
_compiling, _lowering, _boundary, _feeding = (
    functools.partial(option, panel) for panel in ("Compiling ONNX", "Precision", "Images, types and layouts", "Inputs")
)


@dataclass(frozen=True)
class PluginFlags:
    """`--plugin`. A command that takes this group has the plug-ins loaded before it starts."""

    plugin: Annotated[list[Path] | None, _opening("--plugin", "FILE.py", "Load operators of your own.")] = None

    def __post_init__(self) -> None:
        for path in self.plugin or ():
            from gearline.plugins import load_path

            load_path(path)


@dataclass(frozen=True)
class KeyFlags:
    """`--key-file`."""

    key_file: Annotated[Path | None, _opening("--key-file", "FILE", "The key of encrypted .gear files.")] = None

    @functools.cached_property
    def key(self) -> bytes | None:
        """The key, for `load` and `save`. It is read once, so the file may be a pipe."""
        return None if self.key_file is None else _read_key(self.key_file)

    def encrypting(self) -> AbstractContextManager[None]:
        """With a key, all that a compile inside the block caches is encrypted."""
        from gearline.system import encryption

        return encryption.keeping_secret(encryption.secret_for(encryption.checked_key(self.key)))


@dataclass(frozen=True)
class GraphFlags(PluginFlags):
    """The options of `gearline.check`."""

    dim: Annotated[Repeated, _compiling("--dim", "NAME=N|LOW:HIGH", "Fix or bound a named dim.")] = None
    shape: Annotated[Repeated, _compiling("--shape", "INPUT=1,3,h,w", "Replace an input's shape.")] = None
    outputs: Annotated[Repeated, _compiling("--outputs", "NAME", "Cut the graph at this value.")] = None
    engines: Annotated[Repeated, _compiling("--engines", "native,host", "The engines allowed.")] = None
    freeze: Annotated[bool, _compiling("--freeze", None, "Treat inputs that have defaults as constants.")] = False

    def given(self) -> list[str]:
        """The flags given that only an ONNX model takes. Typer keeps an option's first name as its `default`."""
        hints = typing.get_type_hints(type(self), include_extras=True)
        values = {name: value for name, value in vars(self).items() if name not in ("plugin", "key_file", "key")}
        names = (name for name, value in values.items() if value is not None and value is not False)
        return [hints[name].__metadata__[0].default for name in names]

    def options(self) -> dict[str, Any]:
        """The flags that were given, as keywords."""
        options = {
            "dims": assignments("--dim", self.dim, _lengths, "batch=1 or sequence=1:512"),
            "shapes": assignments("--shape", self.shape, _shape, "x=1,3,height,width"),
            "outputs": self.outputs,
            "engines": _names(self.engines),
            "freeze": self.freeze,
        }
        return {name: value for name, value in options.items() if value}


@dataclass(frozen=True)
class CompileFlags(GraphFlags, KeyFlags):
    """The options of `gearline.compile`."""

    gear: Annotated[Repeated, _compiling("--gear", "DIM=N,...", "Lengths that get code of their own.")] = None
    target: Annotated[str | None, _compiling("--target", "NAME", "Such as x86-64-v3. By default, this CPU.")] = None
    keep_source: Annotated[bool, _compiling("--keep-source", None, "Store the model too, for other CPUs.")] = False
    disable: Annotated[Repeated, _compiling("--disable", "PASS,...", "Turn passes or fusions off.")] = None
    state: Annotated[Repeated, _compiling("--state", "INPUT=OUTPUT", "Make variables; * is any text.")] = None
    padding: Annotated[str | None, _compiling("--padding", "INPUT", "Do no work where this mask is 0.")] = None
    seed: Annotated[int | None, _compiling("--seed", "N", "Make random operators repeatable.")] = None
    tune: Annotated[bool, _compiling("--tune", None, "Time variants of heavy kernels, and keep the best.")] = False
    tuning: Annotated[Path | None, _compiling("--tuning", "FILE", "Use what --save-tuning has written.")] = None
    cache: Annotated[Path | None, _compiling("--cache", "FOLDER", "Keep compiled models here, and reuse them.")] = None
    streams: Annotated[int | None, _compiling("--streams", "N", "The most streams to use.")] = None
    mark: Annotated[Repeated, _compiling("--mark", "NODE=stream=a,...", "A node's stream, group or stage.")] = None
    weight_pool: Annotated[str | None, _compiling("--weight-pool", "64M", "Pass weights through such a ring.")] = None

    precision: Annotated[str | None, _lowering("--precision", "f32|bf16|f16|int8", "Of products.")] = None
    weights: Annotated[str | None, _lowering("--weights", "int8|int4", "Round only the weights.")] = None
    keep_precision: Annotated[Repeated, _lowering("--keep-precision", "NAME", "Exempt a node or operator.")] = None
    calibration: Annotated[Repeated, _lowering("--calibration", "PATH", "A sample .npz, or a folder of them.")] = None
    tolerance: Annotated[float | None, _lowering("--tolerance", "0.01", "The most error on those samples.")] = None

    preprocess: Annotated[Path | None, _boundary("--preprocess", "FILE", "An AIPP file.")] = None
    image: Annotated[Repeated, _boundary("--image", "INPUT=JSON", "The fields of a gearline.Image.")] = None
    input_types: Annotated[Repeated, _boundary("--input-type", "INPUT=f16", "Feed another type.")] = None
    output_types: Annotated[Repeated, _boundary("--output-type", "OUTPUT=f16", "Get another type.")] = None
    input_layouts: Annotated[Repeated, _boundary("--input-layout", "INPUT=NHWC", "Feed another layout.")] = None
    output_layouts: Annotated[Repeated, _boundary("--output-layout", "OUTPUT=NHWC", "Get another layout.")] = None

    def files(self) -> list[Path]:
        """The files that these flags have a command read."""
        named = [self.preprocess, self.tuning, self.key_file, *(self.plugin or ())]
        return [*_sample_files(self.calibration or []), *filter(None, named)]

    def options(self) -> dict[str, Any]:
        if self.preprocess and self.image:
            raise InvalidOption("--preprocess and --image exclude each other.")
        if self.tune and self.tuning:
            raise InvalidOption("--tune and --tuning exclude each other.")
        several = {
            "gears": [assignments("--gear", text.split(","), int, "batch=8,sequence=128") for text in self.gear or ()],
            "keep_source": self.keep_source,
            "disable": _names(self.disable),
            "state": assignments("--state", self.state, str, "past.*=present.*"),
            "tune": self.tuning or self.tune,
            "marks": assignments("--mark", self.mark, _mark, "conv1=stream=side,stage=1"),
            "keep_precision": self.keep_precision,
            "calibration": self.calibration and _samples(self.calibration),
            "preprocess": self.preprocess or assignments("--image", self.image, _image, 'x={"format": "NV12"}'),
            "input_types": assignments("--input-type", self.input_types, str, "x=f16"),
            "output_types": assignments("--output-type", self.output_types, str, "y=f16"),
            "input_layouts": assignments("--input-layout", self.input_layouts, _layouts, "x=NHWC"),
            "output_layouts": assignments("--output-layout", self.output_layouts, _layouts, "y=NHWC"),
        }
        single = {
            name: vars(self)[name]
            for name in ("target", "seed", "padding", "cache", "streams", "precision", "weights", "tolerance")
        }
        single["weight_pool"] = None if self.weight_pool is None else byte_size("--weight-pool", self.weight_pool)
        given = {name: value for name, value in single.items() if value is not None}
        return super().options() | given | {name: value for name, value in several.items() if value}


@dataclass(frozen=True)
class FeedFlags:
    """Where a run's inputs come from."""

    inputs: Annotated[Path | None, _feeding("--inputs", "FILE.npz", "Arrays named as the inputs.")] = None
    input: Annotated[Repeated, _feeding("--input", "NAME=FILE", "An .npy or image.", "-i")] = None
    random: Annotated[bool, _feeding("--random", None, "Make up the inputs that are not given.")] = False
    length: Annotated[Repeated, _feeding("--length", "DIM=N", "A dim's length in made-up inputs (default 1).")] = None

    def files(self) -> list[Path]:
        """The files that these flags may have a command read. Which of NAME=FILE and FILE is meant shows later."""
        names = [name for text in self.input or () for name in (text, text.partition("=")[2]) if name]
        return [*map(Path, names), *filter(None, [self.inputs])]


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of each parameter that is a dataclass as options, and gathers their values again."""
    hints = typing.get_type_hints(command, include_extras=True)
    groups: dict[str, Any] = {name: hint for name, hint in hints.items() if dataclasses.is_dataclass(hint)}
    parameters = []
    for owner in (command, *groups.values()):
        types = typing.get_type_hints(owner, include_extras=True)
        for name, parameter in inspect.signature(owner).parameters.items():
            if name not in groups:
                parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=types[name]))

    @functools.wraps(command)
    def flattened(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        command(**values)

    flattened.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flattened


def assignments(flag: str, given: list[str] | None, parse: Callable[[str], T], example: str) -> dict[str, T]:
    """The values of a repeated option of the form NAME=VALUE. `parse` raises ValueError for a bad one."""
    values = {}
    for text in given or ():
        name, equals, value = text.partition("=")
        if name in values:
            raise InvalidOption(f"{flag} is given twice for {name!r}.", option=flag, given=text)
        try:
            if not (name and equals):
                raise ValueError(text)
            values[name] = parse(value)
        except (ValueError, RecursionError):  # the second from JSON that is nested too deeply
            raise InvalidOption(
                f"{flag} takes a value such as {example}, not {text!r}.", option=flag, given=text
            ) from None
    return values


def _read_key(path: Path) -> bytes:
    """32 bytes as they are, or as 64 hexadecimal digits."""
    try:
        with path.open("rb") as file:
            data = file.read(1024)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InvalidOption(f"The key file {path} cannot be read: {reason}.", option="--key-file", path=path) from None
    if re.fullmatch(rb"\s*[0-9a-fA-F]{64}\s*", data):
        return bytes.fromhex(data.decode())
    if len(data) != 32:
        message = f"The key file {path} must hold 32 bytes, or 64 hexadecimal digits, and nothing else."
        raise InvalidOption(message, option="--key-file", path=path)
    return data


def _lengths(text: str) -> int | tuple[int, int]:
    low, colon, high = text.partition(":")
    return (int(low), int(high)) if colon else int(low)


def _shape(text: str) -> list[int | str]:
    inner = text.strip("[]() ")
    parts = [part.strip() for part in inner.split(",")] if inner else []
    # 1x3x224x224 would otherwise pass for the name of one dim.
    if not all(re.fullmatch(r"-?\d+|[^\d-].*", part) for part in parts):
        raise ValueError(text)
    return [int(part) if part.lstrip("-").isdigit() else part for part in parts]


def _names(given: list[str] | None) -> list[str]:
    return [name for text in given or () for name in text.split(",")]


def byte_size(flag: str, text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,18})([KMG]?)", text.strip().upper())):
        raise InvalidOption(
            f"{flag} takes a number of bytes, which may end in K, M or G, not {text!r}.", option=flag, given=text
        )
    return int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[match[2]]


def _mark(text: str) -> dict[str, str | int]:
    pairs = (part.split("=", 1) for part in text.split(","))
    return {key: int(value) if key == "stage" else value for key, value in pairs}


def _layouts(text: str) -> str | tuple[str, str]:
    outer, comma, own = text.partition(",")
    return (outer, own) if comma else outer


def _image(text: str) -> Image:
    from gearline.images import Image

    if not isinstance(fields := json.loads(text), dict):
        raise ValueError(text)
    return Image(**fields)


def _samples(paths: list[str]) -> list[dict[str, Any]]:
    from gearline.cli.input_files import named_arrays

    return [named_arrays(file, "Write a sample's inputs with np.savez.") for file in _sample_files(paths)]


def _sample_files(paths: list[str]) -> list[Path]:
    files = []
    for path in map(Path, paths):
        if not (found := sorted(path.glob("*.npz")) if os.path.isdir(path) else [path]):  # noqa: PTH112
            raise InvalidOption(f"--calibration names the folder {path}, which has no .npz file.")
        files += found
    return files
