"""The options of a compile, validated once."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from gearline.compiler.gears import checked_gears
from gearline.compiler.padding import check_padding
from gearline.compiler.precision import check_precision
from gearline.compiler.variables import check_patterns
from gearline.cpu.backend import CpuBackend
from gearline.cpu.pipeline import OPTIONAL
from gearline.errors import InvalidOption
from gearline.graph.dims import LONGEST
from gearline.images import AippFile, Image, read_option
from gearline.onnx_io.adapters import Boundary, Side
from gearline.onnx_io.importer import ImportOptions
from gearline.passes.choices import Choices
from gearline.passes.precision import WEIGHT_BITS, Precision
from gearline.plan.backend import Backend
from gearline.program.gears import Gears
from gearline.target import Target, find_target
from gearline.validation import check_flags, optional_count

ENGINES = ("native", "host")
SWITCHES = (*OPTIONAL, "fusion", "reuse_memory", "flush_denormals")  # what `disable` takes


@dataclass(frozen=True)
class Options:
    """See `gearline.compile`."""

    shapes: Mapping[str, Sequence[int | str]] | None = None
    dims: Mapping[str, int | tuple[int, int]] | None = None
    gears: Sequence[Mapping[str, int]] | None = None
    outputs: Sequence[str] | None = None
    state: Mapping[str, str] | None = None
    padding: str | None = None
    precision: str = "f32"
    weights: str | None = None
    keep_precision: Sequence[str] = ()
    target: str | Target = "host"
    engines: Sequence[str] = ENGINES
    disable: Sequence[str] = ()
    freeze: bool = False
    seed: int | None = None
    input_types: Mapping[str, Any] | None = None
    output_types: Mapping[str, Any] | None = None
    input_layouts: Mapping[str, str | tuple[str, str]] | None = None
    output_layouts: Mapping[str, str | tuple[str, str]] | None = None
    preprocess: Mapping[str, Image] | AippFile | None = None
    streams: int | None = None
    marks: Mapping[str, Mapping[str, str | int]] | None = None
    weight_pool: int | None = None
    choices: Choices = field(default_factory=Choices)  # set by tuning
    measured: Precision = field(default_factory=Precision)  # set by calibration
    calibrated: bool = False

    def __post_init__(self) -> None:
        _check_names("engines", self.engines, ENGINES, may_be_empty=False)
        _check_names("disable", self.disable, SWITCHES, may_be_empty=True)
        if self.outputs is not None:
            _check_names("outputs", self.outputs, None, may_be_empty=False)
        if self.seed is not None and not isinstance(self.seed, numbers.Integral):
            raise InvalidOption(f"seed must be an integer or None, not {self.seed!r}.", option="seed", given=self.seed)
        check_flags(freeze=self.freeze)
        optional_count("streams", self.streams)
        optional_count("weight_pool", self.weight_pool)
        check_patterns(self.state)
        check_padding(self.padding, self.disable)
        check_precision(self.precision, self.weights)
        _check_names("keep_precision", self.keep_precision, None, may_be_empty=True)
        _ = self.processor, self.for_import, self.checked_gears

    @cached_property
    def processor(self) -> Target:
        return self.target if isinstance(self.target, Target) else find_target(str(self.target))

    @cached_property
    def backend(self) -> Backend:
        return CpuBackend(replace(self.processor, flush_denormals="flush_denormals" not in self.disable))

    @cached_property
    def checked_gears(self) -> Gears:
        return checked_gears(self.gears, self.for_import.ranges)

    @cached_property
    def lowering(self) -> Precision:
        return replace(self.measured, products=self.precision, weight_bits=WEIGHT_BITS.get(self.weights or ""))

    @cached_property
    def for_import(self) -> ImportOptions:
        shapes = {name: _shape(name, shape) for name, shape in _items("shapes", self.shapes)}
        ranges = {name: _range(name, lengths) for name, lengths in _items("dims", self.dims)}
        boundary = Boundary(
            Side.of("input", self.input_types, self.input_layouts),
            Side.of("output", self.output_types, self.output_layouts),
            read_option(self.preprocess),
        )
        return ImportOptions(shapes, ranges, self.outputs, bool(self.freeze), tuple(self.engines), boundary=boundary)


def still_known(disabled: Sequence[str]) -> tuple[str, ...]:
    """Of a file's switches, those that this release has. A pass that has gone needs no turning off."""
    return tuple(name for name in disabled if name in SWITCHES)


def _check_names(option: str, names: object, known: Sequence[str] | None, *, may_be_empty: bool) -> None:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InvalidOption(f"{option} must be a list of names, not {names!r}.", option=option, given=names)
    if not (names or may_be_empty) or len(set(names)) < len(names):
        raise InvalidOption(
            f"{option} must be a list of distinct names, {'' if may_be_empty else 'at least one, '}not {names!r}.",
            option=option,
            given=names,
        )
    for name in names:
        if known is not None and name not in known:
            raise InvalidOption(
                f"{option} has {name!r}, which is not one of: {', '.join(known)}.",
                option=option,
                given=name,
                expected=known,
            )


def _items(option: str, mapping: object) -> list[tuple[str, Any]]:
    if not isinstance(mapping, Mapping | None):
        raise InvalidOption(
            f"{option} must be a dict with names as keys, not {mapping!r}.", option=option, given=mapping
        )
    return [(str(name), value) for name, value in (mapping or {}).items()]


def _shape(name: str, shape: Any) -> list[int | str]:
    try:
        lengths = [length if isinstance(length, str) else operator.index(length) for length in shape]
        if not isinstance(shape, str) and all(isinstance(n, str) or -1 <= n <= LONGEST for n in lengths):
            return lengths
    except TypeError:
        pass
    raise InvalidOption(
        f"shapes[{name!r}] must list lengths, dim names, or -1 for any length; it is {shape!r}.",
        option="shapes",
        given=shape,
    )


def _range(name: str, lengths: Any) -> tuple[int, int]:
    try:
        low, high = map(operator.index, lengths if isinstance(lengths, list | tuple) else (lengths, lengths))
        if 0 <= low <= high <= LONGEST:
            return low, high
    except (TypeError, ValueError):
        pass
    raise InvalidOption(
        f"dims[{name!r}] must be a length, or a least and a greatest length; it is {lengths!r}.",
        option="dims",
        given=lengths,
    )
