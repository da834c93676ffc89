"""Sparse tensors, which become dense as they are read: neither onnx_ir nor a kernel has them."""

from __future__ import annotations

from math import prod

import numpy as np
import onnx
import onnx_ir as ir

from onnx_aa.context import Context
from onnx_aa.errors import InvalidArgumentError
from onnx_aa.libraries import host
from onnx_aa.limits import Limits
from onnx_aa.value_types import HostArray, tensor_to_numpy


def to_dense(sparse: onnx.SparseTensorProto, limits: Limits) -> HostArray:
    """The whole tensor. Its indices are either flat positions or rows of coordinates."""
    shape = tuple(sparse.dims)
    values = tensor_to_numpy(ir.tensor(sparse.values))
    Context(host(), limits).reserve(shape, values.dtype)
    try:
        dense = (
            np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
        )
        if values.size:
            indices = tensor_to_numpy(ir.tensor(sparse.indices))
            is_flat = indices.ndim == 1
            coordinates, sizes = ((indices,), prod(shape)) if is_flat else (indices.T, shape)
            positions = np.ravel_multi_index(tuple(coordinates), sizes)
            dense.reshape(-1)[positions.reshape(values.shape)] = values
    except (ValueError, TypeError) as error:
        raise InvalidArgumentError(
            f'the sparse tensor "{sparse.values.name}" of shape {list(shape)} cannot be read: '
            f"{error}. Give each of its values one index within that shape."
        ) from error
    return dense
