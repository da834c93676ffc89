"""The tables that a node builds once, because its attributes alone decide them."""

from __future__ import annotations

from functools import lru_cache, partial
from operator import is_
from typing import Any

from onnx_aa.core.context import Context
from onnx_aa.core.overrides import Function, tuned
from onnx_aa.core.symbols import has_symbols

_MOST_KEPT = 16
"""How many sets of arguments a node remembers for one builder."""


def keep(*builders: Function) -> None:
    """Have each node keep what these primitives return, for as long as their arguments stay.

    Their arguments are attributes, types and the like, never a run's arrays or sizes. What they
    return is shared among runs, so it must not be changed or become an output.
    """
    for build in builders:
        tuned(build)(_keeping(build))


def keep_by_shapes(build: Function, shapes: int) -> None:
    """Remember what a primitive makes of attributes and of its first arguments, which are shapes.

    It must not use its context, because all nodes share the results.
    """
    remembered = lru_cache(maxsize=4096)(partial(build, None))

    @tuned(build)
    def kept(ctx: Context, *args: Any, **kwargs: Any) -> Any:
        is_symbolic = any(map(has_symbols, args[:shapes]))
        return NotImplemented if is_symbolic else remembered(*args, **kwargs)


def keep_on_device(primitive: Function, build: Function, sizes_of: Function) -> None:
    """Have a node on an accelerator keep its latest tables, made for a run's sizes."""
    latest = _keeping(build)

    @tuned(primitive)
    def kept(ctx: Context, *args: Any) -> Any:
        return NotImplemented if ctx.on_cpu or has_symbols(sizes_of(*args)) else latest(ctx, *args)


def _keeping(build: Function) -> Function:
    def kept(ctx: Context, *args: Any, **kwargs: Any) -> Any:
        # An attribute is the same object on every run, which spares a long list its hashing.
        given = (*args, *kwargs.values())
        entry: list[Any] = ctx.once(build, list)
        for known, table in entry:
            if len(known) == len(given) and all(map(is_, known, given)):
                return table
        for known, table in entry:
            if len(known) == len(given) and all(map(_is_same, known, given)):
                return table
        with ctx.untraced():
            table = build(ctx, *args, **kwargs)
        entry[:] = [(given, table), *entry][:_MOST_KEPT]
        return table

    return kept


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and not hasattr(a, "ndim") and a == b)
