import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from gearline import InvalidInput
from gearline.cli.input_files import read_pixels

RAMP = np.arange(256, dtype=np.uint8).reshape(8, 32)
COLOURS = np.stack([RAMP, RAMP[::-1], RAMP[:, ::-1]], axis=-1)


def encoded(image, format, **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def read(data):
    (pixels,) = read_pixels(io.BytesIO(data), Path("photo"))
    assert pixels.dtype == np.uint8
    return pixels


def grey(data):
    pixels = read(data)
    assert (pixels == pixels[..., :1]).all()
    return pixels[..., 0].tolist()


def png(width, bits, colour_type, row, transparent=None):
    """A file of one row, in forms that Pillow does not write."""
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, 1, bits, colour_type, 0, 0, 0))]
    chunks += [(b"tRNS", transparent)] * bool(transparent) + [(b"IDAT", zlib.compress(b"\0" + row)), (b"IEND", b"")]
    parts = (len(data).to_bytes(4) + name + data + zlib.crc32(name + data).to_bytes(4) for name, data in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def tiff(width, bits, row, photometric=1, sample_format=1):
    tags = {256: width, 257: 1, 258: bits, 262: photometric, 273: 8, 279: len(row), 339: sample_format}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(row)) + row + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("format", ["PNG", "BMP", "PPM", "TIFF", "TGA"])
def test_ordinary_pixels_are_exact(format, capsys):
    np.testing.assert_array_equal(read(encoded(COLOURS, format)), COLOURS)
    assert (grey(encoded(RAMP, format)), capsys.readouterr().err) == (RAMP.tolist(), "")


@pytest.mark.parametrize(("format", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("JPEG2000", "<u2")])
def test_sixteen_bits_are_scaled(format, dtype):
    assert grey(encoded((RAMP * np.uint16(257)).astype(dtype), format)) == RAMP.tolist()


@pytest.mark.parametrize(
    "data",
    [
        b"P5 4 1 65535\n" + struct.pack(">4H", 0, 0x5555, 0xAAAA, 0xFFFF),
        b"P5 4 1 1023\n" + struct.pack(">4H", 0, 341, 682, 1023),
        tiff(4, 12, bytes.fromhex("000555aaafff")),
        tiff(4, 16, struct.pack("<4H", 0xFFFF, 0xAAAA, 0x5555, 0), photometric=0),
        png(4, 16, 2, bytes(level for level in (0, 85, 170, 255) for _ in range(6))),
        png(4, 2, 0, bytes([0b00011011])),
    ],
    ids=["pgm", "10-bit pgm", "12-bit tiff", "white is zero", "16-bit colour", "2 bits"],
)
def test_levels_are_scaled_by_the_files_own_range(data):
    assert grey(data) == [[0, 85, 170, 255]]


@pytest.mark.parametrize(
    "data",
    [
        encoded(RAMP / np.float32(255), "TIFF"),
        encoded(RAMP.astype(np.int32), "TIFF"),
        tiff(2, 16, struct.pack("<2h", -1000, 1000), sample_format=2),
        tiff(2, 8, struct.pack("<2b", -100, 100), sample_format=2),
        tiff(2, 32, struct.pack("<2I", 0, 1 << 31)),
    ],
    ids=["float", "int32", "int16", "int8", "uint32"],
)
def test_levels_without_a_range_are_refused(data):
    with pytest.raises(InvalidInput, match="which values are black and white"):
        read(data)


def with_palette():
    image = Image.fromarray(np.uint8([[0, 1, 2]]))
    image.putpalette([9, 9, 9, 0, 0, 0, 85, 85, 85])
    return image


@pytest.mark.parametrize(
    "data",
    [
        encoded(np.uint8([[[9, 0, 7, 0], [0, 0, 0, 255], [0, 0, 0, 170]]]), "PNG"),
        encoded(np.uint8([[[9, 0], [0, 255], [0, 170]]]), "TIFF"),
        encoded(with_palette(), "GIF", transparency=0),
        encoded(with_palette(), "PNG", transparency=b"\0\xff\xff"),
        encoded(np.uint8([[9, 0, 85]]), "PNG", transparency=9),
        png(3, 16, 0, struct.pack(">3H", 9, 0, 0x5555), struct.pack(">H", 9)),
        png(3, 2, 0, bytes([0b10000100]), struct.pack(">H", 2)),
    ],
    ids=["rgba", "grey and alpha", "gif", "palette", "key", "16-bit key", "2-bit key"],
)
def test_what_is_transparent_shows_white_and_not_its_hidden_colour(data, capsys):
    assert grey(data) == [[255, 0, 85]]
    assert "on a white background" in capsys.readouterr().err


@pytest.mark.parametrize(("format", "scale"), [("PNG", 1), ("TIFF", 1), ("PNG", 257), ("TIFF", 257)])
@pytest.mark.parametrize(("orientation", "upright"), [(2, np.fliplr), (5, np.transpose), (8, np.rot90)])
def test_a_photo_is_turned_upright(format, scale, orientation, upright):
    exif = Image.Exif()
    exif[0x0112] = orientation
    levels = RAMP if scale == 1 else RAMP * np.uint16(scale)
    assert grey(encoded(levels, format, exif=exif)) == upright(RAMP).tolist()


def test_of_several_frames_the_first_is_read_with_a_note(capsys):
    data = encoded(RAMP, "TIFF", save_all=True, append_images=[Image.fromarray(~RAMP)])
    assert grey(data) == RAMP.tolist()
    assert "several images" in capsys.readouterr().err


@pytest.mark.parametrize("data", [b"", b"text", encoded(COLOURS, "PNG")[:60], png(1, 16, 2, bytes(6), bytes(6))])
def test_what_cannot_be_read_is_refused(data):
    with pytest.raises(InvalidInput, match="cannot be read as an image"):
        read(data)
