"""Operators as attributes, for `onnx_aa.ops`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from onnx_aa.api.eager.context import dispatch
from onnx_aa.dispatch.registry import operator_names


class Namespace:
    """The operators of one domain. An unknown one raises `NoKernelError` when it is called."""

    def __init__(self, domain: str) -> None:
        self._domain = domain

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        keywords: dict[str, Any] = {"domain": self._domain} if self._domain else {}
        function = partial(dispatch, op_type, **keywords)
        setattr(self, op_type, function)
        return function

    def __dir__(self) -> list[str]:
        return operator_names(self._domain)
