"""What a compiled file will need, found without loading it."""

from __future__ import annotations

from collections.abc import Mapping

from gearline.errors import InvalidOption
from gearline.program import file
from gearline.runtime.arena import arena_bytes
from gearline.runtime.image import LoadedImage
from gearline.system.cpus import usable_cpus
from gearline.system.reading import PathOrBuffer
from gearline.validation import optional_count


def workspace_bytes(source: PathOrBuffer, *, dims: Mapping[str, int] | None = None, threads: int | None = None) -> int:
    """The size of the `workspace` that a run of a `.gear` file needs. No weight is read and no work memory allocated.

    The file's own code does the sum, so trust the file as for `load`.

    Args:
        source: A path, or a buffer with the file's bytes.
        dims: The lengths of the inputs' named dims. One that is left out takes its upper bound.
        threads: As it will be given to `load`, since each thread has some scratch memory of its own.
    """
    if not isinstance(dims, Mapping | None):
        raise InvalidOption(f"dims maps the names of dims to lengths: pass a dict, not {type(dims).__name__}.")
    cpus = usable_cpus()
    threads = min(optional_count("threads", threads) or cpus, cpus)
    program = file.load_without_weights(source)
    return arena_bytes(program, LoadedImage(program), threads, dims or {})
