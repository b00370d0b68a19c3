"""Reads the files that hold a run's inputs: arrays in .npy and .npz files, and images."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from gearline.cli.output import notice
from gearline.errors import InvalidInput
from gearline.runtime.arrays import Array

if TYPE_CHECKING:
    from PIL.Image import Image

_NUMPY_FILES = (b"\x93N", b"PK")  # how .npy and .npz files start
_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # tags of TIFF
_WHITE_IS_ZERO, _UNSIGNED = 0, 1
# Pillow widens these levels of a PNG file to 8 bits, but not the level that stands for transparency.
_KEY_SCALES = {"L;2": 85, "L;4": 17}


def one_array(path: Path) -> Array:
    if isinstance(array := _read(path, or_image=True), dict):
        raise InvalidInput(f"{path} holds named arrays. Pass it with --inputs.", path=path)
    return array


def named_arrays(path: Path, advice: str) -> dict[str, Array]:
    if not isinstance(arrays := _read(path), dict):
        raise InvalidInput(f"{path} holds one array, without a name. {advice}", path=path)
    return arrays


def _read(path: Path, *, or_image: bool = False) -> Array | dict[str, Array]:
    """Reads a file by its contents, whatever its name."""
    try:
        with path.open("rb") as file:
            if or_image and not file.peek(2).startswith(_NUMPY_FILES):
                return read_pixels(file, path)
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            return {name: np.asarray(array) for name, array in loaded.items()}
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror or error}.", path=path) from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InvalidInput(f"{path} is not a whole .npy or .npz file of numbers or text.", path=path) from None


def read_pixels(file: BinaryIO, path: Path) -> Array:
    """The 8-bit RGB pixels that a viewer would show, as `[1, H, W, 3]`: upright, and white where transparent."""
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise InvalidInput(
            f"{path} is no .npy file, and reading an image needs Pillow: pip install pillow", path=path
        ) from None
    try:
        with PIL.Image.open(file) as image:
            if getattr(image, "is_animated", False):
                notice(f"note: {path} holds several images, of which the first is read.")
            _correct_colour_key(image)
            PIL.ImageOps.exif_transpose(image, in_place=True)
            pixels = _with_alpha(image)
    except PIL.UnidentifiedImageError:
        raise InvalidInput(f"{path} cannot be read as an image, and is no .npy file either.", path=path) from None
    except (OSError, ValueError, SyntaxError, EOFError, PIL.Image.DecompressionBombError) as error:
        raise InvalidInput(f"{path} cannot be read as an image: {error}.", path=path) from None
    colours, alpha = pixels[None, ..., :3], pixels[None, ..., 3:]
    if (alpha == 255).all():
        return np.ascontiguousarray(colours)
    notice(f"note: {path} has transparent parts, and is read on a white background.")
    return (255 - ((255 - colours).astype(np.uint16) * alpha + 127) // 255).astype(np.uint8)


def _correct_colour_key(image: Image) -> None:
    """Makes the one colour that a PNG file may call transparent comparable with the pixels. They must not be loaded."""
    if image.format == "PNG" and "transparency" in image.info:
        stored_as = getattr(image, "tile")[0][3]  # noqa: B009
        if stored_as == "RGB;16B":
            raise ValueError("its transparent colour has 16 bits, which Pillow drops. Give it an alpha channel")
        if stored_as in _KEY_SCALES:
            image.info["transparency"] *= _KEY_SCALES[stored_as]


def _with_alpha(image: Image) -> Array:
    """RGBA in 8 bits. Pillow scales deep colour itself, but would clip deep grey."""
    tags: Any = getattr(image, "tag_v2", {})
    is_deep = image.mode.startswith(("I", "F"))
    has_range = image.format in ("PNG", "PPM", "TIFF", "JPEG2000") and image.mode != "F"
    bits = max(tags.get(_BITS, [16]))
    if set(tags.get(_SAMPLE_FORMAT, ())) - {_UNSIGNED} or (is_deep and (not has_range or bits > 16)):
        raise ValueError(
            "its pixels are floats, signed or of 32 bits, so nothing says which values are black and white. "
            "Scale it yourself, and pass an .npy file"
        )
    if not is_deep:
        return np.asarray(image.convert("RGBA"))
    levels, white = np.asarray(image).astype(np.int32), (1 << bits) - 1
    alpha = np.where(levels == image.info.get("transparency", -1), 0, 255)
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        levels = white - levels
    grey = (levels * 255 + white // 2) // white
    return np.stack([grey, grey, grey, alpha], axis=-1).astype(np.uint8)
