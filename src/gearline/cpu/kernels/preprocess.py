"""From uint8 pixels to a model's input in one pass, a row of the result at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Stored
from gearline.codegen.values import Val
from gearline.cpu.kernels.pixels import Pixel, Row, copy
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, F64, I32, I64
from gearline.images import LIMITS, TO_THE_EDGE
from gearline.ops.preprocess import Form, Values, source_size

_STRIP = 16  # rows in one piece of work, which share the table of columns


_Vectors: TypeAlias = Iterator[tuple[Dim, Sequence[Val]]]  # a column of the result, and the channels from there on


@dataclass(frozen=True)
class _Axis:
    """The `length` source pixels from `start` on become the `inner` pixels of the result from `before` on."""

    start: Dim
    length: Dim
    before: Dim
    inner: Dim


@dataclass(frozen=True)
class _Strip:
    """What a filter works from."""

    new_row: Callable[[], Row]
    colour: Callable[[Pixel], list[Val]]
    down: _Axis
    across: _Axis
    channels: int
    source_width: Dim  # the crop is known only inside the kernel, so these two size the scratch memory
    result_width: Dim


def preprocess(k: Builder, form: Form, x: Stored, values_of: Callable[[Dim], Values], y: Stored) -> None:
    size, channels, lanes = y.shape[1:3] if form.channels_last else y.shape[2:], form.channels, k.target.lanes
    planes, step = (1, channels) if form.channels_last else (channels, 1)
    lines = [k.scratch(F32, step * (size[1] + 2 * lanes)) for _ in range(planes)]
    strips = dims.ceildiv(size[0], _STRIP)
    for n, strip in k.grid((y.shape[0], strips), _STRIP * size[1] * 16):
        values = values_of(n)
        down, across = _checked_axes(k, form, values, source_size(form.format, x.shape), size)

        def new_row() -> Row:
            return Row(k, form.format, x, n, across.start, across.length, values["alpha_first"][0])

        def fill(start: Dim, stop: Dim) -> None:
            for i in k.loop(start * step, stop * step, lanes):
                for line in lines:
                    line[i + k.lane] = values["pad_value"][0]

        colour = _colour(k, form, values)
        vectors = _FILTERS[form.filter](k, _Strip(new_row, colour, down, across, channels, x.shape[2], size[1]))
        means = [(mean.to(F64) / form.scale).to(F32) for mean in values["mean"]]
        gains = [(form.scale / std.to(F64)).to(F32) for std in values["std"]]
        for row in k.loop(strip * _STRIP, dims.minimum((strip + 1) * _STRIP, size[0])):
            # Each store may run past its end, so the three parts of a line are written from left to right.
            inside = k.within(row - down.before, down.inner)
            fill(0, k.index(k.select(inside, k.integer(across.before), k.integer(size[1])), 0))
            for _ in k.where(inside):
                for column, levels in vectors(row - down.before):
                    results = [(levels[c] - means[c]) * gains[c] for c in range(channels)]
                    place = (across.before + column) * step + k.lane
                    for c, result in enumerate(_interleaved(k, results) if step > 1 else results):
                        lines[c % planes][place + c // planes * lanes] = result
                fill(across.before + across.inner, size[1])
            for c, line in enumerate(lines):
                copy(k, y.at((n, row, 0, 0) if form.channels_last else (n, c, row, 0)), line, size[1] * step)


def _checked_axes(k: Builder, form: Form, values: Values, source: Sequence[Dim], size: Sequence[Dim]) -> list[_Axis]:
    """All that keeps the kernel inside its buffers is checked here, after the values have been read for good."""
    for name, (low, high) in LIMITS.items():
        for value in values.get(name, ()):
            if value.number is None:
                k.check((value >= low) & (value <= high), value, f"{name} has ", None, f", outside {low} to {high}")
    for channel, std in enumerate(values["std"]):
        if std.number is None:
            k.check(std.ne(0), k.constant(channel, I64), "std is 0 for channel ", None)
    axes = []
    for axis, (edge, side) in enumerate((("top", "height"), ("left", "width"))):
        start, length = (value.to(I64) for value in values["crop"][axis::2])
        before, after = (value.to(I64) for value in values["pad"][2 * axis : 2 * axis + 2])
        whole, inner = k.integer(source[axis]), k.integer(size[axis]) - before - after
        outside = f", which is outside the image's {side} of ", source[axis]
        k.check((start >= 0) & (start < whole), start, f"crop has its {edge} at ", None, *outside)
        length = k.select(length.eq(TO_THE_EDGE), whole - start, length)
        k.check(length > 0, length, f"crop has the {side} ", None)
        k.check(start + length <= whole, start + length, f"crop has {edge} + {side} = ", None, *outside)
        k.check(inner > 0, before + after, "pad takes ", None, f", which leaves nothing of the {side} ", size[axis])
        if form.filter == "none":
            total = length + before + after
            k.check(length.eq(inner), total, f"crop and pad give the {side} ", None, ", not the model's ", size[axis])
        axes.append(_Axis(*(k.index(value, 0) for value in (start, length, before, inner))))
    return axes


def _colour(k: Builder, form: Form, values: Values) -> Callable[[Pixel], list[Val]]:
    """Swaps and converts, in integers. The levels come back as floats."""
    yuv, (swap,) = form.format in ("NV12", "GREY"), values["swap"]

    def levels(pixel: Pixel) -> list[Val]:
        if form.format == "GREY":
            p = [pixel[0], *[k.constant(128, I32) if "matrix" in values else pixel[0]] * 2]
        else:
            p = [k.select(swap, pixel[other], pixel[c]) for c, other in enumerate((0, 2, 1) if yuv else (2, 1, 0))]
        if "matrix" in values:
            matrix, bias, converted = values["matrix"], values["bias"], []
            for c in range(form.channels):
                row = matrix[3 * c : 3 * c + 3]
                # The biases and the rounding are one number, which is worked out ahead of the loops.
                total = 128 - (row[0] * bias[0] + row[1] * bias[1] + row[2] * bias[2]) if yuv else bias[c] * 256 + 128
                total = row[0] * p[0] + row[1] * p[1] + row[2] * p[2] + total
                converted.append(k.smaller(k.larger(total >> 8, 0), 255))
            p = converted
        return [level.to(F32) for level in p[: form.channels]]

    return levels


def _interleaved(k: Builder, channels: Sequence[Val]) -> list[Val]:
    """Three vectors of channels as three vectors of pixels."""
    lanes, (first, second, third), vectors = k.target.lanes, channels, []
    for start in range(0, 3 * lanes, lanes):
        places = [divmod(start + lane, 3) for lane in range(lanes)]
        two = k.shuffle(first, second, [pixel + lanes * (c == 1) for pixel, c in places])
        vectors.append(k.shuffle(two, third, [lanes + p if c == 2 else lane for lane, (p, c) in enumerate(places)]))
    return vectors


def _ratio(k: Builder, axis: _Axis) -> Val:
    return k.integer(axis.length).to(F64) / k.integer(axis.inner).to(F64)


def _centre(k: Builder, axis: _Axis, position: Dim) -> Val:
    """Where the middle of a pixel of the result lies in the crop, whose pixel `i` covers `i` to `i + 1`."""
    return (k.integer(position).to(I32).to(F64) + 0.5) * _ratio(k, axis)


# Each filter sets up what the rows of a strip share, and returns a function that loops over the vectors of one row.
# Lanes past the end hold any levels.


def _unresized(k: Builder, strip: _Strip) -> Callable[[Dim], _Vectors]:
    down, across, source = strip.down, strip.across, strip.new_row()
    if source.phase != 0:  # whole vectors start only at even columns
        return _bilinear(k, strip)

    def vectors(row: Dim) -> _Vectors:
        source.fetch(down.start + row)
        for column in k.loop(0, across.inner, k.target.lanes):
            yield column, strip.colour(source.neighbours(column))

    return vectors


def _bilinear(k: Builder, strip: _Strip) -> Callable[[Dim], _Vectors]:
    """Converts only the four pixels under each result."""
    lanes, down, across = k.target.lanes, strip.down, strip.across
    sources = [strip.new_row(), strip.new_row()]
    columns, shares = k.scratch(I32, strip.result_width + lanes), k.scratch(F32, strip.result_width + lanes)
    words = [[k.scratch(I32, strip.result_width + lanes) for _ in range(source.word_count)] for source in sources]

    def locate(axis: _Axis, position: Dim) -> tuple[Val, Val]:
        """The first of two pixels, and the share of the second, which is 0 where that is outside the crop."""
        place = k.smaller(k.larger(_centre(k, axis, position) - 0.5, 0), k.integer(axis.length - 1).to(F64))
        return place.to(I32), (place - place.to(I32).to(F64)).to(F32)

    def blend(first: Sequence[Val], second: Sequence[Val], share: Val) -> list[Val]:
        return [k.fma(b - a, share, a) for a, b in zip(first, second, strict=True)]

    for i in k.loop(0, across.inner, lanes):
        first, shares[i + k.lane] = locate(across, i + k.lane)
        columns[i + k.lane] = first + k.integer(sources[0].phase).to(I32)

    def vectors(row: Dim) -> _Vectors:
        upper, share = locate(down, row)
        for n, source in enumerate(sources):
            source.fetch(down.start + dims.minimum(k.index(upper, 0) + n, down.length - 1))
        for i in k.loop(across.inner):
            column = columns[i]
            for source, places in zip(sources, words, strict=True):
                for place, word in zip(places, source.words(column), strict=True):
                    place[i] = word
        for i in k.loop(0, across.inner, lanes):
            at, levels = i + k.lane, []
            for source, places in zip(sources, words, strict=True):
                left, right = source.pair([place[at] for place in places], columns[at])
                levels.append(blend(strip.colour(left), strip.colour(right), shares[at]))
            yield i, blend(levels[0], levels[1], share)

    return vectors


def _antialiased(k: Builder, strip: _Strip) -> Callable[[Dim], _Vectors]:
    """A triangle as wide as two pixels of the coarser image. Rows are summed first, since that needs no gathers.

    Pillow rounds after each of its two passes, so it is up to one level from the exact result. Rounding once, to a
    whole level, keeps the difference at one level or none.
    """
    lanes, down, across, source = k.target.lanes, strip.down, strip.across, strip.new_row()
    sums = [k.scratch(F32, strip.source_width + 2 * lanes) for _ in range(strip.channels)]

    def taps(axis: _Axis, position: Dim) -> Iterator[tuple[Dim, Val]]:
        """A loop over the source pixels under the triangle, with their weights."""
        radius, centre = k.larger(_ratio(k, axis), 1), _centre(k, axis, position)
        first, last = k.larger((centre - radius + 0.5).to(I32), 0), k.integer(axis.length - 1).to(I32)
        offset, slope = (first.to(F64) + 0.5 - centre).to(F32), (1 / radius).to(F32)
        for tap in k.loop(k.index((radius * 2).to(I32) + 1, 0)):
            step = k.integer(tap).to(I32)
            weight = k.larger(1 - k.intrinsic("fabs", offset + step.to(F32)) * slope, 0)
            yield k.index(k.smaller(first + step, last), 0), k.select(first + step <= last, weight, 0)

    def vectors(row: Dim) -> _Vectors:
        count, row_weights = across.length + source.phase, k.variable(k.constant(0, F32))
        for i in k.loop(0, count, lanes):
            for plane in sums:
                plane[i + k.lane] = 0
        for y, weight in taps(down, row):
            with k.when(weight > 0):
                row_weights += weight
                source.fetch(down.start + y)
                for i in k.loop(0, count, lanes):
                    for plane, level in zip(sums, strip.colour(source.neighbours(i)), strict=True):
                        plane[i + k.lane] = k.fma(level, weight, plane[i + k.lane])
        for i in k.loop(0, across.inner, lanes):
            weights, *totals = (k.variable(k.constant(0, F32, lanes)) for _ in range(1 + strip.channels))
            for column, weight in taps(across, dims.minimum(i + k.lane, across.inner - 1)):
                weights += weight
                for total, plane in zip(totals, sums, strict=True):
                    total += plane[column + source.phase] * weight
            unit = 1 / (weights.get() * row_weights)
            yield i, [(total.get() * unit + 0.5).to(I32).to(F32) for total in totals]

    return vectors


_FILTERS = {"none": _unresized, "bilinear": _bilinear, "antialias": _antialiased}
