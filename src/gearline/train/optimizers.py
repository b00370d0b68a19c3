"""Update rules, with PyTorch's meaning and defaults.

What changes from step to step, such as the learning rate, is worked out here in double precision and fed to the
compiled step as `factors`. So a schedule is any Python function, and compiles nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from gearline.errors import InvalidOption
from gearline.graph.core import Value
from gearline.ops.build import GraphBuilder
from gearline.validation import checked_count, checked_real

Schedule = Callable[[int], float]


@dataclass(frozen=True)
class Optimizer:
    learning_rate: float | Schedule

    def __post_init__(self) -> None:
        self._rate(0)

    def _rate(self, done: int) -> float:
        if callable(self.learning_rate):
            return checked_real(f"The schedule's learning rate after {done} steps", self.learning_rate(done))
        return checked_real("learning_rate", self.learning_rate)

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of what it remembers for each weight. They start as zeros."""
        raise NotImplementedError

    def factors(self, done: int) -> tuple[float, ...]:
        """The numbers fed to the step that follows `done` others. The first is the learning rate."""
        return (self._rate(done),)

    def update(
        self, b: GraphBuilder, w: Value, gradient: Value, slots: Sequence[Value], factors: Sequence[Value]
    ) -> list[Value]:
        """The next values of the weight and of its slots."""
        raise NotImplementedError


def _decayed(b: GraphBuilder, gradient: Value, w: Value, decay: float) -> Value:
    return b.add(gradient, b.mul(w, decay)) if decay else gradient


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent. `learning_rate` is a number, or a function of the number of steps done."""

    momentum: float = 0.0
    _: KW_ONLY
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_real("momentum", self.momentum, below=1, positive=bool(self.nesterov))
        checked_real("weight_decay", self.weight_decay)

    @property
    def slots(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def update(
        self, b: GraphBuilder, w: Value, gradient: Value, slots: Sequence[Value], factors: Sequence[Value]
    ) -> list[Value]:
        gradient = _decayed(b, gradient, w, self.weight_decay)
        velocities = [b.add(b.mul(velocity, self.momentum), gradient) for velocity in slots]
        for velocity in velocities:
            gradient = b.add(gradient, b.mul(velocity, self.momentum)) if self.nesterov else velocity
        return [b.sub(w, b.mul(gradient, factors[0])), *velocities]


@dataclass(frozen=True)
class Adam(Optimizer):
    """The Adam optimizer. Its `weight_decay` is added to the gradient, as that of an L2 penalty."""

    learning_rate: float | Schedule = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise InvalidOption(f"betas must be a pair of numbers, not {self.betas!r}.")
        for beta in self.betas:
            checked_real("Each of betas", beta, below=1)
        checked_real("epsilon", self.epsilon, positive=True)
        checked_real("weight_decay", self.weight_decay)

    @property
    def slots(self) -> tuple[str, ...]:
        return "first_moment", "second_moment"

    def factors(self, done: int) -> tuple[float, ...]:
        rate, (first, second) = self._rate(done), (1 - beta ** (done + 1) for beta in self.betas)
        return rate, rate / first, 1 / math.sqrt(second), 1 - rate * self.weight_decay

    def update(
        self, b: GraphBuilder, w: Value, gradient: Value, slots: Sequence[Value], factors: Sequence[Value]
    ) -> list[Value]:
        return self._moved(b, w, _decayed(b, gradient, w, self.weight_decay), slots, factors)

    def _moved(
        self, b: GraphBuilder, w: Value, gradient: Value, slots: Sequence[Value], factors: Sequence[Value]
    ) -> list[Value]:
        mean, square = (
            b.add(b.mul(old, beta), b.mul(new, 1 - beta))
            for old, new, beta in zip(slots, (gradient, b.mul(gradient, gradient)), self.betas, strict=True)
        )
        spread = b.add(b.mul(b.map("sqrt", square), factors[2]), self.epsilon)
        return [b.sub(w, b.div(b.mul(mean, factors[1]), spread)), mean, square]


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam whose `weight_decay` shrinks the weights directly."""

    weight_decay: float = 0.01

    def update(
        self, b: GraphBuilder, w: Value, gradient: Value, slots: Sequence[Value], factors: Sequence[Value]
    ) -> list[Value]:
        return self._moved(b, b.mul(w, factors[3]), gradient, slots, factors)


def cosine_schedule(peak: float, steps: int, *, warmup: int = 0) -> Schedule:
    """Rises evenly to `peak` in the first `warmup` steps, and falls along half a cosine to 0 after `steps` in all."""
    peak, warmup = checked_real("peak", peak), checked_count("warmup", warmup, 0)
    steps = checked_count("steps", steps, warmup + 1)

    def rate(done: int) -> float:
        if done < warmup:
            return peak * (done + 1) / warmup
        return peak * (1 + math.cos(math.pi * min((done - warmup) / (steps - warmup), 1))) / 2

    return rate
