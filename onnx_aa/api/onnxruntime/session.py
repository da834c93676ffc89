"""`InferenceSession`: a `Session` that is called as onnxruntime's is."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, cached_property, partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnx_aa.api.onnxruntime.options import (
    RunOptions,
    SessionOptions,
    seed_random_nodes,
    until_terminated,
)
from onnx_aa.api.onnxruntime.values import IOBinding, OrtValue, in_c_order, value_of
from onnx_aa.api.session import Session, with_declared_types
from onnx_aa.api.training.save import save
from onnx_aa.core import transfer
from onnx_aa.core.errors import DeviceInitError, InvalidArgumentError
from onnx_aa.core.libraries import (
    CPU_PROVIDER,
    EXECUTION_PROVIDERS,
    Provider,
    first_that_starts,
    get_backend,
)
from onnx_aa.core.limits import Limits
from onnx_aa.core.output import replacing
from onnx_aa.core.value_types import Value, tensor_to_numpy
from onnx_aa.dispatch.fallback import Fallback
from onnx_aa.load import InFolder, ModelSource, record_versions
from onnx_aa.load.copying import copy_model
from onnx_aa.runtime.feeds import ValueInfo
from onnx_aa.runtime.plan import Span, Timeline, observing

NodeArg = ValueInfo

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_NO_FALLBACK = "session.disable_cpu_ep_fallback"
_COMPILE = "onnx_aa.compile"
_MOST_BYTES_OF_SIZES = 1024
_MOST_SPANS = 1_000_000
"""As in onnxruntime, a profile drops later ones."""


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

    `compile=True` hands the graph to the provider's compiler, as does the session's entry
    "onnx_aa.compile". Further keywords, such as `disabled_optimizers`, have no effect.
    """

    _compiles = False

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        limits: Limits | None = None,
        compile: bool = False,
        **ignored: Any,
    ) -> None:
        self._options = options = sess_options or SessionOptions()
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fsdecode(path_or_bytes) if is_path else None  # type: ignore[arg-type]
        """optimum reads this."""
        source = path_or_bytes
        if _DATA_FOLDER in options._entries and isinstance(source, str | os.PathLike | bytes):
            source = InFolder(source, Path(options._entries[_DATA_FOLDER]))
        self._limits, self._thread_count = limits, options.intra_op_num_threads
        self._compiles = compile or options._entries.get(_COMPILE) == "1"
        self._start(source, options._weights, providers, provider_options)
        self._timeline = Timeline(self._session.backend) if options.enable_profiling else None
        if options.optimized_model_filepath:
            _save_copy(source, self._model.graph, options)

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
        providers = _with_options(providers or [], provider_options)
        chosen, fallback = first_that_starts(providers), self._fallback(providers)
        if fallback == "error" and get_backend(chosen).is_host:
            raise DeviceInitError(
                f'none of the providers {list(providers)} starts, and "{_NO_FALLBACK}" forbids the '
                "CPU's. Give one of `get_available_providers()`, or remove that entry."
            )
        stands_in = self._compiles and chosen == "numpy" and "numpy" not in providers
        session = Session(
            source,
            _compiler_for_cpu() if stands_in else chosen,
            compile=self._compiles,
            weights=weights,
            optimize=int(self._options.graph_optimization_level) != 0,
            fallback=fallback,
            limits=self._limits,
        )
        self._session = with_declared_types(session)
        record_versions(self._model.graph)
        if seed_random_nodes(self._model):
            session._program.clear_cache()
        self._provider = _provider_name("numpy" if stands_in else str(self._session.backend))
        vars(self).pop("_thread_pools", None)  # Another library may have been loaded.

    def _fallback(self, providers: Sequence[Provider]) -> Fallback:
        if self._options._entries.get(_NO_FALLBACK) != "1":
            return "warn"
        if CPU_PROVIDER in (p[0] if isinstance(p, tuple | list) else p for p in providers):
            raise InvalidArgumentError(
                f'{CPU_PROVIDER} is among the providers, but "{_NO_FALLBACK}" forbids it. Remove '
                "one of the two."
            )
        return "error"

    @cached_property
    def _thread_pools(self) -> Any:
        # Importing threadpoolctl switches off Intel OpenMP's check for a second runtime.
        was_set = "KMP_DUPLICATE_LIB_OK" in os.environ
        from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

        if not was_set:
            os.environ.pop("KMP_DUPLICATE_LIB_OK", None)
        return ThreadpoolController()

    @cached_property
    def _empty_optionals(self) -> dict[str, None]:
        inputs = self._session.get_inputs()
        return {x.name: None for x in inputs if (x.type or "").startswith("optional(")}

    @property
    def _model(self) -> ir.Model:
        return self._session._program.model

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_timeline": None}
        state.pop("_thread_pools", None)
        return state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        with_declared_types(self._session)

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

        run = _workers(os.getpid()).submit(self.run, output_names, dict(input_feed), run_options)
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
        if isinstance(feeds, Mapping):
            feeds = self._empty_optionals | {
                name: value
                for name, feed in feeds.items()
                if (value := value_of(feed)) is not None or name in self._session._required
            }
        if options is None and self._timeline is None and self._thread_count <= 0:
            return self._session.run(names, feeds)
        with ExitStack() as scopes:
            if self._thread_count > 0:
                scopes.enter_context(self._thread_pools.limit(limits=self._thread_count))
            if self._timeline and len(self._timeline.spans) < _MOST_SPANS:
                scopes.enter_context(self._timeline.recording())
            if options is not None:
                list(until_terminated(options, ()))  # Compiled code has no node to stop at.
                relay = observing(lambda steps, _: until_terminated(options, steps))
                scopes.enter_context(relay)
            return self._session.run(names, feeds)

    def end_profiling(self) -> str:
        """Write the profile, and return its path. That is "" if there is no profile."""
        if self._timeline is None:
            return ""
        path = _write_profile(self._timeline, self._options.profile_file_prefix, self._provider)
        self._timeline = None
        return path

    def get_inputs(self) -> list[ValueInfo]:
        return list(map(self._node_arg, self._session.get_inputs()))

    def get_outputs(self) -> list[ValueInfo]:
        return list(map(self._node_arg, self._outputs))

    @cached_property
    def _outputs(self) -> list[ValueInfo]:
        return _inferred_outputs(self._model)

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


