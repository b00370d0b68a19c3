"""The kinds of core operator: *indexed* ones, which fuse into any kernel, and *anchors*, which need their own."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Index, Source
from gearline.codegen.values import Val
from gearline.graph.core import Op, Type, Value
from gearline.graph.dims import Dim, Shape, product
from gearline.graph.dtypes import Array

if TYPE_CHECKING:
    from gearline.ops.build import GraphBuilder


@dataclass(frozen=True)
class Backward:
    """What a gradient rule is told of a node: its inputs, its result and the result's gradient."""

    inputs: tuple[Value, ...]
    varied: tuple[bool, ...]  # for each input, whether its gradient is wanted
    y: Value  # the result
    dy: Value  # the result's gradient


@dataclass(frozen=True)
class Differentiable(Op):
    """An operator with one output and a gradient rule, which `differentiate.gradients` calls."""

    @property
    def has_gradient(self) -> bool:
        return True

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value | None:
        """The gradient of an input of floats, or None for zeros.

        The caller sums it over the axes along which the input was broadcast. What the rules for several inputs have in
        common may be written again for each, since a pass merges it.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Indexed(Op):
    """An operator of whose one output any element can be computed alone, so that it can fuse into any kernel."""

    def element(self, k: Builder, result: Type, index: Index, *inputs: Any) -> Val:
        """The element at `index`, in the result's working type. The inputs are `Source`s."""
        raise NotImplementedError

    def evaluate_dims(self, *inputs: Array) -> Array | None:
        """The result for object arrays of dims, if it can be written in dims. This is how shape arithmetic folds."""
        return None

    def rereads(self, position: int, result: Type, *inputs: Any) -> bool:
        """Whether elements of this input may be read many times, so that computing them on each read is wasteful."""
        return True

    @property
    def cost(self) -> int:
        """About the instructions for one vector."""
        return 1


@dataclass(frozen=True)
class Movement(Indexed):
    """An indexed operator that only rearranges its one input. Where strides can express that, it is a view."""

    def source(self, index: Index, shape: Shape) -> Shape:
        """Where, in an input of this shape, the element at `index` comes from."""
        raise NotImplementedError

    def element(self, k: Builder, result: Type, index: Index, x: Source) -> Val:
        return x.load(self.source(index, x.shape))

    def evaluate_dims(self, *inputs: Array) -> Array | None:
        return self.evaluate(*inputs)[0]

    def rereads(self, position: int, result: Type, *inputs: Any) -> bool:
        return False


class Access(Enum):
    """How a kernel reads an input."""

    ONCE = auto()  # as a `Source`, each element about once: the operators that compute it are fused in
    OFTEN = auto()  # as a `Source`: only what is about as cheap as a load is fused in
    STRIDED = auto()  # as `Stored`
    ROWS = auto()  # as `Stored`, with a stride of 1 on the last axis
    DENSE = auto()  # as `Stored`, row-major without gaps


@dataclass(frozen=True)
class Anchor(Op):
    """An operator that needs a loop nest of its own, which each backend supplies. Other operators fuse into that."""

    # Whether it stores each element of its one output once, and never reads it. Its output is then a `Sink`.
    # Otherwise all its outputs are dense `Stored` tensors.
    takes_epilogue: ClassVar[bool] = True

    def access(self, position: int) -> Access:
        return Access.ONCE

    def reads_in_step(self, position: int) -> bool:
        """Whether an input of its first output's size is read only where that is about to be written."""
        return False

    def flops(self, *inputs: Any) -> Dim:
        """Counts its arithmetic on these input values, for profiles."""
        return product(inputs[0].shape)
