"""Computes what depends on constants alone: once for a program, whatever its plans and backends."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core.backend import Backend
from onnx_aa.core.context import Context
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import NUMPY_DTYPES, HostArray
from onnx_aa.dispatch.binder import bind
from onnx_aa.dispatch.signature import freeze, is_long
from onnx_aa.passes.constants import Constants
from onnx_aa.passes.rewrites.draft import Node, Value

Tensors = Sequence[ir.TensorProtocol]

_SMALL = 64
"""Constants of up to this many elements are compared by content."""
_FREE_ELEMENTS = 2**16
"""A result may have this many elements, or as many as its inputs together."""
_WIDEST_ELEMENT = 16
_FREE_BYTES, _GROWTH, _MAX_BYTES = 2**26, 16, 2**31
"""All results may take 64 MiB plus 16 times the model's constants, but no more than 2 GiB."""
_MOST_UNPACKED = 2**24
"""So many elements of quantised weights may become floats for speed alone."""


def is_pure(node: Node) -> bool:
    """Whether the same inputs always give it the same results."""
    return node.call is not None and not node.call.operator.kernel.random


def work_of(node: Node) -> Hashable:
    """What two pure nodes must share to make the same of the same inputs."""
    assert node.call is not None
    attributes = {**node.call.attributes, **node.changed}
    outputs = tuple(bool(value.name) for value in node.outputs)
    if any(map(is_long, attributes.values())):
        return node.source
    return node.call.operator.kernel, freeze(sorted(attributes.items())), outputs


class Folder:
    def __init__(self, host: Backend, constants: Constants, limits: Limits) -> None:
        self.context = Context(host, limits)
        """For rewrites that compute a weight with a part of a kernel."""
        self._host = host
        self._constants = constants
        self._limits = limits
        # Tensors are known by their ids. The model, `_shared` and `_results` keep them alive.
        self._shared: dict[Hashable, ir.TensorProtocol] = {}
        self._results: dict[Hashable, Tensors | None] = {}
        self.made: dict[int, ir.TensorProtocol] = {}
        self._allowed, self._spent = _FREE_BYTES, 0
        self._unpacked = 0

    def shared(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """The first tensor seen that equals this one, if it is small. Otherwise the tensor."""
        if id(tensor) not in self._shared:
            first = tensor
            if tensor.dtype != DataType.STRING and tensor.size <= _SMALL:
                array = tensor.numpy()
                key = (tensor.dtype, array.shape, array.tobytes())
                first = self._shared.setdefault(key, tensor)
            elif tensor.dtype != DataType.STRING and id(tensor) not in self.made:
                self._allowed = min(self._allowed + _GROWTH * tensor.nbytes, _MAX_BYTES)
            self._shared[id(tensor)] = first
        return self._shared[id(tensor)]

    def fold(self, node: Node) -> Tensors | None:
        """The outputs of a pure node, if all its inputs are constants."""
        if any(value is not None and value.tensor is None for value in node.inputs):
            return None
        outputs = node.outputs[: node.call.num_outputs if node.call else 0]
        if not all(value.name and _is_numeric(value) for value in outputs):
            return None
        return self.derive(work_of(node), node.inputs, partial(self._run, node), outputs)

    def derive(
        self,
        purpose: Hashable,
        inputs: Sequence[Value | None],
        compute: Callable[..., Sequence[HostArray] | None],
        like: Sequence[Value],
    ) -> Tensors | None:
        """Compute tensors from constants, with the names and types of `like`.

        None if that fails or takes too much memory. The nodes then stay, to run and to report.
        """
        tensors = [value.tensor if value else None for value in inputs]
        key = (purpose, *map(id, tensors))
        if key not in self._results:
            try:
                arrays = [None if t is None else self._constants.on_host(t) for t in tensors]
                with np.errstate(all="ignore"):
                    results = compute(*arrays)
                self._results[key] = self._keep(results, arrays, like) if results else None
            except Exception:
                self._results[key] = None
        return self._results[key]

    def constants(
        self,
        purpose: Hashable,
        inputs: Sequence[Value | None],
        compute: Callable[..., Sequence[HostArray] | None],
        like: Sequence[Value],
    ) -> list[Value] | None:
        """What `derive` gives, as values."""
        tensors = self.derive(purpose, inputs, compute, like)
        return tensors and [Value(t.name, t.dtype, t) for t in tensors]  # type: ignore[return-value]

    def may_unpack(self, size: int) -> bool:
        """Claim room for so many elements of a quantised weight as floats."""
        if self._unpacked + size > _MOST_UNPACKED:
            return False
        self._unpacked += size
        return True

    def _has_room(self, size: int) -> bool:
        """Whether a result of this many bytes could be kept."""
        return size <= min(self._allowed - self._spent, self._limits.max_tensor_bytes)

    def _run(self, node: Node, *inputs: HostArray | None) -> Sequence[HostArray] | None:
        assert node.call is not None
        given = list({id(x): x for x in inputs if x is not None}.values())
        most = max(sum(x.size for x in given), _FREE_ELEMENTS)
        # Kernels check this limit before they make a tensor whose size comes from a value.
        limit = min(self._limits.max_tensor_bytes, _WIDEST_ELEMENT * most)
        if _broadcast_size(given) > limit:
            return None
        call = replace(node.call, attributes={**node.call.attributes, **node.changed}, constants={})
        bound = bind(call, self._host, replace(self._limits, max_tensor_bytes=limit))
        results = bound.run(*inputs[: len(call.input_types)])
        return results if sum(y.size for y in results) <= most else None

    def _keep(
        self,
        results: Sequence[HostArray],
        inputs: Sequence[HostArray | None],
        like: Sequence[Value],
    ) -> Tensors | None:
        tensors, size = [], 0
        for result, value in zip(results, like, strict=True):
            assert isinstance(value.type, DataType)
            array = np.asarray(result, NUMPY_DTYPES[value.type])
            is_view = any(x is not None and np.may_share_memory(array, x) for x in inputs)
            size += 0 if is_view else array.nbytes
            tensors.append(ir.Tensor(array, value.type, name=value.name))
        if not self._has_room(size):
            return None
        self._spent += size
        self.made.update((id(tensor), tensor) for tensor in tensors)
        return tensors


def _is_numeric(value: Value) -> bool:
    return value.type in NUMPY_DTYPES and value.type != DataType.STRING


def _broadcast_size(arrays: Sequence[HostArray]) -> int:
    """An estimate, in advance, of what an elementwise operator or an outer product would make."""
    try:
        return prod(np.broadcast_shapes(*(x.shape for x in arrays)))
    except ValueError:
        return 0
