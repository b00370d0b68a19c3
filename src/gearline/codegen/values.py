"""The typed values that kernels compute with.

A `Val` is *uniform* (one lane) or *varying* (a vector). Operators take either, and Python numbers too.
"""

from __future__ import annotations

import functools
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np

from gearline.graph.dims import Dim
from gearline.graph.dtypes import BOOL, F32, F64, DType

if TYPE_CHECKING:
    from gearline.codegen.function import Function
    from gearline.codegen.memory import Memory

Operand: TypeAlias = "Val | Variable | float"

_COLUMNS = {"f": 0, "i": 1, "u": 2, "b": 2}
_ARITHMETIC = {
    "+": ("fadd", "add", "add"), "-": ("fsub", "sub", "sub"), "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"), "%": ("frem", "srem", "urem"),
    "&": ("", "and", "and"), "|": ("", "or", "or"), "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"), ">>": ("", "ashr", "lshr"),
}  # fmt: skip
_COMPARISONS = {
    "<": ("fcmp olt", "icmp slt", "icmp ult"), "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"), "!=": ("fcmp une", "icmp ne", "icmp ne"),
}  # fmt: skip


@functools.cache
def llvm_type(dtype: DType, lanes: int = 1) -> str:
    scalar = {F32: "float", F64: "double", BOOL: "i1"}.get(dtype) or f"i{dtype.itemsize * 8}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def mangled(dtype: DType, lanes: int = 1) -> str:
    """A type as it appears in the name of an intrinsic."""
    scalar = "i1" if dtype == BOOL else f"{'f' if dtype.kind == 'f' else 'i'}{dtype.itemsize * 8}"
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def literal(number: float, dtype: DType) -> str:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    if dtype == BOOL:
        return "true" if number else "false"
    half = 1 << (dtype.itemsize * 8 - 1)
    return str((int(number) + half) % (2 * half) - half)


