"""The class `Model`: a compiled model, and all that users can do with it."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self

from gearline.api.info import input_infos, model_info, output_infos
from gearline.api.loading import require_room_for_onnx, runnable_program
from gearline.errors import InvalidOption
from gearline.program import file
from gearline.program.record import HostCall, Program
from gearline.runtime.arrays import Array
from gearline.runtime.executor import CLOSED, Executor
from gearline.runtime.host_calls import HostFunction
from gearline.runtime.state import State
from gearline.runtime.variables import Variables
from gearline.serving import flow
from gearline.serving.queueing import QUEUE_LIMIT, RunQueue, default_width

if TYPE_CHECKING:
    from concurrent.futures import Future

    from gearline.images import Image
    from gearline.observe.dumps import Dump, ExceptionDump
    from gearline.observe.profile import Profile


class Model:
    """What `gearline.compile` and `gearline.load` return. Any number of threads may run it at once."""

    def __init__(self, program: Program, threads: int | None = None, variables: State | None = None) -> None:
        self._variables, self._stateful = Variables(program, _relayout, variables), bool(program.state.variables)
        self._executor = Executor(program, functools.partial(_prepare_host_call, threads), threads)
        self._threads = threads
        self._requests = RunQueue(default_width(self._executor.cpus), QUEUE_LIMIT, "The model", CLOSED)
        self.inputs, self.outputs = input_infos(program), output_infos(program)
        self.metadata = dict(program.metadata)
        self.info = model_info(self._executor)

    @property
    def program(self) -> Program:
        """The compiled record, for Gearline's own reports. It is no part of the interface, and may change or go."""
        return self._executor.program

    @property
    def preprocess(self) -> dict[str, Image]:
        """The settings of each input that is fed as pixels, whether they came from an `Image` or an AIPP file."""
        from gearline.images import from_records

        return from_records(self.program.preprocess)

    def run(
        self,
        feeds: Mapping[str, Any],
        *,
        out: Mapping[str, Array] | None = None,
        timeout: float | None = None,
        state: State | None = None,
        workspace: Array | bytearray | memoryview | None = None,
    ) -> dict[str, Any]:
        """Computes the outputs, and returns them by name in the graph's order.

        Args:
            feeds: A value for each input. Arrays and DLPack tensors must have the input's dtype, in any layout.
                Lists and Python numbers are converted.
            out: Arrays to write some outputs to, in place of new ones. Each must be C-contiguous, have exactly the
                output's dtype and shape, and share no memory with an input.
            timeout: Seconds after which the run stops with `Timeout`, at the end of the task then in hand.
            state: Variables to use in place of the model's own, from `new_state`. Runs on one state take turns.
            workspace: The caller's own work memory, of at least `info.arena_bytes` for these inputs.
        """
        if not self._stateful and state is None:
            return self._executor.run(feeds, out, timeout, workspace)
        run = self._executor.run if workspace is None else functools.partial(self._executor.run, workspace=workspace)
        return self._variables.run(run, feeds, out, timeout, state)

    def submit(self, feeds: Mapping[str, Any], **options: Any) -> Future[dict[str, Any]]:
        """Queues a `run`, with its options, on a copy of the feeds. Raises `Busy` if 1,024 are waiting already."""
        return flow.submit(self._requests, *self._queued(options), feeds).future

    def map(self, items: Iterable[Mapping[str, Any]], *, in_flight: int | None = None, **options: Any) -> flow.Results:
        """The outputs for each of the feeds in `items`, in order. A failed item raises, and the next can follow.

        Args:
            items: Taken only as results are asked for, and copied, so a generator may refill one buffer.
            in_flight: How many items may be taken ahead of the results. By default, twice the CPUs or the stages.
            options: Those of `run` that suit every item. `timeout` counts from when an item is taken.
        """
        return flow.Results(self._line(in_flight, options), items)

    def serve(self, inbox: flow.Inbox, outbox: flow.Outbox, *, in_flight: int | None = None, **options: Any) -> None:
        """Runs the feeds from one queue, and puts the outputs or the error of each into another, in order.

        Returns once the model is closed or the inbox gives None, and all that was taken is answered. The keywords
        are those of `map`.
        """
        flow.serve(self._line(in_flight, options), inbox, outbox)

    def _queued(self, options: dict[str, Any]) -> tuple[flow.Run, flow.Order | None]:
        flow.check_options(Model.run, options)
        order = flow.order_for(self.variables, options) if self._stateful else None
        return functools.partial(flow.run_since, self.run, options), order

    def _line(self, in_flight: int | None, options: dict[str, Any]) -> flow.Line:
        if shared := sorted(options.keys() & {"out", "workspace"}):
            raise InvalidOption(f"Items that are in flight together cannot share {shared[0]!r}. Use `submit` or `run`.")
        return flow.Line(self._requests, *self._queued(options), in_flight, self.program.stages)

    @property
    def variables(self) -> State:
        """The model's own state, which maps each variable's name to its value. It can be read and assigned to."""
        return self._variables.own

    def reset(self) -> None:
        """Gives the model's own variables their first values."""
        self.variables.reset()

    def new_state(self, *, shared: str | os.PathLike[str] | None = None) -> State:
        """A separate set of the variables at their first values, for `run(state=)`.

        With `shared`, it is the state that several processes have in that folder, with the values that it has already.
        """
        return self._variables.new_state(shared)

    def profile(self) -> AbstractContextManager[Profile]:
        """Times each task of the runs that any thread makes inside the `with` block."""
        from gearline.observe.profile import Profile, profiling

        return profiling(self._executor, Profile(self.program))

    def dump(
        self,
        folder: str | os.PathLike[str],
        layers: Iterable[str] | None = None,
        steps: str | Sequence[int] | None = None,
        mode: str = "output",
    ) -> AbstractContextManager[Dump]:
        """Writes tensors of the runs inside the `with` block as `.npy` files, in the ONNX model's own layout.

        Args:
            folder: Gets a folder for each step, and `index.json`.
            layers: Names of nodes. By default, all. For one that is fused away, the nearest tensor is dumped.
            steps: Which runs, counted from 0, as in "0|3-5|10". By default, all.
            mode: "input", "output" or "all".
        """
        from gearline.observe.dumps import Dump

        return Dump.observing(self._executor, folder, layers, steps, mode)

    def dump_exceptions(self, folder: str | os.PathLike[str]) -> AbstractContextManager[ExceptionDump]:
        """For each run that fails inside the `with` block, saves the inputs of the task at fault."""
        from gearline.observe.dumps import ExceptionDump

        return ExceptionDump.observing(self._executor, folder)

    def detect_overflow(self) -> AbstractContextManager[object]:
        """Runs inside the `with` block raise `Overflow` where a task first makes infinity or NaN of finite inputs."""
        from gearline.observe.overflow import OverflowCheck

        return OverflowCheck.observing(self._executor)

    def save(self, path: str | os.PathLike[str], *, key: bytes | None = None) -> None:
        """Writes a `.gear` file. If that fails or is cut short, any file already at `path` stays whole.

        With a `key` of 32 bytes, the file is encrypted and authenticated. That needs the extra `crypto`.
        """
        file.save(self.program, path, key)

    def save_tuning(self, path: str | os.PathLike[str]) -> None:
        """Writes what `tune` has chosen as JSON. `compile(tune=path)` uses it on any machine, and measures nothing."""
        from gearline.program.tuning import save_tuning

        save_tuning(self.program, path)

    def close(self) -> None:
        """Waits for runs in flight or queued, then releases the memory. Arrays that runs returned stay valid."""
        self._requests.close()
        self._executor.close()
        self._variables.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._requests.abandon()
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """For other processes: the bytes of its `.gear` file, and its variables as they are now."""
        key = self.program.origin.secret  # so that the copy, too, encrypts what it caches
        return _restored, (b"".join(file.parts(self.program, key)), self._threads, self.variables.copy(), key)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(value.name for value in values) for values in (self.inputs, self.outputs))
        return f"<gearline.Model ({inputs}) -> ({outputs}) for {self.info.target}>"


def _restored(contents: bytes, threads: int | None, variables: State, key: bytes | None = None) -> Model:
    return Model(runnable_program(contents, None, mmap=False, key=key), threads, variables)


def _relayout(x: Array, source: str, destination: str, *, shape: Sequence[int] | None = None) -> Array:
    from gearline.layouts import convert  # only models that hold one variable in different layouts need it

    return convert(x, source, destination, shape=shape)


def _prepare_host_call(threads: int | None, program: Program, call: HostCall) -> HostFunction:
    require_room_for_onnx()
    from gearline.compiler.host_calls import prepare  # a wholly native model never needs the compiler

    return prepare(program, call, lambda part: Model(part, threads))
