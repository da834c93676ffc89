"""Eager calls: one operator at a time, on the user's arrays."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from keyword import iskeyword
from threading import Lock
from typing import Any

from onnx_aa.api.eager.call import (
    EagerCall,
    Options,
    check_opset,
    describe_value,
    eager_defaults,
    is_python_body,
)
from onnx_aa.core.errors import InvalidArgumentError, NoKernelError
from onnx_aa.core.libraries import library_of
from onnx_aa.core.limits import Limits
from onnx_aa.core.memory import LruCache
from onnx_aa.core.value_types import Value
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.fallback import Fallback, Fallbacks
from onnx_aa.dispatch.operator import Operator
from onnx_aa.dispatch.signature import freeze


@dataclass(frozen=True)
class CacheStats:
    entries: int
    hits: int
    misses: int


class EagerContext:
    """Runs single operators, and keeps the most recently used calls bound. Threads may share it.

    `native`, `fallback` and `limits` mean what they do for a `Session`.
    """

    def __init__(
        self,
        *,
        max_entries: int = 4096,
        native: bool = True,
        fallback: Fallback = "warn",
        limits: Limits | None = None,
    ) -> None:
        self._options = Options(native, Fallbacks(fallback), limits or Limits())
        self._calls = LruCache[EagerCall](max_entries)
        self._lock = Lock()
        self._hits = self._misses = 0
        registry.caches.add(self)

    def dispatch(
        self,
        op_type: str,
        /,
        *inputs: Value,
        domain: str = "",
        opset: int | None = None,
        outputs: int | None = None,
        **keywords: Any,
    ) -> Any:
        """Run an operator. Keywords are its attributes, or its inputs by name.

        One output is returned as it is, several as a tuple.
        """
        key: list[Any] = [op_type, domain, opset, outputs, eager_defaults()]
        key += map(describe_value, inputs)
        if keywords:
            operator = self._operator(op_type, domain, opset)
            names = {formal.name for formal in operator.signature.inputs}
            for name, value in sorted(keywords.items()):
                is_input = name in names and name not in operator.signature.attributes
                by_kind = is_input or is_python_body(value)
                key += name, describe_value(value) if by_kind else freeze(value)
        frozen = tuple(key)
        call = self._calls.find(frozen)
        with self._lock:
            self._hits += call is not None
            self._misses += call is None
        if call is None:
            operator = self._operator(op_type, domain, opset)
            call = EagerCall(operator, inputs, keywords, outputs, self._options)
            self._calls.put(frozen, call)
        return call.run(inputs, keywords)

    def cache_stats(self) -> CacheStats:
        with self._lock:
            return CacheStats(len(self._calls), self._hits, self._misses)

    def clear_cache(self) -> None:
        """Forget every bound call. The counts of hits and misses go on."""
        with self._lock:
            self._calls.clear()

    @staticmethod
    def _operator(op_type: str, domain: str, opset: int | None) -> Operator:
        if not isinstance(op_type, str):
            what = "an array" if library_of(op_type) else repr(op_type)
            raise InvalidArgumentError(f'the operator comes first, by name ("Add"), not {what}.')
        domain = registry.canonical_domain(domain)
        if opset is None:
            opset = dict(eager_defaults().opsets).get(domain)
            opset = opset or registry.newest_opset(domain, op_type)
        check_opset(opset)
        return registry.resolve(op_type, domain, opset)


default_context = EagerContext()
dispatch = default_context.dispatch


class Namespace:
    """The operators of one domain. An unknown one raises `NoKernelError` when it is called."""

    def __init__(self, domain: str) -> None:
        self._domain = domain

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)

        def function(*inputs: Value, **keywords: Any) -> Any:
            keywords.setdefault("domain", domain)
            return dispatch(op_type, *inputs, **keywords)

        domain = self._domain
        function.__name__ = function.__qualname__ = op_type
        function.__module__ = "onnx_aa.ops"
        with suppress(NoKernelError):
            operator = registry.resolve(op_type, domain, registry.newest_opset(domain, op_type))
            function.__doc__ = operator.formula
            function.__signature__ = python_signature(operator)  # type: ignore[attr-defined]
        setattr(self, op_type, function)
        return function

    def __dir__(self) -> list[str]:
        return registry.operator_names(self._domain)


def python_signature(operator: Operator) -> inspect.Signature:
    """An operator's inputs, and its attributes as keywords, with their defaults."""
    new, signature = inspect.Parameter, operator.signature
    parameters, is_optional = [], False
    for formal in signature.inputs:
        name = formal.name + "_" * iskeyword(formal.name)
        is_optional |= formal.optional
        default = None if is_optional and not formal.variadic else new.empty
        kind = new.VAR_POSITIONAL if formal.variadic else new.POSITIONAL_OR_KEYWORD
        parameters.append(new(name, kind, default=default))
    keywords = {
        name: new.empty if attribute.required else operator.default_of(name)
        for name, attribute in sorted(signature.attributes.items())
    }
    for name, default in {**keywords, "opset": None, "outputs": None}.items():
        if name not in (parameter.name for parameter in parameters):
            parameters.append(new(name, new.KEYWORD_ONLY, default=default))
    return inspect.Signature([*parameters, new("others", new.VAR_KEYWORD)])
