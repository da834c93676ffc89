"""JAX, in the caller's x64 mode."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from onnx_ir import DataType

from onnx_aa.core.backend import Backend
from onnx_aa.core.value_types import NUMPY_DTYPES, WIDER, HostArray
from onnx_aa_backends._overrides import overrides_in
from onnx_aa_backends.jax._programs import with_bounded_programs
from onnx_aa_backends.jax.compiler import COMPILER
from onnx_aa_backends.jax.gradients import differentiate_as, guard_gradient, straight_through
from onnx_aa_backends.jax.matmul import full_precision
from onnx_aa_backends.jax.namespace import xp
from onnx_aa_backends.jax.tracing import is_tracer, poisoning, refuse_later
from onnx_aa_backends.jax.widening import ADVICE, NARROWED, WIDENING

_SMALL = WIDER.keys() - {DataType.UINT16, DataType.UINT32}
# float6 arrays cannot be made, and concatenating 2-bit ones aborts the process.
_HELD = {type_ for type_ in _SMALL if type_.bitwidth in (4, 8)}


def start(device: Any) -> Backend:
    """`device` is a JAX device, a name such as "gpu" or "cpu:1", or None to let JAX choose."""
    if isinstance(device, str):
        platform, _, index = device.partition(":")
        device = jax.devices(platform)[int(index or 0)]
    narrowed = {} if jax.config.jax_enable_x64 else NARROWED  # type: ignore[attr-defined]
    lacking = {DataType.STRING, *_SMALL, *narrowed}

    on_cpu = (device or jax.devices()[0]).platform == "cpu"

    def put(array: HostArray) -> Any:
        with jax.enable_x64(True):  # What is to be narrowed has been, with a check.
            return jax.device_put(array, device)

    return Backend(
        name="jax",
        xp=xp,
        device=device,
        dtypes={t: dtype for t, dtype in NUMPY_DTYPES.items() if t not in lacking},
        holds={t: NUMPY_DTYPES[t] for t in {*_HELD, *narrowed}},
        narrowed=narrowed,
        device_name=lambda: str((device or jax.devices()[0]).device_kind),
        narrowing_advice=ADVICE,
        widening=WIDENING,
        # On a CPU, JAX may take over the array's memory, so it gets a copy.
        upload=lambda array: put(np.array(array)),
        upload_constant=put,
        download=lambda x: np.asarray(_computed(x)),
        overrides=overrides_in(__name__),
        on_cpu=on_cpu,
        around_run=lambda plan, run: with_bounded_programs(plan, poisoning(run)),
        is_traced=is_tracer,
        guard_gradient=guard_gradient,
        detach=jax.lax.stop_gradient,
        differentiate_as=differentiate_as,
        straight_through=straight_through,
        may_differentiate=is_tracer,
        untraced=jax.ensure_compile_time_eval,
        release=lambda x, borrowed: _computed(x) if on_cpu else x,  # JAX's arrays never change.
        refuse_later=refuse_later,
        is_unsupported=_is_unsupported,
        full_precision=full_precision,
        wait=jax.block_until_ready,
        gradient=lambda function, xs: jax.grad(lambda xs: function(*xs))(tuple(xs)),
        key_data=_key_data,
        source_forms=lambda: import_module(f"{__name__}._source").FORMS,
        compiler=COMPILER,
    )


def _computed(x: Any) -> Any:
    """Raise what went wrong in making an array. NumPy aborts on one that found no memory."""
    return x if is_tracer(x) else x.block_until_ready()


def _key_data(seed: jax.Array) -> jax.Array:
    is_key = jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(seed) if is_key else seed


def _is_unsupported(error: Exception) -> bool:
    is_from_xla = isinstance(error, jax.errors.JaxRuntimeError)
    return isinstance(error, NotImplementedError) or (is_from_xla and "UNIMPLEMENTED" in str(error))
