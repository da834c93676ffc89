"""Collects a library's native versions of primitives from the modules of its package."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_by_package: dict[str, dict[str, Callable[..., Any]]] = {}


def override(primitive: Callable[..., Any]) -> Callable[[F], F]:
    """Use a function in place of a primitive, on the library in whose package it is defined.

    It keeps the primitive's signature and results, and may return NotImplemented to decline.
    """

    def register(function: F) -> F:
        package = function.__module__.rpartition(".")[0]
        _by_package.setdefault(package, {})[primitive.__name__] = function
        return function

    return register


@cache
def overrides_in(package: str) -> dict[str, Callable[..., Any]]:
    """A module whose name begins with an underscore has none, and is not imported."""
    for module in iter_modules(import_module(package).__path__, f"{package}."):
        if not module.name.rpartition(".")[2].startswith("_"):
            import_module(module.name)
    return _by_package.get(package, {})
