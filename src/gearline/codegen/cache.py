"""Compiles kernels in parallel, and keeps them on disk, so that equal IR is compiled once per machine."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from gearline.codegen.llvm import WORKERS, compile_module, recipe
from gearline.errors import InvalidFile
from gearline.system import budget
from gearline.system.cpus import unpinned, usable_cpus
from gearline.system.disk_cache import kernel_cache
from gearline.target import Target


def cached_objects(
    modules: Sequence[str], target: Target, progress: Callable[[int, int], None] | None = None
) -> list[bytes]:
    """The object code of each module of IR. After each one, `progress` hears how many are done, and of how many."""
    cache, prefix = kernel_cache(), recipe(target)
    keys = [hashlib.sha256(f"{prefix}\n{text}".encode()).hexdigest() for text in modules]
    known, objects, written = {key: cache.read(key) for key in keys}, [], 0
    missing = {key: text for key, text in zip(keys, modules, strict=True) if known[key] is None}
    threads = budget.affordable_threads(min(WORKERS, usable_cpus()))
    pool = ThreadPoolExecutor(max(threads, 1))
    try:
        build = functools.partial(compile_module, target=target)
        try:
            with unpinned():
                compiled = (pool.map if threads else map)(build, missing.values())
        except RuntimeError:  # the system refuses a thread, or Python does because the main thread has ended
            compiled = map(build, missing.values())
        for key in keys:
            if (code := known[key]) is None:
                known[key] = code = next(compiled)
                with suppress(InvalidFile):
                    written += cache.write(key, code)
            objects.append(code)
            if progress:
                progress(len(objects), len(modules))
    finally:
        pool.shutdown(cancel_futures=True)
        cache.trim(written)
    return objects
