"""Where the user's values enter a computation, and its results leave.

Sessions, functions, eager calls and nodes that are bound late all cross here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

import numpy as np

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import NarrowingError
from onnx_aa.core.run import current_run, running
from onnx_aa.core.value_types import Array, Type, Value
from onnx_aa.dispatch.failures import explain
from onnx_aa.primitives.indexing import join


class Work(Protocol):
    """A plan, or a single call."""

    @property
    def backend(self) -> Backend: ...

    @property
    def outgrowing(self) -> frozenset[int] | None:
        """None if 32 bits can stand in for 64 throughout. Else the results that may need more."""

    def output_type(self, index: int) -> Type: ...

    def run(self, inputs: Sequence[Value]) -> Sequence[Value]: ...


class Names(NamedTuple):
    """What errors call the values of a model."""

    feeds: Sequence[str]
    outputs: Sequence[str]


def cross(
    backend: Backend,
    prepare: Callable[[Backend], Work],
    values: Sequence[Value],
    types: Sequence[Type | None],
    names: Names | None = None,
) -> list[Value]:
    """Admit the values, do the work that `prepare` gives for a backend, and publish its results.

    A value without a type is handed on as it is. The results of a model, which has `names`, share
    no memory with its feeds or each other. A library that narrows 64-bit types gets them back for
    work that needs them.
    """
    if backend.widening is None:
        return _through(prepare(backend), values, types, names)
    outgrowing = None
    if backend.narrowed:
        with suppress(NarrowingError):  # A feed or a constant does not fit.
            work = prepare(backend)
            if (outgrowing := work.outgrowing) is None:
                return _through(work, values, types, names)
    elif backend.widening.is_in_force():
        return _through(prepare(backend), values, types, names)

    def with_64_bits(inputs: Sequence[Value]) -> list[Value]:
        results = _through(prepare(backend.wide), inputs, types, names)
        for index, result in enumerate(results):
            what = f'the output "{names.outputs[index]}"' if names else "a result"
            may_outgrow = outgrowing is None or index in outgrowing
            results[index] = transfer.narrow_result(backend, result, what, may_outgrow)
        return results

    return backend.widening.run(with_64_bits, values)


@np.errstate(all="ignore")
def _through(
    work: Work, values: Sequence[Value], types: Sequence[Type | None], names: Names | None
) -> list[Value]:
    backend = work.backend
    admitted: list[Value] = []
    try:
        for value, type_ in zip(values, types, strict=True):
            admitted.append(value if type_ is None else transfer.admit(backend, value, type_))
    except Exception as error:
        if names is None:
            raise
        where = f'feed "{names.feeds[len(admitted)]}"'
        raise explain(error, where, backend, None, ()) from error.__cause__

    results = work.run(admitted) if backend.on_cpu else _run_and_check(work, admitted)

    in_use = None if names is None else transfer.MemoryInUse(backend, admitted)
    published: list[Value] = []
    try:
        for index, result in enumerate(results):
            published.append(transfer.publish(backend, result, work.output_type(index), in_use))
    except Exception as error:
        if names is None:
            raise
        explained = explain(error, f'output "{names.outputs[len(published)]}"', backend, None, ())
        raise explained from explained.__cause__
    return published


def _run_and_check(work: Work, inputs: Sequence[Value]) -> Sequence[Value]:
    """Wait for an accelerator once for all of a run's checks, and not once for each."""
    backend, run, flags = work.backend, current_run(), list[Array]()
    with backend.current:
        if run.flags is not None or run.recording is not None:  # An outer run reads them.
            return work.run(inputs)
        rewind = run.checkpoint()
        with running(flags=flags):
            results = work.run(inputs)
        if flags and backend.download(backend.xp.any(join(backend.xp, flags, 0, is_new=True))):
            rewind()
            return work.run(inputs)  # Now the node that is at fault raises, or takes more care.
    return results
