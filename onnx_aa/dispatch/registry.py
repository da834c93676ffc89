"""Finds the kernel for an operator and opset, among the built-in ones and the user's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, Protocol
from weakref import WeakSet

import onnx

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError, NoKernelError
from onnx_aa.core.value_types import Value
from onnx_aa.dispatch.operator import Operator, did_you_mean, qualified_name
from onnx_aa.kernels._kernel import FUSED, KERNELS, MICROSOFT, ML, Anywhere, Body, Kernel

KNOWN_OPSETS = {"": 29, ML: 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1, MICROSOFT: 1}
"""The newest opset of each domain that the built-in kernels were written for."""

EARLY_OPERATORS = {"LayerNormalization": 17, "ThresholdedRelu": 10}
"""Standard operators that onnxruntime runs, and its tools write, before these opsets of theirs."""
_NCHWC = "com.microsoft.nchwc"

Kernels = Mapping[str, Callable[..., Value]]
"""A session's own kernels, by `Op` (in any domain) or `domain.Op`."""


class _Cache(Protocol):
    def clear_cache(self) -> None: ...


caches: WeakSet[_Cache] = WeakSet()
"""Everything that keeps bound kernels, and must forget them when the registry changes."""
_registered: list[Kernel] = []


class Registration:
    """A user's kernel in force. Call `undo`, or use it in a `with` statement."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def undo(self) -> None:
        if self._kernel in _registered:
            _registered.remove(self._kernel)
            _forget()

    def __enter__(self) -> Registration:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def register_kernel(
    op_type: str, function: Callable[..., Value], *, domain: str = "", since: int = 1, **facts: Any
) -> Registration:
    """Run `function(ctx, *inputs, **attributes)` for an operator, from opset `since` on.

    It takes precedence over built-in kernels. `facts` are further fields of `Kernel`.
    """
    if not callable(function):
        raise InvalidArgumentError(
            f"the kernel for {op_type} is {function!r:.80}. Give a function `(ctx, *inputs)`."
        )
    domain = canonical_domain(domain)
    kernel = replace(_like_built_in(function, op_type, domain, None), since=since, **facts)
    _registered.append(kernel)
    _forget()
    return Registration(kernel)


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def newest_opset(domain: str, op_type: str | None = None) -> int:
    """The newest known opset of a domain, or the newer one of a user's kernel for the operator."""
    users = (k.since for k in _registered if k.domain == domain and op_type in (None, k.op_type))
    return max([KNOWN_OPSETS.get(domain, 1), *users])


def is_replaced(domain: str, op_type: str, kernels: Kernels) -> bool:
    """Whether a user's kernel runs this operator, so that its usual meaning cannot be assumed."""
    is_registered = any((k.domain, k.op_type) == (domain, op_type) for k in _registered)
    return is_registered or op_type in kernels or qualified_name(domain, op_type) in kernels


def has_users_kernels() -> bool:
    modules = (getattr(kernel.function, "__module__", None) or "" for kernel in _registered)
    return not all(module.startswith("onnx_aa.") for module in modules)


def operator_names(domain: str) -> list[str]:
    """Every operator of a domain that has a kernel."""
    keys = [*KERNELS, *((kernel.domain, kernel.op_type) for kernel in _registered)]
    return sorted({op_type for known, op_type in keys if known == domain})


def resolve(op_type: str, domain: str, opset: int, kernels: Kernels | None = None) -> Operator:
    """The operator as it is at an opset."""
    own = kernels.get(qualified_name(domain, op_type), kernels.get(op_type)) if kernels else None
    return _resolve(op_type, domain, opset, own)


