"""Says which floats a narrower type can hold, converts them, and follows those that it cannot."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx_ir import AttributeType, DataType

from onnx_aa.core import transfer
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.libraries import backend_of
from onnx_aa.core.value_types import (
    FLOATS,
    NUMPY_DTYPES,
    Array,
    HostArray,
    element_type,
    tensor_to_numpy,
)
from onnx_aa.load import nodes
from onnx_aa.load.nodes import all_nodes
from onnx_aa.passes.float_uses import MOVES, Use
from onnx_aa.passes.sizes import SMALL, FloatSizes

MAY_OVERFLOW = "may_overflow"
"""In an input's `meta`: an experiment wants to see what rounding does to any feed."""
_BY_NAME = {NUMPY_DTYPES[type_].name: type_ for type_ in FLOATS}
_RANGES = {
    limits.dtype: (float(limits.smallest_subnormal), float(limits.max))
    for limits in map(ml_dtypes.finfo, (NUMPY_DTYPES[type_] for type_ in FLOATS))
}
_MASK_HEADROOM = 4
"""A saturated mask is this many times too small to overflow: two of them and a score still fit."""
_HIDING, _LOWEST = -1e9, -1e38
"""A mask is no greater than the first. One below the second was written as "the lowest float"."""
_LOST = 0.01
"""A number that rounding changes by more than this share of it is too small for the type."""
FITS = "fits"
"""In the `meta` of an input whose values are known: whether the new type holds them.

In the `metadata_props` of a node that has weights of its own, the same as text."""

_BOUNDING = {"Softmax", "Hardmax", "Sigmoid", "HardSigmoid", "Tanh", "Softsign", "Erf", "Sign"}
_BOUNDING |= {"Sin", "Cos", "Atan", "Log"}
_NORMS = {f"{kind}Normalization" for kind in ("Layer", "RMS", "Instance", "Group", "Lp")}
_INTEGER_SUMS = ("MatMulInteger", "ConvInteger")
_SAFE = ("epsilon", "mask_filter_value")
"""Attributes that kernels apply in float32, and that take no result out of range."""
_AS_FACTOR = Use(reads={("Mul", 0)})


class FloatRangeError(InvalidArgumentError):
    """A value is too large or too small for a float type."""


class Fit(Enum):
    """How a tensor takes a narrower type."""

    ROUNDED = auto()
    MASK = auto()
    """Its lowest values only hide scores, which a finite one does as well."""
    EPSILON = auto()
    """It only has to stay above zero."""
    NONE = auto()


def float_type(dtype: Any) -> DataType:
    """The type that `float_dtype=` names: by text, or as any library's dtype."""
    if isinstance(dtype, DataType) and dtype in FLOATS:
        return dtype
    name = str(dtype).rpartition(".")[2]
    with suppress(TypeError, ValueError):
        name = name if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in _BY_NAME:
        raise InvalidArgumentError(
            f"float_dtype={dtype!r} is no type that a model's floats can take. Choose from "
            f"{', '.join(sorted(_BY_NAME))}."
        )
    return _BY_NAME[name]


def fit_of(array: HostArray, type_: DataType, use: Use, lost: float = _LOST) -> Fit:
    """`lost` is the share that rounding may take from each element of a factor."""
    least, most = _RANGES[NUMPY_DTYPES[type_]]
    if not array.size or most >= _RANGES[np.dtype(array.dtype.type)][1]:
        return Fit.ROUNDED
    shape, array = array.shape, array if array.itemsize > 2 else array.astype(np.float32)
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        array = array[np.isfinite(array)]
        low, high = float(array.min(initial=0)), float(array.max(initial=0))

    if high <= most and low <= -most:
        highest = float(array.max(initial=low, where=array <= -most))
        is_one_level = highest <= low * (1 - 1e-6) or highest <= _LOWEST
        if is_one_level and (low <= _HIDING or low == -most) and use.is_mask(low <= _LOWEST):
            return Fit.MASK
    largest = np.array([max(-low, high)])
    if np.isinf(_rounded(largest, type_)).any():
        return Fit.NONE
    if _loses(largest, type_, _LOST):
        if array.size == 1:
            return Fit.EPSILON if use.is_epsilon() else Fit.NONE
        return Fit.ROUNDED if use.is_addend() else Fit.NONE
    # Trained tables and gains have elements that are all but zero, and that count for nothing.
    is_table = array.size > max(shape, default=1) and not use.is_divisor()
    if array.size > SMALL and (is_table or use.is_gain()):
        return Fit.ROUNDED
    if use.is_factor() and _loses(array[np.abs(array) < least / lost], type_, lost):
        return Fit.NONE
    return Fit.ROUNDED


