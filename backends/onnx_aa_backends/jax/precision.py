"""By default, JAX rounds float32 operands to TF32 on a GPU and to bfloat16 on a TPU."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax


def precision() -> jax.lax.Precision | None:
    """The highest, unless the user has set a default. `jit` traces anew when that changes."""
    is_chosen = jax.config.jax_default_matmul_precision is not None  # type: ignore[attr-defined]
    return None if is_chosen else jax.lax.Precision.HIGHEST


def full_precision() -> AbstractContextManager[Any]:
    """The same as a scope, which holds for this thread alone."""
    return nullcontext() if precision() is None else jax.default_matmul_precision("highest")
