"""Brings a library's namespace up to the standard, so that no kernel need know its gaps."""

from __future__ import annotations

from types import ModuleType
from typing import Any


def amended(xp: Any, **members: Any) -> Any:
    """A namespace like `xp`, with these members in place of its own."""
    namespace = ModuleType(xp.__name__)

    def borrow(name: str) -> Any:
        return vars(namespace).setdefault(name, getattr(xp, name))

    vars(namespace).update(members, __getattr__=borrow)
    return namespace
