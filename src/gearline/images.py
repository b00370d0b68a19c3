"""The settings of image preprocessing. A loaded model gives them back, so this needs nothing of the compiler."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from gearline.errors import InvalidFile, InvalidOption
from gearline.validation import suggestion

PIXEL_BYTES = {"RGB": 3, "XRGB": 4, "GREY": 1, "NV12": 1}  # in the first plane of each format
STANDARDS = ("bt601", "bt601-wide", "bt709", "bt709-wide")
LONGEST_SIDE = 1 << 24
TO_THE_EDGE = -1  # as a length of a crop
PER_RUN = ("swap", "alpha_first", "crop", "matrix", "bias", "mean", "std", "pad", "pad_value")
LIMITS = {
    "crop": (TO_THE_EDGE, LONGEST_SIDE),
    "matrix": (-(1 << 15), (1 << 15) - 1),
    "bias": (0, 255),
    "pad": (0, LONGEST_SIDE),
}
_LARGEST_FILE = 1 << 20
_LARGEST_FLOAT = 3.4e38


@dataclass(frozen=True, kw_only=True)
class Image:
    """How to make a model's input from uint8 pixels: swap, crop, convert colour, resize, normalise, pad.

    Attributes:
        format: "RGB" `[N, H, W, 3]`, "XRGB" `[N, H, W, 4]`, "GREY" `[N, H, W, 1]` or "NV12" `[N, H * 3 / 2, W]`.
        size: The source's height and width. A dim name or -1 lets one vary. By default, the model's.
        swap: The source has B before R, or V before U.
        alpha_first: The colours of "XRGB" are bytes 1 to 3. Otherwise they are bytes 0 to 2.
        crop: Top, left, height and width. A length of -1 reaches to the edge.
        to: What the model takes: "RGB", "BGR", "YUV" or "GREY". By default "RGB", or "GREY" if it has one channel.
        standard: For conversions between YUV and RGB: "bt601", "bt601-wide", "bt709" or "bt709-wide".
        matrix: A 3 x 3 integer matrix to use in place of `to`, in which 256 stands for 1.
        bias: What is taken from YUV before the matrix, or added to the result for RGB. By default, the standard's.
        resize: True for the model's size less the padding, a height and a width, or False to refuse other sizes.
        antialias: Resize as Pillow's bilinear filter does, so that every source pixel counts.
        scale: The result is `(level * scale - mean) / std`, for levels from 0 to 255.
        mean: One number, or one for each channel.
        std: The same.
        pad: Top, bottom, left and right.
        pad_value: What the padding holds. It is not normalised.
        layout: The model's own, "NCHW" or "NHWC". By default, whichever has 1 or 3 channels.
        per_run: Fields that a run may give for each image. For the input "x", "crop" becomes the input "x.crop".
        max_bytes: The most bytes that one source image may have.
    """

    format: str = "RGB"
    size: tuple[int | str, int | str] | None = None
    swap: bool = False
    alpha_first: bool = True
    crop: tuple[int, int, int, int] | None = None
    to: str | None = None
    standard: str = "bt601"
    matrix: Sequence[Sequence[int]] | None = None
    bias: Sequence[int] | None = None
    resize: bool | tuple[int, int] = True
    antialias: bool = False
    scale: float = 1.0
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    pad: tuple[int, int, int, int] = (0, 0, 0, 0)
    pad_value: float = 0.0
    layout: str | None = None
    per_run: Sequence[str] = ()
    max_bytes: int | None = None

    def __new__(cls, *_: object, **given: object) -> Self:
        known = [field.name for field in fields(cls)]
        for name in given.keys() - known:
            raise InvalidOption(f"Image has no field {name!r}{suggestion(name, known)}", option=name)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        """Leaves only plain numbers and tuples, so that equal settings compare equal and can be written as JSON."""
        for field in fields(self):
            value, (wanted, clean) = getattr(self, field.name), _RULES[field.name]
            if value is not None or field.default is not None:
                try:
                    object.__setattr__(self, field.name, clean(value.tolist() if hasattr(value, "tolist") else value))
                except (TypeError, ValueError, OverflowError):
                    raise InvalidOption(
                        f"Image: {field.name} must be {wanted}, not {value!r}.", option=field.name, given=value
                    ) from None
        if self.matrix is not None and self.to is not None:
            raise InvalidOption("Image: matrix takes the place of to, so give only one of them.")
        if self.format == "GREY" and self.matrix is None and {"matrix", "bias"} & set(self.per_run):
            raise InvalidOption("Image: GREY is converted only if matrix is given, which per_run needs here.")


@dataclass(frozen=True)
class AippFile:
    """An AIPP file, read once, so that the cache's key and the compile see the same contents."""

    name: str
    text: str


def read_option(preprocess: object) -> dict[str, Image] | AippFile:
    """The option `preprocess`, with any file read."""
    if isinstance(preprocess, AippFile):
        return preprocess
    if isinstance(preprocess, str | os.PathLike):
        return _read_file(Path(preprocess))
    if preprocess is None:
        return {}
    if isinstance(preprocess, Mapping) and all(isinstance(image, Image) for image in preprocess.values()):
        return {str(name): image for name, image in preprocess.items()}
    raise InvalidOption(
        f"preprocess must map input names to gearline.Image, or be the path of an AIPP file, not {preprocess!r}.",
        option="preprocess",
        given=preprocess,
    )


