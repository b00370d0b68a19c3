"""`tune=`: times variants of the heavy kernels, and remembers the fastest for this processor.

A *site* is a layer for which a pass has several variants. They are timed inside the whole model, so that they meet
caches as they will in use. One compile tries a variant at every site at once, and the profile tells the sites apart.
"""

from __future__ import annotations

import dataclasses
import hashlib
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from gearline.compiler.options import Options
from gearline.errors import InvalidFile, InvalidInput, InvalidOption
from gearline.graph.dims import typical_length
from gearline.measure.trial import Build, Feeds, Trial
from gearline.observe.profile import Row
from gearline.passes.choices import Choices, Site
from gearline.program.dtypes import dtype_named
from gearline.program.record import Program
from gearline.runtime.image import check_processor
from gearline.system.cpus import default_threads, processor_name, usable_cpus
from gearline.system.disk_cache import tuning_cache

_SECONDS = 0.5  # for each comparison
_FEWEST_RUNS = 5
_CLEAR_GAIN = 0.97  # a smaller difference may be noise


@dataclasses.dataclass(frozen=True)
class _Variant:
    picks: Mapping[str, str]  # where it departs from the defaults
    model: Trial
    sites: Mapping[str, Site]


def tuned(build: Build, options: Options, sample: Feeds | None, threads: int | None) -> Program:
    def variant(picks: Mapping[str, str]) -> _Variant:
        choices = Choices(picks)
        return _Variant(picks, build(dataclasses.replace(options, choices=choices)), choices.sites)

    def changed(base: _Variant, wanted: Sequence[tuple[str, str]]) -> _Variant:
        """`base` with those wanted picks that the options allow: one may pack its weights too large for their pool."""
        try:
            return variant({**base.picks, **dict(wanted)}) if wanted else base
        except InvalidOption:
            half = len(wanted) // 2
            return changed(changed(base, wanted[:half]), wanted[half:]) if half else base

    best = variant({})
    check_processor(best.model.program)
    feeds = sample or _plain_feeds(best.model.program)
    used = min(threads or default_threads(), usable_cpus())
    conditions = f"{processor_name()} {used} {options.weight_pool} {[np.shape(x) for x in feeds.values()]}"
    picks: dict[str, str] = {}
    # A pass's picks decide which sites later passes meet, so the families are settled in the passes' order.
    while family := next((site.family for key, site in best.sites.items() if key not in picks), None):
        members = {key: site for key, site in best.sites.items() if site.family == family and key not in picks}
        winners = {key: pick for key in members if (pick := _recall(_entry(conditions, key)))}
        unknown = {key: site for key, site in members.items() if key not in winners}
        ratios = {key: {site.variants[0]: _CLEAR_GAIN} for key, site in unknown.items()}
        for number in range(1, max((len(site.variants) for site in unknown.values()), default=0)):
            other = changed(best, [(k, x.variants[number]) for k, x in unknown.items() if number < len(x.variants)])
            if tried := other.picks.keys() - best.picks.keys():
                old, new = _profiles(best.model, other.model, feeds)
                for key in tried:
                    ratios[key][other.picks[key]] = _seconds(new, unknown[key]) / _seconds(old, unknown[key])
        for key, found in ratios.items():
            winners[key] = min(found, key=found.__getitem__)
            _remember(_entry(conditions, key), winners[key])
        best = changed(best, [(key, pick) for key, pick in winners.items() if pick != members[key].variants[0]])
        picks |= {key: best.picks.get(key, site.variants[0]) for key, site in members.items()}
    program = best.model.program
    return dataclasses.replace(program, options=dataclasses.replace(program.options, tuning=picks))


def _plain_feeds(program: Program) -> Feeds:
    """Feeds of ones, at the lengths that the compiler takes for typical, or those of the first gear."""
    feeds, lengths = {}, dict(*program.gears.bindings[:1])
    for value in program.state.fed(program.inputs):
        if value.name not in program.defaults and value.shape is not None:
            for axis, name in enumerate(value.shape):
                if isinstance(name, str) and name not in lengths:
                    lengths[name] = int(np.clip(typical_length(axis), *program.ranges[name]))
            shape = [lengths[n] if isinstance(n, str) else n for n in value.shape]
            feeds[value.name] = np.ones(shape, dtype_named(value.dtype or "float64"))
    return feeds


def _profiles(old: Trial, new: Trial, feeds: Feeds) -> tuple[list[Row], list[Row]]:
    """Profiles two models in alternating runs, so that a busy spell on the machine hits both."""
    end = time.perf_counter() + _SECONDS
    with old.profile() as first, new.profile() as second:
        while len(first.runs) < _FEWEST_RUNS or time.perf_counter() < end:
            try:
                old.run(feeds, state=old.new_state())
            except InvalidInput as error:
                raise InvalidOption(
                    f"tune needs inputs that the model takes: pass tune=feeds. {error}", option="tune"
                ) from None
            new.run(feeds, state=new.new_state())
    return first.rows, second.rows


def _seconds(rows: list[Row], site: Site) -> float:
    return sum(row.seconds for row in rows if not site.nodes.isdisjoint(row.nodes)) + 1e-9


def _entry(conditions: str, key: str) -> str:
    return hashlib.sha256(f"{conditions} {key}".encode()).hexdigest()


def _recall(entry: str) -> str:
    return (tuning_cache().read(entry) or b"").decode()


def _remember(entry: str, pick: str) -> None:
    cache = tuning_cache()
    with suppress(InvalidFile):
        cache.trim(cache.write(entry, pick.encode()))
