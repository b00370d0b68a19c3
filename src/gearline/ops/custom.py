"""An operator whose kernel a user has written with the builder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gearline.codegen.builder import Builder
from gearline.errors import Error, InvalidOption, Unsupported
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim, product
from gearline.graph.dtypes import Array
from gearline.ops.base import Access, Anchor


@dataclass(frozen=True)
class Custom(Anchor):
    """A registered operator. Its kernel and function have the attributes bound, and take the inputs that are given."""

    pure = False  # nothing is known about it, so it is never folded or merged
    takes_epilogue = False

    name: str
    dtypes: tuple[Any, ...]
    shapes: tuple[tuple[Dim, ...], ...]
    kernel: Callable[[Builder, Sequence[Any], Sequence[Any]], None]
    function: Callable[..., Sequence[Array]] | None

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [Type(dtype, shape) for dtype, shape in zip(self.dtypes, self.shapes, strict=True)]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        if self.function is None:
            raise Unsupported(f"The host engine cannot run {self.name}, which is registered without a function.")
        return self.function(*inputs)

    def access(self, position: int) -> Access:
        return Access.DENSE

    def write_kernel(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        try:
            self.kernel(k, inputs, outputs)
        except Error:
            raise
        except Exception as error:
            raise InvalidOption(f"The kernel that is registered for {self.name} failed: {error!r}") from error

    def flops(self, *inputs: Any) -> Dim:
        return product(self.shapes[0])
