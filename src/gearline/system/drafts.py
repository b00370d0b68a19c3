"""The hidden names that a file has while it is being saved."""

from __future__ import annotations

import os
import zlib
from pathlib import Path


def draft_name(destination: Path, number: int | str) -> Path:
    """It follows from the destination's name, so that a later save finds what an earlier one has left."""
    return destination.with_name(f".gearline-{zlib.crc32(os.fsencode(destination.name)):08x}-{number}.part")
