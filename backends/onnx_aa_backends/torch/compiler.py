"""`compile=True` through `make_fx` and Inductor, the compiler behind `torch.compile`.

The recorded graph goes to Inductor directly. Dynamo, the other half of `torch.compile`, would only
trace it a second time, and would bring a recompile limit and a cache that we could not bound.

Every constant is an argument of the code. So signatures share the packed weights with each other
and with the interpreter, and the layers of a model can share their code.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from threading import Lock
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from onnx_aa.core.backend import Changes, Code, Compiler, FlexibleCode
from onnx_aa.core.value_types import Array
from onnx_aa_backends.torch import _private, blocks, inductor
from onnx_aa_backends.torch._private import FakeTensorMode
from onnx_aa_backends.torch.modes import is_plain_inference

_VARIABLES = ("TORCH", "ATEN_", "ONEDNN_", "DNNL_", "CXX")
"""How the environment variables begin that may change the code."""


def compiler_for(device: torch.device) -> Compiler | None:
    # Older Inductors leave out the rounding of a Cast to a half, or make the whole process flush
    # subnormal numbers to zero (pytorch/pytorch#136466).
    if torch.__version__ < "2.6":
        return None
    return Compiler(
        compile=lambda function, arguments: _compile(function, arguments, None).run,
        accepts=is_plain_inference,
        describe=attrgetter("shape", "dtype"),
        compile_flexibly=_compile,
        settings=_settings if _private.has_native_call(device) else None,
    )


def _settings() -> object:
    backends: Any = torch.backends
    return (
        (torch.__version__, torch.version.git_version, torch.get_num_threads(), os.cpu_count()),
        (
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            backends.mkldnn.enabled,
        ),
        (backends.cuda.flash_sdp_enabled(), _private.inductor_settings()),
        sorted(
            (name, value)
            for name, value in os.environ.items()
            if name.startswith(_VARIABLES) and name != "TORCHINDUCTOR_CACHE_DIR"  # torch sets it.
        ),
    )


def _compile(
    function: Callable[..., Sequence[Array]], arguments: Sequence[Array], changes: Changes | None
) -> FlexibleCode:
    from torch.fx.experimental import symbolic_shapes as shapes

    environment = shapes.ShapeEnv()
    mode = FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True, static_shapes=True)

    def fake(x: Array, axes: Any) -> Array:
        # Axes of one size share their symbol, as the caches of a decoder's layers should.
        fixed, free = shapes.DimDynamic.STATIC, shapes.DimDynamic.DUCK
        kinds = [free if axis in axes else fixed for axis in range(x.ndim)]
        context: Any = shapes.StatelessSymbolicContext(dynamic_sizes=kinds)
        return mode.from_tensor(x, static_shapes=False, symbolic_context=context)

    with torch.inference_mode(False), torch.no_grad():
        # Copies, because one tensor that is fed twice would be recorded as one input.
        examples = [
            _plain(x).detach().clone(memory_format=torch.contiguous_format) for x in arguments
        ]
        fakes = list(map(fake, examples, changes or [{}] * len(examples)))
        module = make_fx(
            lambda *arrays: list(function(*arrays)),
            inductor.DECOMPOSITIONS,
            tracing_mode="symbolic" if changes else "fake",
            _allow_non_fake_inputs=True,
        )(*fakes)
        inductor.prepare(module)
        program = blocks.compile_blocks(module, mode)
        code: Code = _Unshared(program, _shared_results(program, examples))
        if not changes and (device := _device_for_replay(module)) is not None:
            with torch.cuda.device(device):
                code = _replayed(code, examples, device)
    guards = environment.produce_guards_expression(fakes, ignore_static=False) if changes else "0"
    return FlexibleCode(code, _Guards(guards or "True"))


def _plain(x: Array) -> Array:
    return x.resolve_conj().resolve_neg().contiguous()


@dataclass(frozen=True)
class _Unshared:
    """Code for tensors of any layout, whose results are copied where they share memory."""

    code: Code
    shared: Sequence[int]

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array]:
        results = list(self.code(list(map(_plain, arrays))))
        for index in self.shared:
            results[index] = results[index].clone()
        return results


def _shared_results(code: Code, examples: Sequence[Array]) -> list[int]:
    """The results that share memory with an input, a constant or an earlier result.

    Two runs tell: only memory of its own is new in the second.
    """
    first, second = code(examples), code(examples)
    seen, shared = {y.untyped_storage().data_ptr() for y in first}, []
    for index, y in enumerate(second):
        address = y.untyped_storage().data_ptr()
        if address in seen or 0 in y.stride():
            shared.append(index)
        seen.add(address)
    return shared


@dataclass(frozen=True)
class _Guards:
    """Whether tensors have sizes that the code serves, by an expression that torch wrote."""

    text: str

    def __call__(self, arrays: Sequence[Array]) -> bool:
        return _holds(self.text, *(x.shape for x in arrays))


@lru_cache(maxsize=1024)
def _holds(guards: str, *sizes: Sequence[int]) -> bool:
    """As `ShapeEnv.evaluate_guards_expression`, which would import Dynamo and parse each time."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    tensors = {shape: torch.empty(shape, device="meta") for shape in set(sizes)}
    examples = {f"t{i}": tensors[shape] for i, shape in enumerate(sizes)}
    try:
        return bool(eval(_parsed(guards), SYMPY_INTERP, {"L": examples}))
    except ArithmeticError:  # A guard may divide by a size that a later one rules out.
        return False


@lru_cache(maxsize=64)
def _parsed(guards: str) -> Any:
    return compile(guards, "<guards>", "eval")


def _device_for_replay(module: GraphModule) -> torch.device | None:
    """The CUDA device, if all the work is on one, and none of it waits for the host."""
    values = _private.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    devices = {x.device for x in values if isinstance(x, torch.Tensor)}
    is_cuda = [device.type for device in devices] == ["cuda"]
    return devices.pop() if is_cuda and _private.suits_cuda_graph(module) else None


def _replayed(code: Code, inputs: Sequence[Array], device: torch.device) -> Code:
    """The code as a CUDA graph, which reads these tensors. It must have run before."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # cuBLAS sets each stream up on its first use.
        code(inputs)
    try:
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = code(inputs)
    except RuntimeError:  # A library's kernel waits for the device after all.
        return code
    lock, done = Lock(), torch.cuda.Event()  # type: ignore[no-untyped-call]

    def replay(arrays: Sequence[Array], code: Code = code) -> Sequence[Array]:
        """`code` keeps alive the constants that the graph reads."""
        with lock, torch.cuda.device(device):
            done.wait()  # The last replay may be on another thread's stream.
            for buffer, x in zip(inputs, arrays, strict=True):
                buffer.copy_(x)
            graph.replay()
            results = [y.clone() for y in outputs]
            done.record()
        return results

    return replay
