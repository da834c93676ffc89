"""The state of the run in progress. Each thread and task has its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from math import inf
from typing import Any, NamedTuple

from onnx_aa.core.value_types import Array


class Draws:
    """Counts the draws of seeded nodes in one run. The run takes its number at the first."""

    def __init__(self, run_numbers: Iterator[int] | None = None) -> None:
        self.run_numbers = run_numbers
        self.run_number = 0
        self.counts: dict[Hashable, int] = {}


class Bounds(NamedTuple):
    """A check that every element lies strictly between two numbers, or for booleans is true."""

    values: Array
    low: float = -inf
    high: float = inf

    def holds(self, xp: Any) -> Array:
        x, low, high = self
        return x if x.dtype == xp.bool else (x > low) & (x < high)


def all_hold(xp: Any, checks: Sequence[Bounds]) -> Array:
    """As one boolean. Checks with the same bounds share their launches."""
    groups = defaultdict(list)
    for x, low, high in checks:
        groups[x.dtype, low, high].append(xp.reshape(x, (-1,)))

    def join(parts: list[Array]) -> Array:
        return parts[0] if len(parts) == 1 else xp.concat(parts)

    return xp.all(join([Bounds(join(xs), *key[1:]).holds(xp) for key, xs in groups.items()]))


class Run(NamedTuple):
    """What the steps of a run share besides their values. `running` changes it for a scope."""

    flags: list[Any] | None = None
    """Where values are not read at once, what tells whether the work must be repeated: `Bounds`,
    or in a recording booleans that are true if so."""
    latest: dict[Hashable, tuple[Any, ...]] | None = None
    """On an accelerator: for each function of `Context.shared`, its last arguments and result."""
    may_assume: bool = True
    """Whether work may take a plain form on trust, since repeating it is harmless and rare."""
    recording: Any = None
    """What records the steps for the library's compiler, under `compile=True`."""
    is_taken: Array | bool = True
    """Whether the branch or trip counts. Under `vmap`, it also runs for items that skip it."""
    failures: list[tuple[object, Array]] | None = None
    """In the user's trace on JAX: the flag of each check so far, with the trace that it is of."""
    assumes_fit: bool = False
    """In a trace that failed without it: a slice is taken to lie within its axis, and a branch
    that refuses its shapes not to be chosen. Traced code then checks that."""
    uploads: dict[Hashable, Array] | None = None
    """In a body that is traced twice: its uploads by content, to be the same each time."""
    draws: Draws | None = None
    stream: Any = None
    """The `Stream` for draws without a seed of their own. None stands for fresh entropy."""
    defer_draw: Callable[[Any], Array] | None = None
    """In a trace that would freeze a draw: turns it into an argument, or refuses it."""
    call_layer: Callable[[Any, str, Array], Array] | None = None
    """Takes a context, and runs the layer at a path, in a module of `to_torch(layers=True)`."""
    layers_need_gradients: bool = False
    observers: tuple[Callable[..., Any], ...] = ()
    """Each takes steps and their slots, and hands the steps on. It resumes when each has run."""

    @property
    def is_compiling(self) -> bool:
        """Whether a session's compiler records this, and so does work on constants only once."""
        return self.recording is not None and self.flags is not None

    def checkpoint(self) -> Callable[[], None]:
        """A function that rewinds the random numbers, so that repeated work draws the same."""
        draws, stream = self.draws, self.stream
        counts, count = dict(draws.counts) if draws else {}, stream.count if stream else 0

        def rewind() -> None:
            if draws:
                draws.counts = dict(counts)
            if stream:
                stream.count = count

        return rewind


_RUN = ContextVar("run", default=Run())  # noqa: B039 - It is immutable.
current_run = _RUN.get


class running:
    """A scope in which some fields of the current `Run` have other values."""

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        self._token = _RUN.set(current_run()._replace(**self._changes))

    def __exit__(self, *exception: object) -> None:
        _RUN.reset(self._token)
