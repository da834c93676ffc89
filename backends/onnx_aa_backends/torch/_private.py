"""Every private name of torch's that this backend uses, with the reason and its source upstream.

When a release of torch breaks the backend, look here first. Some names are looked up only when
they are used, because their modules load slowly or older releases lack them.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.nn.utils import stateless
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C

# Nothing public says whether `vmap` or `torch.func.grad` is on, or what lies behind their tensors.
# https://github.com/pytorch/pytorch/blob/main/torch/_C/_functorch.pyi
is_wrapped: Callable[[Any], bool] = _C._functorch.is_functorch_wrapped_tensor
is_batched: Callable[[Any], bool] = _C._functorch.is_batchedtensor
is_grad_tracking: Callable[[Any], bool] = _C._functorch.is_gradtrackingtensor
unwrap_once: Callable[[Any], torch.Tensor] = _C._functorch.get_unwrapped
innermost_transform: Callable[[], object] = _C._functorch.peek_interpreter_stack
without_transforms: Callable[[], Any] = _C._DisableFuncTorch


def count_jvp_levels() -> int:
    kinds = [layer.key() for layer in _C._functorch.get_interpreter_stack() or ()]
    return kinds.count(_C._functorch.TransformType.Jvp)


# Nor whether forward-mode derivatives are on.
# https://github.com/pytorch/pytorch/blob/main/torch/autograd/forward_ad.py
def is_forward_mode() -> bool:
    """Whether tensors may carry tangents, as under `torch.func.jvp` or `forward_ad`."""
    return forward_ad._current_level >= 0


# A trace runs on fake tensors under dispatch modes, and a constant must be made outside them.
# https://github.com/pytorch/pytorch/blob/main/torch/_subclasses/fake_tensor.py
# https://github.com/pytorch/pytorch/blob/main/torch/utils/_python_dispatch.py
FakeTensor, FakeTensorMode = fake_tensor.FakeTensor, fake_tensor.FakeTensorMode
is_fake = fake_tensor.is_fake
without_dispatch_modes = _python_dispatch._disable_current_modes
count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
_FAKE = _C._TorchDispatchModeKey.FAKE


def is_faking() -> bool:
    """Whether operations give tensors that have shapes but no values."""
    return _C._get_dispatch_mode(_FAKE) is not None


# The public forms of these take one device type each, and cost more than a small kernel does.
# https://github.com/pytorch/pytorch/blob/main/torch/amp/autocast_mode.py
is_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
without_autocast: Callable[[], Any] = _C._DisableAutocast

# The arguments of an operation nest as torch's own trees do.
# https://github.com/pytorch/pytorch/blob/main/torch/utils/_pytree.py
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only

# `torch.func.functional_call` as a scope, within which a run calls many layers.
# https://github.com/pytorch/pytorch/blob/main/torch/nn/utils/stateless.py
with_tensors: Any = stateless._reparametrize_module

# Whose memory a tensor shows, and copies that are made only when someone writes.
# https://github.com/pytorch/pytorch/blob/main/torch/_tensor.py
has_storage: Callable[[Any], bool] = _C._has_storage
is_lazy_copy: Any = getattr(_C, "_is_cow_tensor", None)
data_address: Any = getattr(_C, "_data_address", None)
lazy_copy: Any = getattr(torch.Tensor, "_lazy_clone", None)
BASE: Any = torch.Tensor._base
base_of: Callable[[torch.Tensor], torch.Tensor | None] = BASE.__get__
count_writes: Callable[[torch.Tensor], int] = torch.Tensor._version.__get__  # type: ignore[attr-defined]


def base_or_self(x: torch.Tensor) -> torch.Tensor:
    return x if x._base is None else x._base


def _asserting(check: Callable[[Any, str], object], holds: Any, problem: str) -> None:
    """Inductor pastes the message into C++ as it is, and a model's names may be in it."""
    check(holds, re.sub(r"[^\w .,:;()\[\]=/'`+-]", " ", problem.replace('"', "'"), flags=re.ASCII))


# Checks that a graph keeps; a convolution with TF32 off for one call; products of small integers.
# https://github.com/pytorch/pytorch/blob/main/aten/src/ATen/native/native_functions.yaml
assert_tensor = partial(_asserting, torch._assert_async)
assert_scalar = partial(_asserting, torch.ops.aten._assert_scalar)
convolution = torch._convolution
int8_product = torch._int_mm
int4_product: Any = getattr(torch, "_weight_int4pack_mm_for_cpu", None)
pack_int4: Any = getattr(torch, "_convert_weight_to_int4pack_for_cpu", None)
has_vnni: Callable[[], bool] = getattr(torch.cpu, "_is_vnni_supported", lambda: False)

