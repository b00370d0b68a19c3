"""Writes a run's tensors to files: those of chosen layers, or the inputs of a task that fails."""

from __future__ import annotations

import hashlib
import itertools
import json
import logging
import re
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from gearline.errors import InvalidFile, InvalidOption
from gearline.observe.layers import Layers, Port, PortObserver
from gearline.observe.stepper import Observer, Probe, Sight, Step, Stepper
from gearline.runtime.arrays import Array
from gearline.system.writing import made_folder, saving, writing

_MODES = {"input": ("input",), "output": ("output",), "all": ("input", "output")}
_LONGEST_STEM = 180  # leaves room for the rest in a file name of 255 bytes
# The first character of a name that would be hidden, or on Windows a device.
_MISREAD = re.compile(r"^(?=\.|(con|prn|aux|nul|com\d|lpt\d)(\.|$)).", re.IGNORECASE)


@dataclass(frozen=True)
class DumpedTensor:
    step: int
    layer: str
    role: str  # "input" or "output"
    index: int  # among the node's inputs or outputs
    round: int  # how often the layer had run before in this step, as in a loop
    tensor: str
    path: Path


class Dump(Probe):
    """What `Model.dump` writes. The folder's `index.json` says the same.

    Attributes:
        files: A record for each `.npy` file.
        notes: For each layer of which something is missing, why, and what was dumped in its place.
    """

    def __init__(self, stepper: Stepper, folder: object, layers: object, steps: object, mode: object) -> None:
        roles = roles_of(mode)
        self.files: list[DumpedTensor] = []
        self.notes: dict[str, str] = {}
        self._is_wanted, self._steps, self._thread = step_filter(steps), itertools.count(), threading.local()
        self._layers, self._in_place = Layers(stepper.debug_info, stepper.steps), dict[str, list[Port]]()
        ports = [port for name in self._layers.chosen(layers) for port in self._ports(name, roles)]
        self._sites = self._layers.by_step(dict.fromkeys(ports))
        names = {port.layer for port in ports}
        alike = Counter(map(str.lower, names))
        self._stems = {name: file_stem(name, hashed=alike[name.lower()] > 1) for name in names}
        self._folder = made_folder(folder)
        for note in self.notes.values() if layers is not None else ():
            logging.getLogger("gearline").warning("%s", note)

    def _ports(self, layer: str, roles: tuple[str, ...]) -> list[Port]:
        if not self._layers.ports(layer, "output"):
            self.notes[layer] = f"Node {layer!r} {self._layers.why_idle(layer)}."
            return []
        ports, notes = [], []
        for port in (port for role in roles for port in self._layers.ports(layer, role)):
            ports.append(port)
            if self._layers.is_stored(port):
                continue
            others = self._layers.stand_ins(port)
            ports += others
            self._in_place.setdefault(layer, []).extend(others)
            instead = " and ".join(f"{x.role} {x.index} of {x.layer!r}" for x in others) or "nothing"
            where = " in some gears" if self._layers.sites(port) else ", and never whole in memory"
            notes.append(
                f"{port.role.capitalize()} {port.index} of node {layer!r} is fused away{where}. "
                f"Dumped in its place: {instead}."
            )
        if notes:
            self.notes[layer] = " ".join(notes)
        return ports

    def observer(self, *, again: bool) -> Observer | None:
        if not (again and hasattr(self._thread, "step")):
            self._thread.step = next(self._steps)
        step = self._thread.step

        def save(port: Port, round_: int, array: Array, _: Step) -> None:
            suffix = f".round{round_}" if round_ else ""
            path = _save(
                self._folder / str(step) / f"{self._stems[port.layer]}.{port.role}.{port.index}{suffix}.npy", array
            )
            self.files.append(DumpedTensor(step, port.layer, port.role, port.index, round_, port.tensor, path))

        return PortObserver(self._sites, save) if self._is_wanted(step) else None

    def retract(self) -> None:
        for file in [file for file in self.files.copy() if file.step == self._thread.step]:
            self.files.remove(file)
            with writing(file.path):
                file.path.unlink(missing_ok=True)

    def finish(self) -> None:
        files = [vars(file) | {"path": file.path.relative_to(self._folder).as_posix()} for file in self.files]
        notes = [
            {"layer": layer, "note": note, "in_its_place": [vars(port) for port in self._in_place.get(layer, ())]}
            for layer, note in self.notes.items()
        ]
        _write_json(self._folder / "index.json", {"files": files, "notes": notes})


