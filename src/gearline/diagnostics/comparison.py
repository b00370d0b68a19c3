"""Compares a compiled model with NumPy's results, layer by layer, and finds the pass that makes them differ."""

from __future__ import annotations

import bisect
import copy
import dataclasses
import os
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from gearline.api.create import compile
from gearline.api.model import Model
from gearline.compiler.options import SWITCHES, Options
from gearline.errors import Error, InvalidInput, InvalidOption
from gearline.fallback.interpreter import interpret
from gearline.fallback.stored import function_for, interpreter
from gearline.graph.core import Value
from gearline.measure.calibration import relative_error
from gearline.observe.layers import Layers, Port, PortObserver
from gearline.observe.stepper import Observer, Probe, Step, Stepper
from gearline.onnx_io.importer import import_model
from gearline.onnx_io.source import read_model
from gearline.ops.control import Host
from gearline.runtime.arrays import Array
from gearline.runtime.dlpack import from_dlpack
from gearline.validation import checked_real

Source = str | os.PathLike[str] | bytes | onnx.ModelProto

LOWER_PRECISION = "lower_precision"
_LOWERING = ("precision", "weights", "keep_precision", "calibration", "tolerance")


@dataclass(frozen=True)
class _Limits:
    inner: float
    outputs: float


# In a healthy ResNet-50 with calibrated int8, inner tensors err by up to 0.45, and the outputs by 0.06.
_EXACT, _FINE, _COARSE = _Limits(1e-3, 1e-3), _Limits(0.05, 0.05), _Limits(0.5, 0.1)


@dataclass(frozen=True)
class Difference:
    """How far one tensor is from NumPy's. In a loop, in the first round out of tolerance, or else in the worst."""

    layer: str  # "" for an output of the model, as the caller gets it
    op_type: str
    tensor: str
    nodes: tuple[str, ...]  # all that its task computes, and which have no tensors of their own to compare
    shape: tuple[int, ...]
    error: float  # relative: the greater of that in the largest element and that in the root mean square
    cosine: float
    limit: float  # of the error
    round: int = 0

    @property
    def is_over(self) -> bool:
        return self.error > self.limit


@dataclass(frozen=True)
class Comparison:
    layers: list[Difference]  # in the order in which the run computed them, and then the model's outputs
    max_error: float  # the greatest of the layers' limits
    searched: bool = False  # whether passes were switched off to find the one at fault
    pass_at_fault: str | None = None

    @property
    def first(self) -> Difference | None:
        """The first layer out of tolerance."""
        return next((layer for layer in self.layers if layer.is_over), None)

    def __str__(self) -> str:
        if not (first := self.first):
            worst = max((layer.error for layer in self.layers), default=0)
            return f"All {len(self.layers)} tensors are within {self.max_error:g}. The largest error is {worst:.3g}."
        text = (
            f"The first layer out of tolerance is {first.layer!r}"
            if first.layer
            else f"Output {first.tensor!r} differs"
        )
        if others := [node for node in first.nodes if node != first.layer]:
            text += f", fused with {', '.join(map(repr, others))}"
        text += f", in round {first.round}" * bool(first.round)
        text += f": its error is {first.error:.3g}, over {first.limit:g}, and its cosine {first.cosine:.6f}."
        if self.pass_at_fault == LOWER_PRECISION:
            return f"{text} The pass at fault is {LOWER_PRECISION}: float32 is within it. Try keep_precision."
        if self.pass_at_fault:
            return f"{text} The pass at fault is {self.pass_at_fault}."
        return text + " It differs with all passes off too, so a kernel or its rounding is the cause." * self.searched


def compare(
    source: Source,
    feeds: Mapping[str, Any],
    *,
    max_error: float | None = None,
    find_pass: bool = True,
    compiled: Model | None = None,
    **options: Any,
) -> Comparison:
    """Runs a model compiled, and by the NumPy meaning of its operators with no pass, and compares their tensors.

    Args:
        source: The ONNX model, as for `gearline.compile`.
        feeds: Its inputs. With the option `state`, these include the variables' values.
        max_error: The tolerance for each tensor. By default 0.001, or 0.05 where the precision is lowered. With int8
            activations or int4 weights it is 0.1 for the outputs, and 0.5 for the tensors before them.
        find_pass: If a layer is out of tolerance, compile again with passes off, to find the one at fault.
        compiled: A model to use in place of compiling `source`, such as a loaded file. No pass is then looked for.
        options: Those of `gearline.compile`.
    """
    if compiled is not None:
        return compared(compiled, source, feeds, options, max_error, find_pass=False)
    with compile(source, **(options := repeatable(options))) as model:
        return compared(model, source, feeds, options, max_error, find_pass=find_pass)


