"""The integer matrices between YUV and RGB, in which 256 stands for 1."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from gearline.images import Image

Matrix: TypeAlias = Sequence[Sequence[int]]

IDENTITY: Matrix = ((256, 0, 0), (0, 256, 0), (0, 0, 256))
TO_RGB: dict[str, Matrix] = {
    "bt601": ((298, 0, 409), (298, -100, -208), (298, 516, 0)),
    "bt601-wide": ((256, 0, 359), (256, -88, -183), (256, 454, 0)),
    "bt709": ((298, 0, 459), (298, -55, -136), (298, 541, 0)),
    "bt709-wide": ((256, 0, 403), (256, -48, -120), (256, 475, 0)),
}
TO_YUV: dict[str, Matrix] = {
    "bt601": ((66, 129, 25), (-38, -74, 112), (112, -94, -18)),
    "bt601-wide": ((77, 150, 29), (-43, -85, 128), (128, -107, -21)),
    "bt709": ((47, 157, 16), (-26, -87, 112), (112, -102, -10)),
    "bt709-wide": ((55, 183, 19), (-29, -99, 128), (128, -116, -12)),
}


def bias_of(standard: str) -> tuple[int, int, int]:
    return 0 if standard.endswith("-wide") else 16, 128, 128


def conversion(image: Image, channels: int) -> tuple[Matrix, Sequence[int]] | None:
    """The matrix and the bias for a model with this many channels, or None if the levels stay as they are."""
    to, standard = image.to or ("GREY" if channels == 1 else "RGB"), image.standard
    if image.matrix is not None:
        matrix = image.matrix
    elif image.format == "GREY" or (image.format, to) == ("NV12", "YUV"):
        return None
    elif image.format == "NV12":
        if to == "GREY":
            return ((256, 0, 0),) * 3, (0, 0, 0)
        matrix = TO_RGB[standard][:: -1 if to == "BGR" else 1]
    elif to == "GREY":
        return (TO_YUV[standard.removesuffix("-wide") + "-wide"][0],) * 3, (0, 0, 0)
    elif to == "YUV":
        matrix = TO_YUV[standard]
    else:
        return (IDENTITY[::-1], (0, 0, 0)) if to == "BGR" else None
    return matrix, image.bias or bias_of(standard)
