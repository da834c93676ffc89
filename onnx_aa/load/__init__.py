"""Reads a model, in any of its forms, into a checked onnx_ir model of our own to work on.

`files` parses it, `weights` and `external` read its tensors, `nodes` sorts it, and `copying`
inlines its functions. `atan2` gives an exporter's spelling of that function its meaning.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import onnx
import onnx_ir as ir

from onnx_aa.core.errors import Error, InvalidArgumentError, InvalidModelError, LimitError, located
from onnx_aa.core.limits import Limits
from onnx_aa.dispatch import registry
from onnx_aa.load import atan2, files, nodes
from onnx_aa.load.copying import attach_gradient_bodies, copy_model, inline
from onnx_aa.load.external import ExternalData
from onnx_aa.load.weights import Payloads, TensorReader, add_weights, mark_constants, read_tensors


class InFolder(NamedTuple):
    """A model whose external data is in a folder of the user's choice."""

    model: str | os.PathLike[str] | bytes
    folder: Path


ModelSource: TypeAlias = (
    str | os.PathLike[str] | bytes | InFolder | onnx.ModelProto | onnx.GraphProto | ir.Model
)
_VERSION = "onnx_aa.opset"


def load(
    source: ModelSource, weights: Mapping[str, Any], kernels: registry.Kernels, limits: Limits
) -> ir.Model:
    """The model in order, with its functions inlined and every constant's `const_value` set.

    Values keep their names. One from inside a function is named "<call>/<name in the function>",
    and a constant among those has the very tensor that the function's node has.
    """
    return finish(read(source, limits, weights), source, kernels, limits)


def finish(
    model: ir.Model, source: ModelSource, kernels: registry.Kernels, limits: Limits
) -> ir.Model:
    """Do the rest of `load` to what `read` has returned."""
    with naming_file(source), _as_our_errors():
        attach_gradient_bodies(model, limits)
        model = inline(model, kernels, limits)
        mark_constants(model.graph)
        for node in model.graph.all_nodes():
            if _VERSION in node.metadata_props:
                node.version = int(node.metadata_props[_VERSION])
        atan2.mark(model.graph)
        return model


def record_versions(graph: ir.Graph) -> None:
    """Let a loaded graph be loaded again: a node from a function may have an opset of its own."""
    for node in graph.all_nodes():
        if node.version is not None:
            node.metadata_props[_VERSION] = str(node.version)


def parse(source: ModelSource) -> tuple[onnx.ModelProto, Payloads, ExternalData]:
    """The model just as it was given, as a proto of our own, with the places of its large data."""
    if isinstance(source, ir.Model):
        return ir.to_proto(source), {}, ExternalData.of_ir_model(source)
    if isinstance(source, InFolder):
        return *parse(source.model)[:2], ExternalData(source.folder.absolute())
    path = Path(os.fsdecode(source)) if isinstance(source, str | os.PathLike) else None
    proto, payloads = files.parse_file(path) if path else _own_proto(source)
    return proto, payloads, ExternalData.of_file(path)


def read(source: ModelSource, limits: Limits, weights: Mapping[str, Any] | None = None) -> ir.Model:
    """The model checked and in order, with its functions as they were given.

    Sparse weights are dense, and map types are in their values' `meta`.
    """
    with naming_file(source), _as_our_errors():
        if isinstance(source, ir.Model):
            nodes.check_depth(source, limits)
            reader = TensorReader({}, ExternalData.of_ir_model(source), limits)
            model = copy_model(source)
        else:
            proto, payloads, external = parse(source)
            reader = TensorReader(payloads, external, limits)
            model = files.deserialize(proto, reader, limits)
        add_weights(model.graph, {} if weights is None else weights)
        nodes.sort_and_check(model)
        read_tensors(model, reader)
        return model


def naming_file(source: ModelSource) -> AbstractContextManager[None]:
    """Put the model's path, if it has one, in front of any error."""
    if isinstance(source, str | os.PathLike):
        return located(f"{os.fsdecode(source):.1000}")
    return nullcontext()


def _own_proto(source: object) -> tuple[onnx.ModelProto, Payloads]:
    """A proto that we may change."""
    if isinstance(source, bytes | bytearray | memoryview):
        return files.parse_binary(io.BytesIO(bytes(source)))
    proto = onnx.ModelProto()
    if isinstance(source, onnx.ModelProto):
        proto.CopyFrom(source)
    elif isinstance(source, onnx.GraphProto):
        proto.ir_version = onnx.IR_VERSION
        proto.graph.CopyFrom(source)
        for domain in registry.KNOWN_OPSETS:
            proto.opset_import.add(domain=domain, version=registry.newest_opset(domain))
    else:
        raise InvalidArgumentError(
            f"a {type(source).__name__} is no model. Give a path, bytes, a ModelProto, a "
            "GraphProto or an onnx_ir model."
        )
    return proto, {}


@contextmanager
def _as_our_errors() -> Iterator[None]:
    """onnx_ir reports a malformed model with any exception, wrapped once for each level."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        if "'base_path'" in str(cause):  # onnx_ir fails while it describes a bad tensor's error.
            cause = cause.__context__ or cause
        if isinstance(cause, RecursionError):
            raise LimitError(
                "the model nests more deeply than Python's stack allows. If that is intended, "
                "raise the limit with `sys.setrecursionlimit`."
            ) from None
        if isinstance(cause, MemoryError):
            raise LimitError(
                f"the model does not fit in memory ({cause}). Save its weights as external data, "
                "which need not fit."
            ) from cause
        raise InvalidModelError(
            f"the model breaks the rules of ONNX: {str(cause).rstrip('.'):.500}. Export it again."
        ) from cause
