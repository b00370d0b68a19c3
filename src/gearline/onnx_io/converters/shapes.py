"""Operators that rearrange, repeat or join the elements of tensors."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.onnx_io.registry import Context, Ints, converts
from gearline.ops.movement import Slice, replaced


def distinct_axes(b: Context, axes: Ints, rank: int) -> list[int]:
    given = b.ints(axes)
    if len(set(chosen := [b.axis(axis, rank) for axis in given])) < len(given):
        raise ShapeError(f"the axes {given} are not distinct")
    return chosen


@converts("Identity")
def identity(b: Context, x: Value) -> Value:
    return x


def _is_free(length: Dim) -> bool:
    """Whether it is a signed number from data, rather than arithmetic on lengths."""
    return not dims.at_most(0, length) and any(atom.low < 0 for term in dims.terms_of(length) for atom in term)


def _without_zero(b: Context, length: Dim, old: Dim, size: Dim) -> Dim:
    """A requested length, in which 0 stands for the old one. `size` is the number of elements."""
    if length != 0 and not _is_free(length):
        if dims.is_static(length) or b.proves(length - 1) or dims.exact_quotient(old, length) is not None:
            return length
        if dims.exact_quotient(size, length) is not None:
            # Only an empty tensor can have a 0 here, and then it is meant as it stands. Transformers are full of such
            # lengths, and a case distinction in each would hide which are equal.
            b.require(
                dims.maximum(length - 1, -old),
                "a computed length is ", length, ", which without allowzero does not replace the length ", old,
            )  # fmt: skip
            return length
    return dims.select(dims.equality(length, 0), old, length)


def _inferred(b: Context, old: dims.Shape, lengths: list[Dim]) -> list[Dim]:
    """The lengths, with the one that is -1 worked out."""
    for length in lengths:
        b.require(length + (length == -1 or _is_free(length)), "a length must be -1 or more, but is ", length)
    unknown = [dims.select(length, 0, 1) if length == -1 or _is_free(length) else 0 for length in lengths]
    if all(flag == 0 for flag in unknown):
        return lengths
    b.require(1 - sum(unknown, 0), "at most one length may be -1, but ", sum(unknown, 0), " are")
    # Axes that stay are left out of the division, which so has a result even if one of them is empty.
    stay = {axis for axis, (a, c) in enumerate(zip(old, lengths, strict=False)) if a == c}
    whole = dims.product(length for axis, length in enumerate(old) if axis not in stay)
    known = [dims.select(-flag, length, 1) for flag, length in zip(unknown, lengths, strict=True)]
    rest = dims.product(length for axis, length in enumerate(known) if axis not in stay)
    if (missing := dims.exact_quotient(whole, rest)) is None:
        b.require(dims.maximum(rest - 1, -sum(unknown, 0)), "a length of -1 has no meaning beside one of 0")
        missing = whole // rest
    return [
        dims.maximum(dims.select(-flag, length, missing), 0) if _is_free(length) else missing if flag == 1 else length
        for flag, length in zip(unknown, lengths, strict=True)
    ]


@converts("Reshape")
def reshape(b: Context, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    lengths = b.lengths(shape)
    if not allowzero:
        if 0 in lengths[x.rank :]:
            raise ShapeError(f"a 0 in {lengths} copies a length that {list(x.shape)} does not have")
        lengths[: x.rank] = [_without_zero(b, new, old, x.size) for new, old in zip(lengths, x.shape, strict=False)]
    return b.reshape(x, _inferred(b, x.shape, lengths))


@converts("Flatten")
def flatten(b: Context, x: Value, *, axis: int = 1) -> Value:
    cut = axis if axis == x.rank else b.axis(axis, x.rank)
    return b.reshape(x, [dims.product(x.shape[:cut]), dims.product(x.shape[cut:])])


@converts("Squeeze")
def squeeze(b: Context, x: Value, axes: Ints | None = None) -> Value:
    if axes is None or not b.ints(axes):
        ones = b.ints(b.sizes([dims.select(dims.equality(length, 1), 1, 0) for length in x.shape]))
        axes = [axis for axis, is_one in enumerate(ones) if is_one]
    return b.squeeze(x, *b.ints(axes))


@converts("Unsqueeze")
def unsqueeze(b: Context, x: Value, axes: Ints) -> Value:
    return b.unsqueeze(x, *b.ints(axes))


@converts("Transpose")
def transpose(b: Context, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return b.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@converts("Expand")
def expand(b: Context, x: Value, shape: Value) -> Value:
    return b.expand(x, b.broadcast_shape(x.shape, [b.length(length) for length in b.lengths(shape)]))


@converts("Tile")
def tile(b: Context, x: Value, repeats: Value) -> Value:
    if len(counts := [b.length(count, "a number of repeats") for count in b.lengths(repeats)]) != x.rank:
        raise ShapeError(f"there must be a number of repeats for each axis of {x.type}, but there are {len(counts)}")
    for axis, (count, length) in enumerate(zip(counts, x.shape, strict=True)):
        if length == 1:
            x = b.expand(x, replaced(x.shape, axis, count))
        elif count != 1:
            copies = b.expand(b.unsqueeze(x, axis), replaced(x.shape, axis, count, length))
            x = b.reshape(copies, replaced(x.shape, axis, count * length))
    return x


@converts("Concat")
def concat(b: Context, *parts: Value, axis: int) -> Value:
    """As in ONNX Runtime, a part with nothing along the axis may have any other lengths."""
    if b.strict_concat or len({x.rank for x in parts}) > 1:
        return b.concat(parts, axis)
    axis = b.axis(axis, parts[0].rank)
    filled = [x for x in parts if x.shape[axis] != 0] or [parts[0]]
    shape = [_joined_length(filled, axis, other) for other in range(parts[0].rank)]
    fitted = []
    for x in filled:
        wanted, length = replaced(shape, axis, x.shape[axis]), x.shape[axis]
        for have, want in zip(x.shape, wanted, strict=True):
            test = dims.equality(have, want)
            message = "the lengths of the axes that are not joined must be equal, but are ", have, " and ", want
            b.require(test if dims.at_most(1, length) else dims.maximum(test, -length), *message)
        fitted.append(x if x.shape == wanted else b.emit(Slice((0,) * x.rank, (1,) * x.rank, wanted), x))
    return b.concat(fitted, axis)


def _joined_length(parts: Sequence[Value], axis: int, other: int) -> Dim:
    """The result's length on an axis that is not joined: that of a part which is not empty.

    Where only a run can tell which that is, a choice made at run time would hide from later operators that their
    lengths are equal. So a number above 1 is taken as meant, and a computed part as the new one beside a fed past.
    """
    lengths = [x.shape[other] for x in parts]
    if fixed := [n for n in lengths if isinstance(n, int) and n > 1]:
        return fixed[0]
    sure = [x for x in parts if dims.at_most(1, x.shape[axis])] or [x for x in parts if x.producer]
    if sure:
        return min((x.shape[other] for x in reversed(sure)), key=dims.depth)
    length = lengths[0]
    for x in parts[1:]:
        length = length if length == x.shape[other] else dims.select(x.shape[axis] - 1, x.shape[other], length)
    return length


def _image_shape(b: Context, x: Value, blocksize: int, mode: str) -> dims.Shape:
    b.choice("mode", mode, "DCR", "CRD")
    if x.rank != 4 or blocksize < 1:
        raise ShapeError(f"the input must have 4 axes and blocksize be positive, but they are {x.type} and {blocksize}")
    return x.shape


def _divided(b: Context, length: Dim, parts: int, what: str) -> Dim:
    b.require(-(length % parts), f"{what} must be a multiple of {parts}, but is ", length)
    return length // parts


@converts("DepthToSpace")
def depth_to_space(b: Context, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, depth, h, w), s = _image_shape(b, x, blocksize, mode), blocksize
    c = _divided(b, depth, s * s, "the number of channels")
    if mode == "DCR":
        blocks = b.transpose(b.reshape(x, [n, s, s, c, h, w]), [0, 3, 4, 1, 5, 2])
    else:
        blocks = b.transpose(b.reshape(x, [n, c, s, s, h, w]), [0, 1, 4, 2, 5, 3])
    return b.reshape(blocks, [n, c, h * s, w * s])


@converts("SpaceToDepth")
def space_to_depth(b: Context, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, height, width), s = _image_shape(b, x, blocksize, mode), blocksize
    h, w = _divided(b, height, s, "the height"), _divided(b, width, s, "the width")
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return b.reshape(b.transpose(b.reshape(x, [n, c, h, s, w, s]), order), [n, c * s * s, h, w])
