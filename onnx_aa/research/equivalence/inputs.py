"""Feeds that are made to tell two models apart."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod

import numpy as np
import onnx_ir as ir
from onnx_ir import AttributeType, DataType

from onnx_aa.core.errors import InvalidArgumentError, LimitError
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import HostArray, Value, declared_type, element_type, tensor_to_numpy
from onnx_aa.load import nodes
from onnx_aa.research.comparison.distance import FLOAT_DTYPES
from onnx_aa.runtime.feeds import ValueInfo

Dimension = str | int
"""A free dimension: its name, or what unnamed ones that may have to agree have in common."""

_STYLES = ("normal", "constants", "ties", 10, 1e-2, "positive", "constants", 1e-4, "offset", 1e3)
"""A number is the scale of normal values."""
_SMALL_SIZES, _LARGE_SIZES = (2, 3, 4, 5, 7), (8, 16, 17, 33, 64, 224)
_SMALL_TENSOR, _LONGEST, _MOST_ELEMENTS = 16, 600, 2**22


def constants_of(graphs: Sequence[ir.Graph]) -> HostArray:
    """The distinct finite numbers in attributes and small tensors, and 0."""
    found: list[float] = [0]
    for graph, _ in (inner for root in graphs for inner in nodes.graphs(root)):
        tensors = [value.const_value for value in graph.initializers.values()]
        for attribute in (a for node in graph for a in node.attributes.values()):
            if attribute.type == AttributeType.TENSOR:
                tensors.append(attribute.value)
            elif attribute.type in (
                AttributeType.FLOAT,
                AttributeType.FLOATS,
            ) or attribute.name.startswith("value_int"):
                found.extend(np.ravel(attribute.value))
        for tensor in filter(None, tensors):
            is_real = tensor.dtype.is_floating_point() or tensor.dtype.is_integer()
            if is_real and tensor.size <= _SMALL_TENSOR:
                found.extend(tensor_to_numpy(tensor).astype(np.float64).flat)
    return np.unique(np.nan_to_num(found, posinf=0, neginf=0))


class Inputs:
    def __init__(
        self,
        declared: Sequence[ir.Value],
        sample: Mapping[str, Value],
        constants: HostArray,
        seed: int,
    ) -> None:
        self._declared, self._sample, self._constants = declared, sample, constants
        self._rng = np.random.default_rng(seed)
        self.shapes = {str(value.name): self._shape_of(value) for value in declared}
        """Of each input, the sizes and the names of free dimensions."""
        names = (d for shape in self.shapes.values() for d in shape if isinstance(d, str))
        self._free = list(dict.fromkeys(names))
        whole = np.abs(constants[constants == np.rint(constants)])
        self._large_sizes = [*_LARGE_SIZES, *(int(n) + 1 for n in whole if 7 <= n < _LONGEST)]

    def candidates(self, trial: int) -> Iterator[dict[str, Value]]:
        """The feeds of a trial, and then ever tamer ones, for a model that refuses those."""
        choices = list(self._sizes(trial))
        for is_tame in (False, True):
            for sizes in choices:
                shapes = [
                    [sizes[d] if isinstance(d, str) else d for d in shape]
                    for shape in self.shapes.values()
                ]
                if sum(map(prod, shapes)) <= _MOST_ELEMENTS or sizes is choices[-1]:
                    yield {
                        str(value.name): self._feed(value, shape, trial, is_tame)
                        for value, shape in zip(self._declared, shapes, strict=True)
                    }

    def _shape_of(self, value: ir.Value) -> list[Dimension]:
        sample, shape = self._sample.get(str(value.name)), ValueInfo.of(value).shape
        type_ = declared_type(value)
        if value.name in self._sample:
            sizes = sample.shape if isinstance(sample, np.ndarray) else ()
            pairs = zip(shape or [None] * len(sizes), sizes, strict=False)
            return [_dimension(d, f"like {n}") for d, n in pairs]
        if shape is None or not isinstance(type_, DataType) or not type_:
            raise InvalidArgumentError(
                f'cannot make up the input "{value.name}": the model does not declare it as a '
                "tensor with a type and a shape. Give sample feeds."
            )
        return [_dimension(d, f"at {i}") for i, d in enumerate(shape)]

    def _sizes(self, trial: int) -> Iterator[Mapping[str, int]]:
        """Small ones come first, so that the first counterexample is small."""
        rng, free = self._rng, self._free
        sizes = {d: int(rng.choice(_SMALL_SIZES)) for d in free}
        if free and trial % 3 == 2:
            is_large = trial % 2 and trial > len(_STYLES)
            sizes[free[trial // 6 % len(free)]] = rng.choice(self._large_sizes) if is_large else 1
        yield sizes
        if not free:
            return
        if self._sample:
            own = {
                d: n
                for name, shape in self.shapes.items()
                for d, n in zip(shape, getattr(self._sample[name], "shape", ()), strict=False)
            }
            changed = free[trial % len(free)]
            yield {d: sizes[d] if d == changed else own[d] for d in free}
            yield {d: own[d] for d in free}
        else:  # The first is mostly a batch, and an image or a signal may have a least size.
            yield from (dict.fromkeys(free, n) | {free[0]: 1} for n in (4, 32, 224, 1))

    def _feed(self, value: ir.Value, shape: Sequence[int], trial: int, is_tame: bool) -> Value:
        name, rng = str(value.name), self._rng
        sample = self._sample.get(name)
        if name in self._sample and not isinstance(sample, np.ndarray):
            return sample
        if prod(shape) * np.dtype(float).itemsize > Limits().max_tensor_bytes:
            raise LimitError(f'a random "{name}" of shape {shape} is past the size limit.')
        dtype = element_type(declared_type(value)).numpy() if sample is None else sample.dtype
        is_float = "float" in dtype.name or dtype.kind == "c"
        is_mask = "mask" in name.lower()
        if sample is not None and sample.size and (is_tame or is_mask or not is_float):
            return self._like(sample, shape, trial, is_tame)
        if dtype.kind == "O":
            return np.asarray(rng.choice(["", "a", "Two words", "1"], shape), object)
        if is_mask and not is_float:
            return self._like(np.ones(shape, dtype), shape, trial, is_tame)
        if dtype.kind == "b" or (is_tame and not is_float):
            return rng.integers(0, 2, shape).astype(dtype)
        if not is_float and (rows := _rows_of_table(value)):
            return rng.integers(0, min(rows, np.iinfo(dtype).max), shape).astype(dtype)
        # In each third round, the inputs do not share one style.
        turn = trial if trial // len(_STYLES) % 3 < 2 else rng.integers(len(_STYLES))
        x = self._numbers("normal" if is_tame else _STYLES[turn % len(_STYLES)], shape, dtype)
        if is_float:
            x = x + 1j * rng.permuted(x) if dtype.kind == "c" and x.ndim else x
            return np.where(np.isfinite(x.astype(dtype)), x, 0).astype(dtype)
        type_ = DataType.from_numpy(dtype)
        return np.clip(np.rint(x), max(type_.min, -(2**53)), min(type_.max, 2**53)).astype(dtype)

    def _numbers(self, style: str | float, shape: Sequence[int], dtype: np.dtype) -> HostArray:
        rng = self._rng
        normal = np.asarray(rng.standard_normal(shape))
        match style:
            case "constants":
                at = rng.choice(self._constants, shape) * rng.choice([1, 1, 1, -1], shape)
                fine = dtype if dtype in FLOAT_DTYPES else np.dtype(np.float32)
                beside = np.nextafter(at.astype(fine), (normal * np.inf).astype(fine)).astype(float)
                beside = np.where(at == 0, normal * 1e-6, beside)  # Subnormal numbers get flushed.
                choices = [at, at, beside, at * (1 + normal / 100), at + np.sign(normal)]
                x = np.choose(rng.integers(len(choices), size=shape), choices)
            case "ties":
                x = np.rint(normal * 3) / rng.choice([1, 2])
            case "positive":
                x = np.abs(normal) * rng.choice([0.3, 1, 30])
            case "offset":
                x = normal / 10 + rng.choice([-10, -1, 1, 10])
            case _:
                x = normal * (1 if isinstance(style, str) else style)
        return np.asarray(x)

    def _like(self, sample: HostArray, shape: Sequence[int], trial: int, is_tame: bool) -> Value:
        """The sample, cut or repeated. Ids stay in its range, and a mask hides only a tail."""
        x = sample
        for axis, size in enumerate(shape):
            x = x.take(np.minimum(np.arange(size), x.shape[axis] - 1), axis)
        if is_tame or sample.dtype.kind not in "biu" or not x.size:
            return x
        low, high = int(sample.min()), int(sample.max())
        if high == 1 and low >= 0 and x.ndim > 1:
            lengths = self._rng.integers(1, shape[-1] + 1, (*shape[:-1], 1))
            return (np.arange(shape[-1]) < lengths).astype(x.dtype) if trial % 2 else x
        low, high = (0, 1) if x.dtype == bool else (low, high)
        return np.asarray(self._rng.integers(low, high, shape, x.dtype, endpoint=True))


def _dimension(declared: Dimension | None, unnamed: str) -> Dimension:
    return unnamed if declared is None or (isinstance(declared, int) and declared < 0) else declared


def _rows_of_table(value: ir.Value) -> int:
    """The rows of the stored table that an input indexes, as token ids do, or else 0."""
    for node, position in value.uses():
        table = node.inputs[0]
        if node.op_type == "Gather" and position == 1 and table and table.const_value is not None:
            return int(table.const_value.shape.numpy()[node.attributes.get_int("axis", 0)])
        if node.op_type in ("Reshape", "Cast", "Identity") and position == 0:
            return _rows_of_table(node.outputs[0])
    return 0
