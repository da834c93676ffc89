"""Bounds that turn a runaway model into a quick error."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.errors import InvalidArgumentError, LimitError
from onnx_aa.core.value_types import NUMPY_DTYPES


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one model may ask for. The defaults lie well above real models."""

    max_tensor_bytes: int = 2**35
    """The size of one weight, or of one tensor that a node makes."""
    max_nodes: int = 1_000_000
    """The number of nodes once functions are expanded."""
    max_depth: int = 64
    """How deeply subgraphs and function calls may nest."""
    max_loop_trips: int = 1_000_000
    """The trips of one Loop."""
    check_indices: bool | None = None
    """True checks indices at once, and False never. None waits for an accelerator once a run."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.startswith("max_") and not (isinstance(value, Real) and float(value) >= 0):
                raise InvalidArgumentError(
                    f"{name}={value!r} is no limit. Give a whole number that is not negative."
                )


def check_tensor_size(limits: Limits, shape: Sequence[int], type_: DataType) -> None:
    size = NUMPY_DTYPES[type_].itemsize
    for length in shape:
        if type(length) is not int and not isinstance(length, np.integer):
            return  # A size that a trace leaves symbolic has no bound.
        size *= int(length)
    if size > limits.max_tensor_bytes:
        raise LimitError(
            f"a {type_.name.lower()} tensor of shape {list(shape)} takes {size:,} bytes, and the "
            f"limit is {limits.max_tensor_bytes:,}. If that size is intended, pass "
            "`limits=aa.Limits(max_tensor_bytes=...)`."
        )
