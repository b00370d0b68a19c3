"""The model for inference that shares a trainer's variables."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gearline.api.model import Model
from gearline.compiler.options import Options
from gearline.compiler.stages import build
from gearline.onnx_io.source import Source
from gearline.runtime.state import State, lent
from gearline.system.writing import PathLike
from gearline.train.export import with_values
from gearline.train.modes import with_variables


class Evaluator(Model):
    """A model that reads the trainer's live weights. Saving or pickling it compiles their present values in."""

    def __init__(self, source: Source, options: Options, threads: int, variables: State) -> None:
        self._source, self._options = source, options
        used = {x.name for x in source.model.graph.initializer}  # an auxiliary head is only there in training
        live = replace(options, state={name: name for name in variables if name in used})
        super().__init__(build(with_variables(source, variables), live), threads, variables)

    def new_state(self, *, shared: PathLike | None = None) -> State:
        """A copy of the variables as they are now. With `shared`, it replaces the values in that folder."""
        if shared is None:
            return self.variables.copy()
        (state := super().new_state(shared=shared)).update(self.variables.copy())
        return state

    def save(self, path: PathLike, *, key: bytes | None = None) -> None:
        """Compiles the model with its present weights as constants, and writes that as a `.gear` file."""
        self._snapshot().save(path, key=key)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._snapshot().__reduce__()

    def _snapshot(self) -> Model:
        with lent(self.variables) as values:
            source = with_values(self._source, values)
        return Model(build(source, self._options), self.info.threads)
