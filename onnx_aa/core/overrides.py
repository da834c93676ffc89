"""How a definition, that is a kernel or a primitive, is replaced or wrapped from outside.

A call passes through these, from the outside in. Each has the parameters of the definition.

| | declared in | what it does |
|---|---|---|
| `guard` | `dispatch/` | Applies a limit, or decides when a check reads its values. Always on. |
| `rescue` | `tuned/` | Runs the plain form, and a careful one if that left the range. |
| an override | a backend | The library's own form of a primitive. It may decline. |
| `tuned` | `tuned/` | A faster form for any library. It may decline. |

A form declines by returning NotImplemented. `Backend.definitions` leaves only the guards on.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

from onnx_aa.core.backend import Backend

F = TypeVar("F", bound=Callable[..., Any])
Function: TypeAlias = Callable[..., Any]

PRIMITIVES: dict[str, Function] = {}
GUARDS: dict[Function, list[Function]] = defaultdict(list)
RESCUES: dict[Function, list[Function]] = defaultdict(list)
TUNED: dict[Function, list[Function]] = defaultdict(list)


def primitive(function: F) -> F:
    """Make a definition available as `ctx.primitives.<name>`, where it can be overridden."""
    if PRIMITIVES.setdefault(function.__name__, function) is not function:
        raise ValueError(f"there is already a primitive named {function.__name__}")
    return function


def guard(*definitions: Function) -> Callable[[F], F]:
    """Register `wrapper(ctx, run, *arguments)`, which calls `run(*arguments)` or raises."""
    return partial(_register, GUARDS, definitions)


def rescue(*definitions: Function) -> Callable[[F], F]:
    """Register `wrapper(ctx, plain, *arguments)`, which keeps more range than `plain` does."""
    return partial(_register, RESCUES, definitions)


def tuned(*definitions: Function) -> Callable[[F], F]:
    """Register `form(ctx, *arguments)`, which gives the same results sooner, or declines."""
    return partial(_register, TUNED, definitions)


def implementation(
    ctx: Any,
    backend: Backend,
    definition: Function,
    native: Function | None = None,
    *,
    guarded: bool = True,
) -> Function:
    """The function that runs a definition in a context. It takes the other arguments."""
    forms = [*TUNED.get(definition, ())] if backend.is_tuned else []
    rescues = RESCUES.get(definition, ()) if backend.keeps_range else ()
    function: Function = partial(definition, ctx)
    for form in [*forms, native] if native else forms:
        function = unless_declined(partial(form, ctx), function)
    for wrapper in (*rescues, *GUARDS.get(definition, ())) if guarded else rescues:
        function = partial(wrapper, ctx, function)
    return function


def _register(table: dict[Function, list[Function]], keys: tuple[Function, ...], function: F) -> F:
    for definition in keys:
        table[definition].append(function)
    return function


def unless_declined(form: Function, otherwise: Function) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        result = form(*args, **kwargs)
        return otherwise(*args, **kwargs) if result is NotImplemented else result

    return run