@dataclass(slots=True, eq=False)  # never changed, but a frozen one takes four times as long to make
class Val:
    """A value in a register. `depth` is the nesting level of the code that defines it."""

    k: Function
    ref: str
    dtype: DType
    lanes: int = 1
    depth: int = 0
    number: float | None = None  # in every lane, if it is a constant

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{llvm_type(self.dtype, self.lanes)} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth at compile time: use `when` or `select`")

    def _binary(self, symbol: str, left: Operand, right: Operand) -> Val:
        a, b = self.k.alike(left, right)
        compares = symbol in _COMPARISONS
        instruction = (_COMPARISONS if compares else _ARITHMETIC)[symbol][_COLUMNS[a.dtype.kind]]
        assert instruction, f"{symbol} is not defined for {a.dtype}"
        # Division by zero traps, so it may not move out of the test that guards it.
        traps = symbol in "/%" and a.dtype.kind != "f" and (b.number or 0) <= 0
        text = f"{instruction} {a}, {b.ref}"
        return self.k.emit(text, BOOL if compares else a.dtype, a.lanes, None if traps else (a, b))

    def __add__(self, other: Operand) -> Val:
        return self._binary("+", self, other)

    def __sub__(self, other: Operand) -> Val:
        return self._binary("-", self, other)

    def __rsub__(self, other: Operand) -> Val:
        return self._binary("-", other, self)

    def __mul__(self, other: Operand) -> Val:
        return self._binary("*", self, other)

    def __truediv__(self, other: Operand) -> Val:
        """Divides. For integers it rounds toward zero, and the divisor must not be 0."""
        return self._binary("/", self, other)

    def __rtruediv__(self, other: Operand) -> Val:
        return self._binary("/", other, self)

    def __mod__(self, other: Operand) -> Val:
        """The remainder, with the sign of the dividend, as in C."""
        return self._binary("%", self, other)

    def __and__(self, other: Operand) -> Val:
        return self._binary("&", self, other)

    def __or__(self, other: Operand) -> Val:
        return self._binary("|", self, other)

    def __xor__(self, other: Operand) -> Val:
        return self._binary("^", self, other)

    def __lshift__(self, other: Operand) -> Val:
        return self._binary("<<", self, other)

    def __rshift__(self, other: Operand) -> Val:
        return self._binary(">>", self, other)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __invert__(self) -> Val:
        return self ^ -1

    def __neg__(self) -> Val:
        return self.k.emit(f"fneg {self}", self.dtype, self.lanes, (self,)) if self.dtype.kind == "f" else 0 - self

    def __lt__(self, other: Operand) -> Val:
        return self._binary("<", self, other)

    def __le__(self, other: Operand) -> Val:
        return self._binary("<=", self, other)

    def __gt__(self, other: Operand) -> Val:
        return self._binary("<", other, self)

    def __ge__(self, other: Operand) -> Val:
        return self._binary("<=", other, self)

    def eq(self, other: Operand) -> Val:
        return self._binary("==", self, other)

    def ne(self, other: Operand) -> Val:
        """Tests for inequality. NaN is unequal to itself, so `x.ne(x)` finds it."""
        return self._binary("!=", self, other)

    def to(self, dtype: DType) -> Val:
        """Converts the number, as C does. A float outside an integer type's range gives some integer."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.ne(0)
        signed, grows = self.dtype.kind == "i", dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL
        if self.dtype.kind == "f" and dtype.kind == "f":
            instruction = "fpext" if grows else "fptrunc"
        elif self.dtype.kind == "f":
            exact = self._convert("fptosi" if dtype.kind == "i" else "fptoui", dtype)
            return self.k.emit(f"freeze {exact}", dtype, self.lanes, (exact,))
        elif dtype.kind == "f":
            instruction = "sitofp" if signed else "uitofp"
        elif dtype.itemsize == self.dtype.itemsize and not grows:
            return Val(self.k, self.ref, dtype, self.lanes, self.depth)
        else:
            instruction = "trunc" if not grows else "sext" if signed else "zext"
        return self._convert(instruction, dtype)

    def view(self, dtype: DType) -> Val:
        """The same bits as another type. The number of lanes changes if the size of an element does."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.k.emit(f"bitcast {self} to {llvm_type(dtype, lanes)}", dtype, lanes, (self,))

    def _convert(self, instruction: str, dtype: DType) -> Val:
        return self.k.emit(f"{instruction} {self} to {llvm_type(dtype, self.lanes)}", dtype, self.lanes, (self,))


@dataclass(frozen=True, slots=True, eq=False)
class Variable:
    """A value that changes from one round of a loop to the next. LLVM keeps it in a register."""

    k: Function
    slot: str
    dtype: DType
    lanes: int

    def get(self) -> Val:
        return self.k.emit(f"load {llvm_type(self.dtype, self.lanes)}, ptr {self.slot}", self.dtype, self.lanes)

    def set(self, value: Operand) -> None:
        self.k.do(f"store {self.k.spread(self.k.value(value, self.dtype), self.lanes)}, ptr {self.slot}")

    def __iadd__(self, other: Operand) -> Self:
        self.set(self.get() + other)
        return self


@dataclass(slots=True, eq=False)  # as `Val`
class Pointer:
    """An address of elements of one type. `p[i]` loads and `p[i] = x` stores.

    An index that involves `k.lane` makes the access a vector one, for the lanes that are active: contiguous where the
    index allows, else a gather or a scatter. Narrow floats are widened to float32, and rounded when stored.
    """

    k: Memory
    ref: str
    dtype: DType
    depth: int = 0

    def __str__(self) -> str:
        return f"ptr {self.ref}"

    def __add__(self, offset: Dim) -> Pointer:
        return self.k.advance(self, offset)

    def __getitem__(self, offset: Dim) -> Val:
        return self.k.load(self, offset)

    def __setitem__(self, offset: Dim, value: Operand) -> None:
        self.k.store(self, offset, value)

    def view(self, dtype: DType) -> Pointer:
        return Pointer(self.k, self.ref, dtype, self.depth)
