"""`compile=True` through `make_fx` and Inductor, the compiler behind `torch.compile`.

The recorded graph goes to Inductor directly. Dynamo, the other half of `torch.compile`, would only
trace it a second time, and would bring a recompile limit and a cache that we could not bound.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from onnx_aa.core.backend import Changes, Code, Compiler, FlexibleCode
from onnx_aa.core.value_types import Array
from onnx_aa_backends.torch import _private, inductor
from onnx_aa_backends.torch._private import FakeTensorMode, is_fake
from onnx_aa_backends.torch.modes import is_plain_inference

_DYNAMIC_QUANTIZATION = frozenset(
    {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QuantizedLinear"}
)
"""On a CPU, Inductor's code for these takes several times as long as our overrides."""


def compiler_for(device: torch.device) -> Compiler | None:
    # Older Inductors leave out the rounding of a Cast to a half, or make the whole process flush
    # subnormal numbers to zero (pytorch/pytorch#136466).
    if torch.__version__ < "2.6":
        return None
    leaves = _DYNAMIC_QUANTIZATION if device.type == "cpu" else frozenset()
    return Compiler(
        compile=_compile,
        accepts=is_plain_inference,
        describe=_describe,
        leaves=leaves,
        compile_flexibly=_compile_flexibly,
    )


def _compile(function: Callable[..., Sequence[Array]], arguments: Sequence[Array]) -> Code:
    return _through_inductor(function, arguments, lambda examples: examples)


def _compile_flexibly(
    function: Callable[..., Sequence[Array]], arguments: Sequence[Array], changes: Changes
) -> FlexibleCode:
    from torch.fx.experimental import symbolic_shapes as shapes

    environment, fakes = shapes.ShapeEnv(), list[Array]()
    mode = FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True, static_shapes=True)

    def make_symbolic(examples: Sequence[Array]) -> Sequence[Array]:
        fixed, free = shapes.DimDynamic.STATIC, shapes.DimDynamic.DYNAMIC
        for x, axes in zip(examples, changes, strict=True):
            kinds = [free if axis in axes else fixed for axis in range(x.ndim)]
            context: Any = shapes.StatelessSymbolicContext(dynamic_sizes=kinds)
            fakes.append(mode.from_tensor(x, static_shapes=False, symbolic_context=context))
        return fakes

    run = _through_inductor(function, arguments, make_symbolic)
    guards = environment.produce_guards_expression(fakes, ignore_static=False) or "True"

    @lru_cache(maxsize=1024)
    def holds_for(*sizes: Sequence[int]) -> bool:
        examples = [torch.empty(shape, device="meta") for shape in sizes]
        try:
            return bool(environment.evaluate_guards_expression(guards, examples))
        except ArithmeticError:  # A guard may divide by a size that a later one rules out.
            return False

    return FlexibleCode(run, lambda arrays: holds_for(*(x.shape for x in arrays)))


def _through_inductor(
    function: Callable[..., Sequence[Array]],
    arguments: Sequence[Array],
    to_trace: Callable[[Sequence[Array]], Sequence[Array]],
) -> Code:
    with torch.inference_mode(False), torch.no_grad():
        # Copies, because one tensor that is fed twice would be recorded as one input.
        examples = [
            _plain(x).detach().clone(memory_format=torch.contiguous_format) for x in arguments
        ]
        traced = list(to_trace(examples))
        record = make_fx(
            lambda *arrays: list(function(*arrays)),
            inductor.DECOMPOSITIONS,
            tracing_mode="symbolic" if any(map(is_fake, traced)) else "fake",
            _allow_non_fake_inputs=True,
        )
        module = record(*traced)
        inductor.prepare(module)
        modules: list[ModuleType] = _private.inductor_modules()
        before = len(modules)
        try:
            code = _private.inductor_compile(module, traced, inductor.options(module))
        finally:
            _unload(modules, before)
        shared = _shared_results(code, examples)

    def run(arrays: Sequence[Array]) -> Sequence[Array]:
        with torch.no_grad():
            results = code(*map(_plain, arrays))
            return [y.clone() if index in shared else y for index, y in enumerate(results)]

    return run


def _plain(x: Array) -> Array:
    return x.resolve_conj().resolve_neg().contiguous()


def _unload(modules: list[ModuleType], start: int) -> None:
    """Inductor keeps each module that it generates, and so the frozen weights in it, for ever."""
    for module in modules[start:]:
        if sys.modules.get(module.__name__) is module:
            del sys.modules[module.__name__]
    del modules[start:]


def _shared_results(code: Any, examples: Sequence[Array]) -> set[int]:
    """The results that share memory with an input, a frozen constant or an earlier result.

    Two runs tell: only memory of its own is new in the second.
    """
    first, second = code(*examples), code(*examples)
    seen, shared = {y.untyped_storage().data_ptr() for y in first}, set()
    for index, y in enumerate(second):
        address = y.untyped_storage().data_ptr()
        if address in seen or 0 in y.stride():
            shared.add(index)
        seen.add(address)
    return shared


def _describe(x: Array) -> Hashable:
    return x.shape, x.dtype
