"""Options that several commands share."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from gearline.errors import InvalidOption

T = TypeVar("T")

AnyModel = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX file, hf://owner/repo/path.onnx, or a .gear file.")
]
OnnxModel = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://owner/repo/path.onnx.")]
Json = Annotated[bool, typer.Option("--json", help="Report in JSON.")]
Threads = Annotated[int | None, typer.Option(min=1, help="The most threads for a run. By default, all usable CPUs.")]


def _compiling(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel="Compiling ONNX")


def _feeding(*names: str, metavar: str | None = None, text: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel="Inputs")


@dataclass(frozen=True)
class GraphFlags:
    """The options of `gearline.check`."""

    dim: Annotated[list[str] | None, _compiling("--dim", "NAME=N|LOW:HIGH", "Fix or bound a named dim.")] = None
    shape: Annotated[list[str] | None, _compiling("--shape", "INPUT=1,3,h,w", "Replace an input's shape.")] = None
    outputs: Annotated[list[str] | None, _compiling("--outputs", "NAME", "Cut the graph at this value.")] = None
    engines: Annotated[list[str] | None, _compiling("--engines", "native,host", "The engines allowed.")] = None
    freeze: Annotated[bool, _compiling("--freeze", None, "Treat inputs that have defaults as constants.")] = False

    def options(self) -> dict[str, Any]:
        """Those that were given, as keywords."""
        options = {
            "dims": assignments("--dim", self.dim, _lengths, "batch=1 or sequence=1:512"),
            "shapes": assignments("--shape", self.shape, _shape, "x=1,3,height,width"),
            "outputs": self.outputs,
            "engines": _names(self.engines),
            "freeze": self.freeze,
        }
        return {name: value for name, value in options.items() if value}


@dataclass(frozen=True)
class CompileFlags(GraphFlags):
    """The options of `gearline.compile`."""

    target: Annotated[str | None, _compiling("--target", "NAME", "Such as x86-64-v3. By default, this CPU.")] = None
    disable: Annotated[list[str] | None, _compiling("--disable", "PASS,...", "Turn passes or fusions off.")] = None
    state: Annotated[list[str] | None, _compiling("--state", "INPUT=OUTPUT", "Make variables; * is any text.")] = None
    seed: Annotated[int | None, _compiling("--seed", "N", "Make random operators repeatable.")] = None
    tune: Annotated[bool, _compiling("--tune", None, "Time variants of heavy kernels, and keep the best.")] = False
    cache: Annotated[Path | None, _compiling("--cache", "FOLDER", "Keep compiled models here, and reuse them.")] = None

    def options(self) -> dict[str, Any]:
        more = {"target": self.target, "disable": _names(self.disable) or None, "seed": self.seed, "cache": self.cache}
        more["tune"] = self.tune or None
        state = {"state": assignments("--state", self.state, str, "past.*=present.*")} if self.state else {}
        return super().options() | state | {name: value for name, value in more.items() if value is not None}


@dataclass(frozen=True)
class FeedFlags:
    """Where a run's inputs come from."""

    inputs: Annotated[Path | None, _feeding("--inputs", metavar="FILE.npz", text="Arrays named as the inputs.")] = None
    input: Annotated[list[str] | None, _feeding("--input", "-i", metavar="NAME=FILE.npy", text="One input.")] = None
    random: Annotated[bool, _feeding("--random", text="Make up the inputs that are not given.")] = False
    length: Annotated[
        list[str] | None, _feeding("--length", metavar="DIM=N", text="A dim's length in made-up inputs. By default, 1.")
    ] = None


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
            raise InvalidOption(f"{flag} is given twice for {name!r}.")
        try:
            if not (name and equals):
                raise ValueError(text)
            values[name] = parse(value)
        except ValueError:
            raise InvalidOption(f"{flag} takes a value such as {example}, not {text!r}.") from None
    return values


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