# CUDA's own kernels. Choosing one for attention would otherwise take a global setting.
# https://github.com/pytorch/pytorch/blob/main/aten/src/ATen/native/cuda/int4mm.cu
# https://github.com/pytorch/pytorch/blob/main/aten/src/ATen/native/transformers/attention.cpp
cuda_int4_product, cuda_pack_int4 = torch._weight_int4pack_mm, torch._convert_weight_to_int4pack
flash_attention = torch._scaled_dot_product_flash_attention
efficient_attention = torch._scaled_dot_product_efficient_attention

# oneDNN's layers with weights that are packed once. Only Inductor is meant to call them.
# https://github.com/pytorch/pytorch/blob/main/torch/_inductor/fx_passes/mkldnn_fusion.py
# https://github.com/pytorch/pytorch/blob/main/torch/_inductor/fx_passes/quantization.py
mkldnn: Any = torch.ops.mkldnn
onednn: Any = torch.ops.onednn
has_bfloat16: Callable[[], bool] = cache(lambda: mkldnn._is_mkldnn_bf16_supported())
is_onednn_enabled: Callable[[], bool] = _C._get_mkldnn_enabled


# `torch.cond` and `torch.while_loop` would start Dynamo, which cannot trace the interpreter.
# https://github.com/pytorch/pytorch/blob/main/torch/_higher_order_ops/utils.py
def control_flow_operator(name: str) -> Any:
    return getattr(import_module(f"torch._higher_order_ops.{name}"), f"{name}_op")


def materialize_as_graph(function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    return import_module("torch._higher_order_ops.utils").materialize_as_graph(function, inputs)


# A recorded graph goes to Inductor without Dynamo. On a CPU, the C++ wrapper makes all of it one
# extension module, which a later process can call without importing Inductor.
# https://github.com/pytorch/pytorch/blob/main/torch/_inductor/compile_fx.py
# https://github.com/pytorch/pytorch/blob/main/torch/_inductor/codegen/cpp_wrapper_cpu.py
_NATIVE_CALL = {
    "cpp_wrapper": True,
    # The wrapper is one long function, on which g++ -O3 would spend most of its time.
    "cpp_wrapper_build_separate": True,
    "aot_inductor.enable_line_tables": False,
}


def has_native_call(device: torch.device) -> bool:
    """The releases before are untested."""
    return device.type == "cpu" and torch.__version__ >= "2.13" and sys.platform != "win32"


def inductor_compile(graph: Any, inputs: Any, options: dict[str, Any]) -> Callable[..., Any]:
    """A function of a list of tensors."""
    inductor, found = import_module("torch._inductor.compile_fx"), []

    def compile_inner(*arguments: Any, **keywords: Any) -> Any:
        found.append(inductor.compile_fx_inner(*arguments, **keywords))
        return found[-1]

    tensors = tree_leaves([inputs, [node.kwargs.get("device") for node in graph.graph.nodes]])
    is_native = all(has_native_call(getattr(x, "device", x)) for x in tensors if x is not None)
    # Both of its caches know only the guards on symbols that Dynamo has made into arguments.
    options = options | {"fx_graph_cache": False} | (_NATIVE_CALL if is_native else {})
    with import_module("torch._functorch.config").patch(enable_autograd_cache=False), _lowerings():
        code = inductor.compile_fx(graph, inputs, compile_inner, options)
    # A graph that computes nothing is handed back as it is.
    names = getattr(getattr(found[0], "current_callable", None), "__globals__", {})
    if "inductor_entry" not in names:
        return lambda tensors: code(*tensors)
    library = Path(names["inductor_entry"].__self__.__file__).read_bytes()
    return NativeCall(library, [names[name] for name in found[0].constants])


@contextmanager
def _lowerings() -> Iterator[None]:
    """A scope in which a product's packed weight may be an argument, as a convolution's may."""
    layers, ir = import_module("torch._inductor.mkldnn_ir"), import_module("torch._inductor.ir")

    def lower(layer: Any, *arguments: Any) -> Any:
        made = layer.create(*arguments)
        return made if isinstance(made, ir.TensorBox) else ir.TensorBox.create(made)

    own = {}
    if hasattr(mkldnn, "_linear_pointwise"):
        own[mkldnn._linear_pointwise.default] = partial(lower, layers.LinearUnary)
    if hasattr(onednn, "qconv_pointwise"):
        own[onednn.qlinear_pointwise.tensor] = partial(lower, layers.QLinearPointwisePT2E)
    lowerings = import_module("torch._inductor.lowering").lowerings
    usual = {operator: lowerings[operator] for operator in own.keys() & lowerings.keys()}
    lowerings.update(own)
    try:
        yield
    finally:
        lowerings.update(usual)


def inductor_settings() -> list[tuple[str, Any]]:
    """Those that the user has changed. Asking must not import Inductor."""
    if (config := sys.modules.get("torch._inductor.config")) is None:
        return []
    # A user's AOTInductor leaves its metadata behind.
    given = config._get_dict(["compile_threads", "aot_inductor.metadata"], ["_"], skip_default=True)
    return [(name, x) for name, x in given.items() if x != config._config[name].default]


@dataclass(frozen=True)
class NativeCall:
    library: bytes
    constants: list[torch.Tensor]
    """Those that Inductor has added."""

    def __call__(self, tensors: list[torch.Tensor]) -> Any:
        handles = _C._aoti.unsafe_alloc_void_ptrs_from_tensors(tensors + self.constants)
        return _C._aoti.alloc_tensors_by_stealing_from_void_ptrs(self._call(handles))

    @cached_property
    def _call(self) -> Any:
        return _entry(self.library)

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeCall, (self.library, self.constants)


@cache
def _entry(library: bytes) -> Any:
    address = _C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)
    with TemporaryDirectory() as folder:
        (path := Path(folder, "code.so")).write_bytes(library)
        spec: Any = spec_from_file_location("inductor_entry_cpp", path)
        return module_from_spec(spec).inductor_entry_cpp


