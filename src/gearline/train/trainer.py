"""The class `Trainer`, which compiles training steps and runs them."""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import math
import os
import random
import sys
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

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
from gearline.program.record import HostCall, Program
from gearline.runtime.executor import Executor
from gearline.runtime.host_calls import HostFunction
from gearline.runtime.state import State, holding, lent
from gearline.system import memory
from gearline.system.cpus import default_threads
from gearline.system.writing import PathLike
from gearline.train import checkpoints, export
from gearline.train.batches import Batches, Stack, prefetched
from gearline.train.buckets import Exchange
from gearline.train.callbacks import COLUMNS, Callback, History, history_of, listeners_for
from gearline.train.collectives import as_bytes
from gearline.train.evaluator import Evaluator
from gearline.train.group import DEFAULT_TIMEOUT, DataEnded, Group
from gearline.train.lora import LoRA
from gearline.train.losses import choose_loss
from gearline.train.modes import for_training, with_gradient, with_variables
from gearline.train.optimizers import Optimizer
from gearline.train.profile import StepProfile
from gearline.train.step import (
    COUNT,
    COUNTERS,
    FACTORS,
    HISTORY,
    POSITIONS,
    SUMS,
    TOTAL,
    Recipe,
    build_training,
    slot_name,
)
from gearline.train.subjects import Choice, FileSubject, Subject
from gearline.train.summaries import choose_summaries
from gearline.validation import check_flags, checked_count, checked_real, optional_count

if TYPE_CHECKING:
    import torch

_SEEDS = 1 << 47  # what a bound symbol can hold
_COMPILE_OPTIONS = ("precision", "weights", "shapes", "dims", "input_types", "input_layouts", "preprocess")
_EXPORT_FIRST = "Export the trained model, and compile that with the option."


