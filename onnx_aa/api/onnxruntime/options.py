"""The settings of a session, of a run and of the process."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain
from operator import index
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_aa.api.onnxruntime.values import OrtValue
from onnx_aa.core.errors import DeviceInitError, InvalidArgumentError, TerminatedError
from onnx_aa.core.libraries import CPU_PROVIDER, EXECUTION_PROVIDERS, start_provider
from onnx_aa.core.value_types import Value
from onnx_aa.dispatch.operator import did_you_mean
from onnx_aa.load.weights import Replacement
from onnx_aa.runtime.plan import Step

_seed: int | None = None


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


class _Settings:
    """Refuses a misspelt setting, which would silently have no effect."""

    def __setattr__(self, name: str, value: object) -> None:
        known = list(getattr(self, "__dataclass_fields__", ()))
        if name not in known and type(self) in (SessionOptions, RunOptions):
            raise AttributeError(
                f'{type(self).__name__} has no setting "{name}".{did_you_mean(name, known)}'
            )
        super().__setattr__(name, value)


@dataclass(kw_only=True)
class SessionOptions(_Settings):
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
    _weights: dict[str, Value] = field(default_factory=dict, init=False, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key, "add_session_config_entry")

    def add_initializer(self, name: str, ort_value: OrtValue) -> None:
        """Replace a weight. Models may share these options, so one that lacks it ignores it."""
        self._weights[name] = Replacement(ort_value.numpy())

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        if len(names) != len(values):
            raise InvalidArgumentError(
                f"there are {len(names)} names for {len(values)} values. Give one for each."
            )
        self._weights.update(zip(names, map(OrtValue.numpy, values), strict=True))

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
class RunOptions(_Settings):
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


def get_available_providers() -> list[str]:
    """onnxruntime's names for the backends that start here. This imports their libraries."""
    available = []
    for provider in EXECUTION_PROVIDERS:
        with suppress(DeviceInitError):
            start_provider(provider)
            available.append(provider)
    return available


def get_all_providers() -> list[str]:
    """The providers of onnxruntime that a backend stands for."""
    return list(EXECUTION_PROVIDERS)


def get_device() -> str:
    """Gives "GPU" if a provider for one starts, and otherwise "CPU"."""
    return "CPU" if get_available_providers() == [CPU_PROVIDER] else "GPU"


def set_seed(seed: int) -> None:
    """Make the random nodes of each later `InferenceSession` repeatable, if they have no seed."""
    global _seed
    _seed = index(seed) % 2**64


def seed_random_nodes(model: ir.Model) -> bool:
    """Give each random node a seed of its own after `set_seed`. Return whether any got one."""
    if _seed is None:
        return False
    seeds, has_changed = np.random.default_rng(_seed), False
    for node in model.graph.all_nodes():
        # Only from opset 12 on has a Dropout a seed, and the input that makes it draw.
        is_dropout = node.op_type == "Dropout" and len(node.inputs) == 3
        always_draws = node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
        is_random = not node.domain and (is_dropout or always_draws)
        if is_random and "seed" not in node.attributes:
            seed = int(seeds.integers(2**24))  # float32 holds these exactly.
            node.attributes.add((ir.AttrInt64 if is_dropout else ir.AttrFloat32)("seed", seed))
            has_changed = True
    return has_changed


def set_default_logger_severity(severity: int) -> None:
    """No effect: onnx_aa keeps no log."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """No effect: onnx_aa keeps no log."""


def disable_telemetry_events() -> None:
    """No effect: onnx_aa sends no telemetry."""


def enable_telemetry_events() -> None:
    """No effect: onnx_aa sends no telemetry."""


def preload_dlls(*arguments: Any, **keywords: Any) -> None:
    """No effect: each array library loads its own."""
