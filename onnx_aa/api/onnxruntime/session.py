"""`InferenceSession`: a `Session` that is called as onnxruntime's is."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

from onnx_aa.api.onnxruntime.binding import IOBinding
from onnx_aa.api.onnxruntime.options import RunOptions, SessionOptions, until_terminated
from onnx_aa.api.onnxruntime.profiling import MOST_SPANS, write_profile
from onnx_aa.api.onnxruntime.shapes import inferred_outputs
from onnx_aa.api.onnxruntime.values import OrtValue, in_c_order, value_of
from onnx_aa.api.session import Session, with_declared_types
from onnx_aa.api.training.save import save
from onnx_aa.core import transfer
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.libraries import CPU_PROVIDER, EXECUTION_PROVIDERS, Provider, first_that_starts
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import Value
from onnx_aa.load import InFolder, ModelSource, record_versions
from onnx_aa.runtime.feeds import ValueInfo
from onnx_aa.runtime.plan import Timeline, observing

NodeArg = ValueInfo

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_background = ThreadPoolExecutor(thread_name_prefix="onnx_aa")
"""It starts no thread before the first `run_async`."""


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
        self._options = options = sess_options or SessionOptions()
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fsdecode(path_or_bytes) if is_path else None  # type: ignore[arg-type]
        """optimum reads this."""
        source = path_or_bytes
        if _DATA_FOLDER in options._entries and isinstance(source, str | os.PathLike | bytes):
            source = InFolder(source, Path(options._entries[_DATA_FOLDER]))
        weights = {name: value.numpy() for name, value in options._weights.items()}
        self._limits, self._thread_count = limits, options.intra_op_num_threads
        self._start(source, weights, providers, provider_options)
        self._timeline = Timeline(self._session.backend) if options.enable_profiling else None
        if options.optimized_model_filepath:
            _save_copy(source, weights, options)

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Move to the first of these providers that starts."""
        # Its files may have changed by now, so this starts from what is loaded.
        self._start(self._model, {}, providers, provider_options)

    def _start(
        self,
        source: ModelSource,
        weights: Mapping[str, Value],
        providers: Sequence[Provider] | None,
        provider_options: Sequence[Mapping[str, Any]] | None,
    ) -> None:
        chosen = first_that_starts(_with_options(providers or [], provider_options))
        optimize = int(self._options.graph_optimization_level) != 0
        session = Session(source, chosen, weights=weights, optimize=optimize, limits=self._limits)
        self._session = with_declared_types(session)
        record_versions(self._model.graph)
        self._provider = _provider_name(str(self._session.backend))
        self._pools = ThreadpoolController() if self._thread_count > 0 else None

    @property
    def _model(self) -> ir.Model:
        return self._session._program.model

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pools": None, "_timeline": None}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        with_declared_types(self._session)
        self._pools = ThreadpoolController() if self._thread_count > 0 else None

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Value],
        run_options: RunOptions | None = None,
    ) -> list[Value]:
        results = self._run(output_names, input_feed, run_options)
        if not self._session.backend.is_host:
            results = transfer.to_numpy(results)
        return list(map(in_c_order, results))

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Value],
        callback: Callable[[list[Value], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Call `callback(results, user_data, error)` when done. On success, the error is ""."""

        def finish(run: Future[list[Value]]) -> None:
            error = run.exception()
            callback([] if error else run.result(), user_data, str(error or ""))

        run = _background.submit(self.run, output_names, dict(input_feed), run_options)
        run.add_done_callback(finish)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding._run(partial(self._run, options=run_options))

    def _run(
        self, names: Sequence[str] | None, feeds: Mapping[str, Value], options: RunOptions | None
    ) -> list[Value]:
        if isinstance(feeds, Mapping) and OrtValue in map(type, feeds.values()):
            feeds = {name: value_of(feed) for name, feed in feeds.items()}
        if options is None and self._timeline is None and self._pools is None:
            return self._session.run(names, feeds)
        with ExitStack() as scopes:
            if self._pools is not None:
                scopes.enter_context(self._pools.limit(limits=self._thread_count))
            if self._timeline and len(self._timeline.spans) < MOST_SPANS:
                scopes.enter_context(self._timeline.recording())
            if options is not None:
                relay = observing(lambda steps, _: until_terminated(options, steps))
                scopes.enter_context(relay)
            return self._session.run(names, feeds)

    def end_profiling(self) -> str:
        """Write the profile, and return its path. That is "" if there is no profile."""
        if self._timeline is None:
            return ""
        path = write_profile(self._timeline, self._options.profile_file_prefix, self._provider)
        self._timeline = None
        return path

    def get_inputs(self) -> list[ValueInfo]:
        return list(map(self._node_arg, self._session.get_inputs()))

    def get_outputs(self) -> list[ValueInfo]:
        return list(map(self._node_arg, self._outputs))

    @cached_property
    def _outputs(self) -> list[ValueInfo]:
        return inferred_outputs(self._model)

    def _node_arg(self, info: ValueInfo) -> ValueInfo:
        """onnxruntime shows an empty shape for an unknown rank, and for a sequence."""
        shape = [] if "seq(" in (info.type or "") else info.shape or []
        given: Mapping[Any, int] = self._options._sizes
        return replace(info, shape=[given.get(size, size) for size in shape])

    def get_overridable_initializers(self) -> list[ValueInfo]:
        """The weights that are listed as inputs, and may be fed."""
        inputs = self._model.graph.inputs
        return [self._node_arg(ValueInfo.of(value)) for value in inputs if value.is_initializer()]

    def get_providers(self) -> list[str]:
        """The provider in use, and then the CPU's, which runs what that one cannot."""
        return list(dict.fromkeys([self._provider, CPU_PROVIDER]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        options: dict[str, dict[str, str]] = {provider: {} for provider in self.get_providers()}
        if self._provider in EXECUTION_PROVIDERS.keys() - {CPU_PROVIDER}:
            index = str(self._session.backend).rpartition(":")[2]
            options[self._provider]["device_id"] = index if index.isdigit() else "0"
        return options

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


def _save_copy(source: ModelSource, weights: Mapping[str, Value], options: SessionOptions) -> None:
    """Our rewrites are not ONNX's operators, so the file has the nodes that the model came with."""
    path = Path(options.optimized_model_filepath)
    if path.suffix == ".ort" or options._entries.get("session.save_model_format") == "ORT":
        raise InvalidArgumentError(
            f'"{path}" cannot be written in onnxruntime\'s own .ort format. Ask for an .onnx file.'
        )
    save(source, weights, path)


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
