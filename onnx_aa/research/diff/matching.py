"""Finds, for the values of one model, those that stand for them in another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_aa.core.value_types import HostArray, Value
from onnx_aa.research.comparison.distance import FLOAT_DTYPES, form, relative_error

Values: TypeAlias = Mapping[ir.Value, Value]
Pairs: TypeAlias = dict[ir.Value, ir.Value]

_NEAR = 0.3
"""Two tensors that differ by less are no coincidence."""
_FEWEST, _SAMPLE = 8, 512


def match(a: Values, b: Values, known: Pairs) -> Pairs:
    """Add to the `known` pairs, which are inputs and outputs. The surest evidence goes first."""
    matcher = _Matcher(a, b, known)
    matcher.by_name(only_near=True)  # Exporters that count give one name to different values.
    matcher.by_content()
    matcher.by_name(only_near=False)
    matcher.by_structure()
    return {value: matcher.pairs[value] for value in a if value in matcher.pairs}


class _Matcher:
    def __init__(self, a: Values, b: Values, known: Pairs) -> None:
        self._a, self._b = a, b
        self.pairs = dict(known)
        self._taken = set(known.values())

    def by_name(self, only_near: bool) -> None:
        named = {value.name: value for value in self._b}
        for value in self._unmatched():
            if value.name in named:
                other = self._after_quantising(value, named[value.name])
                if self._fits(value, other) and (not only_near or self._gap(value, other) < _NEAR):
                    self._pair(value, other)

    def by_content(self) -> None:
        """Pair tensors that are each other's nearest, which sees through fusions and renaming."""
        groups: dict[tuple[int, ...], tuple[list[ir.Value], list[ir.Value]]]
        groups = defaultdict(lambda: ([], []))
        for value in self._unmatched():
            groups[self._a[value].shape][0].append(value)
        for other, x in self._b.items():
            if _is_float(x) and other not in self._taken:
                groups[x.shape][1].append(other)
        for shape, (ours, theirs) in groups.items():
            if not (ours and theirs) or np.prod(shape) < _FEWEST:
                continue
            samples = np.stack([_sample(self._b[other]) for other in theirs])
            gaps = np.stack([np.linalg.norm(samples - _sample(self._a[v]), axis=1) for v in ours])
            for row, (value, column) in enumerate(zip(ours, gaps.argmin(axis=1), strict=True)):
                other = self._after_quantising(value, theirs[column])
                is_telling = gaps[:, column].argmin() == row and np.ptp(samples[column]) > 0
                if is_telling and self._fits(value, other) and self._gap(value, other) < _NEAR:
                    self._pair(value, other)

    def by_structure(self) -> None:
        """Pair the results of one operator on paired inputs, however far apart they are."""
        for value in self._unmatched():
            twins = (self._after_quantising(value, twin) for twin in self._twins(value))
            if others := [other for other in twins if self._fits(value, other)]:
                gaps = [self._gap(value, other) for other in others]
                self._pair(value, others[gaps.index(min(gaps))])

    def _twins(self, value: ir.Value) -> Iterator[ir.Value]:
        node = value.producer()
        assert node is not None
        read = [self.pairs[v] for v in node.inputs if v is not None and v in self.pairs]
        for twin in read[0].consumers() if read else ():
            if twin.op_type == node.op_type and set(read) <= set(twin.inputs):
                yield from twin.outputs[value.index() or 0 :][:1]

    def _after_quantising(self, value: ir.Value, other: ir.Value) -> ir.Value:
        """A quantiser is part of the layer before it, and may do the work of its Relu."""
        if any(reader.op_type == "QuantizeLinear" for reader in value.consumers()):
            return other
        result = other
        for op_type in ("QuantizeLinear", "DequantizeLinear"):
            if {reader.op_type for reader in result.consumers()} != {op_type}:
                return other
            result = result.consumers()[0].outputs[0]
        return result

    def _unmatched(self) -> list[ir.Value]:
        return [value for value, x in self._a.items() if _is_float(x) and value not in self.pairs]

    def _fits(self, value: ir.Value, other: ir.Value) -> bool:
        is_free = other in self._b and other not in self._taken
        return is_free and form(self._a[value], True) == form(self._b[other], True)

    def _gap(self, value: ir.Value, other: ir.Value) -> float:
        return relative_error(self._b[other], self._a[value])

    def _pair(self, value: ir.Value, other: ir.Value) -> None:
        self.pairs[value] = other
        self._taken.add(other)


def _is_float(x: Value) -> bool:
    return isinstance(x, np.ndarray) and x.dtype in FLOAT_DTYPES


def _sample(x: HostArray) -> HostArray:
    sample: HostArray = x.flat[:: x.size // _SAMPLE | 1].astype(np.float64)
    return np.nan_to_num(sample, posinf=0, neginf=0)
