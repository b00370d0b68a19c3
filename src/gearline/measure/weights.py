"""Calibration of weights in blocks: rounds each matrix to suit its inputs, and picks those that keep 8 bits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from gearline.compiler.progress import report
from gearline.passes.precision import Probe
from gearline.passes.rounding import Coded, Moments, calibrated, rounded
from gearline.runtime.arrays import Array, has_floats
from gearline.system import budget

_MOST_MOMENTS = 1 << 29  # elements, of the matrices that one pass over the samples sums
_DEEPEST = 1 << 14  # of weights whose moments are worth their square of memory and their cube of time
_WIDE_SHARE = 1 / 4  # of all weights, that may keep 8 bits


def rounded_weights(
    probe: Probe, bits: int, inputs: Callable[[], Iterator[tuple[str, Array]]]
) -> dict[str, list[Coded]]:
    """Each of a probe's matrices in `bits`, and then in 8. `inputs` runs the samples, and gives each layer's rows."""
    choices: dict[str, list[Coded]] = {}
    for group in _groups(probe.matrices):
        moments: dict[str, Moments] = {}
        for name, x in inputs():
            if (key := probe.digests.get(name, "")) in group and x.size and x.shape[-1] <= _DEEPEST:
                budget.expect(2 * x.shape[-1] ** 2 * x.itemsize)
                rows = x.reshape(-1, x.shape[-1])
                with np.errstate(over="ignore", invalid="ignore"):
                    matrix, count = moments.get(key, (0, 0))
                    moments[key] = Moments(matrix + rows.T @ rows, count + len(rows))
        for key in group:
            report("round the weights", len(choices), len(probe.matrices))
            w, found = probe.matrices[key], moments.pop(key, None)
            budget.expect(4 * w.nbytes + (10 * found.matrix.nbytes if found else 0))
            choices[key] = [calibrated(w, n, found) if found else rounded(w, n) for n in sorted({bits, 8})]
    return choices


def _groups(matrices: Mapping[str, Array]) -> Iterator[list[str]]:
    group, size = list[str](), 0
    for key, w in matrices.items():
        group.append(key)
        if (size := size + min(len(w), _DEEPEST) ** 2) >= _MOST_MOMENTS:
            yield group
            group, size = [], 0
    if group:
        yield group


def distance_from(exact: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], float]:
    """A measure of how far a run's outputs are from these.

    Logits count by the divergence of their probabilities, which ignores shifts and unlikely classes, and no other
    outputs count beside them. Otherwise it is the sum of the outputs' relative squared errors.
    """
    floats = {name: y for name, y in exact.items() if has_floats(y) and y.size}
    logits = {name: _log_softmax(y) for name, y in floats.items() if "logits" in name and y.shape[-1:] > (1,)}

    def divergence(got: Array, want: Array) -> float:
        return float(np.sum(np.exp(want) * (want - _log_softmax(got)), dtype=float, where=np.isfinite(want)))

    def squared_error(got: Array, want: Array) -> float:
        got, want = (y[np.isfinite(want)].astype(float) for y in (got, want))
        return float(np.square(got - want).sum() / max(np.square(want).sum(), 1e-30))

    def distance(results: Mapping[str, Any]) -> float:
        measure, wanted = (divergence, logits) if logits else (squared_error, floats)
        with np.errstate(all="ignore"):
            total = sum(measure(results[n], y) if results[n].shape == y.shape else np.inf for n, y in wanted.items())
        return np.inf if np.isnan(total) else total

    return distance


def _log_softmax(logits: Array) -> Array:
    with np.errstate(all="ignore"):
        shifted = logits.astype(np.float32) - logits.max(-1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def most_sensitive(harms: Mapping[str, float], sizes: Mapping[str, int]) -> set[str]:
    """The matrices that do the most harm for their size, while that is above the average and they fit the share."""
    total, chosen = sum(sizes.values()), set()
    room, average = _WIDE_SHARE * total, sum(filter(np.isfinite, harms.values())) / total
    for key in sorted(harms.keys() & sizes.keys(), key=lambda key: (-harms[key] / sizes[key], key)):
        if sizes[key] <= room and harms[key] > average * sizes[key]:
            chosen.add(key)
            room -= sizes[key]
    return chosen
