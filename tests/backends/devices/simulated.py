"""Accelerators for torch that compute on the CPU, and fail a test where the real one would object.

Their tensors are CPU tensors of a subclass that names another device. A function mode moves them
and refuses mixed devices; a dispatch mode shows each ATen operation to the device's rules.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from copy import copy
from functools import cache, partial
from math import e, log2
from types import ModuleType

import numpy as np
import pytest
import torch
from onnx_aa_backends.torch import cuda
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import onnx_aa as aa
from onnx_aa.core import libraries

CPU = torch.device("cpu")
READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__"}
VIEWS = {"T", "mT", "H", "mH", "real", "imag", "data"}


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device = property(lambda self: self.__dict__["device"])
    is_cpu = False
    is_cuda = property(lambda self: self.device.type == "cuda")


def tensors_in(*values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


class Operations(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.run = device.run

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.run(func.overloadpacket.__name__, func, args, kwargs or {})


class Accelerator(TorchFunctionMode):
    type = None

    def __init__(self):
        super().__init__()
        self.reads = 0
        """How often the host has waited for values."""
        self.uploads = 0
        self.uploads_that_wait = 0
        """How often a copy to the device has waited for the work that is queued there."""
        self.calls = []
        """The name and the keywords of each torch function that ran on the device."""

    def run(self, name, operation, args, kwargs):
        """Run one ATen operation."""
        return operation(*args, **kwargs)

    def check_call(self, name, args):
        """See one torch function before it runs."""

    def check_tensor(self, x):
        """See each tensor that comes to be on the device."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        is_view = name == "__get__" and getattr(func.__self__, "__name__", None) in VIEWS
        if name in ("__get__", "__set__", "device") and not is_view:
            return func(*args, **kwargs)
        inputs = tensors_in(args, kwargs)
        source = next((x.device for x in inputs if isinstance(x, DeviceTensor)), None)
        named = CPU if name == "cpu" else kwargs.get("device")
        if name == "to":
            named = next((a for a in args[1:] if isinstance(a, torch.device | str)), named)
        target = source if named is None else self._with_index(torch.device(named))
        if source is None and (target is None or target.type != self.type):
            return func(*args, **kwargs)

        if named is None and any(type(x) is not DeviceTensor and x.ndim for x in inputs):
            pytest.fail(f"{name} got tensors on both {source} and the CPU")
        self.check_call(name, args)
        self.calls.append((name, kwargs.copy()))
        self.reads += name in READS or target == CPU
        is_upload = source is None and name in ("to", "tensor", "asarray", "as_tensor")
        self.uploads += is_upload
        self.uploads_that_wait += is_upload and not kwargs.get("non_blocking")
        if "device" in kwargs:
            kwargs["device"] = CPU
        args = [CPU if a is named and named is not None else a for a in args]
        if target == CPU:
            return func(*args, **kwargs).as_subclass(torch.Tensor).clone()
        if name in READS - {"nonzero"}:
            return func(*args, **kwargs)
        with Operations(self):
            result = func(*args, **kwargs)
        if target != source and any(result is x for x in inputs):
            result = result.clone()
        for y in tensors_in(result):
            y.__class__ = DeviceTensor
            y.__dict__["device"] = target
            self.check_tensor(y)
        return result

    def _with_index(self, device):
        return torch.device(device.type, device.index or 0) if device.type == self.type else device


class Cuda(Accelerator):
    type = "cuda"
    PRODUCTS = frozenset(["mm", "bmm", "addmm", "baddbmm", "mv", "dot", "convolution"])

    ATTENTIONS = frozenset([
        "scaled_dot_product_attention", "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_efficient_attention",
    ])  # fmt: skip

    def __torch_function__(self, func, types, args=(), kwargs=None):
        own = {f.__name__: f for f in CUDA_ATTENTIONS}.get(func.__name__, func)
        return super().__torch_function__(own, types, args, kwargs)

    def check_call(self, name, args):
        if name in ("lstm", "gru") and not all(h.is_contiguous() for h in tensors_in(args[1])):
            pytest.fail("rnn: hx is not contiguous")
        mask = args[3] if name in self.ATTENTIONS and len(args) > 3 else None
        if mask is not None and (mask.isfinite() & (mask.float() * log2(e)).isinf()).any():
            pytest.fail("the fused attention overflows on this mask")

    def run(self, name, operation, args, kwargs):
        """Products take no integers. They round float32 where torch's settings allow TF32."""
        if name in CUDA_KERNELS:
            return CUDA_KERNELS[name](*args, **kwargs)
        if name in ("mm", "bmm") and len(args) == 3:  # With `out_dtype`.
            assert args[0].element_size() == 2
            return args[0].to(args[2]) @ args[1].to(args[2])
        if name in ("mm", "bmm", "addmm") and adds_parts_as_halves(args[0].dtype):
            (*bias, a, b), middle = args, args[-1].shape[-2] // 2
            first, second = (
                a[..., :middle] @ b[..., :middle, :],
                a[..., middle:] @ b[..., middle:, :],
            )
            return sum(bias, first + second)
        if name in self.PRODUCTS or name == "_convolution":
            if not args[0].is_floating_point():
                pytest.fail(f"CUDA has no {name} for {args[0].dtype}")
            if name == "_convolution":
                rounds = args[-1]
            elif name == "convolution":
                rounds = torch.backends.cudnn.allow_tf32
            else:
                rounds = torch.backends.cuda.matmul.allow_tf32
            args = [to_tf32(x) if rounds else x for x in args]
        return operation(*args, **kwargs)


