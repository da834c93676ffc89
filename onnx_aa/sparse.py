"""Sparse tensors, which become dense as they are read: no kernel computes with them."""

from __future__ import annotations

from math import prod

import numpy as np
import onnx
import onnx_ir as ir

from onnx_aa.errors import InvalidArgumentError
from onnx_aa.limits import Limits, check_tensor_size
from onnx_aa.value_types import HostArray, tensor_to_numpy


def to_dense(sparse: onnx.SparseTensorProto, limits: Limits) -> HostArray:
    """The whole tensor. Its indices are either flat positions or rows of coordinates."""
    shape, tensor = tuple(sparse.dims), ir.tensor(sparse.values)
    check_tensor_size(limits, shape, tensor.dtype)
    values = tensor_to_numpy(tensor)
    dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
    if not values.size:
        return dense
    indices = tensor_to_numpy(ir.tensor(sparse.indices))
    sizes = (prod(shape),) if indices.ndim == 1 else shape
    try:
        positions = np.ravel_multi_index(tuple(np.atleast_2d(indices.T)), sizes)
        dense.reshape(-1)[positions.reshape(values.shape)] = values
    except (ValueError, TypeError) as error:
        raise InvalidArgumentError(
            f"an index of the sparse tensor is missing, or out of range for the shape "
            f"{list(shape)}. Give each of its {values.size} values one."
        ) from error
    return dense
