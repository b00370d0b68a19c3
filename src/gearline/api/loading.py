"""Reads a compiled file: to run it here, or only to find the work memory that it will need."""

from __future__ import annotations

from collections.abc import Mapping

from gearline.errors import InvalidFile, InvalidOption, during
from gearline.lazy import needs_compiler, require_compiler
from gearline.program import file
from gearline.program.record import Program
from gearline.runtime.arena import arena_bytes
from gearline.runtime.image import LoadedImage, check_processor
from gearline.system import budget
from gearline.system.cpus import default_threads, usable_cpus
from gearline.system.encryption import checked_key
from gearline.system.reading import PathOrBuffer
from gearline.validation import optional_count


def require_room_for_onnx() -> None:
    """Call it before importing ONNX, which takes about all of the reserve of addresses, and may abort without them."""
    budget.require_addresses(32 << 20)


def runnable_program(source: PathOrBuffer, threads: int | None, *, mmap: bool, key: bytes | None = None) -> Program:
    """Reads a file, and compiles its kept source if its code does not fit this processor."""
    cpus = usable_cpus()
    with during("load"), budget.reported("Loading the model"):
        program = file.load(source, mmap=mmap, threads=min(threads or cpus, cpus), key=checked_key(key))
    try:
        check_processor(program)
    except InvalidFile as misfit:
        if program.source is None:
            raise
        require_room_for_onnx()
        with needs_compiler("The file's code does not fit this machine, and compiling its source"):
            from gearline.compiler.kept_source import recompiled

            program = recompiled(program, program.source, misfit)
    if nodes := [node for call in program.host_calls for node in call.nodes]:
        with during("load"):
            require_compiler(f"The file's node {nodes[0]!r} is not machine code, so it", node=nodes[0], nodes=nodes)
    if program.registered:
        require_room_for_onnx()
        with during("load"), needs_compiler("A file with registered operators"):
            from gearline.onnx_io.custom import require_registered

            require_registered(program.registered, program.plugins)
    return program


def workspace_bytes(
    source: PathOrBuffer, *, dims: Mapping[str, int] | None = None, threads: int | None = None, key: bytes | None = None
) -> int:
    """The size of the `workspace` that a run of a `.gear` file needs. No weight is read and no work memory allocated.

    The file's own code does the sum, so trust the file as for `load`.

    Args:
        source: A path, or a buffer with the file's bytes.
        dims: The lengths of the inputs' named dims. One that is left out takes its upper bound.
        threads: As it will be given to `load`, since each thread has some scratch memory of its own.
        key: That of an encrypted file, which is read whole in order to authenticate it.
    """
    if not isinstance(dims, Mapping | None):
        raise InvalidOption(f"dims maps the names of dims to lengths: pass a dict, not {type(dims).__name__}.")
    threads = min(optional_count("threads", threads) or default_threads(), usable_cpus())
    program = file.load_without_weights(source, checked_key(key))
    return arena_bytes(program, LoadedImage(program), threads, dims or {})
