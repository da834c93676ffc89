"""Finds the code of a phase for a signature: in memory, in the cache folder, or by compiling."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain
from threading import Lock
from typing import TypeAlias

from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import Error
from onnx_aa.core.memory import LruCache
from onnx_aa.core.run import current_run, running
from onnx_aa.core.transfer import device_arrays
from onnx_aa.core.value_types import Array, Value
from onnx_aa.runtime.compiling.cache import CodeCache
from onnx_aa.runtime.compiling.phases import History, Outline, Phase, Variation
from onnx_aa.runtime.compiling.recording import Compiled, UntraceableError, compile_phase

Found: TypeAlias = tuple[Compiled, Sequence[Array]]
"""Code, and the dummies that it takes after the phase's arrays."""

MAX_SIGNATURES = 8
"""How many versions for a single signature are kept. Of the others, twice as many are."""
_BEFORE_PADDING = 2
"""So many signatures get code of their own, where code for many sizes would be slower."""
_SETTLED = 16
"""And so does one that comes this often in a row."""
MOST_SERVED = 256


class Versions:
    def __init__(
        self,
        phase: Phase,
        backend: Backend,
        cache: CodeCache,
        warn: Callable[[str], None],
        may_assume: bool = True,
    ) -> None:
        assert backend.compiler is not None
        self._cache, self._may_assume = cache, may_assume
        self._phase, self._backend, self._warn = phase, backend, warn
        self._compiler = backend.compiler
        self._exact = LruCache[Compiled](MAX_SIGNATURES)
        self._flexible: list[Compiled] = []
        """The most recently used comes first."""
        self._served = LruCache[Found](MOST_SERVED)
        """The signatures that one of those has been found to fit."""
        self._histories = LruCache[History](MAX_SIGNATURES)
        self._refused: set[Hashable] = set()
        """The variations that have failed to compile."""
        self._latest: Hashable = None
        self._repeats = 0
        self._lock, self._compiling = Lock(), Lock()

    def known(self, signature: Hashable) -> Found | None:
        """The code that has served this signature before."""
        compiled = self._exact.find(signature)
        return self._served.get(signature) if compiled is None else (compiled, ())

    def find(self, signature: Hashable, inputs: Sequence[Value], may_compile: bool) -> Found | None:
        with self._lock:
            self._repeats = self._repeats + 1 if signature == self._latest else 1
            self._latest = signature
            is_settled = self._compiler.pads and may_compile and self._repeats >= _SETTLED
            if (found := self.known(signature)) and not (is_settled and found[0].variation):
                return found
            outline = Outline.of(self._phase, inputs)
            is_new = outline.family not in self._histories
            is_passing = is_new and len(self._histories) == MAX_SIGNATURES
            history = self._histories.find(outline.family) or History(outline)
            self._histories.put(outline.family, history)
            history.note(outline)
            variation = history.variation(outline)
        found = None if is_settled else self._fitting(self._flexible, outline, inputs)
        if found is not None or not may_compile:
            return found and self._served.put(signature, found)
        if is_passing:
            self._warn(
                f"compile=True interprets the nodes from {self._phase.steps[0].where} on, because "
                "a value that their code would be specific to, and that is no size, keeps "
                "changing. Each such value is compiled for when it comes again."
            )
            return None
        with self._compiling, running(may_assume=self._may_assume):
            if (compiled := self._exact.get(signature)) is not None:  # Another thread was first.
                return compiled, ()
            for compiled in self._stored(self._key(signature, None)):
                return self._exact.put(signature, compiled), ()
            if not is_settled:
                stored = self._stored(self._key(signature, outline))
                found = self._fitting(chain(self._flexible, stored), outline, inputs)
            is_early = self._compiler.pads and len(self._exact) < _BEFORE_PADDING
            if not (found or is_settled or (is_early and not self._flexible)) and variation:
                found = self._for_many(signature, inputs, variation)
            return found or self._for_one(signature, inputs)

    def _key(self, signature: Hashable, outline: Outline | None) -> object:
        """With an outline, that of all code for many sizes."""
        inputs = ("family", outline.family) if outline else ("signature", signature)
        return inputs, self._may_assume, current_run().assumes_fit

    def _stored(self, key: object) -> Iterator[Compiled]:
        """In place of code, the cache may have the place of the step that failed to trace."""
        for entry in self._cache.load(key):
            if isinstance(entry, int):
                raise UntraceableError(self._phase.steps[entry])
            yield entry

    def _fitting(
        self, candidates: Iterable[Compiled], outline: Outline, inputs: Sequence[Value]
    ) -> Found | None:
        arrays = device_arrays(inputs[slot] for slot in self._phase.tensors)
        for compiled in candidates:
            if compiled.variation is not None and compiled.variation.covers(outline):
                dummies = compiled.variation.dummies(self._backend, outline)
                if compiled.fits([*arrays, *dummies]):
                    self._put_first(compiled)
                    return compiled, dummies
        return None

    def _put_first(self, compiled: Compiled) -> None:
        with self._lock:
            others = [other for other in self._flexible if other is not compiled]
            if len(others) >= 2 * MAX_SIGNATURES:
                self._served.clear()
            self._flexible = [compiled, *others][: 2 * MAX_SIGNATURES]

    def _compile(
        self, signature: Hashable, inputs: Sequence[Value], variation: Variation | None
    ) -> Compiled:
        key = self._key(signature, variation.example if variation else None)
        try:
            compiled, recipes = compile_phase(self._phase, self._backend, inputs, variation)
        except UntraceableError as error:
            self._cache.store(key, signature, self._phase.steps.index(error.step), {})
            raise
        if not compiled.draws:  # A seed's draws are counted by the node, which has no name here.
            self._cache.store(key, signature, compiled, recipes)
        return compiled

    def _for_one(self, signature: Hashable, inputs: Sequence[Value]) -> Found:
        return self._exact.put(signature, self._compile(signature, inputs, None)), ()

    def _for_many(
        self, signature: Hashable, inputs: Sequence[Value], variation: Variation
    ) -> Found | None:
        # A failure at one size, such as a position past a table's end, says nothing about others.
        sizes = [n.bit_length() for shape in variation.example.shapes for n in shape]
        key = (variation.symbolic, *map(tuple, variation.changes), *sizes)
        if self._compiler.compile_flexibly is None or key in self._refused:
            return None
        try:
            compiled = self._compile(signature, inputs, variation)
        except Error as error:
            found = self._for_one(signature, inputs)  # This raises if the feeds are at fault.
            self._refused.add(key)
            self._warn(
                "compile=True compiles for each new size, which is slow. Pad the inputs to a few "
                f"fixed sizes. Code for many sizes could not be made: {error}"
            )
            return found
        self._put_first(compiled)
        return compiled, variation.dummies(self._backend, variation.example)
