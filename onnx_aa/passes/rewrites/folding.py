"""Constant folding: once for a program, whatever its plans and backends."""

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
from onnx_aa.dispatch.binder import Call, bind
from onnx_aa.dispatch.signature import freeze, is_long
from onnx_aa.passes.rewrites.graph import (
    Node,
    Value,
    are_constants,
)
from onnx_aa.passes.sizes import SMALL
from onnx_aa.passes.survey import Constants

Tensors = Sequence[ir.TensorProtocol]
Arrays = Sequence[HostArray] | None

_NUMBERS = NUMPY_DTYPES.keys() - {DataType.STRING}
_FREE_ELEMENTS = 2**16
"""A result may have this many elements, or as many as its inputs together."""
_WIDEST_ELEMENT = 16
_FREE_BYTES, _GROWTH, _MAX_BYTES = 2**26, 16, 2**31
"""All results may take 64 MiB plus 16 times the model's constants, but no more than 2 GiB."""
_MOST_UNPACKED = 2**24
"""So many elements of quantised weights may become floats for speed alone."""


def is_pure(node: Node) -> bool:
    """Whether the same inputs always give it the same results."""
    call = node.operation.call
    return call is not None and not call.operator.kernel.random


def call_of(node: Node) -> Call:
    """The call of a pure node, with its attributes as they are now."""
    call, changed = node.operation.call, node.operation.changed
    assert call is not None
    return replace(call, attributes={**call.attributes, **changed}) if changed else call


def work_of(node: Node) -> Hashable:
    """What two pure nodes must share to make the same of the same inputs."""
    call, outputs = call_of(node), tuple(bool(value.name) for value in node.outputs)
    if any(map(is_long, call.attributes.values())):
        return node.operation.source
    return call.operator.kernel, freeze(sorted(call.attributes.items())), outputs


class Folder:
    def __init__(self, host: Backend, constants: Constants, limits: Limits) -> None:
        self.context = Context(host, limits)
        """For rewrites that compute a weight with a part of a kernel."""
        self._host, self._constants, self._limits = host, constants, limits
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
            if tensor.dtype != DataType.STRING and tensor.size <= SMALL:
                array = tensor.numpy()
                key = (tensor.dtype, array.shape, array.tobytes())
                first = self._shared.setdefault(key, tensor)
            elif tensor.dtype != DataType.STRING and id(tensor) not in self.made:
                self._allowed = min(self._allowed + _GROWTH * tensor.nbytes, _MAX_BYTES)
            self._shared[id(tensor)] = first
        return self._shared[id(tensor)]

    def fold(self, node: Node) -> list[Value] | None:
        """The outputs of a pure node, if all its inputs are constants."""
        if not are_constants(node.inputs):
            return None
        outputs = node.outputs[: call_of(node).num_outputs]
        if not all(value.name and value.dtype in _NUMBERS for value in outputs):
            return None
        folded = self.constants(work_of(node), node.inputs, partial(self._run, node), outputs)
        for constant, value in zip(folded or (), outputs, strict=False):
            constant.is_upcast = value.is_upcast
        return folded

    def constants(
        self,
        purpose: Hashable,
        inputs: Sequence[Value | None],
        compute: Callable[..., Arrays],
        like: Sequence[Value],
    ) -> list[Value] | None:
        """Compute constants from others, with the names and types of `like`.

        None if that fails or takes too much memory. The nodes then stay, to run and to report.
        """
        tensors = [value.const_value if value else None for value in inputs]
        key = (purpose, *map(id, tensors))
        if key not in self._results:
            try:
                arrays = [None if t is None else self._constants.on_host(t) for t in tensors]
                with np.errstate(all="ignore"):
                    results = compute(*arrays)
                self._results[key] = self._keep(results, arrays, like) if results else None
            except Exception:
                self._results[key] = None
        made = self._results[key]
        return None if made is None else [Value(t.name, t.dtype, t) for t in made]

    def may_unpack(self, size: int) -> bool:
        """Claim room for so many elements of a quantised weight as floats."""
        if self._unpacked + size > _MOST_UNPACKED:
            return False
        self._unpacked += size
        return True

    def _run(self, node: Node, *inputs: HostArray | None) -> Arrays:
        given = list({id(x): x for x in inputs if x is not None}.values())
        most = max(sum(x.size for x in given), _FREE_ELEMENTS)
        # Kernels check this limit before they make a tensor whose size comes from a value.
        limit = min(self._limits.max_tensor_bytes, _WIDEST_ELEMENT * most)
        if _broadcast_size(given) > limit:
            return None
        call = replace(call_of(node), constants={})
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
            assert value.dtype is not None
            array = np.asarray(result, NUMPY_DTYPES[value.dtype])
            is_view = any(x is not None and np.may_share_memory(array, x) for x in inputs)
            size += 0 if is_view else array.nbytes
            tensors.append(ir.Tensor(array, value.dtype, name=value.name))
        if size > min(self._allowed - self._spent, self._limits.max_tensor_bytes):
            return None
        self._spent += size
        self.made.update((id(tensor), tensor) for tensor in tensors)
        return tensors


def _broadcast_size(arrays: Sequence[HostArray]) -> int:
    """An estimate, in advance, of what an elementwise operator or an outer product would make."""
    try:
        return prod(np.broadcast_shapes(*(x.shape for x in arrays)))
    except ValueError:
        return 0