class Trainer:
    """Compiles a model's forward pass, its backward pass and an optimizer into one program.

    Args:
        source: A PyTorch module, which is copied and never changed, or an ONNX model as for `gearline.compile`.
        loss: "cross_entropy" or "mse", which compare an output with the new input "labels". Or the name of a value of
            the graph, whose mean is the loss.
        optimizer: `SGD`, `Adam` or `AdamW`.
        example_inputs: For a module, as for `gearline.compile`.
        dynamic_shapes: Likewise.
        output: The value that the loss compares with the labels, if not the model's first output.
        trainable: Names or patterns of the weights to train, or of the nodes that use them. By default all, or a
            module's that require a gradient. With `lora`, by default none but the adapters.
        frozen: Those of the weights not to train.
        lora: Trains low-rank adapters on frozen layers.
        accumulate: How many batches make one step.
        clip_norm: Gradients whose joint L2 norm is greater are scaled down to this.
        dropout: Whether Dropout nodes drop, whatever mode the file has them in. A module's also need its mode.
        batch_statistics: Whether BatchNormalization uses those of the batch and updates its running ones.
        summaries: Names or patterns of tensors for the property `summaries`: values of the graph, weights in
            training, and their gradients as "NAME.grad".
        seed: Makes dropout and other random operators repeatable.
        comm: An mpi4py communicator, whose ranks train one model together, each on batches of its own.
        timeout: Seconds for which a rank waits for the others.
        threads: By default, the CPUs that this process may use, shared with the other ranks that may use them.
        options: Those of `gearline.compile` that describe the inputs: `shapes`, `dims`, `input_types`, `input_layouts`
            and `preprocess`. Also `precision="bf16"`, for products of bfloat16 with float32 master weights, and
            `weights="int8"` or `"int4"`, which rounds frozen matrices. The others are for inference.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes | onnx.ModelProto | torch.nn.Module,
        *,
        loss: str,
        optimizer: Optimizer,
        example_inputs: Sequence[Any] | Mapping[str, Any] | None = None,
        dynamic_shapes: Sequence[Any] | Mapping[str, Any] | None = None,
        output: str | None = None,
        trainable: Sequence[str] | None = None,
        frozen: Sequence[str] = (),
        lora: LoRA | None = None,
        accumulate: int = 1,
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
            self._optimizer, self._accumulate, self._pending = optimizer, checked_count("accumulate", accumulate), 0

            choice = Choice(trainable, frozen, lora, seed, dropout, batch_statistics)
            self._subject = subject = _subject(source, example_inputs, dynamic_shapes, choice)
            result, rule = choose_loss(graph := subject.source.model.graph, loss, output)
            chosen = subject.weights & with_gradient(graph, result)
            self.trainable = tuple(dict.fromkeys(x.name for x in graph.initializer if x.name in chosen))
            if not self.trainable:
                raise InvalidOption(
                    f"There is nothing to train: {result!r} depends on no weight that is float and not frozen. "
                    "`trainable` can name any initializer."
                )
            if self._options.weights and all(x.name in chosen for x in graph.initializer if len(x.dims) > 1):
                raise InvalidOption(f"`weights` rounds frozen matrices, and there is none. {_EXPORT_FIRST}")
            shown, computed = choose_summaries(graph, summaries, self.trainable)
            form, statistics = for_training(
                subject.source, [result, *computed], subject.held, drop=dropout, batch_statistics=batch_statistics
            )
            tensors, ranks = {x.name: x for x in form.model.graph.initializer}, group.size if group else 1
            first = {name: form.array(tensors[name]) for name in (*self.trainable, *(x.name for x in statistics))}
            recipe = Recipe(
                self.trainable, statistics, rule, optimizer, clip_norm, ranks, shown, computed, accumulate > 1
            )
            program = build_training(with_variables(form, first), self._options, recipe, subject.drop_pages)

            self._variables, self._statistics = holding(first), [x.name for x in statistics]
            self._counters = np.array([0, seed, self.rank], np.int64)
            self._own = {COUNTERS: self._counters} | {
                slot_name(slot, name): np.zeros(first[name].shape, first[name].dtype)
                for name in self.trainable
                for slot in optimizer.slots
            }
            self._start(program)
            with lent(self._variables) as variables:
                self._broadcast(variables | {COUNTERS: self._counters})
            subject.drop_pages()
        self._has_run = False

    def _start(self, program: Program) -> None:
        group, counters, threads = self._group, self._counters, self._threads
        exchange = group and Exchange(program, lambda x, y: group.start_sum(f"in step {counters[0] + 1}", x, y))
        self._buckets = exchange.buckets if exchange else {}
        sums = (x for x in program.inputs if x.name.startswith(SUMS))
        self._sums = {x.name: np.zeros([*map(int, x.shape or ())], x.dtype) for x in sums}
        own = {*self._variables, *self._own, *self._buckets, *self._sums, FACTORS, HISTORY, POSITIONS}
        self._batches = Batches(program, own)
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
        """The weights in training and the running statistics, by their names. They can be assigned to."""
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
        """Trains on one batch. Gives its "step", "gradient_norm", "learning_rate" and "loss" before the update.

        With `accumulate`, only a step's last batch updates. The others give its loss so far, and NaN as the norm.
        """
        with self._together(), self._numbered():
            self._loop(self._batches.single(feeds), 1, loops := list[Array]())
        if self._pending:
            loss = self._sums[TOTAL].item() / (self._sums[COUNT].item() or math.nan)
            step, *others = self.global_step + 1, loss, math.nan, self._optimizer.factors(self.global_step)[0]
        else:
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

        With `accumulate` a step takes that many batches, and the last step those that are left.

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
            each, limit = self._accumulate, optional_count("steps", steps, 0)
            wanted = itertools.islice(batches, limit and limit * each - self._pending)

            def room(done: int) -> int:
                if each > 1:
                    return each - done % each
                return min([most, *(x.every - done % x.every for x in listeners if x.every)])

            loops: list[Array] = []
            try:
                with prefetched(self._batches.stacks(wanted, self.global_step * each + self._pending, room)) as stacks:
                    for _ in self._loops(stacks, loops):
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

    def _loops(self, stacks: Iterator[tuple[Stack, int]], loops: list[Array]) -> Iterator[None]:
        """Runs a loop for each stack, and yields after it. Then it ends a step that the batches have not filled."""
        stack = Stack()
        while True:
            with self._numbered():
                if not (following := next(stacks, None)):
                    if self._pending and stack:
                        self._loop({name: x[:0] for name, x in stack.items()}, 0, loops)
                    return
                stack, count = following
                self._loop(stack, count, loops)
            yield

    def _loop(self, stack: Stack, batches: int, loops: list[Array]) -> None:
        """Runs so many batches, and appends a row of `COLUMNS` for each step that was done, also if a later one fails.

        With no batches, it ends the step that is being accumulated.
        """
        if not self._has_run:  # the steps could not use what the compile has left, or a module that is deleted by now
            gc.collect()
            memory.trim_heap()
            self._has_run = True
        count, left = divmod(self._pending + batches, self._accumulate) if batches else (1, 0)
        rows, history = np.empty((count, len(COLUMNS))), np.empty((count, 2))
        if self._sums:
            stack = {**stack, **self._sums, POSITIONS: np.arange(self._pending, self._pending + batches)}
        with lent(self._variables) as variables:
            first = self.global_step
            factors = np.array([self._optimizer.factors(first + i) for i in range(count or 1)], np.float64)[:count]
            feeds = {**stack, **variables, **self._own, **self._buckets, FACTORS: factors, HISTORY: history}
            try:
                self._executor.run(feeds)
                self._pending = left
            except BaseException:
                self._summaries.clear()
                raise
            finally:
                rows[:, 0], rows[:, 1:3], rows[:, 3] = range(first + 1, first + count + 1), history, factors[:, 0]
                loops.append(rows[: self.global_step - first])

    @contextmanager
    def _numbered(self) -> Iterator[None]:
        """Says in which step the data or the arithmetic went wrong. Any error drops that step's earlier batches."""
        try:
            yield
        except BaseException as error:
            self._pending = 0
            if not isinstance(error, InvalidInput | Overflow):
                raise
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
        options = replace(self._options, outputs=outputs, precision="f32", weights=None)
        return Evaluator(self._subject.for_evaluation(), options, self._threads, self._variables)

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
            self._counters[2], self._pending = self.rank, 0
            self._summaries.clear()

    @functools.cached_property
    def _facts(self) -> checkpoints.Facts:
        return checkpoints.facts_of(self._subject.source, self._variables, self._subject.parts())

    def export(self, path: PathLike) -> None:
        """Writes the model for inference, with its present weights, as a standard ONNX file."""
        with lent(self._variables) as variables:
            export.export(self._subject.for_inference(), self._subject.merged(variables), path)

    def state_dict(self) -> dict[str, Any]:
        """The module's `state_dict()` with the present weights, in new tensors. Adapters are merged in."""
        with lent(self._variables) as variables:
            return self._subject.state_dict(variables, self._tracked())

    def save_adapter(self, folder: PathLike) -> None:
        """Writes the adapters, and the other layers that were trained, for `peft.PeftModel.from_pretrained`."""
        with lent(self._variables) as variables:
            self._subject.save_adapter(variables, self._tracked(), folder)

    def _tracked(self) -> dict[str, int]:
        """For each running statistic, the number of batches that have moved it."""
        return {name: self._statistics.count(name) * self.global_step * self._accumulate for name in self._statistics}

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


