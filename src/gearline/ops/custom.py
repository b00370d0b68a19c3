"""An operator whose kernel a user has written with the builder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from gearline.codegen.builder import Builder
from gearline.errors import Error, InvalidOption, Unsupported
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim, product
from gearline.graph.dtypes import Array
from gearline.ops.base import Access, Anchor


class Implementation(Protocol):
    """A user's kernel, and perhaps a NumPy function, with a node's attributes bound."""

    @property
    def has_function(self) -> bool: ...
    def write_kernel(self, k: Builder, sources: Sequence[Any], outputs: Sequence[Any]) -> None: ...
    def evaluate(self, arrays: Sequence[Array]) -> Sequence[Array]: ...


@dataclass(frozen=True)
class Custom(Anchor):
    """A registered operator."""

    pure = False  # nothing is known about it, so it is never folded or merged
    takes_epilogue = False

    name: str
    dtypes: tuple[Any, ...]
    shapes: tuple[tuple[Dim, ...], ...]
    implementation: Implementation = field(repr=False)

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [Type(dtype, shape) for dtype, shape in zip(self.dtypes, self.shapes, strict=True)]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        if not self.implementation.has_function:
            raise Unsupported(f"The host engine cannot run {self.name}, which is registered without a function.")
        return self.implementation.evaluate(inputs)

    def access(self, position: int) -> Access:
        return Access.DENSE

    def write_kernel(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        try:
            self.implementation.write_kernel(k, inputs, outputs)
        except Error:
            raise
        except Exception as error:
            raise InvalidOption(f"The kernel that is registered for {self.name} failed: {error!r}") from error

    def flops(self, *inputs: Any) -> Dim:
        return product(self.shapes[0])
