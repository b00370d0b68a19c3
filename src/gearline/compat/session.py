"""`InferenceSession`, over a Gearline model."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

from gearline.api.info import ValueInfo
from gearline.compat import exceptions
from gearline.compat.loading import ModelSource, open_model
from gearline.compat.options import RunOptions, SessionOptions
from gearline.compat.values import IOBinding, OrtValue
from gearline.errors import Error
from gearline.program.record import Program
from gearline.runtime.arrays import Array
from gearline.runtime.feeds import unknown_name
from gearline.runtime.limits import abandoned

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
    """A free length has the name that the file gives it, even one such as "?" that Gearline does not use."""
    # Gearline names a length that has none after the input axis that it comes from, as in "x[0]".
    shape = [None if isinstance(n, str) and (not n or "[" in n) else n for n in value.shape or ()]
    if len(names := program.dim_names.get(value.name, ())) == len(shape):
        shape = [name if name and not isinstance(n, int) else n for n, name in zip(shape, names, strict=True)]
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
        for option in ("enable_profiling", "optimized_model_filepath"):
            if getattr(self._options, option):
                warnings.warn(f"Gearline writes no file for SessionOptions.{option}.", stacklevel=2)
        self.gearline_model = model = open_model(path_or_bytes, self._options)
        self._output_names = dict.fromkeys(value.name for value in model.outputs)
        self._required = [
            value.name
            for value in model.inputs
            if value.name not in model.program.defaults and not value.onnx_type.startswith("optional")
        ]
        self._label = f"{len(path_or_bytes)} bytes" if isinstance(path_or_bytes, bytes) else str(path_or_bytes)
        info = model.info
        log.info("opened %s: %d native tasks, %d host nodes", self._label, len(info.tasks), len(info.host_nodes))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs in the order given; with no names, all of them."""
        return self._run(output_names, input_feed, None, run_options)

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
        out = {name: array for name, array in iobinding._targets.items() if array is not None}
        iobinding._results = self._run(list(iobinding._targets), iobinding._feeds, out or None, run_options)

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
            if name not in self._output_names:
                raise exceptions.InvalidArgument(unknown_name("output", name, self._output_names))
        if missing := [name for name in self._required if name not in feeds]:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feeds)}).")
        feeds = {name: value.numpy() if isinstance(value, OrtValue) else value for name, value in feeds.items()}
        token = abandoned.set(None if options is None else lambda: options.terminate)
        try:
            results = self.gearline_model.run(feeds, out=out)
        except CancelledError:
            raise exceptions.Fail("The run was stopped, because RunOptions.terminate is set.") from None
        except Error as error:
            raise exceptions.translate(error) from error
        finally:
            abandoned.reset(token)
        log.debug("ran %s", self._label)
        return [results[name] for name in names or self._output_names]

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


def _warn_of_providers(providers: Providers | None) -> None:
    """Programs list the providers they would like, and expect the CPU where those are missing."""
    for provider in providers or ():
        name = provider if isinstance(provider, str) else provider[0]
        if name != PROVIDER:
            warnings.warn(f"The provider {name!r} is not available: Gearline runs on the CPU.", stacklevel=3)