@lru_cache(maxsize=4096)
def _resolve(op_type: str, domain: str, opset: int, own: Callable[..., Value] | None) -> Operator:
    def refusal(reason: str) -> NoKernelError:
        name = qualified_name(domain, op_type)
        return NoKernelError(f'there is no kernel for "{name}" {reason}', op_type, domain)

    schema = _schema(op_type, domain, opset)
    if own is not None:
        kernel = _like_built_in(own, op_type, domain, opset)
        return Operator(op_type, domain, opset, schema, kernel)

    is_draft = schema is not None and _is_draft(schema)
    if domain in KNOWN_OPSETS and opset > newest_opset(domain):
        raise refusal(
            f'at opset {opset}: the newest known opset of "{domain or "ai.onnx"}" is '
            f"{KNOWN_OPSETS[domain]}. Upgrade onnx_aa, export at an older opset, or register the "
            f"new schema and a kernel with `aa.register_kernel(..., since={opset})`."
        )
    users = [k for k in _registered if (k.domain, k.op_type) == (domain, op_type)]
    built_in = list(KERNELS.get((domain, op_type), {}).values())
    oldest = schema.since_version if schema is not None and is_draft else 1
    # A built-in kernel needs the schema that it was written for, or a signature of its own.
    fitting = [kernel for kernel in built_in if (kernel.signature or schema) and not is_draft]
    for candidates in (users[::-1], fitting):
        if usable := [kernel for kernel in candidates if oldest <= kernel.since <= opset]:
            kernel = max(usable, key=lambda kernel: kernel.since)
            return Operator(op_type, domain, opset, None if kernel.signature else schema, kernel)

    if schema is not None and (schema.has_function or schema.has_context_dependent_function):  # type: ignore[attr-defined]
        kernel = Kernel(function=_run_function_body, op_type=op_type, domain=domain, halves=True)
        return Operator(op_type, domain, opset, schema, kernel, from_function_body=True)
    if is_draft:
        raise refusal(
            f"as its schema stands at opset {oldest}, and an older kernel may mean something "
            f"else. Register one with `aa.register_kernel(..., since={oldest})`."
        )
    if users or built_in:
        first = min(kernel.since for kernel in [*users, *built_in])
        later = range(first, newest_opset(domain) + 1)
        first = next((version for version in later if _schema(op_type, domain, version)), first)
        if first <= opset:
            raise refusal(f"because onnx {onnx.__version__} has no schema for it. Upgrade onnx.")
        raise refusal(f"at opset {opset}: it begins at opset {first}. Use that or a later one.")
    if domain == _NCHWC:
        raise refusal(
            "because its layout is private to onnxruntime, and to the processor that optimised "
            "the file. Use the original model, or save it with `graph_optimization_level` set to "
            "`ORT_ENABLE_EXTENDED`."
        )
    elsewhere = [qualified_name(d, name) for d, name in KERNELS if name == op_type and d != FUSED]
    hint = f' Did you mean "{elsewhere[0]}"?' if elsewhere else ""
    raise refusal(
        f"at opset {opset}: the operator is unknown."
        f"{hint or did_you_mean(op_type, operator_names(domain))} To supply your own, use "
        "`aa.register_kernel` or a session's `kernels=`."
    )


def _run_function_body(ctx: Context, *inputs: Anywhere, body: Body, **attributes: Any) -> Value:
    return tuple(body(*inputs))


def _schema(op_type: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    first = 0 if domain else EARLY_OPERATORS.get(op_type, 0)
    try:
        return onnx.defs.get_schema(op_type, max(opset, first), domain)
    except onnx.defs.SchemaError:
        return None


def _is_draft(schema: onnx.defs.OpSchema) -> bool:
    """Whether the schema is one that the built-in kernels were not written for."""
    made_in_python = schema.file == "unknown"
    return made_in_python or schema.since_version > KNOWN_OPSETS.get(schema.domain, 0)


def _like_built_in(
    function: Callable[..., Value], op_type: str, domain: str, opset: int | None
) -> Kernel:
    """A user's function as a kernel, keeping what the built-in one declares about the operator."""
    versions = KERNELS.get((domain, op_type), {})
    earlier = [since for since in versions if opset is None or since <= opset]
    if not earlier:
        return Kernel(function=function, op_type=op_type, domain=domain, data_dependent=True)
    return replace(versions[max(earlier)], function=function, definition=None, host_only=None)


def _forget() -> None:
    _resolve.cache_clear()
    for cache in list(caches):
        cache.clear_cache()
