"""Writes the LLVM IR of one function: instructions, variables and structured control flow.

An instruction without effects is written at the outermost level at which its operands exist, and only once. So
invariant code leaves loops and common subexpressions merge while the text is built, and LLVM has little left to do.
"""

from __future__ import annotations

import itertools
import re
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from gearline.codegen.values import Operand, Pointer, Val, Variable, literal, llvm_type, mangled
from gearline.graph.dtypes import BOOL, I32, I64, DType
from gearline.target import Target

Item = TypeVar("Item")


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, Val] = field(default_factory=dict)


class Function:
    """The scalar and vector arithmetic of the kernel builder. `Builder` is the class that kernels use."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._scopes = [_Scope()]
        self._slots: list[str] = []
        self._declarations: dict[str, str] = {}
        self._numbers = itertools.count()

    # Instructions

    def emit(self, text: str, dtype: DType, lanes: int = 1, pure: Sequence[Val | Pointer] | None = None) -> Val:
        """An instruction with a result. `pure` lists the operands of one that may run anywhere after them."""
        depth = len(self._scopes) - 1 if pure is None else max([operand.depth for operand in pure], default=0)
        scope = self._scopes[depth]
        if pure is not None and (known := scope.known.get((text, dtype))) is not None:
            return known
        result = Val(self, f"%v{next(self._numbers)}", dtype, lanes, depth)
        scope.lines.append(f"{result.ref} = {text}")
        if pure is not None:
            scope.known[text, dtype] = result
        return result

    def do(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def declare(self, name: str, result: str, parameters: Sequence[str]) -> str:
        self._declarations[name] = f"declare {result} @{name}({', '.join(parameters)})"
        return f"call {result} @{name}"

    def call(self, name: str, dtype: DType, *args: Val | Pointer, lanes: int = 1, pure: bool = False) -> Val:
        """Calls an intrinsic, a function of the C library or a routine."""
        head = self.declare(name, llvm_type(dtype, lanes), [_type_of(arg) for arg in args])
        return self.emit(f"{head}({', '.join(map(str, args))})", dtype, lanes, args if pure else None)

    def call_void(self, name: str, *args: Val | Pointer) -> None:
        self.do(f"{self.declare(name, 'void', [_type_of(arg) for arg in args])}({', '.join(map(str, args))})")

    def intrinsic(self, name: str, *operands: Operand) -> Val:
        """One of LLVM's elementwise intrinsics, such as "sqrt"."""
        args = self.alike(*operands)
        dtype, lanes = args[0].dtype, args[0].lanes
        return self.call(f"llvm.{name}.{mangled(dtype, lanes)}", dtype, *args, lanes=lanes, pure=True)

    def remember(self, key: Hashable, compute: Callable[[], Val]) -> Val:
        """`compute()`, or its earlier result for this key if that is still in scope."""
        for scope in self._scopes:
            if key in scope.known:
                return scope.known[key]
        self._scopes[-1].known[key] = result = compute()
        return result

    # Values

    def constant(self, number: float, dtype: DType, lanes: int = 1) -> Val:
        text = literal(number, dtype)
        return Val(self, text if lanes == 1 else f"splat ({llvm_type(dtype)} {text})", dtype, lanes, 0, number)

    def vector(self, numbers: Sequence[float], dtype: DType) -> Val:
        items = ", ".join(f"{llvm_type(dtype)} {literal(number, dtype)}" for number in numbers)
        return Val(self, f"<{items}>", dtype, len(numbers))

    def value(self, operand: Operand, dtype: DType) -> Val:
        if isinstance(operand, Variable):
            operand = operand.get()
        if not isinstance(operand, Val):
            return self.constant(operand, dtype)
        assert operand.dtype == dtype, f"expected {dtype}, got {operand.dtype}"
        return operand

    def spread(self, x: Val, lanes: int | None = None) -> Val:
        """Splats a scalar into every lane of a vector."""
        lanes = lanes or self.target.lanes
        if x.lanes == lanes:
            return x
        assert x.lanes == 1, f"expected {lanes} lanes, got {x.lanes}"
        if x.number is not None:
            return self.constant(x.number, x.dtype, lanes)
        first = self.emit(f"insertelement {llvm_type(x.dtype, lanes)} poison, {x}, i32 0", x.dtype, lanes, (x,))
        return self.shuffle(first, first, [0] * lanes)

    def alike(self, *operands: Operand) -> list[Val]:
        """Converts the operands to values of one type and one number of lanes."""
        a, b = operands[0], operands[-1]
        if len(operands) == 2 and type(a) is Val and type(b) is Val and a.dtype is b.dtype and a.lanes == b.lanes:
            return [a, b]  # as most are
        dtype = next(operand.dtype for operand in operands if isinstance(operand, Val | Variable))
        values = [self.value(operand, dtype) for operand in operands]
        lanes = max(value.lanes for value in values)
        return [self.spread(value, lanes) for value in values]

    def select(self, test: Val, if_true: Operand, if_false: Operand) -> Val:
        a, b = (self.spread(x, max(x.lanes, test.lanes)) for x in self.alike(if_true, if_false))
        return self.emit(f"select {test}, {a}, {b}", a.dtype, a.lanes, (test, a, b))

    def fma(self, a: Operand, b: Operand, c: Operand) -> Val:
        """`a * b + c`, rounded once where the processor can."""
        x, y, z = self.alike(a, b, c)
        return self.intrinsic("fmuladd", x, y, z) if x.dtype.kind == "f" else x * y + z

    def larger(self, left: Operand, right: Operand) -> Val:
        """The maximum in one instruction. It is `right` if either is NaN."""
        a, b = self.alike(left, right)
        return self.select(a > b, a, b) if a.dtype.kind in "fb" else self.intrinsic(_SIGNS[a.dtype.kind] + "max", a, b)

    def smaller(self, left: Operand, right: Operand) -> Val:
        """The minimum in one instruction. It is `right` if either is NaN."""
        a, b = self.alike(left, right)
        return self.select(a < b, a, b) if a.dtype.kind in "fb" else self.intrinsic(_SIGNS[a.dtype.kind] + "min", a, b)

    def pin(self, x: Val) -> Val:
        """The same vector, computed here and held in a register.

        LLVM otherwise moves loads up, on AArch64, until a tile no longer fits the registers.
        """
        if self.target.architecture != "aarch64":
            return x
        return self.emit(f'call {x.type} asm sideeffect "", "=w,0"({x})', x.dtype, x.lanes)

    # Across lanes

    def shuffle(self, a: Val, b: Val, picks: Sequence[int]) -> Val:
        """Picks lanes of `a` and `b`, which are numbered in a row."""
        return self.emit(f"shufflevector {a}, {b}, {self.vector(picks, I32)}", a.dtype, len(picks), (a, b))

    def extract(self, x: Val, lane: int) -> Val:
        return x if x.lanes == 1 else self.emit(f"extractelement {x}, i32 {lane}", x.dtype, 1, (x,))

    def gather_lanes(self, items: Sequence[Val]) -> Val:
        """Builds a vector from one scalar for each lane."""
        result = self.spread(items[0], len(items))
        for lane, item in enumerate(items[1:], 1):
            result = self.emit(f"insertelement {result}, {item}, i32 {lane}", item.dtype, len(items), (result, item))
        return result

    def across(self, x: Val, combine: Callable[[Val, Val], Val]) -> Val:
        """Reduces a vector horizontally to a scalar, by combining its halves."""
        while x.lanes > 2:
            x = combine(*(self.shuffle(x, x, range(start, start + x.lanes // 2)) for start in (0, x.lanes // 2)))
        return combine(self.extract(x, 0), self.extract(x, 1)) if x.lanes == 2 else x

    def any(self, test: Val) -> Val:
        if test.lanes == 1:
            return test
        return self.call(f"llvm.vector.reduce.or.{mangled(BOOL, test.lanes)}", BOOL, test, pure=True)

    def transpose(self, rows: Sequence[Val]) -> list[Val]:
        """Transposes a square matrix that is held as vectors. Only the last steps cross 128-bit parts."""
        n, vectors = len(rows), list(rows)
        for i in range(0, n, 4):
            for a, b, width in ((i, i + 1, 1), (i + 2, i + 3, 1), (i, i + 2, 2), (i + 1, i + 3, 2)):
                low = [0, n, 1, n + 1] if width == 1 else [0, 1, n, n + 1]
                picks, x, y = [part + p for part in range(0, n, 4) for p in low], vectors[a], vectors[b]
                vectors[a], vectors[b] = self.shuffle(x, y, picks), self.shuffle(x, y, [p + 2 for p in picks])
            vectors[i + 1], vectors[i + 2] = vectors[i + 2], vectors[i + 1]
        for width in (w for w in (4, 8) if w < n):
            low = [n + p - width if p & width else p for p in range(n)]
            for a in (a for a in range(n) if not a & width):
                x, y = vectors[a], vectors[a + width]
                vectors[a], vectors[a + width] = self.shuffle(x, y, low), self.shuffle(x, y, [p + width for p in low])
        return vectors

    # Control flow

    def reserve(self, size: str) -> str:
        """Allocates a slot on the stack."""
        slot = f"%s{next(self._numbers)}"
        self._slots.append(f"{slot} = alloca {size}")
        return slot

    def variable(self, start: Val) -> Variable:
        variable = Variable(self, self.reserve(start.type), start.dtype, start.lanes)
        variable.set(start)
        return variable

    @contextmanager
    def _nested(self, before: list[str], after: list[str]) -> Iterator[None]:
        """Opens a scope between the given lines. Code that is hoisted meanwhile lands in front of it."""
        self._scopes.append(_Scope(before))
        yield
        inner = self._scopes.pop()
        self._scopes[-1].lines += inner.lines + after

    @contextmanager
    def when(self, test: Val) -> Iterator[None]:
        assert test.lanes == 1, "a branch needs a uniform test"
        n = next(self._numbers)
        with self._nested(
            [f"br {test}, label %then{n}, label %end{n}", f"then{n}:"], [f"br label %end{n}", f"end{n}:"]
        ):
            yield

    @contextmanager
    def forever(self) -> Iterator[Callable[[], None]]:
        """An endless loop. It gives a function that leaves it."""
        n = next(self._numbers)
        with self._nested([f"br label %again{n}", f"again{n}:"], [f"br label %again{n}", f"end{n}:"]):
            yield lambda: self._end_block(f"br label %end{n}")

    @contextmanager
    def count(self, trips: Val) -> Iterator[Val]:
        """A loop whose counter goes from 0 to `trips - 1`."""
        n, enter = next(self._numbers), trips > 0
        before = [
            f"br label %before{n}", f"before{n}:", f"br {enter}, label %body{n}, label %end{n}", f"body{n}:",
            f"%i{n} = phi i64 [0, %before{n}], [%next{n}, %latch{n}]",
        ]  # fmt: skip
        after = [
            f"br label %latch{n}", f"latch{n}:", f"%next{n} = add nuw nsw i64 %i{n}, 1",
            f"%more{n} = icmp ne i64 %next{n}, {trips.ref}", f"br i1 %more{n}, label %body{n}, label %end{n}",
            f"end{n}:",
        ]  # fmt: skip
        with self._nested(before, after):
            yield Val(self, f"%i{n}", I64, 1, len(self._scopes) - 1)

    def interleaved(self, items: Iterable[Item]) -> Iterator[Item]:
        """An unrolled loop whose rounds take turns, an instruction each. No round may read what another stores.

        A processor looks only a few dozen instructions ahead, so it cannot overlap long chains that follow each other.
        Rounds that branch stay in their order.
        """
        lines, rounds = self._scopes[-1].lines, []
        for item in items:
            start = len(lines)
            yield item
            rounds.append(lines[start:])
        written = [line for each in rounds for line in each]
        if written and not any(line.endswith(":") for line in written):
            lines[-len(written) :] = _in_turns(rounds)

    def leave(self, result: Val | int | None = None) -> None:
        """Returns from the function."""
        self._end_block("ret void" if result is None else f"ret {self.value(result, I64)}")

    def _end_block(self, terminator: str) -> None:
        self.do(terminator)
        self.do(f"unreached{next(self._numbers)}:")

    def text(self, name: str, parameters: Sequence[str], *, returns: bool = False) -> str:
        """The finished function, as a module of its own."""
        (body,) = self._scopes
        # For Windows, LLVM probes large frames with `__chkstk` unasked, and would take this for a function's name.
        probes = "" if self.target.system == "windows" else '"probe-stack"="inline-asm" '
        wide = f'"min-legal-vector-width"="512" {probes}nounwind'
        head = f"define {'i64' if returns else 'void'} @{name}({', '.join(parameters)}) {wide} {{"
        end = "unreachable" if returns else "ret void"
        return "\n".join([*self._declarations.values(), head, *self._slots, *body.lines, end, "}", ""])


_SIGNS = {"i": "s", "u": "u"}
_VALUE = re.compile(r"%v\d+")


def _in_turns(rounds: Sequence[list[str]]) -> list[str]:
    """Merges lists of instructions. One that shares a value of an earlier list waits for that."""
    queues, merged = [deque(each) for each in rounds], []
    pending = {line.partition(" = ")[0] for each in rounds for line in each}
    while queues := [queue for queue in queues if queue]:
        for queue in queues:
            result, _, operands = queue[0].rpartition(" = ")
            if pending.isdisjoint(_VALUE.findall(operands)):
                merged.append(queue.popleft())
                pending.discard(result)
    return merged


def _type_of(arg: Val | Pointer) -> str:
    return "ptr" if isinstance(arg, Pointer) else arg.type
