"""Where Gearline keeps what it can make again. It stands apart from the caches, so that finding it loads no LLVM."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("GEARLINE_CACHE_DIR") or platformdirs.user_cache_dir("gearline"))