@cache
def _workers(process: int) -> ThreadPoolExecutor:
    """The threads of `run_async`. A forked process has none of its parent's, so it gets its own."""
    return ThreadPoolExecutor(thread_name_prefix="onnx_aa")


def _save_copy(source: ModelSource, graph: ir.Graph, options: SessionOptions) -> None:
    """Our rewrites are not ONNX's operators, so the file has the nodes that the model came with."""
    path = Path(options.optimized_model_filepath)
    if path.suffix == ".ort" or options._entries.get("session.save_model_format") == "ORT":
        raise InvalidArgumentError(
            f'"{path}" cannot be written in onnxruntime\'s own .ort format. Ask for an .onnx file.'
        )
    given = options._weights.keys() & graph.initializers.keys()
    weights = {name: graph.initializers[name].const_value for name in given}
    save(source, {name: tensor_to_numpy(x) for name, x in weights.items() if x is not None}, path)


def _compiler_for_cpu() -> str:
    """NumPy, which stands for the CPU's provider, has no compiler."""
    return "jax:cpu" if find_spec("jax") and not find_spec("torch") else "torch:cpu"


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


def _inferred_outputs(model: ir.Model) -> list[ValueInfo]:
    """The outputs, with what ONNX can infer of the shapes that the model leaves out."""
    declared = list(map(ValueInfo.of, model.graph.outputs))
    if all(info.shape is not None and None not in info.shape for info in declared):
        return declared
    model = copy_model(model)
    graph = model.graph
    for name, value in list(graph.initializers.items()):
        if (tensor := value.const_value) and tensor.nbytes > _MOST_BYTES_OF_SIZES:
            del graph.initializers[name]
            value.const_value, value.dtype = None, tensor.dtype
            value.shape = ir.Shape(tensor.shape.numpy())
            if not value.is_graph_input():
                graph.inputs.append(value)
    try:
        proto = onnx.shape_inference.infer_shapes(ir.to_proto(model), data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return declared
    return list(map(_completed, declared, proto.graph.output))


def _completed(declared: ValueInfo, inferred: onnx.ValueInfoProto) -> ValueInfo:
    if not inferred.type.tensor_type.HasField("shape"):
        return declared
    found = ValueInfo.of(ir.serde.deserialize_value_info_proto(inferred, None))
    # ONNX invents a name for each size that it does not know.
    given = declared.shape or ()
    shape = [
        None if str(n).startswith("unk__") and n not in given else n for n in found.shape or ()
    ]
    return replace(declared, type=declared.type or found.type, shape=shape)


def _write_profile(timeline: Timeline, prefix: str, provider: str) -> str:
    """Write a profile in onnxruntime's format, which is Chrome's, and return its path."""

    def event(span: Span) -> dict[str, object]:
        start, duration = round(1e6 * (span.start - timeline.start)), round(1e6 * span.seconds)
        common = {"ph": "X", "pid": os.getpid(), "tid": span.thread, "ts": start, "dur": duration}
        if span.step is None:
            return {"cat": "Session", "name": "model_run", "args": {}, **common}
        name = (span.step.node and span.step.node.name) or span.operator
        details = {"op_name": span.operator, "provider": provider}
        return {"cat": "Node", "name": f"{name}_kernel_time", "args": details, **common}

    stem = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S}"
    paths = (f"{stem}{f'_{number}' if number else ''}.json" for number in count())
    path = next(path for path in paths if not os.path.lexists(path))
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(list(map(event, timeline.spans))), encoding="utf-8")
    return path
