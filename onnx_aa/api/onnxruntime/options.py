"""The settings of a session and of a run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain

from onnx_aa.api.onnxruntime.values import OrtValue
from onnx_aa.core.errors import InvalidArgumentError, TerminatedError
from onnx_aa.runtime.plan import Step


class GraphOptimizationLevel(IntEnum):
    """ORT_DISABLE_ALL runs the graph node for node. The others all mean `optimize=True`."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Nodes run one after another in either mode."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """Nodes run in the model's order under each of these."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(kw_only=True)
class SessionOptions:
    """Those for logs, arenas and the order of nodes have no effect."""

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    use_per_session_threads: bool = True
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _weights: dict[str, OrtValue] = field(default_factory=dict, init=False, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key, "add_session_config_entry")

    def add_initializer(self, name: str, ort_value: OrtValue) -> None:
        self._weights[name] = ort_value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        if len(names) != len(values):
            raise InvalidArgumentError(
                f"there are {len(names)} names for {len(values)} values. Give one for each."
            )
        self._weights.update(zip(names, values, strict=True))

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """No effect: sizes come from the feeds."""

    def register_custom_ops_library(self, path: str) -> None:
        raise InvalidArgumentError(
            f'"{path}" is built for onnxruntime, and onnx_aa cannot load it. Write its operators '
            "with `aa.register_kernel`."
        )


@dataclass(kw_only=True)
class RunOptions:
    """Only `terminate` has an effect. Any thread may set it, and runs stop at their next node."""

    terminate: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key, "add_run_config_entry")


def until_terminated(options: RunOptions, steps: Iterable[Step]) -> Iterator[Step]:
    for step in chain(steps, [None]):  # A loop's body may have no step.
        if options.terminate:
            raise TerminatedError(
                "the run was stopped, because its `terminate` flag is set. Clear that to run again."
            )
        if step is not None:
            yield step


def _entry(entries: Mapping[str, str], key: str, adder: str) -> str:
    if key not in entries:
        raise InvalidArgumentError(f'there is no entry "{key}". Add it with `{adder}`.')
    return entries[key]
