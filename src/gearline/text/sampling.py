"""Picks a token from logits. Nothing here sorts or adds up a whole vocabulary one element at a time."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gearline.errors import InvalidOption, Overflow
from gearline.runtime.arrays import Array
from gearline.validation import check_flags, checked_count, is_count, optional_count, suggestion

MOST_LOGPROBS, MOST_STOPS, LONGEST_STOP = 20, 16, 256
_RUN = 256  # neighbours whose maximum or sum stands for them in a first search
_COLDEST = 1e-5  # a lower temperature could overflow, and is as good as 0
_RANDOM = ("top_k", "top_p", "min_p", "seed")
_RANGES = {
    "temperature": (0, 100), "top_p": (0, 1), "min_p": (0, 1),
    "repetition_penalty": (0.01, 100), "presence_penalty": (-100, 100), "frequency_penalty": (-100, 100),
}  # fmt: skip


@dataclass(frozen=True)
class Sampling:
    """The keywords of one request. `docs/generation.md` says what each means."""

    max_tokens: int | None = None
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        optional_count("max_tokens", self.max_tokens)
        checked_count("top_k", self.top_k, 0)
        check_flags(ignore_eos=self.ignore_eos)
        for name, (low, high) in _RANGES.items():
            _check(name, value := getattr(self, name), _within(value, low, high), f"a number from {low} to {high}")
        _check("seed", self.seed, self.seed is None or is_count(self.seed, -(1 << 63)), "an integer")
        fits = self.logprobs is None or (is_count(self.logprobs, 0) and self.logprobs <= MOST_LOGPROBS)
        _check("logprobs", self.logprobs, fits, f"the number of alternatives to list, from 0 to {MOST_LOGPROBS}")
        fits = isinstance(self.stop, list | tuple) and len(self.stop) <= MOST_STOPS
        fits = fits and all(isinstance(text, str) and 0 < len(text) <= LONGEST_STOP for text in self.stop)
        _check("stop", self.stop, fits, f"at most {MOST_STOPS} strings of 1 to {LONGEST_STOP} characters")
        fits = isinstance(self.logit_bias, Mapping)
        fits = fits and all(is_count(token, 0) and _within(bias, -100, 100) for token, bias in self.logit_bias.items())
        _check("logit_bias", self.logit_bias, fits, "a dict from token ids to numbers from -100 to 100")
        _check("json_schema", self.json_schema, isinstance(self.json_schema, Mapping | None), "a dict")

    @classmethod
    def of(cls, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Sampling:
        """A keyword that is None has its default. One that only matters to random sampling turns that on."""
        known = [each.name for each in dataclasses.fields(cls)]
        for name in given.keys() - known:
            raise InvalidOption(f"A request has no option {name!r}{suggestion(name, known)}", option=name)
        given = {name: value for name, value in given.items() if value is not None}
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        implied = {"temperature": 1} if not given.keys().isdisjoint(_RANDOM) else {}
        return cls(**{**implied, **defaults, **given})


def _within(value: Any, low: float, high: float) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and bool(low <= value <= high)


def _check(name: str, value: object, holds: bool, wanted: str) -> None:
    if not holds:
        raise InvalidOption(f"{name} must be {wanted}, not {value!r:.200}.", option=name, given=value)


class Sampler:
    """The choices of one conversation. It draws one random number a token, from a generator of its own."""

    def __init__(self, sampling: Sampling, prompt: Iterable[int]) -> None:
        self._sampling, self._is_greedy = sampling, sampling.temperature < _COLDEST
        seed = None if sampling.seed is None else int(sampling.seed) % (1 << 64)
        self._random = None if self._is_greedy else np.random.default_rng(seed)
        self._seen = _Table(dict.fromkeys(prompt, 0) if sampling.repetition_penalty != 1 else {})
        self._biases, self._counts = _Table(sampling.logit_bias), Counter[int]()

    def pick(self, logits: Array) -> int:
        """Changes the logits. The order is Transformers': penalties, temperature, top-k, top-p, min-p."""
        sampling = self._sampling
        if self._seen.places:
            own, factor = logits[self._seen.tokens], np.float32(sampling.repetition_penalty)
            logits[self._seen.tokens] = np.where(own < 0, own * factor, own / factor)
        if self._biases.places:
            logits[self._biases.tokens] += self._biases.values
        token = int(logits.argmax())  # the first NaN, if there is one
        if not math.isfinite(peak := float(logits[token])):
            raise Overflow(f"The model's largest logit is {peak}, so there is no token to pick.")
        if self._random:
            token = self._draw(logits, peak, self._random.random())
        if sampling.repetition_penalty != 1:
            self._seen.add(token, 0)
        if sampling.presence_penalty or sampling.frequency_penalty:
            self._counts[token] += 1
            self._biases.add(
                token, -sampling.frequency_penalty - sampling.presence_penalty * (self._counts[token] == 1)
            )
        return token

    def _draw(self, logits: Array, peak: float, uniform: float) -> int:
        sampling = self._sampling
        tokens = largest(logits, sampling.top_k) if 0 < sampling.top_k < len(logits) else None
        weights = logits if tokens is None else logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights -= np.float32(peak)
            weights *= np.float32(1 / sampling.temperature)
            np.exp(weights, out=weights)
        if sampling.top_p == 1 and sampling.min_p == 0:
            chosen = _weighted(weights, uniform)
        else:
            kept = _nucleus(weights, sampling.top_p, sampling.min_p)
            chosen = int(kept[_weighted(weights[kept], uniform)])
        return chosen if tokens is None else int(tokens[chosen])


