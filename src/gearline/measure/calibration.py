"""`calibration=` and `tolerance=`: measures layers on sample inputs, in trial models with extra outputs."""

from __future__ import annotations

import dataclasses
import hashlib
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gearline.compiler.options import Options
from gearline.compiler.progress import report
from gearline.errors import InvalidInput, InvalidOption, reworded
from gearline.measure.trial import Build, Feeds, Trial
from gearline.measure.weights import distance_from, most_sensitive, rounded_weights
from gearline.passes.precision import Layer, Probe
from gearline.runtime.arrays import Array, has_floats


@dataclasses.dataclass(frozen=True)
class Calibration:
    samples: list[Feeds]
    tolerance: float | None

    @classmethod
    def of(cls, given: object, tolerance: float | None) -> Calibration:
        is_number = isinstance(tolerance, numbers.Real) and not isinstance(tolerance, bool)
        if tolerance is not None and not (is_number and tolerance > 0):
            raise InvalidOption(
                f"tolerance must be a positive number, such as 0.01, or None, not {tolerance!r}.", option="tolerance"
            )
        if given is None:
            raise InvalidOption(
                "tolerance needs sample inputs on which to measure the error: pass calibration.", option="tolerance"
            )
        if not isinstance(given, Iterable) or isinstance(given, Mapping | str | bytes | np.ndarray):
            kind = type(given).__name__
            raise InvalidOption(
                f"calibration must give one dict of inputs after another, as a list does, not be a {kind}.",
                option="calibration",
            )
        samples: list[Feeds] = []
        for number, sample in enumerate(given):
            samples.append(_copied(number, sample, samples[-1] if samples else {}))
        if not samples:
            raise InvalidOption(
                "calibration has no samples. A generator that has been used before gives none.", option="calibration"
            )
        return cls(samples, tolerance and float(tolerance))

    def digest(self) -> str:
        digest = hashlib.sha256(repr(self.tolerance).encode())
        for name, value in (item for sample in self.samples for item in sorted(sample.items())):
            array = np.asarray(value)
            digest.update(
                repr((name, array.dtype, array.shape, array.tolist() if array.dtype == object else 0)).encode()
            )
            digest.update(b"" if array.dtype == object else array.tobytes())
        return digest.hexdigest()

    def apply(self, build: Build, options: Options) -> Options:
        """The options with what was measured filled in."""
        measures = options.precision == "int8" or options.weights is not None
        if not measures and (self.tolerance is None or not options.lowering.lowers):
            raise InvalidOption(
                'calibration is for precision="int8", for weights, or for any lowered precision with a tolerance.',
                option="calibration",
            )
        options = dataclasses.replace(options, calibrated=True)
        bench = _Bench(build, self.samples)
        if measures:
            options = bench.measured(options)
        return options if self.tolerance is None else bench.within(self.tolerance, options)


def _copied(number: int, sample: object, last: Feeds) -> Feeds:
    """A copy of a sample, since a generator may fill the same arrays again. It shares what equals the last one's."""
    if not isinstance(sample, Mapping):
        raise InvalidOption(
            f"Sample {number} of calibration must be a dict of inputs, not a {type(sample).__name__}.",
            option="calibration",
        )

    def copy(new: Array, old: object) -> Array:
        return (
            old if isinstance(old, np.ndarray) and old.dtype == new.dtype and np.array_equal(old, new) else new.copy()
        )

    return {name: copy(x, last.get(name)) if isinstance(x, np.ndarray) else x for name, x in sample.items()}


def _changed(options: Options, **changes: Any) -> Options:
    return dataclasses.replace(options, measured=dataclasses.replace(options.measured, **changes))


def relative_error(got: Array, want: Array) -> float:
    """The greater of the largest difference over the largest value, and the same for root mean squares."""
    finite = np.isfinite(want)
    if got.shape != want.shape or not np.isfinite(got[finite]).all():
        return np.inf
    wanted = want[finite].astype(float)
    gaps = got[finite].astype(float) - wanted
    if not gaps.any():
        return 0
    return max(float(np.linalg.norm(gaps, n)) / max(float(np.linalg.norm(wanted, n)), 1e-30) for n in (2, np.inf))


