"""The symbolic dimensions of `jax.export`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from onnx_aa.core.backend import Symbols
from onnx_aa_backends.jax._private import shape_assertion


def _is_natural(size: Any) -> bool:
    try:
        return bool(size >= 0)
    except jax.errors.InconclusiveDimensionOperation:
        return False


def _expect_natural(size: Any, problem: str) -> None:
    shape_assertion(jnp.asarray(size) >= 0, error_message=problem.replace("{", "("))


SYMBOLS = Symbols(
    simplify=lambda size: size,
    is_natural=_is_natural,
    maximum=jax.core.max_dim,
    minimum=jax.core.min_dim,
    expect_natural=_expect_natural,
    to_array=lambda size, dtype, device: jnp.asarray(size).astype(dtype),
)