def convert_floats(array: HostArray, type_: DataType, fit: Fit = Fit.ROUNDED) -> HostArray:
    least, most = _RANGES[NUMPY_DTYPES[type_]]
    if fit is Fit.MASK:
        array = np.where(np.isfinite(array) & (array <= -most), -most / _MASK_HEADROOM, array)
    elif fit is Fit.EPSILON:
        array = np.copysign(np.maximum(np.abs(array), least), array)
    return _rounded(np.asarray(array), type_)


def convert_or_refuse(array: HostArray, type_: DataType, use: Use, remedy: str) -> HostArray:
    """For values that cannot keep their own type. Only an element that vanishes is refused."""
    if (fit := fit_of(array, type_, use, lost=0.5)) is not Fit.NONE:
        return convert_floats(array, type_, fit)
    sizes = np.abs(array[np.isfinite(array) & (array != 0)].astype(np.float64))
    is_large = sizes.max() > float(type_.max)
    raise FloatRangeError(
        f"it has a value of magnitude {sizes.max() if is_large else sizes.min():.6g}, which is too "
        f"{'large' if is_large else 'small'} for {NUMPY_DTYPES[type_].name}. {remedy}"
    )


def convert_feed(declared: ir.Value, feed: Array, type_: DataType) -> Array:
    """A feed of a retyped model, in a form that rounding to `type_` leaves right."""
    source = backend_of(feed)
    if not source.on_cpu or source.is_traced(feed):
        return feed  # Reading it would stall a device, or break a trace.
    array, use = transfer.to_numpy(feed), Use(declared, is_feed=True)
    if (fit := fit_of(array, type_, use)) is Fit.ROUNDED:
        return feed
    if fit is Fit.NONE and declared.meta.get(MAY_OVERFLOW):
        return feed
    remedy = "Rescale it, or choose a wider `float_dtype`."
    converted = convert_or_refuse(array, type_, use, remedy)
    if source.is_host or fit is not Fit.MASK:
        return converted
    is_hidden = source.xp.isfinite(feed) & (feed <= -float(type_.max))
    return source.xp.where(is_hidden, -float(type_.max) / _MASK_HEADROOM, feed)  # For gradients.


def _rounded(array: HostArray, type_: DataType) -> HostArray:
    with np.errstate(all="ignore"):
        return array.astype(NUMPY_DTYPES[type_], copy=False)


def _loses(array: HostArray, type_: DataType, share: float) -> bool:
    exact = array.astype(np.float64)
    return bool((np.abs(_rounded(array, type_).astype(float) - exact) > share * abs(exact)).any())


