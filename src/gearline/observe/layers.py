"""Finds the steps of a plan at which the inputs and outputs of the model's layers are in memory."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from gearline.errors import InvalidOption
from gearline.observe.stepper import Observer, Sight, Step
from gearline.program.debug_info import DebugInfo, Held
from gearline.runtime.arrays import Array
from gearline.validation import nearest


@dataclass(frozen=True)
class Port:
    """An input or an output of a layer."""

    layer: str
    role: str  # "input" or "output"
    index: int
    tensor: str


@dataclass(frozen=True)
class _Site:
    """A step that reads or writes a value which holds a tensor of the model."""

    step: Step
    value: int
    written: bool
    held: Held


SitesByStep = dict[int, list[tuple[Port, _Site]]]


class Layers:
    def __init__(self, debug_info: DebugInfo, steps: Sequence[Step]) -> None:
        self._layers = {layer.name: layer for layer in debug_info.layers}
        self._sites: defaultdict[tuple[int, str], list[_Site]] = defaultdict(list)
        self._gears = range(len(debug_info.ends))
        for step in sorted(steps, key=lambda step: step.work.position):
            for written, values in ((False, step.work.reads), (True, step.work.writes)):
                for value in values:
                    for held in debug_info.values[value].holds:
                        self._sites[step.work.gear, held.name].append(_Site(step, value, written, held))
        self._readers: defaultdict[str, list[str]] = defaultdict(list)
        self._writers: dict[str, Port] = {}
        for name in self._layers:
            for port in self.ports(name, "input"):
                self._readers[port.tensor].append(name)
            self._writers.update({port.tensor: port for port in self.ports(name, "output")})
        self._in_python = {name for step in steps[len(debug_info.tasks) :] for name in step.nodes}

    def chosen(self, names: object) -> list[str]:
        """Checks the option `layers`, and gives its names without repeats. None stands for all layers."""
        if names is None:
            return list(self._layers)
        listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str | bytes) else None
        if not listed or not all(isinstance(name, str) for name in listed):
            raise InvalidOption(f"layers must be a list of node names, or None for all, not {names!r}.")
        for name in listed:
            if name not in self._layers:
                near, writer = nearest(name, self._layers), self._writers.get(name)
                advice = f"It is an output of node {writer.layer!r}." if writer else f"The nearest are: {near}."
                raise InvalidOption(f"layers names {name!r}, but this model has no such node. {advice}")
        return list(dict.fromkeys(listed))

    def op_type(self, layer: str) -> str:
        return self._layers[layer].op_type

    def ports(self, layer: str, role: str) -> list[Port]:
        """A layer's inputs or outputs, less those that are known before a run."""
        tensors = self._layers[layer].inputs if role == "input" else self._layers[layer].outputs
        return [Port(layer, role, index, tensor) for index, tensor in enumerate(tensors) if tensor]

    def sites(self, port: Port) -> list[_Site]:
        """Where the layer's own work reads or writes the tensor, or else wherever it shows. Empty if fused away."""
        return [site for gear in self._gears for site in self._sites_in(gear, port)]

    def by_step(self, ports: Iterable[Port]) -> SitesByStep:
        found: SitesByStep = {}
        for port in ports:
            for site in self.sites(port):
                found.setdefault(site.step.number, []).append((port, site))
        return found

    def is_stored(self, port: Port) -> bool:
        """Whether the tensor is in memory at some step, whichever gear runs."""
        return all(self._sites_in(gear, port) for gear in self._gears)

    def _sites_in(self, gear: int, port: Port) -> list[_Site]:
        sites = self._sites.get((gear, port.tensor), [])
        if port.role == "input":
            return [site for site in sites if not site.written and port.layer in site.step.nodes] or sites
        own = [site for site in sites if site.held.writer == port.layer]
        return [site for site in own if site.written] or own

    def stand_ins(self, port: Port) -> list[Port]:
        """The nearest tensors in memory: those of one layer after a missing output, or all before a missing input."""
        found: list[Port] = []
        pending, seen = deque([port]), {port.tensor}
        while pending and not (found and port.role == "output"):
            tensor = pending.popleft().tensor
            if port.role == "output":
                nearby = [x for reader in self._readers.get(tensor, ()) for x in self.ports(reader, "output")]
            else:
                nearby = self.ports(self._writers[tensor].layer, "input") if tensor in self._writers else []
            for other in nearby:
                if other.tensor not in seen:
                    seen.add(other.tensor)
                    (found if self.is_stored(other) else pending).append(other)
        return found

    def why_idle(self, layer: str) -> str:
        """The end of a sentence that says why a layer has no outputs to show."""
        if layer in self._in_python:
            return "runs in Python, in a part whose values cannot be dumped"
        return "computes no tensor in a run: it is a constant or a shape, or no output needs it"


class PortObserver(Observer):
    """Calls `see(port, round, array, step)` for the tensors at some sites, once in each round of a loop."""

    def __init__(self, sites: SitesByStep, see: Callable[[Port, int, Array, Step], None]) -> None:
        self._sites, self._see = sites, see
        self._calls: Counter[int] = Counter()
        self._shown: Counter[Port] = Counter()

    def wants(self, step: Step) -> bool:
        return step.number in self._sites

    def ran(self, sight: Sight) -> None:
        number = sight.step.number
        round_, self._calls[number] = self._calls[number], self._calls[number] + 1
        for port, site in self._sites[number]:
            if self._shown[port] <= round_:  # several steps may show a port in one round
                array = sight.tensor((sight.writes if site.written else sight.reads)[site.value], site.held)
                if array is not None:
                    self._shown[port] = round_ + 1
                    self._see(port, round_, array, sight.step)