def _subject(source: Any, example_inputs: object, dynamic_shapes: object, choice: Choice) -> Subject:
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.nn.Module):
        from gearline.train.modules import ModuleSubject

        return ModuleSubject(source, example_inputs, dynamic_shapes, choice)
    if example_inputs is not None or dynamic_shapes is not None:
        message = f"example_inputs and dynamic_shapes are for a torch.nn.Module, not a {type(source).__name__}."
        raise InvalidOption(message, option="example_inputs")
    return FileSubject(source, choice)


def _compile_options(**options: Any) -> Options:
    if (precision := options.get("precision", "f32")) not in ("f32", "bf16"):
        message = f'Training has only the precisions "f32" and "bf16", not {precision!r}. {_EXPORT_FIRST}'
        raise InvalidOption(message, option="precision")
    for name in options:
        if name in _COMPILE_OPTIONS:
            continue
        if name in inspect.signature(compile).parameters:
            raise InvalidOption(f"Training does not take the option {name!r}, which is for inference. {_EXPORT_FIRST}")
        own = [x.name for x in inspect.signature(Trainer).parameters.values() if x.kind == x.KEYWORD_ONLY]
        raise InvalidOption(f"A trainer has no option {name!r}. It has {', '.join([*own, *_COMPILE_OPTIONS])}.")
    return Options(**options)