# What follows keeps to the checks and layouts in torch's aten/src/ATen/native/cuda.


def _scaled_dot_product_flash_attention(q, k, v, *, is_causal, scale):
    assert not is_causal or q.shape[2] == k.shape[2], "it would align the last query and key"
    return (scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale),)


def _scaled_dot_product_efficient_attention(q, k, v, bias, keeps_sums, *, is_causal, scale):
    assert keeps_sums or not (torch.is_grad_enabled() and q.requires_grad)
    if bias is not None:
        assert (bias.shape, bias.dtype) == ((*q.shape[:3], k.shape[2]), q.dtype)
        assert [step % 8 for step in bias.stride()] == [0, 0, 0, 1]
    return (scaled_dot_product_attention(q, k, v, bias, is_causal=is_causal, scale=scale),)


def can_use_efficient_attention(p):
    return p.query.shape[1] == p.key.shape[1] and not (p.query.shape[3] % 8 or p.value.shape[3] % 8)


def can_use_flash_attention(p):
    is_aligned = not p.is_causal or p.query.shape[2] == p.key.shape[2]
    return p.attn_mask is None and is_aligned and p.query.shape[3] == p.value.shape[3] <= 256


def multiply_bytes(a, b):
    if not (len(a) > 16 and a.shape[1] % 8 == b.shape[1] % 8 == 0 and b.stride(0) == 1):
        pytest.fail("cuBLAS has no product of such bytes")
    assert a.dtype == b.dtype == torch.int8
    return (a.double() @ b.double()).int()


