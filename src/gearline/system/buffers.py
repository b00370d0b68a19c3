"""Where Python's buffers lie in memory."""

from __future__ import annotations

import numpy as np

HUGE_PAGE = 2 << 20


def buffer_address(buffer: memoryview | bytes) -> int:
    return int(np.frombuffer(buffer, np.uint8).__array_interface__["data"][0])