class ExceptionDump(Probe):
    """What `Model.dump_exceptions` writes.

    Attributes:
        folders: One for each run that failed, with `error.json` and the inputs of the task at fault.
    """

    def __init__(self, stepper: Stepper, folder: object) -> None:
        self.folders: list[Path] = []
        self._stepper, self._folder = stepper, made_folder(folder)

    def failed(self, error: Exception, feeds: Mapping[str, Any], sight: Sight | None) -> None:
        try:
            self._write(feeds, error, sight)
        except InvalidFile as obstacle:  # the run's own error matters more
            error.add_note(f"The inputs could not be saved. {obstacle}")

    def _write(self, feeds: Mapping[str, Any], error: Exception, sight: Sight | None) -> None:
        if sight:
            inputs = [self._stepper.named_tensor(sight, number, array) for number, array in sight.reads.items()]
        else:  # a guard or the run itself failed, so the model's inputs are what there is to see
            given = feeds.items() if isinstance(feeds, Mapping) else ()
            inputs = [(str(name), x) for name, x in given if isinstance(x, np.ndarray) and x.dtype != object]
        folder = self._new_folder()
        files = [
            {"tensor": name, "path": _save(folder / f"input.{number}.npy", array).name, "shape": array.shape}
            for number, (name, array) in enumerate(inputs)
        ]
        facts = {"error": type(error).__name__, "message": str(error), "nodes": sight.step.nodes if sight else ()}
        _write_json(folder / "error.json", facts | {"inputs": files})
        self.folders.append(folder)
        error.add_note(f"The inputs are saved in {folder}.")

    def _new_folder(self) -> Path:
        """Makes a folder for a failure, and never reuses that of an earlier one."""
        for number in itertools.count(len(self.folders)):
            with writing(folder := self._folder / f"exception-{number}"):
                try:
                    folder.mkdir(parents=True)
                    break
                except FileExistsError:
                    continue
        return folder


def roles_of(mode: object) -> tuple[str, ...]:
    if not isinstance(mode, str) or mode not in _MODES:
        raise InvalidOption(f"mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}.")
    return _MODES[mode]


def step_filter(steps: object) -> Callable[[int], bool]:
    if steps is None:
        return lambda step: True
    parts = (
        steps.split("|") if isinstance(steps, str) else steps if isinstance(steps, list | tuple | range) else [steps]
    )
    matches = [re.fullmatch(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?", str(part)) for part in parts]
    spans = [range(int(match[1]), int(match[2] or match[1]) + 1) for match in matches if match]
    if not spans or len(spans) < len(matches) or not all(spans):
        raise InvalidOption(f'steps must be numbers and rising ranges, as in "0|3-5|10", or None, not {steps!r}.')
    return lambda step: any(step in span for span in spans)


def file_stem(name: str, *, hashed: bool = False) -> str:
    """A file name for any text: different for different texts, without a separator, and not hidden.

    With `hashed`, it differs by more than the case of its letters, which Windows ignores.
    """
    stem = _MISREAD.sub(lambda first: f"%{ord(first[0]):02X}", quote(name, safe="", errors="surrogatepass"))
    if len(stem) <= _LONGEST_STEM and not hashed:
        return stem
    return f"{stem[: _LONGEST_STEM - 17]}+{hashlib.sha256(stem.encode()).hexdigest()[:16]}"


def _save(path: Path, array: Array) -> Path:
    """Saves an array as .npy: as float32 if its type, such as bfloat16, has no name in that format."""
    made_folder(path.parent)
    with saving(path) as file:
        np.save(file, np.asarray(array, np.float32 if array.dtype.isbuiltin == 2 else None, order="C"))
    return path


def _write_json(path: Path, contents: object) -> None:
    with saving(path) as file:
        file.write(json.dumps(contents, indent=1).encode())
