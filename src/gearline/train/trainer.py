"""The class `Trainer`, which compiles training steps and runs them."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import random
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self

import numpy as np
import onnx

from gearline.api.create import compile
from gearline.api.info import value_info
from gearline.api.model import Model
from gearline.compiler.host_calls import prepare
from gearline.compiler.options import Options
from gearline.errors import InvalidInput, InvalidOption, Overflow, reworded
from gearline.graph.dtypes import Array
from gearline.observe.profile import profiling
from gearline.onnx_io.source import read_model
from gearline.program.record import HostCall, Program
from gearline.runtime.executor import Executor
from gearline.runtime.host_calls import HostFunction
from gearline.runtime.state import State, holding, lent
from gearline.system.cpus import default_threads
from gearline.system.writing import PathLike
from gearline.train import checkpoints, export
from gearline.train.batches import Batches, Stack, prefetched
from gearline.train.buckets import Exchange
from gearline.train.callbacks import COLUMNS, Callback, History, history_of, listeners_for
from gearline.train.collectives import as_bytes
from gearline.train.evaluator import Evaluator
from gearline.train.group import DEFAULT_TIMEOUT, DataEnded, Group
from gearline.train.losses import choose_loss
from gearline.train.modes import for_inference, for_training, with_variables
from gearline.train.optimizers import Optimizer
from gearline.train.profile import StepProfile
from gearline.train.protos import needed_by
from gearline.train.step import COUNTERS, FACTORS, HISTORY, Recipe, build_training, slot_name
from gearline.train.summaries import choose_summaries
from gearline.train.untangle import untangled
from gearline.train.weights import choose_weights
from gearline.validation import check_flags, checked_count, checked_real, optional_count

_SEEDS = 1 << 47  # what a bound symbol can hold
_INPUT_OPTIONS = ("shapes", "dims", "input_types", "input_layouts", "preprocess")
_EXPORT_FIRST = "Export the trained model, and compile that with the option."


class Trainer:
    """Compiles a model's forward pass, its backward pass and an optimizer into one program.

    Args:
        source: As for `gearline.compile`.
        loss: "cross_entropy" or "mse", which compare an output with the new input "labels". Or the name of a value of
            the graph, whose mean is the loss.
        optimizer: `SGD`, `Adam` or `AdamW`.
        output: The value that the loss compares with the labels, if not the model's first output.
        trainable: Names or patterns of the weights to train, or of the nodes that use them. By default, all.
        frozen: Those of the weights not to train.
        clip_norm: Gradients whose joint L2 norm is greater are scaled down to this.
        dropout: Whether Dropout nodes drop, whatever mode the file has them in.
        batch_statistics: Whether BatchNormalization uses those of the batch and updates its running ones.
        summaries: Names or patterns of tensors for the property `summaries`: values of the graph, weights in
            training, and their gradients as "NAME.grad".
        seed: Makes dropout and other random operators repeatable.
        comm: An mpi4py communicator, whose ranks train one model together, each on batches of its own.
        timeout: Seconds for which a rank waits for the others.
        threads: By default, the CPUs that this process may use, shared with the other ranks that may use them.
        options: Those of `gearline.compile` that describe the inputs: `shapes`, `dims`, `input_types`, `input_layouts`
            and `preprocess`. The others are for inference.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes | onnx.ModelProto,
        *,
        loss: str,
        optimizer: Optimizer,
        output: str | None = None,
        trainable: Sequence[str] | None = None,
        frozen: Sequence[str] = (),
        clip_norm: float | None = None,
        dropout: bool = True,
        batch_statistics: bool = True,
        summaries: Sequence[str] = (),
        seed: int | None = None,
        comm: Any = None,
        timeout: float = DEFAULT_TIMEOUT,
        threads: int | None = None,
        **options: Any,
    ) -> None:
        group = None if comm is None else Group(comm, timeout)
        self._group = group if group and group.size > 1 else None
        self.rank = group.rank if group else 0
        with self._together():
            if not isinstance(optimizer, Optimizer):
                raise InvalidOption(f"optimizer must be an SGD, Adam or AdamW, such as SGD(0.1), not {optimizer!r}.")
            check_flags(dropout=dropout, batch_statistics=batch_statistics)
            self._options = _compile_options(**options)
            clip_norm = None if clip_norm is None else checked_real("clip_norm", clip_norm, positive=True)
            seed = random.SystemRandom().randrange(_SEEDS) if seed is None else checked_count("seed", seed, 0) % _SEEDS
            cpus = self._group.cpus() if self._group else default_threads()
            self._threads = optional_count("threads", threads) or cpus
            self._optimizer, self._source = optimizer, untangled(read_model(source, copy=True))

            for_inference(self._source)
            chosen, held = choose_weights(self._source, trainable, frozen)
            result, rule = choose_loss(graph := self._source.model.graph, loss, output)
            chosen &= needed_by(graph, [result])
            self.trainable = tuple(dict.fromkeys(x.name for x in graph.initializer if x.name in chosen))
            if not self.trainable:
                raise InvalidOption(
                    f"There is nothing to train: {result!r} depends on no weight that is float and not frozen. "
                    "`trainable` can name any initializer."
                )
            shown, computed = choose_summaries(graph, summaries, self.trainable)
            form, statistics = for_training(
                self._source, [result, *computed], held, drop=dropout, batch_statistics=batch_statistics
            )
            tensors, ranks = {x.name: x for x in form.model.graph.initializer}, group.size if group else 1
            first = {name: form.array(tensors[name]) for name in (*self.trainable, *(x.name for x in statistics))}
            recipe = Recipe(self.trainable, statistics, rule, optimizer, clip_norm, ranks, shown, computed)
            program = build_training(with_variables(form, first), self._options, recipe)

            self._variables = holding(first)
            self._counters = np.array([0, seed, self.rank], np.int64)
            self._own = {COUNTERS: self._counters} | {
                slot_name(slot, name): np.zeros(first[name].shape, first[name].dtype)
                for name in self.trainable
                for slot in optimizer.slots
            }
            self._start(program)
            with lent(self._variables) as variables:
                self._broadcast(variables | {COUNTERS: self._counters})

    def _start(self, program: Program) -> None:
        group, counters, threads = self._group, self._counters, self._threads
        exchange = group and Exchange(program, lambda x, y: group.start_sum(f"in step {counters[0] + 1}", x, y))
        self._buckets = exchange.buckets if exchange else {}
        self._batches = Batches(program, {*self._variables, *self._own, *self._buckets, FACTORS, HISTORY})
        self.inputs = [value_info(slot) for slot in self._batches.slots]
        self._summaries = latest = dict[str, Array]()

        def summarise(names: Sequence[str], values: list[Any]) -> list[object]:
            latest.update(zip(names, values, strict=True))
            return []

        def host(program: Program, call: HostCall) -> HostFunction:
            if call.mode == "summary":
                return functools.partial(summarise, call.constants)
            if exchange and call.mode == "collective":
                return exchange.answer(call)
            return prepare(program, call, lambda part: Model(part, threads))

        self._executor = Executor(program, host, threads)

    @property
    def variables(self) -> State:
        """The weights in training and the running statistics, by their names in the file. They can be assigned to."""
        return self._variables

    @property
    def global_step(self) -> int:
        """How many steps have been done."""
        return int(self._counters[0])

    @property
    def summaries(self) -> dict[str, Array]:
        """The tensors that the option names, as they were in the latest step. It is empty after a failed run."""
        return self._summaries.copy()

    @property
    def bytes_per_step(self) -> int:
        """How much this rank hands to all-reduces in each step."""
        return sum(x.nbytes for x in self._buckets.values())

    def step(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Trains on one batch. Gives its "step", "gradient_norm", "learning_rate" and "loss" before the update."""
        with self._together(), self._numbered():
            self._loop(self._batches.single(feeds), 1, loops := list[Array]())
        step, *others = loops[0][0].tolist()
        return dict(zip(COLUMNS, (int(step), *others), strict=True))

    def fit(
        self,
        batches: Iterable[Mapping[str, Any]],
        *,
        iterations_per_loop: int = 100,
        steps: int | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> History:
        """Does a step for each batch, and gives what `step` does, as arrays.

        Args:
            batches: Iterated on another thread, one loop ahead. Each batch is copied, so it may reuse its arrays.
            iterations_per_loop: The most steps in one call of the compiled program.
            steps: Stop after this many, if the batches have not ended before.
            callbacks: Each is called with the trainer, and the history since its last call: after each loop, or if it
                has the attribute `every`, at multiples of that in the global step. All are called at the end.
        """
        with self._together():
            most, listeners = checked_count("iterations_per_loop", iterations_per_loop), listeners_for(callbacks)
            if isinstance(batches, Mapping | str) or not hasattr(batches, "__iter__"):
                raise InvalidInput(
                    f"fit takes an iterable of batches, not a {type(batches).__name__}. `step` takes one."
                )
            wanted = itertools.islice(batches, optional_count("steps", steps, 0))

            def room(done: int) -> int:
                return min([most, *(x.every - done % x.every for x in listeners if x.every)])

            loops: list[Array] = []
            try:
                with prefetched(self._batches.stacks(wanted, self.global_step, room)) as stacks:
                    while self._next_loop(stacks, loops):
                        for listener in listeners:
                            if self.global_step % (listener.every or 1) == 0:
                                listener.tell(self, loops)
            except DataEnded as ended:
                warnings.warn(f"{ended} All stop at step {self.global_step}.", stacklevel=2)
            else:
                if self._group:
                    self._group.end_of_data()
        with self._together():
            for listener in listeners:
                listener.tell(self, loops)
            if self._group:
                self._group.meet("ends a fit")
        return history_of(loops)

    def _next_loop(self, stacks: Iterator[tuple[Stack, int]], loops: list[Array]) -> bool:
        with self._numbered():
            if following := next(stacks, None):
                self._loop(*following, loops)
        return following is not None

    def _loop(self, stack: Stack, count: int, loops: list[Array]) -> None:
        """Runs `count` steps, and appends a row of `COLUMNS` for each that was done, also if a later one fails."""
        rows, history = np.empty((count, len(COLUMNS))), np.empty((count, 2))
        with lent(self._variables) as variables:
            first = self.global_step
            factors = np.array([self._optimizer.factors(done) for done in range(first, first + count)], np.float64)
            feeds = {**stack, **variables, **self._own, **self._buckets, FACTORS: factors, HISTORY: history}
            try:
                self._executor.run(feeds)
            except BaseException:
                self._summaries.clear()
                raise
            finally:
                rows[:, 0], rows[:, 1:3], rows[:, 3] = range(first + 1, first + count + 1), history, factors[:, 0]
                loops.append(rows[: self.global_step - first])

    @contextmanager
    def _numbered(self) -> Iterator[None]:
        """Says in which step the data or the arithmetic went wrong."""
        try:
            yield
        except (InvalidInput, Overflow) as error:
            done = self.global_step
            message = f"In step {done + 1}: {error} The variables are as they were after step {done}."
            raise reworded(error, message, step=done + 1) from error

    def _together(self) -> AbstractContextManager[None]:
        return self._group.together() if self._group else nullcontext()

    def _broadcast(self, arrays: Mapping[str, Array]) -> None:
        """Gives all ranks the values that rank 0 has, in place. Each keeps its own rank among the counters."""

        def send(comm: Any) -> None:
            for name, x in arrays.items():
                comm.Bcast(as_bytes(x[:2] if name == COUNTERS else x))

        if self._group:
            digest = zlib.crc32(repr([(name, x.dtype, x.shape) for name, x in arrays.items()]).encode())
            self._group.start(f"shares {len(arrays)} variables, whose types have the hash {digest:08x}", send).result()

    def evaluator(self, outputs: Sequence[str] | None = None) -> Model:
        """Compiles the model for inference, on the live variables. `outputs` is as for `gearline.compile`."""
        return Evaluator(self._source, replace(self._options, outputs=outputs), self._threads, self._variables)

    def save(self, path: PathLike) -> None:
        """Writes a checkpoint. If that fails, any file already at `path` stays whole. One rank is enough to do it."""
        with lent(self._variables) as variables:
            checkpoints.save(path, variables | self._own, self._facts)

    def restore(self, path: PathLike) -> None:
        """Carries on from a checkpoint, or changes nothing. All ranks must call this, and rank 0 reads the file."""
        with self._together(), lent(self._variables) as variables:
            live = variables | self._own
            saved = live if self.rank else checkpoints.load(path, live, self._facts)
            self._broadcast({name: saved[name] for name in live})
            for name, x in live.items():
                x[...] = saved[name]
            self._counters[2] = self.rank
            self._summaries.clear()

    @functools.cached_property
    def _facts(self) -> checkpoints.Facts:
        return checkpoints.facts_of(self._source, self._variables)

    def export(self, path: PathLike) -> None:
        """Writes the model for inference, with its present weights, as a standard ONNX file."""
        with lent(self._variables) as variables:
            export.export(self._source, variables, path)

    def profile(self) -> AbstractContextManager[StepProfile]:
        """As `Model.profile`. Its `phases` are the seconds in "forward", "backward", "all-reduce" and "update"."""
        return profiling(self._executor, StepProfile(self._executor.program))

    def close(self) -> None:
        """Releases the program. The variables can still be read, saved and exported."""
        self._executor.close()
        if self._group:
            self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<gearline.train.Trainer of {len(self.trainable)} weights, after {self.global_step} steps>"


def _compile_options(precision: object = "f32", **options: Any) -> Options:
    if precision != "f32":
        raise InvalidOption(
            f'Training has only the precision "f32", not {precision!r}: lower ones are for products with constant '
            f"weights, and these change in each step. {_EXPORT_FIRST}"
        )
    for name in options:
        if name in _INPUT_OPTIONS:
            continue
        if name in inspect.signature(compile).parameters:
            raise InvalidOption(f"Training does not take the option {name!r}, which is for inference. {_EXPORT_FIRST}")
        own = [x.name for x in inspect.signature(Trainer).parameters.values() if x.kind == x.KEYWORD_ONLY]
        raise InvalidOption(f"A trainer has no option {name!r}. It has {', '.join([*own, *_INPUT_OPTIONS])}.")
    return Options(**options)
