"""Reads the lists that `ai.onnx.ml` operators spread over one attribute for each type."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import HostArray, Type

Attributes: TypeAlias = Mapping[str, Any]

_DTYPES = {"strings": object, "ints": np.int64, "int64s": np.int64, "floats": np.float32}


def floats(values: Sequence[float] | float) -> HostArray:
    """A float attribute as a model stores it, even if an eager call gave more digits."""
    return np.asarray(values, dtype=np.float32)


def one_list(attributes: Attributes, stem: str) -> HostArray:
    """The one list that is given among `<stem>_strings`, `<stem>_tensor` and their like."""
    given = [name for name in attributes if name.startswith(f"{stem}_")]
    names = [name for name in given if len(np.atleast_1d(attributes[name]))] or given[:1]
    if len(names) != 1:
        raise InvalidArgumentError(
            f'it needs exactly one of the "{stem}_*" attributes, but has '
            f"{' and '.join(names) or 'none'}. Give one."
        )
    return np.ravel(np.asarray(attributes[names[0]], _DTYPES.get(names[0].rpartition("_")[2])))


def list_type(values: HostArray) -> DataType:
    return DataType.STRING if values.dtype == object else DataType.from_numpy(values.dtype)


def label_type(attributes: Attributes, input_types: Sequence[Type]) -> Type:
    return list_type(one_list(attributes, "classlabels"))


def check_length(name: str, values: Sequence[Any] | HostArray, *lengths: int, why: str) -> None:
    if len(values) not in lengths:
        wanted = " or ".join(map(str, dict.fromkeys(lengths)))
        raise InvalidArgumentError(f'"{name}" has {len(values)} values. Give it {wanted}: {why}.')
