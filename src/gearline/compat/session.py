"""`InferenceSession`, over a Gearline model."""

from __future__ import annotations

import functools
import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from gearline.api.info import ValueInfo
from gearline.compat import exceptions
from gearline.compat.loading import Loader, ModelSource
from gearline.compat.options import RunOptions, SessionOptions
from gearline.compat.values import IOBinding, OrtValue
from gearline.compat.variants import Variants
from gearline.errors import Error
from gearline.program.record import Program
from gearline.runtime.arrays import Array
from gearline.system.cpus import usable_cpus
from gearline.system.deadline import abandoned
from gearline.validation import unknown_name

PROVIDER = "CPUExecutionProvider"  # the name that programs look for
Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

log = logging.getLogger("gearline.compat")


@dataclass(frozen=True)
class NodeArg:
    """An input or an output."""

    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None]  # None for a length with no name


def _node_arg(value: ValueInfo, program: Program) -> NodeArg:
    """What the file declares, with the numbers that Gearline infers. A free length keeps even a name such as "?"."""
    declared = program.declared_shapes.get(value.name, ())
    # Gearline names a length that has none after the input axis that it comes from, as in "x[0]".
    inferred = [None] * len(declared) if value.shape is None else value.shape
    shape = [None if isinstance(n, str) and (not n or "[" in n) else n for n in inferred]
    if len(declared) == len(shape):
        shape = [n if isinstance(n, int) or said == "" else said for n, said in zip(shape, declared, strict=True)]
    return NodeArg(value.name, value.onnx_type, shape)


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Compiles a model, or takes it from the cache. Any number of threads may run it at once.

    `gearline_model` is the `gearline.Model` that does the work.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: object,
    ) -> None:
        self._options = sess_options or SessionOptions()
        _warn_of_providers(providers)
        if self._options.enable_profiling:
            warnings.warn("Gearline writes no file for SessionOptions.enable_profiling.", stacklevel=2)
        loader = Loader(path_or_bytes, self._options)
        self.gearline_model = model = loader.open()
        if self._options.optimized_model_filepath:
            loader.save_copy(self._options.optimized_model_filepath)
        self._variants = Variants(model, loader.reopen)
        self._output_names = [value.name for value in model.outputs]  # a graph may list one twice
        self._outputs = {value.name: value for value in model.outputs}
        self._required = [
            value.name
            for value in model.inputs
            if value.name not in model.program.defaults and not value.onnx_type.startswith("optional")
        ]
        self._label = f"{len(path_or_bytes)} bytes" if isinstance(path_or_bytes, bytes) else str(path_or_bytes)
        info = model.info
        log.info("opened %s: %d native tasks, %d host nodes", self._label, len(info.tasks), len(info.host_nodes))

        # Private in ONNX Runtime too, but Optimum, InsightFace and others read them.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._providers, self._provider_options = self.get_providers(), self.get_provider_options()
        self._inputs_meta, self._outputs_meta = self.get_inputs(), self.get_outputs()

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs in the order given; with no names, all of them."""
        return self._run(output_names, input_feed, None, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Returns at once. Another thread calls `callback(outputs, user_data, "")`, or with an error's text last."""
        names, feeds = list(output_names or ()), self._fed(input_feed)

        def work() -> None:
            try:
                outputs, problem = self._run(names, feeds, None, run_options), ""
            except Exception as error:
                outputs, problem = [], str(error) or repr(error)
            try:
                callback(outputs, user_data, problem)
            except Exception:
                log.exception("The callback of run_async failed.")

        _workers(os.getpid()).submit(work)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [OrtValue(result) for result in self._run(output_names, input_dict_ort_values, None, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding._targets:
            raise exceptions.InvalidArgument("No output is bound. Call bind_output first.")
        feeds, targets = iobinding._feeds, iobinding._targets
        bound = {name: array for name, array in targets.items() if array is not None}
        out = {name: array for name, array in bound.items() if self._writes_directly(name, array, feeds)}
        results = dict(zip(targets, self._run(list(targets), feeds, out or None, run_options), strict=True))
        for name in bound.keys() - out.keys():
            OrtValue(bound[name]).update_inplace(results[name])
        iobinding._results = list((results | bound).values())

    def _writes_directly(self, name: str, buffer: Array, feeds: Mapping[str, Any]) -> bool:
        """Otherwise the result is copied there after the run, as it must be where the buffer is an input's too."""
        output = self._outputs.get(name)
        if output is None or output.shape is None or output.dtype == object:
            return False
        return not any(isinstance(x, np.ndarray) and np.may_share_memory(buffer, x) for x in feeds.values())

    def _run(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        out: Mapping[str, Array] | None,
        options: RunOptions | None,
    ) -> list[Any]:
        if options is not None and options.terminate:
            raise exceptions.Fail("The run was not started, because RunOptions.terminate is set.")
        for name in names or ():
            if name not in self._outputs:
                raise exceptions.InvalidArgument(unknown_name("output", name, self._outputs))
        feeds = self._fed(feeds)
        token = abandoned.set(None if options is None else lambda: options.terminate)
        try:
            results = self._variants.run(feeds, lambda model: model.run(feeds, out=out))
        except CancelledError:
            raise exceptions.Fail("The run was stopped, because RunOptions.terminate is set.") from None
        except Error as error:
            raise exceptions.translate(error) from error
        finally:
            abandoned.reset(token)
        log.debug("ran %s", self._label)
        return [results[name] for name in names or self._output_names]

    def _fed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A feed of None counts as left out."""
        feeds = {name: x.numpy() if isinstance(x, OrtValue) else x for name, x in given.items() if x is not None}
        if missing := [name for name in self._required if name not in feeds]:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feeds)}).")
        return feeds

    def get_inputs(self) -> list[NodeArg]:
        model = self.gearline_model
        return [_node_arg(value, model.program) for value in model.inputs if value.name not in model.program.defaults]

    def get_overridable_initializers(self) -> list[NodeArg]:
        model = self.gearline_model
        return [_node_arg(value, model.program) for value in model.inputs if value.name in model.program.defaults]

    def get_outputs(self) -> list[NodeArg]:
        model = self.gearline_model
        return [_node_arg(value, model.program) for value in model.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        about = self.gearline_model.program.about
        return ModelMetadata(
            producer_name=about["producer_name"],
            graph_name=about["graph_name"],
            domain=about["domain"],
            description=about["description"],
            graph_description=about["graph_description"],
            version=int(about["version"]),
            custom_metadata_map=dict(self.gearline_model.metadata),
        )

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        _warn_of_providers(providers)

    def enable_fallback(self) -> None:
        """Has no effect: there is one provider."""

    def disable_fallback(self) -> None:
        """Has no effect: there is one provider."""

    def end_profiling(self) -> str:
        """The profile's path, which is empty as it is in ONNX Runtime when nothing was profiled."""
        return ""


@functools.cache
def _workers(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since a fork has none of its parent's threads."""
    return ThreadPoolExecutor(usable_cpus(), "gearline-run-async")


def _warn_of_providers(providers: Providers | None) -> None:
    """Programs list the providers they would like, and expect the CPU where those are missing."""
    for provider in providers or ():
        name = provider if isinstance(provider, str) else provider[0]
        if name != PROVIDER:
            warnings.warn(f"The provider {name!r} is not available: Gearline runs on the CPU.", stacklevel=3)
