"""The object file of an exported model: its image, a runtime made for it, and the tables that both read."""

from __future__ import annotations

from gearline.codegen.cache import cached_objects
from gearline.cpu.link.linker import link
from gearline.export import lifetime, running, stepping, variables
from gearline.export.builder import DATA, Common, symbol
from gearline.export.interface import FUNCTIONS, VARIABLE_FUNCTIONS
from gearline.export.object_file import object_file
from gearline.program.abi import WORD
from gearline.program.record import Program

_C_LIBRARY = (
    "aligned_alloc calloc clock_gettime free getauxval madvise memcmp memcpy memmove memset pthread_create "
    "pthread_join pthread_sigmask sem_destroy sem_init sem_post sigfillset snprintf syscall"
)


def library(program: Program, name: str, stamp: bytes) -> bytes:
    """Builds the object file. It has no writable data and shows only the header's functions, so models never clash."""
    common = Common(program)
    modules, functions = [*lifetime.modules(common, stamp), *running.modules(common)], list(FUNCTIONS)
    if program.state.variables:
        modules += *stepping.modules(common), *variables.modules(common)
        functions += VARIABLE_FUNCTIONS
    objects = cached_objects(modules, common.target)
    data = object_file(program.architecture, common.data(), {DATA: 0}, {}, {})
    linked = link([data, *objects], common.target, frozenset(_C_LIBRARY.split()))

    image, start = program.image, linked.symbols[DATA]
    public = {f"{name}_{function}": linked.symbols[symbol(function)] for function in functions}
    private = {f"{name}.{function}": start + offset for function, offset in image.symbols.items()}
    private |= {f"{name}.{function}": at for function, at in linked.symbols.items() if at not in public.values()}
    # An import's stub follows its slot. Made a direct jump, it leaves nothing to be written at load time.
    slots = [*linked.imports.items(), *((function, start + slot) for function, slot in image.imports.items())]
    return object_file(program.architecture, linked.code, public, private, {at + WORD: f for f, at in slots})