def _read_file(path: Path) -> AippFile:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        raise InvalidOption(
            f"The AIPP file {path} cannot be read: {getattr(error, 'strerror', error)}.", option="preprocess", path=path
        ) from None
    if len(data) > _LARGEST_FILE:
        raise InvalidOption(
            f"{path} has more than {_LARGEST_FILE} bytes, which is too many for an AIPP file.",
            option="preprocess",
            path=path,
        )
    # Comments may be in any encoding, and all else is ASCII.
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    return AippFile(path.name, text.replace("\r\n", "\n").replace("\r", "\n"))


def to_records(images: Mapping[str, Image]) -> dict[str, dict[str, Any]]:
    """As a program stores them."""
    return {name: dict(vars(image)) for name, image in images.items()}


def from_records(records: Mapping[str, Mapping[str, Any]]) -> dict[str, Image]:
    """Fields that a later release has added are left out."""
    try:
        return {name: Image(**{k: v for k, v in record.items() if k in _RULES}) for name, record in records.items()}
    except InvalidOption as error:
        raise InvalidFile(f"The model's description of its preprocessing is not well formed. {error}") from None


_Clean = Callable[[Any], Any]  # raises TypeError or ValueError


def _checked(value: Any, holds: bool) -> Any:
    if not holds:
        raise ValueError
    return value


def _one_of(*names: str, note: str = "") -> tuple[str, _Clean]:
    return f"one of {', '.join(map(repr, names))}{note}", lambda value: str(_checked(value, value in names))


def _integer(low: int, high: int) -> _Clean:
    return lambda n: int(_checked(n, isinstance(n, numbers.Integral) and low <= int(n) <= high))


def _real(value: Any) -> float:
    return float(_checked(value, isinstance(value, numbers.Real) and abs(float(value)) <= _LARGEST_FLOAT))


def _divisor(value: Any) -> float:
    """Infinity is allowed, and blanks a channel."""
    return float(_checked(value, isinstance(value, numbers.Real) and math.fabs(value) >= 1 / _LARGEST_FLOAT))


def _several(clean: _Clean, *counts: int) -> _Clean:
    return lambda items: tuple(map(clean, _checked(items, not isinstance(items, str) and len(items) in counts)))


def _by_channel(clean: _Clean) -> _Clean:
    return lambda value: clean(value) if isinstance(value, numbers.Real) else _several(clean, 1, 3)(value)


def _side(length: Any) -> int | str:
    return length if isinstance(length, str) else int(_checked(_integer(-1, LONGEST_SIDE)(length), length != 0))


def _crop(box: Any) -> object:
    top, left, height, width = box = _several(_integer(*LIMITS["crop"]), 4)(box)
    return _checked(box, min(top, left) >= 0 and 0 not in (height, width))


def _per_run(names: Any) -> object:
    _checked(names, set(names) <= set(PER_RUN))
    return tuple(name for name in PER_RUN if name in names)


_SWITCH: tuple[str, _Clean] = "True or False", lambda value: bool(_checked(value, value in (True, False)))
_RULES: dict[str, tuple[str, _Clean]] = {
    "format": _one_of(*PIXEL_BYTES, note=" (BGR and NV21 are these with swap=True)"),
    "size": (f"a height and a width, each a length from 1 to {LONGEST_SIDE}, a dim name or -1", _several(_side, 2)),
    "swap": _SWITCH,
    "alpha_first": _SWITCH,
    "crop": ("top and left, each at least 0, and then height and width, each at least 1 or else -1", _crop),
    "to": _one_of("RGB", "BGR", "YUV", "GREY"),
    "standard": _one_of(*STANDARDS),
    "matrix": ("3 x 3 integers that fit 16 bits", _several(_several(_integer(*LIMITS["matrix"]), 3), 3)),
    "bias": ("3 integers from 0 to 255", _several(_integer(*LIMITS["bias"]), 3)),
    "resize": (
        "True, False, or a height and a width",
        lambda value: value if isinstance(value, bool) else _several(_integer(1, LONGEST_SIDE), 2)(value),
    ),
    "antialias": _SWITCH,
    "scale": ("a finite number other than 0", lambda value: _divisor(_real(value))),
    "mean": ("a finite number, or one for each channel", _by_channel(_real)),
    "std": ("a number other than 0, or one for each channel", _by_channel(_divisor)),
    "pad": ("top, bottom, left and right, each at least 0", _several(_integer(*LIMITS["pad"]), 4)),
    "pad_value": ("a finite number", _real),
    "layout": _one_of("NCHW", "NHWC"),
    "per_run": (f"a list of some of {', '.join(map(repr, PER_RUN))}", _per_run),
    "max_bytes": ("a positive integer", _integer(1, 1 << 48)),
}
