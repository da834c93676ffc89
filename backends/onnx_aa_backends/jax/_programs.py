"""Bounds the memory of what JAX compiles while a model is interpreted.

JAX compiles each operation for each shape, at about 1 MB a program, and keeps thousands of them.
Its only public remedy, `jax.clear_caches`, would also drop the user's. So this file reads private
caches to learn which programs a run has added, and evicts just those.
"""

from __future__ import annotations

import atexit
from collections import deque
from collections.abc import Callable
from threading import RLock
from typing import Any, TypeAlias, TypeVar
from weakref import finalize, ref

from onnx_aa.core.memory import after_release, trim_heap
from onnx_aa_backends.jax import _private

T = TypeVar("T")

KEPT_RUNS, KEPT_PROGRAMS = 8, 32
"""A plan keeps what its latest compiling runs added, or its latest programs if that is more.
Of all the plans that are gone, the latest programs stay, which the next plan may need again."""
_MOST_TRACES = 2**12
"""JAX keeps a jaxpr for each shape that a function has seen. That one cache of its has no bound."""

_Keys: TypeAlias = set[tuple[Any, ref[Any]]]
"""What one run has added to those caches."""

_lock = RLock()
_runs: dict[int, deque[_Keys]] = {}
"""By the `id` of each plan."""
_orphans: deque[_Keys] = deque()
_known: _Keys = set()
_misses = _running = 0


def with_bounded_programs(plan: object, run: Callable[[], T]) -> T:
    """Return `run()`, and count what JAX compiles meanwhile against the plan's allowance.

    An eager call has no plan. It serves many layers, and keeps its programs as JAX's functions do.
    """
    global _running
    if plan is None:
        return run()
    with _lock:
        if not _running:
            _new_keys()  # These are the user's.
        _running += 1
    try:
        return run()
    finally:
        with _lock:
            _running -= 1
            if keys := _new_keys():
                if id(plan) not in _runs:
                    finalize(plan, _orphan, id(plan)).atexit = False
                _runs.setdefault(id(plan), deque()).append(keys)
                _trim(_runs[id(plan)], KEPT_RUNS)


def _new_keys() -> _Keys:
    """The keys of the programs that JAX has compiled since the last call."""
    global _known, _misses
    if (misses := _private.lowerings.cache_info().misses) == _misses:
        return set()
    before, _misses = _known, misses
    _known = {(cache, key[0]) for cache in _private.PROGRAM_CACHES for key in cache.cache_keys()}
    return _known - before


def _orphan(plan_id: int) -> None:
    with _lock:
        _orphans.extend(_runs.pop(plan_id))
        if _trim(_orphans, 0):
            trim_heap()


def _trim(runs: deque[_Keys], kept_runs: int) -> bool:
    """Evict the programs of the oldest runs, and return whether there were any."""
    count, most_keys = len(runs), KEPT_PROGRAMS * len(_private.PROGRAM_CACHES)
    while len(runs) > kept_runs and sum(map(len, list(runs))) > most_keys:
        _evict(runs.popleft())
    return len(runs) < count


def _evict(keys: _Keys) -> None:
    _known.difference_update(keys)
    sources = set()
    for cache, owner in [(cache, key()) for cache, key in keys]:
        if owner is None:
            continue
        cache.evict_weakref(owner)
        if cache is _private.lowerings:
            _private.jaxpr_functions.evict_weakref(owner)  # Eager `grad` and `vmap` call these.
            sources.add(owner.debug_info.func_src_info)
    # A function's table in C++ can only be emptied whole. The caches above refill it at once.
    calls = _private.signatures.cache_keys()
    for function in {call[0]() for call in calls if call[2][0].fun_sourceinfo in sources} - {None}:
        _private.clear_calls(function)
    if _private.traces.cache_info().currsize > _MOST_TRACES:
        # The latest jaxprs stay in `signatures`, so that their programs are still found.
        for function in {key[0]() for key in _private.traces.cache_keys()}:
            module = getattr(getattr(function, "func", function), "__module__", None) or ""
            if module.startswith(("jax.", "onnx_aa")):
                _private.traces.evict_weakref(function)


if _private.release_buffers:
    after_release.append(_private.release_buffers)
    atexit.register(after_release.remove, _private.release_buffers)  # JAX may go before a session.