class FloatRanges:
    """The floats that a narrower type cannot hold, and all that is computed from them."""

    def __init__(self, graph: ir.Graph, sizes: FloatSizes, target: DataType) -> None:
        self._sizes, self._target = sizes, target
        self.fits: dict[ir.Value, Fit] = {}
        """For each constant, and each result of ConstantOfShape."""
        self.values: set[ir.Value] = set()
        """The floats that may lie outside the new type's range."""
        self.nodes: set[ir.Node] = set()
        """The nodes that read or make those."""
        every = list(all_nodes(graph))
        for scope, _ in nodes.graphs(graph):
            for value in [*scope.inputs, *scope.initializers.values()]:
                self._judge(value, value.const_value)
        for node in every:
            for value in node.outputs[:1]:
                self._judge(value, value.const_value or _fill(node))
            if self._goes_out_of_range(node):
                self.nodes.add(node)
                self.values.update(filter(self._narrows, node.outputs))
        is_double = any(self._type(value) == DataType.DOUBLE for value in self.values)
        self.type = DataType.DOUBLE if is_double else DataType.FLOAT
        """The type that they keep."""
        self._spread(every)

    def _type(self, value: ir.Value) -> DataType:
        return element_type(self._sizes.type_of(value))

    def _narrows(self, value: ir.Value) -> bool:
        is_float = self._sizes.is_float(value)
        return is_float and float(self._target.max) < float(self._type(value).max)

    def _judge(self, value: ir.Value, tensor: ir.TensorProtocol | None) -> None:
        if not self._narrows(value):
            return
        if tensor is not None:
            self.fits[value] = fit_of(tensor_to_numpy(tensor), self._target, Use(value))
        if self.fits.get(value) is Fit.NONE or value.meta.get(FITS) is False:
            self.values.add(value)
            self.nodes.update(filter(None, [value.producer()]))

    def _goes_out_of_range(self, node: ir.Node) -> bool:
        """Whether a node's attributes, or the integers that it converts, are past the range."""
        if node.op_type == "Constant" or not any(map(self._narrows, node.outputs)):
            return False
        if node.metadata_props.get(FITS) == "False":
            return True
        if node.op_type == "DynamicQuantizeLinear":  # Products of its scale are very small.
            return self._target == DataType.FLOAT16
        if node.op_type in ("Cast", "CastLike") and node.inputs and node.inputs[0]:
            return self._has_large_integers(node.inputs[0])
        numbers = [
            np.array(attribute.value, np.float32)
            for name, attribute in node.attributes.items()
            if attribute.type in (AttributeType.FLOAT, AttributeType.FLOATS) and name not in _SAFE
        ]
        return any(fit_of(x, self._target, _AS_FACTOR) is Fit.NONE for x in numbers)

    def _has_large_integers(self, value: ir.Value) -> bool:
        if not self._type(value).is_integer() or self._target != DataType.FLOAT16:
            return False
        pending, seen, most = [value], {value}, float(self._target.max)
        while pending:
            value = pending.pop()
            if (tensor := value.const_value) is not None and self._type(value).is_integer():
                array = tensor_to_numpy(tensor)
                if array.size and max(int(array.max()), -int(array.min())) > most:
                    return True
            elif (node := value.producer()) is not None:
                if node.op_type in _INTEGER_SUMS:
                    return True
                count = 2 if node.op_type in ("Add", "Sub", "Mul") else node.op_type in MOVES
                pending += (new := set(filter(None, node.inputs[:count])) - seen)
                seen |= new
        return False

    def _spread(self, every: Sequence[ir.Node]) -> None:
        values, before = self.values, 0
        while before != len(values):  # What a Loop carries goes round.
            before = len(values)
            for node in every:
                bodies = nodes.subgraphs(node).values()
                read = [*node.inputs, *(value for body in bodies for value in body.outputs)]
                if values.isdisjoint(read):
                    continue
                self.nodes.add(node)
                is_bounded = node.op_type in _NORMS and values.isdisjoint(node.inputs[1:])
                if not is_bounded and node.op_type not in _BOUNDING:
                    made = [*node.outputs, *(value for body in bodies for value in body.inputs)]
                    values.update(filter(self._sizes.is_float, made))
        # A large divisor suggests a large dividend, so what is converted for these is not rounded.
        for node in every:
            readers = (reader for value in node.outputs for reader in value.consumers())
            if node.op_type == "Cast" and not self.nodes.isdisjoint(readers):
                self.nodes.add(node)
                values.update(filter(self._narrows, node.outputs))


def _fill(node: ir.Node) -> ir.TensorProtocol | None:
    fill = node.attributes.get("value") if node.op_type == "ConstantOfShape" else None
    return fill.as_tensor() if fill and fill.type == AttributeType.TENSOR else None
