"""`aa.opset` and `aa.use`: defaults for the eager calls of one thread or task."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.libraries import get_backend
from onnx_aa.dispatch.registry import canonical_domain

opsets: ContextVar[tuple[tuple[str, int], ...]] = ContextVar("opsets", default=())
default_backend: ContextVar[Backend | None] = ContextVar("default_backend", default=None)


def check_opset(version: int) -> None:
    if not isinstance(version, int) or isinstance(version, bool) or version < 1:
        raise InvalidArgumentError(f"{version!r} is no opset. Give a whole number from 1 up.")


@contextmanager
def opset(version: int, domain: str = "") -> Iterator[None]:
    """Give the eager calls of a domain this opset, unless they name their own."""
    check_opset(version)
    token = opsets.set(tuple({**dict(opsets.get()), canonical_domain(domain): version}.items()))
    try:
        yield
    finally:
        opsets.reset(token)


@contextmanager
def use(backend: str | Backend, device: Any = None) -> Iterator[Backend]:
    """Choose the backend for eager calls that have no array to follow."""
    chosen = get_backend(backend, device)
    token = default_backend.set(chosen)
    try:
        yield chosen
    finally:
        default_backend.reset(token)
