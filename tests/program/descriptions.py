"""Reads and replaces a file's description, by docs/file-format.md alone."""

import json
import struct
import zlib


def description_of(data):
    offset, size = struct.unpack_from("<QQ", data, 12)
    return json.loads(data[offset : offset + size])


def with_description(data, description):
    """A file whose checksums are all right. The description is bytes, or what JSON can write."""
    text = description if isinstance(description, bytes) else json.dumps(description).encode()
    header = data[:12] + struct.pack("<QQI", len(data), len(text), zlib.crc32(text)) + data[32:52]
    return header + struct.pack("<I", zlib.crc32(header)) + data[56:] + text
