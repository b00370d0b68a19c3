"""Turns LLVM IR into relocatable machine code. This is the only module that calls LLVM."""

from __future__ import annotations

import ctypes
import functools
import platform
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gearline.errors import InternalError
from gearline.system import budget
from gearline.system.fork import hold_across_fork
from gearline.target import Target

budget.require_addresses(176 << 20)  # for LLVM's library, which may abort if it finds no memory as it loads

import llvmlite  # noqa: E402
from llvmlite import binding  # noqa: E402
from llvmlite.binding import ffi  # noqa: E402

# Kernels arrive vectorised and unrolled, so all that is left is to put variables into registers and tidy the loops.
# instcombine is left out: it rewrites calls such as pow(2, x) into C functions that an image may not import.
_PASSES = ("sroa", "simplify_cfg", "loop_rotate")
_CODEGEN_LEVEL = 2
_LEAST_MEMORY, _MEMORY_PER_CHARACTER = 16 << 20, 100  # a generous bound on what LLVM needs for a module

_INLINE_ASSEMBLY = re.compile(r' asm [a-z ]*"[^"]+"')  # an empty one, which is only a barrier, needs no parser

WORKERS = 4  # threads that may be in LLVM at once


class _Workplace:
    """What one thread at a time needs in LLVM."""

    def __init__(self) -> None:
        self.lock, self.machine = threading.Lock(), functools.cache(_machine)
        # A child that is forked in the middle of a compile would inherit llvmlite's own lock, held for ever.
        hold_across_fork(self.lock)


@functools.cache
def _workplaces() -> tuple[_Workplace, ...]:
    return tuple(_Workplace() for _ in range(WORKERS))


def compile_module(ir_text: str, target: Target) -> bytes:
    """A position-independent ELF object, in the small code model."""
    with _optimised(ir_text, target) as (machine, module), ffi.OutputString() as message:
        # This is `machine.emit_object` without llvmlite's global lock, which separate contexts have no need of.
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, message)
        if not buffer:
            raise InternalError(f"LLVM cannot compile the code that Gearline generated: {message}")
        code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        return code


def assembly(ir_text: str, target: Target) -> str:
    """The instructions that `compile_module` would encode."""
    with _optimised(ir_text, target) as (machine, module):
        return str(machine.emit_assembly(module))


def recipe(target: Target) -> str:
    """Everything besides the IR that decides what `compile_module` returns."""
    versions = llvmlite.__version__, binding.llvm_version_info
    return repr((versions, _PASSES, _CODEGEN_LEVEL, target.triple, target.cpu, target.llvm_features))


@contextmanager
def _optimised(ir_text: str, target: Target) -> Iterator[tuple[binding.TargetMachine, binding.ModuleRef]]:
    if target.architecture != platform.machine() and (found := _INLINE_ASSEMBLY.search(ir_text)):
        # llvmlite exposes only this machine's assembly parser, and LLVM ends the process when it lacks one.
        raise InternalError(f"Inline assembly cannot be compiled for another architecture: {found[0]}")
    budget.expect(_LEAST_MEMORY + _MEMORY_PER_CHARACTER * len(ir_text))  # LLVM ends the process if it runs out
    # A context never frees its types and constants, so each module gets its own.
    workplace = min(_workplaces(), key=lambda place: place.lock.locked())
    with workplace.lock, binding.create_context() as context:
        machine = workplace.machine(target.triple, target.cpu, target.llvm_features)
        # The parser needs the layout to choose default alignments. It shares line 1, to keep errors' line numbers.
        layout = f'target datalayout = "{machine.target_data}" '
        try:
            module = binding.parse_assembly(layout + ir_text, context)
        except RuntimeError as error:
            raise InternalError(f"Gearline generated code that LLVM cannot parse: {error}") from None
        with module:
            module.triple = target.triple
            try:
                module.verify()  # LLVM ends the process on IR that is not valid
            except RuntimeError as error:
                raise InternalError(f"Gearline generated code that is not valid: {error}") from None
            # A pass builder keeps pointers into the run it served, so it cannot serve another.
            with (
                binding.create_pipeline_tuning_options() as tuning,
                binding.create_pass_builder(machine, tuning) as builder,
            ):
                _passes().run(module, builder)
            yield machine, module


def _machine(triple: str, cpu: str, features: str) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    return binding.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=_CODEGEN_LEVEL, reloc="pic", codemodel="small"
    )


@functools.cache
def _passes() -> binding.ModulePassManager:
    """One manager for all modules, since each leaks a little."""
    manager = binding.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(manager, f"add_{name}_pass")()
    return manager
