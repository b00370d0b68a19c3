"""Turns LLVM IR into relocatable machine code. This is the only module that calls LLVM."""

from __future__ import annotations

import ctypes
import functools
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from gearline.errors import InternalError
from gearline.system import budget
from gearline.system.cpus import host_architecture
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

WORKERS = 4  # threads that may generate code at once, beside one that prepares modules for them


class _Workplace:
    """What one thread at a time needs in LLVM."""

    def __init__(self) -> None:
        self.lock, self._machine = threading.Lock(), functools.cache(_machine)
        # A child that is forked in the middle of a compile would inherit llvmlite's own lock, held for ever.
        hold_across_fork(self.lock)

    def machine_for(self, target: Target) -> binding.TargetMachine:
        return self._machine(target.triple, target.cpu, target.llvm_features)


@functools.cache
def _workplaces() -> tuple[_Workplace, ...]:
    return tuple(_Workplace() for _ in range(WORKERS + 1))


@contextmanager
def _workplace() -> Iterator[_Workplace]:
    workplace = min(_workplaces(), key=lambda place: place.lock.locked())
    with workplace.lock:
        yield workplace


class Module:
    """A module of IR on its way to machine code. Threads may take turns at it, and the last must close it.

    `emit` is most of the work, and lets go of the GIL just once. So it runs well beside a thread that is busy in
    Python, whereas each of the many short calls before and after it would wait for that thread.
    """

    def __init__(self, ir_text: str, target: Target) -> None:
        self._target, self._need = target, _LEAST_MEMORY + _MEMORY_PER_CHARACTER * len(ir_text)
        with _workplace() as workplace, ExitStack() as resources:
            self._module = resources.enter_context(_optimised(ir_text, target, workplace))
            self._message = resources.enter_context(ffi.OutputString())
            self._resources = resources.pop_all()
        self._buffer = None

    def emit(self) -> None:
        budget.expect(self._need)  # LLVM ends the process if it runs out
        with _workplace() as workplace:
            # This is `machine.emit_object` without llvmlite's global lock, which separate contexts have no need of.
            emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
            self._buffer = emit(workplace.machine_for(self._target), self._module, 1, self._message)

    def code(self) -> bytes:
        """What `emit` has made: a position-independent ELF object, in the small code model."""
        if not (buffer := self._buffer):
            raise InternalError(f"LLVM cannot compile the code that Gearline generated: {self._message}")
        with _workplace():
            return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))

    def close(self) -> None:
        with _workplace(), self._resources:
            buffer, self._buffer = self._buffer, None
            if buffer:
                ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def compile_module(ir_text: str, target: Target) -> bytes:
    """A position-independent ELF object, in the small code model."""
    with closing(Module(ir_text, target)) as module:
        module.emit()
        return module.code()


def assembly(ir_text: str, target: Target) -> str:
    """The instructions that `compile_module` would encode."""
    with _workplace() as workplace, _optimised(ir_text, target, workplace) as module:
        return str(workplace.machine_for(target).emit_assembly(module))


def recipe(target: Target) -> str:
    """Everything besides the IR that decides what `compile_module` returns."""
    versions = llvmlite.__version__, binding.llvm_version_info
    return repr((versions, _PASSES, _CODEGEN_LEVEL, target.triple, target.cpu, target.llvm_features))


@contextmanager
def _optimised(ir_text: str, target: Target, workplace: _Workplace) -> Iterator[binding.ModuleRef]:
    if target.architecture != host_architecture() and (found := _INLINE_ASSEMBLY.search(ir_text)):
        # llvmlite exposes only this machine's assembly parser, and LLVM ends the process when it lacks one.
        raise InternalError(f"Inline assembly cannot be compiled for another architecture: {found[0]}")
    budget.expect(_LEAST_MEMORY + _MEMORY_PER_CHARACTER * len(ir_text))  # LLVM ends the process if it runs out
    # A context never frees its types and constants, so each module gets its own.
    with binding.create_context() as context:
        machine = workplace.machine_for(target)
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
            yield module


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
