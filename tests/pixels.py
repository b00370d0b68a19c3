"""The rules of image preprocessing in plain NumPy. This shares nothing with the source."""

import numpy as np

from tests.support import parse

YUV_TO_RGB = [[298, 0, 409], [298, -100, -208], [298, 516, 0]]
RGB_TO_YUV = [[66, 129, 25], [-38, -74, 112], [112, -94, -18]]
NARROW = (16, 128, 128)


def passing(shape, dtype="float"):
    """A model that gives back its input."""
    return parse(f"g ({dtype}[{shape}] x) => ({dtype}[{shape}] y) {{ y = Identity(x) }}")


def random_pixels(format_, count, height, width):
    channels = {"RGB": 3, "XRGB": 4, "GREY": 1}.get(format_)
    shape = (count, height, width, channels) if channels else (count, height * 3 // 2, width)
    return np.random.default_rng(height * width).integers(0, 256, shape, np.uint8)


def stretched(p, axis, new):
    old = p.shape[axis]
    places = (np.arange(new) + 0.5) * old / new - 0.5
    return np.apply_along_axis(lambda line: np.interp(places, np.arange(old), line), axis, p)


def expected(
    source, format_, *, swap=False, alpha_first=True, crop=None, matrix=None, bias=NARROW, resize=None, mean=0, std=1,
    pad=(0, 0, 0, 0), pad_value=0,
):  # fmt: skip
    """One image, with the channels first."""
    p = source.astype(np.int64)
    if format_ == "NV12":
        height = len(p) * 2 // 3
        y, x = np.indices((height, p.shape[1]))
        u, v = p[height + y // 2, x // 2 * 2], p[height + y // 2, x // 2 * 2 + 1]
        p = np.array([p[:height], v, u] if swap else [p[:height], u, v])
    else:
        p = np.moveaxis(p, 2, 0)[int(format_ == "XRGB" and alpha_first) :][:3]
        p = p[::-1] if swap else p
    if crop is not None:
        top, left, height, width = crop
        p = p[:, top : top + height, left : left + width]
    if matrix is not None:
        before, after = (bias, (0, 0, 0)) if format_ == "NV12" else ((0, 0, 0), bias)
        sums = [sum(matrix[i][j] * (p[j] - before[j]) for j in range(3)) for i in range(3)]
        p = np.clip([np.floor((sums[i] + 128) / 256) + after[i] for i in range(3)], 0, 255)
    if resize is not None:
        p = stretched(stretched(p, 1, resize[0]), 2, resize[1])
    p = (p - np.reshape(mean, (-1, 1, 1))) / np.reshape(std, (-1, 1, 1))
    return np.pad(p, [(0, 0), pad[:2], pad[2:]], constant_values=pad_value).astype(np.float32)
