"""A generator's 4-bit weights: calibrates them on text that the float model writes, and caches the result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gearline.api.model import Model
from gearline.compiler.model_cache import cached_program
from gearline.compiler.progress import report, shown
from gearline.errors import InvalidModel
from gearline.program.record import Program
from gearline.runtime.arrays import Array
from gearline.system.disk_cache import model_cache
from gearline.text.pages import pages_for
from gearline.text.stepping import Span, Stepper
from gearline.validation import optional_count

Compile = Callable[..., Model]  # compiles the decoder's step, given options of `compile`

_TEXTS, _LENGTH = 32, 256
_TRIED_TEXTS, _TRIED_LENGTH = 2, 56  # the first sample, which runs once for each matrix
_MOST_CACHE = 1 << 29  # bytes, for the texts that are written side by side
_COMMON = 1 / 6  # of a vocabulary. Its first tokens are the commonest, but for special ones and single bytes


def calibrated_step(
    address: str, build: Compile, recipe: object, options: Mapping[str, Any], context: int,
    texts: Sequence[Sequence[int]],
) -> Model:  # fmt: skip
    """The step with calibrated weights, from the model cache if it is there.

    `address` is the ONNX file, and `recipe` all else that `build` depends on. Without `texts` the model writes some.
    """
    threads = optional_count("threads", options.get("threads"))
    kept = {name: value for name, value in options.items() if name not in ("threads", "cache")}

    def calibrated() -> Program:
        length = min(_LENGTH, context)
        with shown("Calibrating 4-bit weights"):
            with build(threads=threads) as exact:
                stepper = Stepper({"model": exact})
                parts = _cut(texts, length) if texts else list(_written(stepper, length))
            with build(**kept, threads=threads, calibration=_samples(stepper, parts, length)) as model:
                return model.program

    folder = model_cache().folder if options.get("cache") is None else options["cache"]
    key = {"target": "host", **kept, "generator": [recipe, context, texts]}
    return Model(cached_program(folder, address, key, calibrated), threads)


def _cut(texts: Sequence[Sequence[int]], length: int) -> list[list[int]]:
    return [list(text[start : start + length]) for text in texts for start in range(0, len(text), length)]


def _spans(texts: Sequence[Sequence[int]], position: int, length: int) -> list[Span]:
    """The tokens of some texts from a position on, where each text has pages for `length`."""
    pages = pages_for(length)
    return [
        Span(text[position:], position, range(i * pages, (i + 1) * pages), len(text) - position)
        for i, text in enumerate(texts)
    ]


def _written(stepper: Stepper, length: int) -> Iterator[list[int]]:
    """Texts that the model samples at a temperature of 1, each after a seeded random token."""
    rng, pages = np.random.default_rng(0), pages_for(length)
    together = min(max(_MOST_CACHE // (pages * stepper.page_bytes), 1), _TEXTS)
    pool = np.zeros((together * pages, stepper.page_bytes), np.uint8)
    common = max(int(stepper.vocabulary * _COMMON), 1)
    for done in range(0, _TEXTS, together):
        texts = rng.integers(common // 16, common, (min(together, _TEXTS - done), 1)).tolist()
        for position in range(length - 1):
            report("write sample texts", done * length + position * len(texts), _TEXTS * length)
            for text, logits in zip(texts, stepper.run(_spans(texts, position, length), pool), strict=True):
                text.append(_drawn(logits, rng.random()))
        yield from texts


def _drawn(logits: Array, uniform: float) -> int:
    if not np.isfinite(peak := logits.max()):
        raise InvalidModel("The model cannot be calibrated: its logits are not finite.")
    sums = np.exp(logits - peak).cumsum()
    return min(int(sums.searchsorted(sums[-1] * uniform)), len(sums) - 1)


def _samples(stepper: Stepper, texts: Sequence[Sequence[int]], length: int) -> Iterator[dict[str, Array]]:
    tried = [text[:_TRIED_LENGTH] for text in texts[:_TRIED_TEXTS]]
    pages = max(pages_for(length), len(tried) * pages_for(_TRIED_LENGTH))
    pool = np.zeros((pages, stepper.page_bytes), np.uint8)
    yield stepper.feeds(_spans(tried, 0, _TRIED_LENGTH), pool)
    for text in texts:
        yield stepper.feeds(_spans([text], 0, length), pool)
