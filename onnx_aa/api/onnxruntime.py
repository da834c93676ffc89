"""onnxruntime's common names, so that a program switches with `import onnx_aa as onnxruntime`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np

from onnx_aa.api.session import Session, with_declared_types
from onnx_aa.core import transfer
from onnx_aa.core.errors import DeviceInitError, InvalidArgumentError
from onnx_aa.core.libraries import (
    CPU_PROVIDER,
    EXECUTION_PROVIDERS,
    Provider,
    first_that_starts,
    start_provider,
)
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import Value
from onnx_aa.load import ModelSource, record_versions
from onnx_aa.runtime.feeds import ValueInfo

NodeArg = ValueInfo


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
    """Only `graph_optimization_level` has an effect."""

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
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

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise InvalidArgumentError(
                f'there is no entry "{key}". Add it with `add_session_config_entry`.'
            )
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """No effect: sizes come from the feeds."""

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """No effect: sizes come from the feeds."""


@dataclass(kw_only=True)
class RunOptions:
    """None of these has an effect."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        """No effect."""


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A `Session` with onnxruntime's calling convention: NumPy in and out, on any provider.

    Further keywords, such as `disabled_optimizers`, have no effect.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        limits: Limits | None = None,
        **ignored: Any,
    ) -> None:
        self._source, self._limits = path_or_bytes, limits
        self._options = sess_options or SessionOptions()
        self.set_providers(providers, provider_options)

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Move to the first of these providers that starts."""
        chosen = first_that_starts(_with_options(providers or [], provider_options))
        optimize = int(self._options.graph_optimization_level) != 0
        session = Session(self._source, chosen, optimize=optimize, limits=self._limits)
        self._session = with_declared_types(session)
        # Its files may have changed by the next call, so that starts from what is loaded.
        self._source = self._model = self._session._program.model
        record_versions(self._model.graph)
        self._provider = _provider_name(str(self._session.backend))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Value],
        run_options: RunOptions | None = None,
    ) -> list[Value]:
        results = self._session.run(output_names, input_feed)
        if self._session.backend.is_host:
            return results
        return list(map(_writable, transfer.to_numpy(results)))

    def get_inputs(self) -> list[ValueInfo]:
        return list(map(_node_arg, self._session.get_inputs()))

    def get_outputs(self) -> list[ValueInfo]:
        return list(map(_node_arg, self._session.get_outputs()))

    def get_overridable_initializers(self) -> list[ValueInfo]:
        """The weights that are listed as inputs, and may be fed."""
        inputs = self._model.graph.inputs
        return [_node_arg(ValueInfo.of(value)) for value in inputs if value.is_initializer()]

    def get_providers(self) -> list[str]:
        """The provider in use, and then the CPU's, which runs what that one cannot."""
        return list(dict.fromkeys([self._provider, CPU_PROVIDER]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider: {} for provider in self.get_providers()}

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_modelmeta(self) -> ModelMetadata:
        model = self._model
        return ModelMetadata(
            producer_name=model.producer_name or "",
            graph_name=model.graph.name or "",
            graph_description=model.graph.doc_string or "",
            domain=model.domain or "",
            description=model.doc_string or "",
            # onnxruntime reports a missing version as the largest int64.
            version=2**63 - 1 if model.model_version is None else model.model_version,
            custom_metadata_map=dict(model.metadata_props),
        )

    def disable_fallback(self) -> None:
        """No effect: a failed run is never repeated on another provider."""

    def enable_fallback(self) -> None:
        """No effect: a failed run is never repeated on another provider."""


def _writable(value: Value) -> Value:
    if isinstance(value, list):
        return list(map(_writable, value))
    return np.require(value, requirements="W") if isinstance(value, np.ndarray) else value


def get_available_providers() -> list[str]:
    """onnxruntime's names for the backends that start here. This imports their libraries."""
    available = []
    for provider in EXECUTION_PROVIDERS:
        try:
            start_provider(provider)
        except DeviceInitError:
            continue
        available.append(provider)
    return available


def get_all_providers() -> list[str]:
    """The providers of onnxruntime that a backend stands for."""
    return list(EXECUTION_PROVIDERS)


def get_device() -> str:
    """Gives "GPU" if a provider for one starts, and otherwise "CPU"."""
    return "CPU" if get_available_providers() == [CPU_PROVIDER] else "GPU"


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


def _with_options(
    providers: Sequence[Provider], options: Sequence[Mapping[str, Any]] | None
) -> Sequence[Provider]:
    providers = [providers] if isinstance(providers, str) else providers
    if not options:
        return providers
    names = [provider for provider in providers if isinstance(provider, str)]
    if not len(names) == len(providers) == len(options):
        raise InvalidArgumentError(
            f"provider_options={options!r} does not match providers={providers!r}. Give one dict "
            "for each name, or give (name, options) pairs as the providers."
        )
    return list(zip(names, options, strict=True))


def _provider_name(backend: str) -> str:
    """onnxruntime's name for a backend such as "torch:cuda:0", or else our own."""
    spelling = backend.replace("jax:cuda", "jax:gpu")  # JAX names its devices by their vendor.
    matches = (name for name, ours in EXECUTION_PROVIDERS.items() if spelling.startswith(ours))
    return next(matches, backend)


def _node_arg(info: ValueInfo) -> ValueInfo:
    """onnxruntime shows an empty shape for an unknown rank, and for a sequence."""
    is_sequence = "seq(" in (info.type or "")
    return replace(info, shape=[] if is_sequence or info.shape is None else info.shape)