def repeatable(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options with which each compile gives the same model."""
    fixed = {**options, "seed": options.get("seed") or 0}
    if isinstance(samples := options.get("calibration"), Iterator):
        fixed["calibration"] = [copy.deepcopy(sample) for sample in samples]  # a generator may refill its arrays
    return fixed


def compared(
    model: Model,
    source: Source,
    feeds: Mapping[str, Any],
    options: Mapping[str, Any],
    max_error: float | None,
    *,
    find_pass: bool,
) -> Comparison:
    """`compare`, for a model that has been compiled from `source` with these options."""
    limits = _limits(model, max_error)
    if not isinstance(feeds, Mapping):
        raise InvalidInput(f"feeds must be a dict of the model's inputs, not a {type(feeds).__name__}.")
    got = _Run.of(model, feeds)  # first, since it checks the feeds
    want = _Meaning(source, feeds, options, model.program.seed)
    if not (layers := got.differences(want, limits)):
        raise InvalidOption("There is nothing to compare: the compiled model has no numeric tensor of the ONNX model.")
    result = Comparison(layers, limits.inner)
    if not (find_pass and result.first):
        return result
    return Comparison(layers, limits.inner, True, _Search(source, feeds, want, limits).culprit(result.first, options))


def _limits(model: Model, max_error: float | None) -> _Limits:
    precision, weights = model.info.precision, model.info.weights
    if max_error is None:
        if precision == "int8" or weights == "int4":
            return _COARSE
        return _FINE if precision != "f32" or weights else _EXACT
    max_error = checked_real("max_error", max_error)
    return _Limits(max_error, max_error)


class _Meaning:
    """Computes every tensor of the model in NumPy, from the graph before any pass."""

    def __init__(self, source: Source, feeds: Mapping[str, Any], options: Mapping[str, Any], seed: int | None) -> None:
        known = {field.name for field in dataclasses.fields(Options)}
        checked = Options(**{name: value for name, value in options.items() if name in known})
        imported = import_model(read_model(source), dataclasses.replace(checked.for_import, engines=("native", "host")))
        given, graph, seeds = {**imported.defaults, **feeds}, imported.graph, random.Random(seed)
        if missing := [x.name for x in graph.inputs if x.name not in given]:
            raise InvalidInput(f"A comparison needs a value for each input of the ONNX model, and {missing} have none.")
        self.rounds: defaultdict[tuple[str, str], list[Array]] = defaultdict(list)

        def see(value: Value, array: Array) -> None:
            for key in {(alias.layer.name, alias.name) for alias in value.holds if alias.layer}:
                self.rounds[key].append(np.asarray(array))

        def host(op: Host, values: list[Any]) -> list[Any]:
            return function_for(op.mode, op.model, op.constants, interpreter(seeds))(values)

        inputs = [given[x.name] if x.opaque else _tensor(given[x.name], x) for x in graph.inputs]
        with np.errstate(all="ignore"):
            outputs = interpret(graph, inputs, seed=seeds.getrandbits(63), host=host, see=see)
        self.outputs = dict(zip(imported.output_names, outputs, strict=True))


def _tensor(given: Any, value: Value) -> Array:
    foreign = hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray)
    array = np.asarray(from_dlpack(given) if foreign else given, value.dtype)
    lengths = zip(value.shape, array.shape, strict=False)
    if array.ndim != value.rank or any(isinstance(wanted, int) and wanted != length for wanted, length in lengths):
        raise InvalidInput(f"Input {value.name!r} of the ONNX model is a {value.type}, not of shape {array.shape}.")
    return array


class _Run(Probe):
    """Keeps the outputs of all layers that a run of a compiled model has in memory."""

    def __init__(self, stepper: Stepper) -> None:
        self._layers = layers = Layers(stepper.debug_info, stepper.steps)
        self._sites = layers.by_step(port for name in layers.chosen(None) for port in layers.ports(name, "output"))
        self._outputs: dict[str, Any] = {}

    @classmethod
    def of(cls, model: Model, feeds: Mapping[str, Any]) -> _Run:
        state = model.new_state()
        state.update({name: x for name, x in feeds.items() if name in state})
        with cls.observing(model._executor) as run:
            run._outputs = model.run({name: x for name, x in feeds.items() if name not in state}, state=state)
        if (mask := model.program.options.padding) and mask in feeds:
            skipped = np.asarray(from_dlpack(x) if hasattr(x := feeds[mask], "__dlpack__") else x) == 0
            run._outputs = {name: _without_padding(y, skipped) for name, y in run._outputs.items()}
        return run

    def observer(self, *, again: bool) -> Observer:
        self._tensors, self._nodes = defaultdict[Port, list[Array]](list), dict[Port, tuple[str, ...]]()
        return PortObserver(self._sites, self._keep)

    def _keep(self, port: Port, round_: int, array: Array, step: Step) -> None:
        self._tensors[port].append(array.copy())
        self._nodes[port] = step.nodes if port.layer in step.nodes else ()

    def differences(self, want: _Meaning, limits: _Limits) -> list[Difference]:
        found = []
        for port, arrays in self._tensors.items():
            about = port.layer, self._layers.op_type(port.layer), port.tensor, self._nodes[port]
            # Work that has moved out of a loop has fewer rounds.
            pairs = zip(arrays, want.rounds.get((port.layer, port.tensor), ()), strict=False)
            rounds = [Difference(*about, x.shape, *_distance(x, y), limits.inner, n) for n, (x, y) in enumerate(pairs)]
            if rounds:
                found.append(next((x for x in rounds if x.is_over), None) or max(rounds, key=lambda x: x.error))
        for name, x in self._outputs.items():
            if isinstance(x, np.ndarray) and x.dtype != object and name in want.outputs:
                distance = _distance(x, np.asarray(want.outputs[name]))
                found.append(Difference("", "", name, (), x.shape, *distance, limits.outputs))
        return found


def _without_padding(y: Any, skipped: Array) -> Any:
    """Masks the zeros that the option `padding` has put into an output."""
    if not isinstance(y, np.ndarray) or y.shape[:2] != skipped.shape:
        return y
    return np.ma.masked_array(y, (y == 0) & np.expand_dims(skipped, tuple(range(2, y.ndim))))


def _distance(got: Array, want: Array) -> tuple[float, float]:
    """The relative error and the cosine of two arrays. NaN and infinity must be the same in both.

    What is masked in `got` is padding that the run has skipped, and does not count.
    """
    if got.shape != want.shape:
        return np.inf, 0
    if np.ma.is_masked(got):
        got, want = np.ma.compressed(got), want[~np.ma.getmaskarray(got)]
    got = np.asarray(got)
    with np.errstate(all="ignore"):
        x, y = got.astype(float).ravel(), want.astype(float).ravel()
        finite = np.isfinite(x) & np.isfinite(y)
        agree = np.array_equal(x[~finite], y[~finite], equal_nan=True)
        x, y = x[finite], y[finite]
        scale = max(abs(x).max(initial=0), abs(y).max(initial=0)) or 1  # so that no square overflows
        x, y = x / scale, y / scale
        lengths = np.linalg.norm(x) * np.linalg.norm(y)
        cosine = float(x @ y / lengths) if lengths else float(np.array_equal(x, y))
    return relative_error(x, y) if agree else np.inf, min(cosine, 1)


@dataclass(frozen=True)
class _Search:
    source: Source
    feeds: Mapping[str, Any]
    want: _Meaning
    limits: _Limits

    def culprit(self, first: Difference, options: Mapping[str, Any]) -> str | None:
        """Finds the pass at fault by bisection, with the passes switched on in their order."""
        exact = {name: value for name, value in options.items() if name not in _LOWERING}
        lowers = options.get("precision", "f32") != "f32" or options.get("weights")
        if lowers and not self._fails(exact):
            return LOWER_PRECISION
        with suppress(Error):  # the part up to the layer compiles faster, if it can be cut out and still has the fault
            exact = cut if self._fails(cut := exact | {"outputs": [first.tensor]}) else exact
        off = list(options.get("disable", ()))
        names = [name for name in SWITCHES if name not in off]
        count = bisect.bisect_left(
            range(len(names)), True, key=lambda n: self._fails(exact | {"disable": off + names[n:]})
        )
        return names[count - 1] if count else None

    def _fails(self, options: Mapping[str, Any]) -> bool:
        if "pack_tokens" in options.get("disable", ()):
            options = {**options, "padding": None}
        with compile(self.source, **options) as model:
            needed = {*(value.name for value in model.inputs), *model.variables}
            run = _Run.of(model, {name: x for name, x in self.feeds.items() if name in needed})
        return any(layer.is_over for layer in run.differences(self.want, self.limits))
