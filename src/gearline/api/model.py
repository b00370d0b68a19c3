"""A compiled model, as users hold it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

from gearline.api.info import ModelInfo, ValueInfo
from gearline.errors import Error
from gearline.program import file
from gearline.program.record import HostCall, Program
from gearline.runtime.arrays import Array
from gearline.runtime.executor import Executor
from gearline.runtime.host_calls import HostFunction
from gearline.runtime.state import State
from gearline.runtime.variables import Variables

if TYPE_CHECKING:
    from gearline.api.profile import Profile


class Model:
    """What `gearline.compile` and `gearline.load` return. Any number of threads may run it at once."""

    def __init__(self, program: Program, threads: int | None = None, variables: State | None = None) -> None:
        self._variables, self._stateful = Variables(program, variables), bool(program.state.variables)
        self._executor = Executor(program, functools.partial(_prepare_host_call, threads), threads)
        self._run: Callable[..., dict[str, Any]] = self._executor.run
        self.inputs = [ValueInfo.of(slot) for slot in program.state.fed(program.inputs)]
        self.outputs = [ValueInfo.of(slot) for slot in program.state.returned(program.outputs)]
        self.metadata = dict(program.metadata)
        self.info = ModelInfo.of(self._executor)

    @property
    def program(self) -> Program:
        """The compiled record, for Gearline's own reports. Its fields may change from release to release."""
        return self._executor.program

    def run(
        self,
        feeds: Mapping[str, Any],
        *,
        out: Mapping[str, Array] | None = None,
        timeout: float | None = None,
        state: State | None = None,
    ) -> dict[str, Any]:
        """Computes the outputs, and returns them by name in the graph's order.

        Args:
            feeds: A value for each input. Arrays and DLPack tensors must have the input's dtype, in any layout.
                Lists and Python numbers are converted.
            out: Arrays to write some outputs to, in place of new ones. Each must be C-contiguous, have exactly the
                output's dtype and shape, and share no memory with an input.
            timeout: Seconds after which the run stops with `Timeout`, at the end of the task then in hand.
            state: Variables to use in place of the model's own, from `new_state`. Runs on one state take turns.
        """
        if self._stateful or state is not None:
            return self._variables.run(self._run, feeds, out, timeout, state)
        return self._run(feeds, out, timeout)

    @property
    def variables(self) -> State:
        """The model's own state, which maps each variable's name to its value. It can be read and assigned to."""
        return self._variables.own

    def reset(self) -> None:
        """Gives the model's own variables their first values."""
        self.variables.reset()

    def new_state(self) -> State:
        """A separate set of the variables at their first values, for `run(state=)`."""
        return self._variables.new_state()

    @contextmanager
    def profile(self) -> Iterator[Profile]:
        """Times each task of the runs that any thread makes inside the `with` block."""
        from gearline.api.profile import Profile
        from gearline.runtime.trace import Tracer

        if self._run != self._executor.run:
            raise Error("The model is being profiled already. End that `with` block first.")
        profile = Profile(self.program)
        self._run = Tracer(self._executor, profile.runs.append).run
        try:
            yield profile
        finally:
            self._run = self._executor.run

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.gear` file. If that fails, any file already at `path` stays whole."""
        file.save(self.program, path)

    def close(self) -> None:
        """Waits for runs in flight, then releases the model's memory. Arrays that runs returned stay valid."""
        self._executor.close()
        self._variables.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(value.name for value in values) for values in (self.inputs, self.outputs))
        return f"<gearline.Model ({inputs}) -> ({outputs}) for {self.info.target}>"


def _prepare_host_call(threads: int | None, program: Program, call: HostCall) -> HostFunction:
    from gearline.compiler.host_calls import prepare  # a wholly native model never needs the compiler

    return prepare(program, call, lambda part: Model(part, threads))