@dataclasses.dataclass(frozen=True)
class _Bench:
    """Compiles trial models, and runs them on the samples."""

    build: Build
    samples: Sequence[Feeds]

    def _model(self, options: Options) -> Trial:
        """Compiles for this processor, whatever the target. The seed keeps random operators out of the error."""
        return self.build(dataclasses.replace(options, target="host", seed=options.seed or 0))

    def _results(self, model: Trial, extras: Feeds | None = None) -> Iterator[dict[str, Any]]:
        for number, sample in enumerate(self.samples):
            try:
                yield model.run({**sample, **(extras or {})}, state=model.new_state())
            except InvalidInput as error:
                message = f"Sample {number} of calibration does not fit the model. {error}"
                raise reworded(error, message, InvalidOption, option="calibration") from None

    def measured(self, options: Options) -> Options:
        """The options with the ranges of the layers' inputs, and with weights in blocks that suit those inputs."""
        probe, bits = Probe("inputs"), options.lowering.weight_bits
        with self._model(_changed(options, probe=probe)) as model:
            ranges = self._ranges(model, probe) if options.precision == "int8" else {}
            choices = rounded_weights(probe, bits, lambda: self._inputs(model, probe)) if bits else {}
        options = _changed(options, ranges=ranges, coded={key: each[0] for key, each in choices.items()})
        if bits != 4 or not choices:
            return options
        wide = most_sensitive(self._harms(options), {key: each[0].codes.size for key, each in choices.items()})
        return _changed(options, coded={key: each[-1 if key in wide else 0] for key, each in choices.items()})

    def _inputs(self, model: Trial, probe: Probe) -> Iterator[tuple[str, Array]]:
        """What each layer reads in each sample, with the name of the output that shows it."""
        for number, results in enumerate(self._results(model)):
            report("run the samples", number, len(self.samples))
            for name, layer in probe.layers.items():
                if name not in probe.digests and results[name].ravel().tolist() == [np.inf, -np.inf]:
                    continue  # it read no elements
                if not np.isfinite(results[name]).all():
                    problem = f"gives node {layer.nodes[0]!r} values that are not finite"
                    raise InvalidOption(f"Sample {number} of calibration {problem}.", option="calibration")
                yield name, results[name]

    def _ranges(self, model: Trial, probe: Probe) -> dict[Layer, tuple[float, float]]:
        ranges = dict[Layer, tuple[float, float]]()
        for name, ends in self._inputs(model, probe) if probe.layers.keys() - probe.digests.keys() else ():
            if name not in probe.digests:
                low, high = ends.ravel().tolist()
                least, most = ranges.get(probe.layers[name], (low, high))
                ranges[probe.layers[name]] = min(low, least), max(high, most)
        return ranges

    def _harms(self, options: Options) -> dict[str, float]:
        """How far the outputs of the first sample move when each matrix alone is rounded."""
        probe, harms = Probe("switches"), {}
        with self._model(_changed(options, probe=probe)) as trial:

            def results(key: str | None) -> dict[str, Any]:
                switches = {name: np.array(probe.digests.get(name, "") == key) for name in probe.layers}
                return next(self._results(trial, switches))

            distance = distance_from(results(None))
            for number, key in enumerate(probe.matrices):
                report("find the sensitive weights", number, len(probe.matrices))
                harms[key] = distance(results(key))
        return harms

    def within(self, tolerance: float, options: Options) -> Options:
        """Ranks the layers by the error that each makes alone, and exempts the worst until the rest will do."""
        with self._model(dataclasses.replace(options, precision="f32", weights=None)) as exact:
            wanted = [{name: y for name, y in results.items() if has_floats(y)} for results in self._results(exact)]
        if not any(wanted):
            raise InvalidOption(
                "tolerance needs an output of floats to measure. Choose one with outputs.", option="tolerance"
            )

        def error(model: Trial, extras: Feeds | None = None) -> float:
            pairs = zip(self._results(model, extras), wanted, strict=True)
            return max(relative_error(got[name], y) for got, want in pairs for name, y in want.items())

        def keeping(groups: Sequence[Sequence[Layer]]) -> Options:
            return _changed(options, kept=frozenset(n for group in groups for layer in group for n in layer.nodes))

        def meets(groups: Sequence[Sequence[Layer]]) -> bool:
            with self._model(keeping(groups)) as model:
                return error(model) <= tolerance

        if meets([]):
            return options
        probe = Probe("switches")
        with self._model(_changed(options, probe=probe)) as trial:

            def error_with(lowered: Sequence[str]) -> float:
                return error(trial, {name: np.array(name in lowered) for name in probe.layers})

            ranked = sorted(probe.layers, key=lambda name: -error_with([name]))
            count = next((n for n in range(len(ranked)) if error_with(ranked[n:]) <= tolerance), len(ranked))
        # Layers inside control flow have no switches, so they go together, and last.
        groups = [*([probe.layers[name]] for name in ranked), probe.nested]
        # The real model differs a little from the trial, in what it keeps as int8 between layers.
        while count < len(groups) and not meets(groups[:count]):
            count += 1 + (len(groups) - count) // 8
        return keeping(groups[:count])
