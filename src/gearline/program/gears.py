"""The record of a program's gears. Its plan chooses among them, so only reports and estimates read this."""

from collections.abc import Mapping
from dataclasses import dataclass, field

Binding = dict[str, int]


@dataclass(frozen=True)
class Gears:
    bindings: tuple[Binding, ...] = ()
    general: dict[str, tuple[int, int]] = field(default_factory=dict)  # their dims that may take other lengths
    output_shapes: tuple[dict[str, tuple[int | str, ...]], ...] = ()  # for each binding, by the outputs' names

    def rests(self) -> list[Binding]:
        """For each piece of general code, the lengths of the dims that have no range."""
        rests = (
            tuple(sorted((name, length) for name, length in gear.items() if name not in self.general))
            for gear in (self.bindings if self.general else ())
        )
        return [dict(rest) for rest in dict.fromkeys(rests)]

    def extremes(self, given: Mapping[str, int]) -> list[Binding]:
        """The gears, and the largest shapes of general code, that agree with these lengths."""
        largest = {name: given.get(name, high) for name, (_, high) in self.general.items()}
        fits = all(low <= largest[name] <= high for name, (low, high) in self.general.items())
        candidates = [*self.bindings, *(rest | largest for rest in self.rests() if fits)]
        return [each for each in candidates if all(given.get(name, n) == n for name, n in each.items())]

    def __str__(self) -> str:
        ranges = " and ".join(f"{name} from {low} to {high}" for name, (low, high) in self.general.items())
        return "; ".join(map(binding_text, self.bindings)) + (f"; and general code for {ranges}" if ranges else "")


def binding_text(binding: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={length}" for name, length in binding.items())
