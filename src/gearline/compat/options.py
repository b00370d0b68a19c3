"""The options of a session and of a run.

Those that only steer ONNX Runtime's own optimiser, allocator or log are kept and have no effect. Those that would
change a model's results are honoured or refused, never ignored.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gearline.compat import exceptions
from gearline.compat.values import OrtValue
from gearline.runtime.arrays import Array


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


# With slots, setting a misspelt option is an error, as it is in ONNX Runtime.
@dataclass(slots=True, eq=False)
class SessionOptions:
    intra_op_num_threads: int = 0  # 0 or less for one on each core
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _lengths_by_name: dict[str, int] = field(default_factory=dict, init=False)
    _lengths_by_denotation: dict[str, int] = field(default_factory=dict, init=False)
    _entries: dict[str, str] = field(default_factory=dict, init=False)
    _initializers: dict[str, Array] = field(default_factory=dict, init=False)
    _files: dict[str, bytes] = field(default_factory=dict, init=False)

    def add_free_dimension_override_by_name(self, name: str, length: int) -> None:
        self._lengths_by_name[name] = length

    def add_free_dimension_override_by_denotation(self, denotation: str, length: int) -> None:
        self._lengths_by_denotation[denotation.upper()] = length

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """The values are compiled in, so later changes to them have no effect."""
        self._initializers[name] = value.numpy().copy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = bytes(buffer)[:length]

    def register_custom_ops_library(self, path: str) -> None:
        raise exceptions.NotImplemented(
            f"Gearline cannot load {path!r}, a library of ONNX Runtime operators. Write a Gearline plug-in."
        )


@dataclass(slots=True, eq=False)
class RunOptions:
    terminate: bool = False  # setting it, from any thread, stops the runs that have these options
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"The options have no config entry {key!r}.")
    return entries[key]
