"""The compiled versions of one phase: for single signatures and, once sizes change, for many."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from threading import Lock
from typing import TypeAlias, TypeVar

from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import Error
from onnx_aa.core.transfer import device_arrays
from onnx_aa.core.value_types import Array, Value
from onnx_aa.runtime.compiling.phases import Phase
from onnx_aa.runtime.compiling.recording import Compiled, compile_phase
from onnx_aa.runtime.compiling.signatures import History, Outline, Variation

T = TypeVar("T")
Found: TypeAlias = tuple[Compiled, Sequence[Array]]
"""Code, and the carriers that it takes after the phase's arrays."""

MAX_SIGNATURES = 8
"""How many versions for a single signature are kept. Of the others, twice as many are."""
_BEFORE_PADDING = 2
"""So many signatures get code of their own, where code for many sizes would be slower."""
_SETTLED = 16
"""And so does one that comes this often in a row."""


class Versions:
    def __init__(self, phase: Phase, backend: Backend, warn: Callable[[str], None]) -> None:
        assert backend.compiler is not None
        self._phase, self._backend, self._warn = phase, backend, warn
        self._compiler = backend.compiler
        self._exact: OrderedDict[Hashable, Compiled] = OrderedDict()
        self._flexible: list[Compiled] = []
        """The most recently used comes first."""
        self._histories: OrderedDict[Hashable, History] = OrderedDict()
        self._refused: set[Hashable] = set()
        """The variations that have failed to compile."""
        self._latest: Hashable = None
        self._repeats = 0
        self._lock, self._compiling = Lock(), Lock()

    def find(self, signature: Hashable, inputs: Sequence[Value], may_compile: bool) -> Found | None:
        with self._lock:
            self._repeats = self._repeats + 1 if signature == self._latest else 1
            self._latest = signature
            if (compiled := self._exact.get(signature)) is not None:
                self._exact.move_to_end(signature)
                return compiled, ()
            outline = Outline.of(self._phase, inputs)
            is_new = outline.family not in self._histories
            is_passing = is_new and len(self._histories) == MAX_SIGNATURES
            history = self._histories.pop(outline.family, None) or History(outline)
            _keep(self._histories, outline.family, history)
            history.note(outline)
            variation = history.variation(outline)
        is_early = len(self._exact) < _BEFORE_PADDING
        is_exact = self._compiler.pads and may_compile and (is_early or self._repeats >= _SETTLED)
        found = None if is_exact else self._fitting(outline, inputs)
        if found is not None or not may_compile:
            return found
        if is_passing:
            self._warn(
                f"compile=True interprets the nodes from {self._phase.steps[0].where} on, because "
                "a value that their code would be specific to, and that is no size, keeps "
                "changing. Each such value is compiled for when it comes again."
            )
            return None
        with self._compiling:  # Another thread may have been first.
            if (compiled := self._exact.get(signature)) is not None:
                return compiled, ()
            if variation is not None and not is_exact:
                found = self._fitting(outline, inputs) or self._for_many(
                    signature, inputs, variation
                )
            return found or self._for_one(signature, inputs)

    def _fitting(self, outline: Outline, inputs: Sequence[Value]) -> Found | None:
        arrays = device_arrays(inputs[slot] for slot in self._phase.tensors)
        for compiled in self._flexible:
            if compiled.variation is not None and compiled.variation.covers(outline):
                carriers = compiled.variation.carriers(self._backend, outline)
                if compiled.fits([*arrays, *carriers]):
                    self._put_first(compiled)
                    return compiled, carriers
        return None

    def _put_first(self, compiled: Compiled) -> None:
        with self._lock:
            others = [other for other in self._flexible if other is not compiled]
            self._flexible = [compiled, *others][: 2 * MAX_SIGNATURES]

    def _for_one(self, signature: Hashable, inputs: Sequence[Value]) -> Found:
        compiled = compile_phase(self._phase, self._backend, inputs)
        with self._lock:
            _keep(self._exact, signature, compiled)
        return compiled, ()

    def _for_many(
        self, signature: Hashable, inputs: Sequence[Value], variation: Variation
    ) -> Found | None:
        # A failure at one size, such as a position past a table's end, says nothing about others.
        sizes = [n.bit_length() for shape in variation.example.shapes for n in shape]
        key = (variation.carried, *map(tuple, variation.changes), *sizes)
        if self._compiler.compile_flexibly is None or key in self._refused:
            return None
        try:
            compiled = compile_phase(self._phase, self._backend, inputs, variation)
        except Error as error:
            found = self._for_one(signature, inputs)  # This raises if the feeds are at fault.
            self._refused.add(key)
            self._warn(
                "compile=True compiles for each new size, which is slow. Pad the inputs to a few "
                f"fixed sizes. Code for many sizes could not be made: {error}"
            )
            return found
        self._put_first(compiled)
        return compiled, variation.carriers(self._backend, variation.example)


def _keep(kept: OrderedDict[Hashable, T], key: Hashable, value: T) -> None:
    kept[key] = value
    if len(kept) > MAX_SIGNATURES:
        kept.popitem(last=False)