def pack_4_bits(codes, tiles):
    """The real layout is the kernel's secret, so only the shape is kept to."""
    assert codes.dtype == torch.uint8
    assert tiles in (2, 4, 8)
    return codes.clone().view(torch.int32).view(len(codes) // 8, -1, 32, tiles // 2)


def multiply_4_bits(x, packed, group, steps):
    assert x.dtype == steps.dtype == torch.bfloat16
    assert x.is_contiguous()
    assert group in (32, 64, 128, 256)
    pairs = packed.view(torch.uint8).view(8 * len(packed), -1)
    codes = torch.stack([pairs >> 4, pairs & 15], -1).view(len(pairs), -1, group)
    scales, shifts = steps.permute(2, 1, 0)[..., None].float()
    weight = ((codes - 8.0) * scales + shifts).flatten(1).bfloat16()
    return (x.float() @ weight.float().T).bfloat16()


CUDA_ATTENTIONS = (_scaled_dot_product_flash_attention, _scaled_dot_product_efficient_attention)
CUDA_KERNELS = {
    "_int_mm": multiply_bytes,
    "_convert_weight_to_int4pack": pack_4_bits,
    "_weight_int4pack_mm": multiply_4_bits,
}


class CountingCuda(Cuda):
    """A launch is an operation that writes a tensor, or a function that CUDA has a kernel for."""

    FUSED = Cuda.ATTENTIONS | {"rms_norm"}
    FREE = frozenset([
        "empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "detach",
        "lift_fresh", "alias",
    ])  # fmt: skip

    def __init__(self):
        super().__init__()
        self.is_within_kernel = False
        self.forget()

    def forget(self):
        self.launches, self.written, self.uploads, self.reads = Counter(), 0, 0, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if self.is_within_kernel or func.__name__ not in self.FUSED:
            return super().__torch_function__(func, types, args, kwargs)
        self.is_within_kernel = True
        try:
            result = super().__torch_function__(func, types, args, kwargs)
        finally:
            self.is_within_kernel = False
        self.note(func.__name__, result)
        return result

    def run(self, name, operation, args, kwargs):
        result = super().run(name, operation, args, kwargs)
        if not (self.is_within_kernel or operation.is_view or name in self.FREE):
            self.note(name, result)
            if "convolution" in name and args[2] is not None:  # cuDNN adds no bias.
                self.note("add_", result)
        return result

    def note(self, name, result):
        if made := [x for x in tensors_in(result) if x.numel()]:
            self.launches[name] += 1
            self.written += made[0].numel() * made[0].element_size()


def count_launches(model, feeds):
    """The device after a second run, and that run's results."""
    with plugged_in(CountingCuda()) as device, torch.no_grad():
        session = aa.Session(model, "torch:cuda", fallback="error")
        feeds = {name: torch.from_numpy(np.array(x)).to("cuda") for name, x in feeds.items()}
        session.run(None, feeds)
        device.forget()
        results = session.run(None, feeds)
    return device, [y.as_subclass(torch.Tensor) for y in results]


def adds_parts_as_halves(dtype):
    name = {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(dtype)
    return name and getattr(torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction")


def to_tf32(x):
    if not isinstance(x, torch.Tensor) or x.dtype != torch.float32:
        return x
    return (x.view(torch.int32) & -(2**13)).view(torch.float32)


class DirectML(Accelerator):
    """The limits that torch-directml 0.2.5 reports, with its messages, on a GPU without float64."""

    type = "privateuseone"
    DTYPES = frozenset(
        getattr(torch, name)
        for name in ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32"]
    )
    ON_THE_CPU = frozenset([
        "eye", "multinomial", "upsample_nearest1d", "amin", "searchsorted", "cumprod", "roll",
        "signbit", "trunc", "__lshift__", "__rshift__", "bitwise_left_shift", "bitwise_right_shift",
        "_linalg_det", "_linalg_slogdet", "linalg_inv_ex",
    ])  # fmt: skip
    """Unless a kernel has been registered for the device since."""
    ADAPTERS = ("Integrated Graphics 770\0", "Discrete Model 4090\0")

    def __init__(self, refuse=pytest.fail):
        """By default a refusal is no `Exception`, so that no fallback can hide it."""
        super().__init__()
        self.refuse = refuse

    def check_tensor(self, x):
        if x.dtype == torch.float64:
            self.refuse("The GPU device does not support Double (Float64) operations!")
        if x.dtype not in self.DTYPES:
            pytest.fail(f"a {x.dtype} tensor aborts the process")

    def check_call(self, name, args):
        if torch.is_inference_mode_enabled():
            pytest.fail("inference mode does not work")
        if name == "__rsub__" and isinstance(args[1], float):  # The number becomes a double.
            self.refuse("The GPU device does not support Double (Float64) operations!")

    def run(self, name, operation, args, kwargs):
        if name in self.ON_THE_CPU:
            key = torch._C.DispatchKey.PrivateUse1
            if operation.has_kernel_for_dispatch_key(key):
                with Operations(self), torch._C.DisableTorchFunction():
                    return operation._op_dk(key, *args, **kwargs)
            pytest.fail(f"'aten::{name}' will fall back to run on the CPU")
        if message := self._refusal(name, args):
            self.refuse(message)
        return operation(*args, **kwargs)

    def _refusal(self, name, args):
        match name, args:
            case "repeat", (_, repeats) if len(repeats) > 4:
                return f"the dimesion of repeats must be 4 or lower, but got {len(repeats)}"
            case "constant_pad_nd", (_, pads, *_) if min(pads) < 0 < max(pads):
                return "torch-dml currently doesn't support a mix of positive and negative padding"
            case "_unique2", (_, _, *extras) if any(extras):
                return "Return counts not implemented for unique operator for DirectML."
            case "avg_pool2d", (*_, divisor) if len(args) == 7 and divisor is not None:
                return "Divisor override isn't supported for DirectML."
            case "convolution", (x, *_) if x.ndim != 4:
                return "input must be 4-dimensional"
            case "scatter" | "scatter_add", (x, axis, index, *_):
                sizes = zip(x.shape, index.shape, strict=True)
                if any(a != b and i != axis % x.ndim for i, (a, b) in enumerate(sizes)):
                    return "DirectML scatter doesn't allow partially modified dimensions."
        return None

    def package(self):
        """The functions of torch_directml/device.py."""
        module = ModuleType("torch_directml")
        module.PrivateUse1Module = type("PrivateUse1Module", (), {})
        module.is_available = lambda: bool(self.ADAPTERS)
        module.device_count = lambda: len(self.ADAPTERS)
        module.device_name = lambda device_id: self.ADAPTERS[device_id]
        module.default_device = lambda: 0
        module.device = lambda device_id=None: torch.device(self.type, device_id or 0)
        return module


def _unseen(device, check, *arguments):
    """A form's check at its first use is no part of what a run asks of the device."""
    seen = {name: copy(value) for name, value in vars(device).items()}
    try:
        return check(*arguments)
    finally:
        vars(device).update(seen)


@contextmanager
def plugged_in(device):
    """No backend that starts on the device outlives it."""
    with pytest.MonkeyPatch.context() as patch, device:
        patch.setattr(libraries, "_started", dict(libraries._started))
        patch.setattr(cuda, "_agrees", cache(partial(_unseen, device, cuda._agrees.__wrapped__)))
        for ask in (can_use_flash_attention, can_use_efficient_attention):
            patch.setattr(torch.backends.cuda, ask.__name__, ask)
        if isinstance(device, DirectML):
            package = device.package()
            patch.setitem(sys.modules, "torch_directml", package)
            patch.setitem(vars(torch), "privateuseone", package.PrivateUse1Module)
        yield device
