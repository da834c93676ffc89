"""Sparse tensors, which become dense as they are read: no kernel computes with them."""

from __future__ import annotations

from math import prod

import numpy as np
import onnx
import onnx_ir as ir

from onnx_aa.core.errors import InvalidModelError
from onnx_aa.core.value_types import HostArray, tensor_to_numpy


def to_dense(sparse: onnx.SparseTensorProto) -> HostArray:
    shape, values, indices = tuple(sparse.dims), ir.tensor(sparse.values), ir.tensor(sparse.indices)
    return densify(tensor_to_numpy(values), tensor_to_numpy(indices), shape)


def densify(values: HostArray, indices: HostArray, shape: tuple[int, ...]) -> HostArray:
    """`indices` has a flat position, or a row of coordinates, for each value."""
    forms = [(values.size,), (values.size, len(shape))]
    if values.ndim != 1 or indices.shape not in forms or indices.dtype.kind != "i":
        raise InvalidModelError(
            f"its values have the shape {list(values.shape)} and its indices are "
            f"{indices.dtype}{list(indices.shape)}. Give a list of values, and an integer "
            "position or a row of coordinates for each."
        )
    bounds = (prod(shape),) if indices.ndim == 1 else shape
    if (outside := (indices < 0) | (indices >= bounds)).any():
        raise InvalidModelError(
            f"its index {indices[outside][0]} is out of range for the shape {list(shape)}. Export "
            "the model again."
        )
    dense = (
        np.full(bounds, "", object) if values.dtype == object else np.zeros(bounds, values.dtype)
    )
    dense[tuple(np.atleast_2d(indices.T))] = values
    return dense.reshape(shape)
