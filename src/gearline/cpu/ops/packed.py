"""Products and convolutions as the CPU computes them, on packed weights. `cpu/passes/select_kernels.py` makes them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Index, Source, Stored, broadcast_index
from gearline.codegen.values import Pointer, Val
from gearline.cpu.kernels.depthwise import Window, depthwise
from gearline.cpu.kernels.gemm import Gemm, Run, Stage, gemm, pack_panels
from gearline.cpu.kernels.loops import nest
from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.kernels.planar import planar, planar_pool
from gearline.cpu.kernels.small_groups import small_groups
from gearline.cpu.kernels.streaming import streaming_product
from gearline.cpu.ops.panels import unpacked
from gearline.graph import dims
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import F32, I16, Array, is_float, working
from gearline.ops.base import Access, Anchor
from gearline.ops.elementwise import broadcast_shapes
from gearline.ops.movement import Pad
from gearline.ops.pools import Pool
from gearline.ops.products import Conv, MatMul

_TILE_ROWS = 4
_UNROLLED_TAPS = 7
_POINTWISE = Conv((1, 1), (1, 1), (0, 0), (0, 0))


def live_share(conv: Conv, image: Shape, kernel: Shape) -> float:
    """About the share of a convolution's products that are left when tiles skip the taps that read only padding."""
    share = 1.0
    for axis, results in enumerate(map(dims.typical, conv.lengths(image, kernel))):
        size, length, stride = dims.typical(kernel[axis]), dims.typical(image[axis]), conv.strides[axis]
        mixed = _TILE_ROWS * (axis == len(image) - 1)  # a tile that reads one pixel computes all
        starts = [tap * conv.dilations[axis] - dims.typical(conv.before[axis]) for tap in range(min(size, 64))]
        outside = [max(-start, 0) + max(start + (results - 1) * stride + 1 - length, 0) for start in starts]
        dead = sum(min(max(pixels // stride - mixed, 0), results) for pixels in outside)
        share *= 1 - dead / max(len(starts) * results, 1)
    return share


def _product(op: MatMul | Conv, x: Array, w: Array) -> Sequence[Array]:
    """Evaluates a product as the microkernel does: floats sum in float32, and integers in int32."""
    dtype = working(x.dtype) if is_float(x.dtype) else I16
    return op.evaluate(x.astype(dtype), w.astype(dtype))


@dataclass(frozen=True)
class KernelForm(Anchor):
    """An anchor that only the CPU's passes make. It stands for one kernel, which `lower` writes."""

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class _Packed(KernelForm):
    tile: Tile
    columns: Dim

    def access(self, position: int) -> Access:
        return Access.DENSE if position or self.tile.in_matrices else Access.ROWS

    def _batch(self, w: Any) -> Shape:
        """The leading axes of the weights."""
        return tuple(w.shape[:-4])

    def _first_panel(self, k: Builder, w: Stored, leading: Shape, run: Run) -> Pointer:
        return w.at((*leading, 0, 0, 0, 0)).view(self.tile.operands.word)

    def _stage(self, k: Builder, w: Stored) -> Stage | None:
        return None


@dataclass(frozen=True)
class PackedMatMul(_Packed):
    kind = "matmul"
    packs: ClassVar[bool] = False  # whether `_first_panel` packs the weights

    def infer(self, a: Value, w: Value) -> Sequence[Type]:
        batch = broadcast_shapes(a.shape[:-2], self._batch(w))
        return [Type(self.tile.operands.sums, (*batch, a.shape[-2], self.columns))]

    def evaluate(self, a: Array, w: Array) -> Sequence[Array]:
        return _product(MatMul(), a, unpacked(w, self.tile, self.columns))

    def flops(self, a: Value, w: Value) -> Dim:
        return 2 * dims.product(self.infer(a, w)[0].shape) * a.shape[-1]

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        (a, w), (y,) = inputs, outputs
        own = self._batch(w)
        # Trailing batch axes along which the weights do not change are just more rows.
        spread = (1,) * (len(y.shape) - 2 - len(own)) + own
        cut = max((axis + 1 for axis, length in enumerate(spread) if length != 1), default=0)
        batch, rows = y.shape[:cut], y.shape[cut:-1]

        def place(index: Shape, row: Dim, column: Dim = 0) -> Shape:
            return *index, *dims.unravel(row, rows), column

        def addresses(index: Shape, row: Dim) -> Iterator[tuple[Dim, Val]]:
            yield 0, k.address(a.at(broadcast_index(place(index, row), a.shape)))

        def weights(index: Shape, run: Run) -> Pointer:
            return self._first_panel(k, w, broadcast_index(place(index, 0)[:-2], own), run)

        depth = a.shape[-1] // self.tile.operands.group
        product = Gemm(self.tile, batch, dims.product(rows), self.columns, 1, depth, addresses, weights, y, place)
        gemm(k, replace(product, stage=self._stage(k, w), packs=self.packs))


@dataclass(frozen=True)
class PackingMatMul(PackedMatMul):
    """A product of floats that packs its second operand as it goes, so that the panels never leave the cache."""

    packs = True

    def access(self, position: int) -> Access:
        return Access.ROWS

    def evaluate(self, a: Array, w: Array) -> Sequence[Array]:
        return _product(MatMul(), a, w)

    def _batch(self, w: Any) -> Shape:
        return tuple(w.shape[:-2])

    def _first_panel(self, k: Builder, w: Stored, leading: Shape, run: Run) -> Pointer:
        return pack_panels(k, self.tile, w, leading, run)


@dataclass(frozen=True)
class StreamingMatMul(KernelForm):
    """A float32 product of a few rows and one matrix. A new first axis has the sums of each `length` steps."""

    kind = "streaming"
    length: Dim

    def access(self, position: int) -> Access:
        return Access.ROWS

    def infer(self, a: Value, w: Value) -> Sequence[Type]:
        return [Type(a.dtype, (dims.ceildiv(w.shape[0], self.length), *a.shape[:-1], w.shape[1]))]

    def evaluate(self, a: Array, w: Array) -> Sequence[Array]:
        length = dims.static(self.length)
        return [np.stack([a[..., i : i + length] @ w[i : i + length] for i in range(0, len(w), length)])]

    def flops(self, a: Value, w: Value) -> Dim:
        return 2 * a.size * w.shape[1]

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        streaming_product(k, inputs[0], inputs[1], outputs[0], self.length)


@dataclass(frozen=True)
class PackedConv(_Packed):
    """A convolution as a gemm. The weights have a leading axis for the groups, each with `columns` outputs.

    A third input is a scalar with which to pad, in place of 0.
    """

    kind = "conv"
    conv: Conv
    kernel: tuple[int, ...]
    skips_padding: bool = False  # which takes finite weights

    def infer(self, x: Value, *_: Value) -> Sequence[Type]:
        image = self.conv.lengths(x.shape[1:-1], self.kernel)
        return [Type(self.tile.operands.sums, (x.shape[0], *image, self.columns * self.conv.groups))]

    def evaluate(self, x: Array, w: Array, fill: Array | int = 0) -> Sequence[Array]:
        conv, weights = self.conv, np.moveaxis(unpacked(w, self.tile, self.columns), 0, 1)
        (padded,) = Pad((0, *conv.before, 0), (0, *conv.after, 0)).evaluate(x, np.asarray(fill))
        return _product(conv.unpadded, padded, weights.reshape(*self.kernel, x.shape[-1] // conv.groups, -1))

    def flops(self, x: Value, *_: Value) -> Dim:
        return 2 * dims.product((*self.infer(x)[0].shape, *self.kernel)) * (x.shape[-1] // self.conv.groups)

    def padding(self, k: Builder, x: Stored, fill: Source | None = None) -> Pointer:
        """The pixel that taps outside the image read."""
        margin = dims.round_up(x.shape[-1], k.target.lanes) if self.conv.pads else 0
        pixel = k.scratch(x.dtype, margin)
        for i in k.vectors(margin):
            pixel[i] = fill.load(()) if fill else 0
        return pixel

    def addresses(self, k: Builder, x: Stored, zeros: Pointer) -> Callable[..., Iterator[tuple[Dim, Val]]]:
        """A function that loops over the taps of a result's pixel, each with the address of its channels."""
        conv = self.conv
        padded = [a != 0 or b != 0 for a, b in zip(conv.before, conv.after, strict=True)]

        def taps(pixel: Index) -> Iterator[tuple[Dim, Val]]:
            corner = [
                i * stride - before for i, stride, before in zip(pixel[1:], conv.strides, conv.before, strict=True)
            ]
            first = x.at((pixel[0], *corner, 0))

            def inside(tap: Shape) -> Val:
                axes = zip(corner, tap, conv.dilations, x.shape[1:-1], padded, strict=True)
                return k.all_of(*(k.within(start + t * d, length) for start, t, d, length, pads in axes if pads))

            def address(tap: Shape) -> tuple[Dim, Val]:
                distance = dims.dot([t * d for t, d in zip(tap, conv.dilations, strict=True)], x.strides[1:-1])
                return dims.dot(tap, dims.dense_strides(self.kernel)), k.address(first + distance)

            *outer, size = self.kernel
            whole = k.all_of(inside((0,) * len(self.kernel)), inside(tuple(n - 1 for n in self.kernel)))
            for _ in k.where(whole):
                for row in nest(k, outer):
                    yield from (address((*row, t)) for t in (range(size) if size <= _UNROLLED_TAPS else k.loop(size)))
            for _ in k.where(k.negated(whole)):
                for tap in nest(k, self.kernel):
                    number, place = address(tap)
                    yield number, k.select(inside(tap), place, k.address(zeros))

        return taps

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        (x, w, *fill), (y,), conv = inputs, outputs, self.conv
        channels, pixels, zeros = x.shape[-1] // conv.groups, y.shape[:-1], self.padding(k, x, *fill)
        taps_of, skipped = self.addresses(k, x, zeros), zeros if self.skips_padding else None

        def addresses(_: Shape, row: Dim) -> Iterator[tuple[Dim, Val]]:
            return taps_of(dims.unravel(row, pixels))

        def place(_: Shape, row: Dim, column: Dim) -> Shape:
            return *dims.unravel(row, pixels), column

        def weights(_: Shape, run: Run) -> Pointer:
            return self._first_panel(k, w, (0,), run)

        taps, rows = dims.static(dims.product(self.kernel)), dims.product(pixels)
        depth = channels // self.tile.operands.group
        product = Gemm(self.tile, (), rows, self.columns, taps, depth, addresses, weights, y, place, skipped)
        gemm(k, replace(product, groups=conv.groups, stage=self._stage(k, w)))


def is_pointwise(op: PackedConv) -> bool:
    """Whether it is a plain 1 x 1 convolution of float32 images."""
    return (type(op), op.conv, op.kernel, op.tile.operands.rows) == (PackedConv, _POINTWISE, (1, 1), F32)


@dataclass(frozen=True)
class _Unpacked(KernelForm):
    """A float32 convolution whose weights are not packed."""

    conv: Conv

    def access(self, position: int) -> Access:
        return Access.ROWS

    def infer(self, x: Value, w: Value) -> Sequence[Type]:
        return self.conv.infer(x, w)

    def evaluate(self, x: Array, w: Array) -> Sequence[Array]:
        return self.conv.evaluate(x, w)

    def flops(self, x: Value, w: Value) -> Dim:
        return 2 * dims.product((*self.infer(x, w)[0].shape, *w.shape[:-1]))


@dataclass(frozen=True)
class Depthwise(_Unpacked):
    """Has one channel and one output in each group, and rows of so few taps that they are unrolled."""

    finite: bool = False  # whether the weights are known to be, so that their products with padding can be left out

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        depthwise(k, inputs[0], Window.weighted(k, inputs[1], self.conv), outputs[0], skips_padding=self.finite)


@dataclass(frozen=True)
class SmallGroups(_Unpacked):
    kind = "small_groups"

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        small_groups(k, inputs[0], inputs[1], outputs[0], self.conv)


@dataclass(frozen=True)
class Planar(KernelForm):
    """A float32 convolution of `[batch, channels, *image]`, with weights `[parts, channels, *kernel, outputs]`.

    Each group's outputs are one part, or several in a row.
    """

    kind = "planar"
    conv: Conv

    def access(self, position: int) -> Access:
        return Access.DENSE if position else Access.ROWS

    def infer(self, x: Value, w: Value) -> Sequence[Type]:
        return [Type(x.dtype, (x.shape[0], w.shape[0] * w.shape[-1], *self.conv.lengths(x.shape[2:], w.shape[2:-1])))]

    def evaluate(self, x: Array, w: Array) -> Sequence[Array]:
        w = np.moveaxis(w, (1, 0), (-3, -2))
        (y,) = self.conv.evaluate(np.moveaxis(x, 1, -1), w.reshape(*w.shape[:-2], -1))
        return [np.moveaxis(y, -1, 1)]

    def flops(self, x: Value, w: Value) -> Dim:
        return 2 * dims.product((*self.infer(x, w)[0].shape, *w.shape[1:-1]))

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        planar(k, inputs[0], inputs[1], outputs[0], self.conv)


@dataclass(frozen=True)
class PlanarPool(KernelForm):
    """A pool of `[batch, channels, *image]`."""

    kind = "planar"
    pool: Pool

    def access(self, position: int) -> Access:
        return Access.ROWS

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(x.dtype, (*x.shape[:2], *self.pool.conv.lengths(x.shape[2:], self.pool.kernel)))]

    def evaluate(self, x: Array) -> Sequence[Array]:
        return [np.moveaxis(self.pool.evaluate(np.moveaxis(x, 1, -1))[0], -1, 1)]

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        planar_pool(k, inputs[0], outputs[0], self.pool)