class _Table:
    """A number for each of some tokens, as arrays that grow."""

    def __init__(self, values: Mapping[int, float]) -> None:
        self.places = {token: place for place, token in enumerate(values)}
        self.tokens, self.values = np.array([*values], np.intp), np.array([*values.values()], np.float32)

    def add(self, token: int, amount: float) -> None:
        if self.places.setdefault(token, len(self.tokens)) == len(self.tokens):
            self.tokens, self.values = np.append(self.tokens, token), np.append(self.values, np.float32(0))
        self.values[self.places[token]] += amount


def largest(x: Array, count: int) -> Array:
    """The places of the `count` largest elements, in descending order. Of equal ones, the earlier comes first."""
    if count * 4 <= (runs := len(x) // _RUN) * 3:
        peaks = x[: runs * _RUN].reshape(_RUN, runs).max(0)  # of disjoint sets, so `count` elements reach the bound
        bound = np.partition(peaks, runs - count)[runs - count]
    else:
        bound = np.partition(x, max(len(x) - count, 0))[max(len(x) - count, 0)]
    places = np.flatnonzero(x >= bound)
    return places[np.argsort(-x[places], kind="stable")[:count]]


def _nucleus(weights: Array, top_p: float, min_p: float) -> Array:
    """The places of the fewest largest weights that make up `top_p` of all, without those below `min_p`.

    The largest weight is 1. Those below `(1 - top_p) * mean` add up to less than is left out, and need no sorting.
    """
    total = float(weights.sum())
    places = np.flatnonzero(weights >= min(max(min_p, (1 - top_p) * total / len(weights)), 1))
    if top_p == 1:
        return places
    own = weights[places]
    falling = np.sort(own)[::-1]
    last = min(int(falling.cumsum(dtype=np.float64).searchsorted(top_p * total)), len(own) - 1)
    kept = own > falling[last]
    kept[np.flatnonzero(own == falling[last])[: last + 1 - np.count_nonzero(kept)]] = True
    chosen: Array = places[kept]
    return chosen


def _weighted(weights: Array, uniform: float) -> int:
    """The place at which the running sum passes this share of the total. A weight of 0 is never picked."""
    start = 0
    if len(weights) > 4 * _RUN:
        sums = np.add.reduceat(weights, np.arange(0, len(weights), _RUN)).cumsum(dtype=np.float64)
        run = int(sums.searchsorted(target := uniform * sums[-1], "right"))
        before = sums[run - 1] if run else 0
        start, uniform = run * _RUN, min((target - before) / (sums[run] - before), 1 - 2**-53)
        weights = weights[start : start + _RUN]
    sums = weights.cumsum(dtype=np.float64)
    return start + int(sums.searchsorted(uniform * sums[-1], "right"))


def log_softmax(logits: Array) -> Array:
    with np.errstate(all="ignore"):
        shifted: Array = logits - logits.max(-1, keepdims=True)
        shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted
