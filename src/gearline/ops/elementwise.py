"""`Map`: a function of the elements at one index, with NumPy's broadcasting."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gearline.casting import astype
from gearline.codegen import maths
from gearline.codegen.builder import Builder
from gearline.codegen.narrow import narrow, rounded_to, widen
from gearline.codegen.tensors import Index, Source, broadcast_index
from gearline.codegen.values import Val
from gearline.graph import dims
from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import BF16, BOOL, F16, I32, U16, Array, DType, is_float, is_integer, working
from gearline.ops.base import Backward, Differentiable, Indexed

if TYPE_CHECKING:
    from gearline.ops.build import GraphBuilder


@dataclass(frozen=True)
class Function:
    """One scalar function: on arrays, in a kernel, and on dims."""

    kinds: str  # the operands it takes: f for floats, i for integers, b for bool
    array: Callable[..., Any]
    kernel: Callable[..., Val]
    dim: Callable[..., Dim | None] | None = None
    cost: int = 1
    test: bool = False  # whether the result is bool


def _divide_arrays(a: Array, b: Array) -> Array:
    return np.asarray((a - np.fmod(a, b)) // b if is_integer(a.dtype) else a / b)


def _integer_division(a: Val, b: Val, *, remainder: bool) -> Val:
    """Divides without trapping: `x / 0` and `x % 0` are 0, and the most negative number over -1 wraps."""
    k = a.k
    a, b = k.alike(a, b)
    if (b.number or 0) > 0:
        return a % b if remainder else a / b
    special = b.eq(0) | b.eq(-1) if b.dtype.kind == "i" else b.eq(0)
    safe = k.select(special, 1, b)
    return a % safe if remainder else k.select(special, a * b, a / safe)


def _divide(a: Val, b: Val) -> Val:
    return a / b if a.dtype.kind == "f" else _integer_division(a, b, remainder=False)


def _fmod(a: Val, b: Val) -> Val:
    return maths.library("fmod", a, b) if a.dtype.kind == "f" else _integer_division(a, b, remainder=True)


def _mod(a: Val, b: Val) -> Val:
    k, rest = a.k, _fmod(a, b)
    result = k.select(rest.ne(0) & (rest < 0).ne(b < 0), rest + b, rest)
    return k.select(rest.eq(0), k.intrinsic("copysign", 0, b), result) if a.dtype.kind == "f" else result


def _power_arrays(a: Array, b: Array) -> Array:
    if not is_integer(a.dtype):
        return np.asarray(np.power(a, b))
    return np.where((b < 0) & (abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b)))


def _power(a: Val, b: Val) -> Val:
    """Raises to a power; integers by repeated squaring. A negative exponent gives the truncated reciprocal."""
    if a.dtype.kind == "f":
        return maths.power(a, b)
    k = a.k
    a, b = k.alike(a, b)
    base, bits = k.variable(a), k.variable(k.select(b < 0, b & 1, b))
    result = k.variable(k.constant(1, a.dtype, a.lanes))
    with k.forever() as stop:
        with k.when(~k.any(bits.get().ne(0))):
            stop()
        result.set(k.select((bits.get() & 1).ne(0), result.get() * base.get(), result))
        base.set(base.get() * base.get())
        bits.set(bits.get() >> 1)
    return k.select((b < 0) & a.ne(1) & a.ne(-1), 0, result)


def _shift(a: Val, b: Val, *, left: bool) -> Val:
    """Shifts as NumPy does: a count outside the width shifts all bits out."""
    k, width = a.k, a.dtype.itemsize * 8
    inside = (b >= 0) & (b < width)
    count = k.select(inside, b, width - 1)
    if not left and a.dtype.kind == "i":
        return a >> count
    return k.select(inside, a << count if left else a >> count, 0)


def _sign(x: Val) -> Val:
    return x.k.select(x > 0, 1, x.k.select(x < 0, -1, x))


def _absolute(x: Val) -> Val:
    return x.k.intrinsic("fabs", x) if x.dtype.kind == "f" else x.k.select(x < 0, -x, x)


def _erf_arrays(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64)


def _gelu_arrays(x: Array) -> Array:
    return np.asarray(x * 0.5 * np.frompyfunc(math.erfc, 1, 1)(x * -np.sqrt(0.5)), np.float64)


def _divide_dims(a: Dim, b: Dim) -> Dim | None:
    if not dims.at_most(0, b):
        return None
    if (exact := dims.exact_quotient(a, b)) is None:
        exact = dims.select(a, a // b, -(-a // b))
    return exact if dims.at_most(1, b) else dims.select(b - 1, exact, 0)


def _intrinsic(name: str) -> Callable[[Val], Val]:
    return lambda x: x.k.intrinsic(name, x)


def _library(name: str, array: Callable[..., Any]) -> Function:
    return Function("f", array, functools.partial(maths.library, name), cost=150)


FUNCTIONS = {
    "add": Function("fi", np.add, operator.add, operator.add),
    "sub": Function("fi", np.subtract, operator.sub, operator.sub),
    "mul": Function("fi", np.multiply, operator.mul, operator.mul),
    "div": Function("fi", _divide_arrays, _divide, _divide_dims, cost=6),
    "fmod": Function("fi", np.fmod, _fmod, cost=50),
    "mod": Function("fi", np.mod, _mod, lambda a, b: a % b if dims.at_most(1, b) else None, cost=50),
    "pow": Function("fi", _power_arrays, _power, cost=80),
    "max": Function("fib", np.maximum, maths.maximum, dims.maximum),
    "min": Function("fib", np.minimum, maths.minimum, dims.minimum),
    "neg": Function("fi", np.negative, operator.neg, operator.neg),
    "abs": Function("fi", np.abs, _absolute, lambda a: dims.maximum(a, -a)),
    "sign": Function("fi", np.sign, _sign),
    "and": Function("ib", np.bitwise_and, operator.and_),
    "or": Function("ib", np.bitwise_or, operator.or_),
    "xor": Function("ib", np.bitwise_xor, operator.xor),
    "not": Function("ib", np.invert, operator.invert),
    "shift_left": Function("i", np.left_shift, functools.partial(_shift, left=True)),
    "shift_right": Function("i", np.right_shift, functools.partial(_shift, left=False)),
    "equal": Function("fib", np.equal, Val.eq, lambda a, b: dims.select(dims.equality(a, b), 1, 0), test=True),
    "less": Function("fi", np.less, operator.lt, lambda a, b: dims.select(b - a - 1, 1, 0), test=True),
    "less_equal": Function("fi", np.less_equal, operator.le, lambda a, b: dims.select(b - a, 1, 0), test=True),
    "isnan": Function("f", np.isnan, lambda x: x.ne(x), test=True),
    "floor": Function("f", np.floor, _intrinsic("floor")),
    "ceil": Function("f", np.ceil, _intrinsic("ceil")),
    "round": Function("f", np.rint, _intrinsic("rint")),
    "sqrt": Function("f", np.sqrt, _intrinsic("sqrt"), cost=8),
    "exp": Function("f", np.exp, maths.exp, cost=18),
    "log": Function("f", np.log, maths.log, cost=26),
    "tanh": Function("f", np.tanh, maths.tanh, cost=20),
    "erf": Function("f", _erf_arrays, maths.erf, cost=22),
    "sigmoid": Function("f", lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))), maths.sigmoid, cost=22),
    "gelu": Function("f", _gelu_arrays, maths.gelu, cost=25),
    "expm1": Function("f", np.expm1, maths.expm1, cost=20),
    "log1p": Function("f", np.log1p, maths.log1p, cost=38),
    "logaddexp": Function("f", np.logaddexp, maths.logaddexp, cost=60),
    "sin": Function("f", np.sin, maths.sin, cost=36),
    "cos": Function("f", np.cos, maths.cos, cost=36),
    **{name: _library(name, getattr(np, name)) for name in ("tan", "sinh", "cosh")},
    **{
        f"a{name}": _library(f"a{name}", getattr(np, f"arc{name}"))
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
}
_ON_BOOL_DIMS: dict[str, Callable[..., Dim]] = {"and": dims.minimum, "or": dims.maximum, "not": lambda a: 1 - a}


def _root(b: GraphBuilder, x: Value, sign: int, offset: int) -> Value:
    """`sqrt(sign * x * x + offset)`."""
    return b.map("sqrt", b.add(b.mul(b.mul(x, x), sign), offset))


def _bell(b: GraphBuilder, x: Value, rate: float, height: float) -> Value:
    return b.mul(b.map("exp", b.mul(b.mul(x, x), -rate)), height)


def _gelu_gradient(b: GraphBuilder, dy: Value, y: Value, x: Value) -> Value:
    below = b.add(b.mul(b.map("erf", b.mul(x, math.sqrt(0.5))), 0.5), 0.5)
    return b.mul(dy, b.add(below, b.mul(x, _bell(b, x, 0.5, 1 / math.sqrt(2 * math.pi)))))


def _base_gradient(b: GraphBuilder, dy: Value, y: Value, p: Value, q: Value) -> Value:
    return b.mul(dy, b.where(b.equal(q, 0), 0, b.mul(q, b.map("pow", p, b.sub(q, 1)))))


def _exponent_gradient(b: GraphBuilder, dy: Value, y: Value, p: Value, q: Value) -> Value:
    flat = b.map("and", b.equal(p, 0), b.map("less_equal", 0, q))
    return b.mul(dy, b.where(flat, 0, b.mul(y, b.map("log", p))))


def _divisor_gradient(b: GraphBuilder, dy: Value, y: Value, p: Value, q: Value) -> Value:
    return b.mul(dy, b.map("round", b.div(b.sub(y, p), q)))


def _same(b: GraphBuilder, dy: Value, *unused: Value) -> Value:
    return dy


# A rule for each operand. It takes the builder, the result's gradient, the result and the operands. Where it can, it
# reads the result and not the operand, which then need not be kept in memory. Those without rules are step functions.
GRADIENTS: dict[str, tuple[Callable[..., Value], ...]] = {
    "add": (_same, _same),
    "sub": (_same, lambda b, dy, y, p, q: b.map("neg", dy)),
    "mul": (lambda b, dy, y, p, q: b.mul(dy, q), lambda b, dy, y, p, q: b.mul(dy, p)),
    "div": (lambda b, dy, y, p, q: b.div(dy, q), lambda b, dy, y, p, q: b.map("neg", b.mul(b.div(dy, q), y))),
    "fmod": (_same, _divisor_gradient),
    "mod": (_same, _divisor_gradient),
    "pow": (_base_gradient, _exponent_gradient),
    "logaddexp": (
        lambda b, dy, y, p, q: b.mul(dy, b.map("sigmoid", b.sub(p, q))),
        lambda b, dy, y, p, q: b.mul(dy, b.map("sigmoid", b.sub(q, p))),
    ),
    "neg": (lambda b, dy, y, x: b.map("neg", dy),),
    "abs": (lambda b, dy, y, x: b.mul(dy, b.map("sign", x)),),
    "sqrt": (lambda b, dy, y, x: b.div(dy, b.add(y, y)),),
    "exp": (lambda b, dy, y, x: b.mul(dy, y),),
    "expm1": (lambda b, dy, y, x: b.mul(dy, b.add(y, 1)),),
    "log": (lambda b, dy, y, x: b.div(dy, x),),
    "log1p": (lambda b, dy, y, x: b.div(dy, b.add(x, 1)),),
    "erf": (lambda b, dy, y, x: b.mul(dy, _bell(b, x, 1, 2 / math.sqrt(math.pi))),),
    "sigmoid": (lambda b, dy, y, x: b.mul(dy, b.mul(y, b.sub(1, y))),),
    "gelu": (_gelu_gradient,),
    "sin": (lambda b, dy, y, x: b.mul(dy, b.map("cos", x)),),
    "cos": (lambda b, dy, y, x: b.mul(dy, b.map("neg", b.map("sin", x))),),
    "tan": (lambda b, dy, y, x: b.mul(dy, b.add(1, b.mul(y, y))),),
    "sinh": (lambda b, dy, y, x: b.mul(dy, b.map("cosh", x)),),
    "cosh": (lambda b, dy, y, x: b.mul(dy, b.map("sinh", x)),),
    "tanh": (lambda b, dy, y, x: b.mul(dy, b.sub(1, b.mul(y, y))),),
    "asin": (lambda b, dy, y, x: b.div(dy, _root(b, x, -1, 1)),),
    "acos": (lambda b, dy, y, x: b.map("neg", b.div(dy, _root(b, x, -1, 1))),),
    "atan": (lambda b, dy, y, x: b.div(dy, b.add(1, b.mul(x, x))),),
    "asinh": (lambda b, dy, y, x: b.div(dy, _root(b, x, 1, 1)),),
    "acosh": (lambda b, dy, y, x: b.div(dy, _root(b, x, 1, -1)),),
    "atanh": (lambda b, dy, y, x: b.div(dy, b.sub(1, b.mul(x, x))),),
    **dict.fromkeys(("sign", "floor", "ceil", "round"), ()),
}


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Broadcasts shapes, stretching only lengths that are the number 1. `GraphBuilder` handles the rest."""
    if len(distinct_shapes := set(filter(None, shapes))) < 2:
        return next(iter(distinct_shapes), ())
    rank = max(map(len, shapes))
    result = []
    for lengths in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        if len(distinct := set(lengths) - {1}) > 1:
            raise ShapeError(f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
        result.append(next(iter(distinct), 1))
    return tuple(result)


@dataclass(frozen=True)
class Map(Indexed, Differentiable):
    """Applies a key of `FUNCTIONS`, or "where", "cast", "bitcast" or "identity". `dtype` is the result's."""

    function: str
    dtype: DType
    explicit: bool = False  # of a cast to float16 or bfloat16: whether the model asks for it

    @property
    def kind(self) -> str:
        return self.function

    @property
    def cost(self) -> int:
        return FUNCTIONS[self.function].cost if self.function in FUNCTIONS else 1

    def infer(self, *inputs: Value) -> Sequence[Type]:
        operands = inputs[1:] if self.function == "where" else inputs
        dtype = operands[0].dtype
        if any(operand.dtype != dtype for operand in operands):
            raise ShapeError(f"the operands must have one type, but are {' and '.join(x.dtype.name for x in operands)}")
        if self.function == "where" and inputs[0].dtype != BOOL:
            raise ShapeError(f"the condition must be bool, but is {inputs[0].dtype.name}")
        if self.function == "bitcast" and dtype.itemsize != self.dtype.itemsize:
            raise ShapeError(f"{dtype.name} and {self.dtype.name} differ in size")
        kind = "f" if is_float(dtype) else "i" if is_integer(dtype) else "b" if dtype == BOOL else "?"
        if self.function in FUNCTIONS and kind not in FUNCTIONS[self.function].kinds:
            raise ShapeError(f"{self.function} is not defined for {dtype.name}")
        return [Type(self.dtype, broadcast_shapes(*(x.shape for x in inputs)))]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        with np.errstate(all="ignore"):
            if self.function in FUNCTIONS:
                result = FUNCTIONS[self.function].array(*(x.astype(working(x.dtype), copy=False) for x in inputs))
            elif self.function == "bitcast":
                result = inputs[0].view(self.dtype)
            else:
                result = np.where(*inputs) if self.function == "where" else inputs[0]
            return [astype(result, self.dtype)]

    def evaluate_dims(self, *inputs: Array) -> Array | None:
        rule: Callable[..., Dim | None] | None
        if self.function == "where":
            rule = lambda test, a, b: dims.select(test - 1, a, b)  # noqa: E731
        elif self.function == "cast":
            rule = lambda a: dims.select(dims.equality(a, 0), 0, 1) if self.dtype == BOOL else a  # noqa: E731
        elif self.dtype == BOOL and self.function in _ON_BOOL_DIMS:
            rule = _ON_BOOL_DIMS[self.function]
        else:
            rule = FUNCTIONS[self.function].dim if self.function in FUNCTIONS else None
        if rule is None:
            return None
        result = np.asarray(np.frompyfunc(rule, len(inputs), 1)(*inputs), object)
        return None if any(item is None for item in result.flat) else result

    @property
    def has_gradient(self) -> bool:
        return self.function != "bitcast"

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value | None:
        if self.function in ("cast", "identity"):
            return b.cast(at.dy, at.inputs[0].dtype)
        if self.function == "where":
            return b.where(at.inputs[0], at.dy, 0) if position == 1 else b.where(at.inputs[0], 0, at.dy)
        if self.function in ("max", "min"):
            other = at.inputs[1 - position]
            lost = b.equal(at.y, other)
            if not at.varied[1 - position]:  # a limit, as in Relu and Clip
                return b.where(lost, 0, at.dy)
            return b.where(lost, b.where(b.equal(at.inputs[position], other), b.mul(at.dy, 0.5), 0), at.dy)
        rules = GRADIENTS[self.function]
        return rules[position](b, at.dy, at.y, *at.inputs) if rules else None

    def rereads(self, position: int, result: Type, *inputs: Value) -> bool:
        return inputs[position].size != dims.product(result.shape)

    def element(self, k: Builder, result: Type, index: Index, *inputs: Source) -> Val:
        args = [x.load(broadcast_index(index, x.shape)) for x in inputs]
        return _bitcast(args[0], inputs[0].dtype, self.dtype) if self.function == "bitcast" else self.apply(args)

    def apply(self, args: Sequence[Val]) -> Val:
        """Writes the code of any function but "bitcast"."""
        if self.function in FUNCTIONS:
            return rounded_to(FUNCTIONS[self.function].kernel(*args), self.dtype)
        if self.function == "where":
            return args[0].k.select(*args)
        if self.function == "identity":
            return args[0]
        small_integer = args[0].dtype.kind == "f" and is_integer(self.dtype) and self.dtype.itemsize < 4
        return rounded_to(args[0].to(I32) if small_integer else args[0], self.dtype)


def _bitcast(x: Val, old: DType, new: DType) -> Val:
    bits = narrow(x, old) if old in (F16, BF16) else x
    if new in (F16, BF16):
        return widen(bits.view(U16), new)
    return bits.to(working(new)) if BOOL in (old, new) else bits.view(working(new))
