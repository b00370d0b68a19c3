"""The primitives that threading code is built from: atomics, the clock, waiting and the floating-point mode."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.codegen.memory import Memory
from gearline.codegen.values import Operand, Pointer, Val
from gearline.graph.dtypes import BOOL, I32, I64
from gearline.target import Target

_SPINS_BEFORE_YIELD = 512  # spins after which a waiting thread starts to offer its core to others
_CLOCK_MONOTONIC, _INFINITE = 1, -1  # Linux's clock, and Windows' wait without a time limit
_NANOSECONDS = 1_000_000_000
_IEEE_MXCSR = 0x1FBF  # with the exception flags already raised, so that a switch changes no other bit
_FLUSH = 0x8040  # flush-to-zero and denormals-are-zero


def ieee_mode(target: Target) -> int:
    """The control register's value while kernels run: rounding to nearest, with denormals and without traps."""
    return _IEEE_MXCSR if target.architecture == "x86_64" else 0  # AArch64's FPCR


def set_flushing(k: Memory, *, on: bool) -> None:
    """Has denormal operands and results count as zero, or returns to `ieee_mode`.

    LLVM may move arithmetic across the switch, so only a routine that does nothing but sum products should use it.
    It does nothing on AArch64, where denormal numbers take no longer.
    """
    if k.target.flush_denormals and k.target.architecture == "x86_64":
        _set_mxcsr(k, k.constant(_IEEE_MXCSR | _FLUSH * on, I32))


def _set_mxcsr(k: Memory, mode: Val) -> None:
    word = k.local(I32, 1)
    word[0] = mode
    k.call_void("llvm.x86.sse.ldmxcsr", word)


class System(Memory):
    """A function builder with those primitives. All atomic operations are on int64 words."""

    def words(self, address: Val) -> Pointer:
        return self.pointer(address, I64)

    def acquire(self, word: Pointer) -> Val:
        return self.emit(f"load atomic i64, {word} seq_cst, align 8", I64)

    def release(self, word: Pointer, value: Operand) -> None:
        self.do(f"store atomic {self.value(value, I64)}, {word} release, align 8")

    def exchange(self, word: Pointer, value: Operand) -> Val:
        return self.emit(f"atomicrmw xchg {word}, {self.value(value, I64)} seq_cst", I64)

    def fetch_add(self, word: Pointer, value: Operand) -> Val:
        return self.emit(f"atomicrmw add {word}, {self.value(value, I64)} seq_cst", I64)

    def clear(self, word: Pointer, bits: Val) -> None:
        self.emit(f"atomicrmw and {word}, {~bits} seq_cst", I64)

    def lower(self, word: Pointer, value: Operand) -> None:
        """Stores `value` if the word holds more."""
        self.emit(f"atomicrmw min {word}, {self.value(value, I64)} seq_cst", I64)

    def replace(self, word: Pointer, old: Operand, new: Operand) -> Val:
        """Stores `new` if the word holds `old`, and says whether it did."""
        pair = self.emit(f"cmpxchg {word}, {self.value(old, I64)}, {self.value(new, I64)} seq_cst seq_cst", I64)
        return self.emit(f"extractvalue {{i64, i1}} {pair.ref}, 1", BOOL)

    def overflowing(self, operation: str, a: Val, b: Val) -> tuple[Val, Val]:
        """The result of "add" or "mul", and whether it overflowed."""
        head = self.declare(f"llvm.s{operation}.with.overflow.i64", "{i64, i1}", ["i64", "i64"])
        pair = self.emit(f"{head}({a}, {b})", I64).ref
        result, overflowed = (self.emit(f"extractvalue {{i64, i1}} {pair}, {i}", t) for i, t in enumerate((I64, BOOL)))
        return result, overflowed

    def call_address(self, address: Val, args: Sequence[Val | Pointer]) -> None:
        self.do(f"call void {self.words(address).ref}({', '.join(map(str, args))})")

    def ask_address(self, address: Val, args: Sequence[Val | Pointer]) -> Val:
        return self.emit(f"call i64 {self.words(address).ref}({', '.join(map(str, args))})", I64)

    def now(self) -> Val:
        """The time in nanoseconds, on the clock of Python's `time.perf_counter`."""
        words = self.local(I64, 2)
        if self.target.system == "windows":
            self.call("QueryPerformanceCounter", I32, words)
            self.call("QueryPerformanceFrequency", I32, words + 1)
            ticks, rate = words[0], words[1]
            return ticks / rate * _NANOSECONDS + ticks % rate * _NANOSECONDS / rate  # in parts, or it would overflow
        self.call("clock_gettime", I32, self.constant(_CLOCK_MONOTONIC, I32), words)
        return words[0] * _NANOSECONDS + words[1]

    def wait(self, semaphore: Pointer) -> None:
        """Sleeps until a `post`. Linux's semaphore lies at that address, and of Windows' a handle does."""
        if self.target.system == "windows":
            self.call("WaitForSingleObject", I32, semaphore[0], self.constant(_INFINITE, I32))
        else:
            self.call("sem_wait", I32, semaphore)

    def post(self, semaphore: Pointer) -> None:
        if self.target.system == "windows":
            self.call("ReleaseSemaphore", I32, semaphore[0], self.constant(1, I32), self.constant(0, I64))
        else:
            self.call("sem_post", I32, semaphore)

    def spin(self, spins: Val) -> None:
        """Waits for a moment, in a busy loop that has gone round `spins` times already."""
        if self.target.architecture == "x86_64":
            self.call_void("llvm.x86.sse2.pause")
        else:
            self.call_void("llvm.aarch64.hint", self.constant(1, I32))
        with self.when((spins > _SPINS_BEFORE_YIELD) & (spins & 15).eq(0)):
            self.call("SwitchToThread" if self.target.system == "windows" else "sched_yield", I32)

    def float_mode(self) -> Val:
        if self.target.architecture != "x86_64":
            return self.call("llvm.aarch64.get.fpcr", I64)
        word = self.local(I32, 1)
        self.call_void("llvm.x86.sse.stmxcsr", word)
        return word[0].to(I64)

    def set_float_mode(self, mode: Val) -> None:
        if self.target.architecture != "x86_64":
            self.call_void("llvm.aarch64.set.fpcr", mode)
        else:
            _set_mxcsr(self, mode.to(I32))