# What an operation writes, and what Inductor itself keeps out of CUDA graphs.
# https://github.com/pytorch/pytorch/blob/main/torch/_inductor/utils.py
def writes_in_place(node: Any) -> bool:
    return hasattr(node.target, "_schema") and node.target._schema.is_mutable


def suits_cuda_graph(graph: Any) -> bool:
    utilities = import_module("torch._inductor.utils")
    return utilities.get_first_incompatible_cudagraph_node(graph) is None


# torch itself takes every size to be 2 or more, so bounds from 1 on must be worked out here.
# https://github.com/pytorch/pytorch/blob/main/torch/utils/_sympy/value_ranges.py
def value_ranges() -> Any:
    return import_module("torch.utils._sympy.value_ranges")


# `torch.export` and `torch.compile(fullgraph=True)` allow it.
# https://github.com/pytorch/pytorch/blob/main/torch/_dynamo/output_graph.py
def may_trace_item() -> bool:
    return bool(_C._get_dispatch_mode(_FAKE).shape_env.allow_scalar_outputs)


# A comparison of unbacked symbols raises unless its caller has an answer to fall back on, which
# array API code cannot give.
# https://github.com/pytorch/pytorch/blob/main/torch/fx/experimental/symbolic_shapes.py
@contextmanager
def deciding_unbacked(decide: Callable[[Any, Any], tuple[bool, bool]]) -> Iterator[None]:
    """`decide(condition, ranges)` gives the answer, and whether the program must check it."""
    env = _C._get_dispatch_mode(_FAKE).shape_env
    if env is None or "evaluate_sym_node" in vars(env):  # A run within a run.
        yield
        return
    evaluate = env.evaluate_sym_node

    def evaluate_or_decide(
        node: Any, size_oblivious: bool = False, fallback_value: Any = None
    ) -> Any:
        if fallback_value is not None or node.pytype is not bool or node.has_hint():
            return evaluate(node, size_oblivious, fallback_value)
        if (known := evaluate(node, size_oblivious, True)) == evaluate(node, size_oblivious, False):
            return known
        holds, is_checked = decide(node.expr, env.var_to_range)
        if is_checked:
            env.guard_or_defer_runtime_assert(
                node.expr if holds else ~node.expr, "the export assumed this"
            )
        return holds

    env.evaluate_sym_node = evaluate_or_decide
    try:
        yield
    finally:
        del env.evaluate_sym_node


# DirectML registers its kernels under a dispatch key, which tells what it lacks.
# https://github.com/pytorch/pytorch/blob/main/torch/library.py
has_kernel: Callable[[str, str], bool] = _C._dispatch_has_kernel_for_dispatch_key


# `torch.jit.is_tracing` wraps it in two Python calls, and no public function pauses that trace.
# https://github.com/pytorch/pytorch/blob/main/torch/csrc/jit/python/python_tracer.cpp
is_jit_tracing: Callable[[], bool] = _C._is_tracing


@contextmanager
def without_jit_trace() -> Iterator[None]:
    state = _C._get_tracing_state()
    _C._set_tracing_state(None)
    try:
        yield
    finally:
        _C._set_tracing_state(state)
