"""Every private name of JAX's that this backend uses, with the reason and its source upstream.

When a release of JAX breaks the backend, look here first.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax._src import checkify as _checkify
from jax._src import lib, pjit
from jax._src.export import shape_poly
from jax._src.interpreters import partial_eval, pxla

# A primitive's rule for `checkify` has no public name.
# https://github.com/jax-ml/jax/blob/main/jax/_src/checkify.py
checkify: Any = _checkify


def define_checkify(primitive: Any, rule: Callable[..., Any]) -> None:
    """The rule's first argument holds what checkify's own functions take first.

    That is a context from JAX 0.11 on, and nothing before.
    """
    count = int(hasattr(checkify, "CheckifyContext"))
    checkify.error_checks[primitive] = lambda *args, **params: rule(
        args[:count], *args[count:], **params
    )


# This is how JAX checks the constraints of a symbolic shape, and computes a size from its symbols.
# https://github.com/jax-ml/jax/blob/main/jax/_src/export/shape_poly.py
shape_assertion: Any = shape_poly.shape_assertion


def evaluate_size(size: Any, symbols: Mapping[str, Any]) -> Any:
    return size._evaluate(symbols)


# The caches that hold compiled programs. `jax.clear_caches` would also drop the user's.
# https://github.com/jax-ml/jax/blob/main/jax/_src/pjit.py
# https://github.com/jax-ml/jax/blob/main/jax/_src/interpreters/pxla.py
# https://github.com/jax-ml/jax/blob/main/jax/_src/interpreters/partial_eval.py
traces: Any = partial_eval.trace_to_jaxpr
signatures: Any = pjit._infer_params_cached
lowerings: Any = pjit._pjit_lower
jaxpr_functions: Any = pjit._get_jaxpr_as_fun
PROGRAM_CACHES: list[Any] = [lowerings, pxla._cached_lowering_to_hlo, pxla._cached_compilation]
"""Each has an entry for each program, under a weak key: a jaxpr, or a module of MLIR."""


def clear_calls(function: Callable[..., Any]) -> None:
    jax.jit(function)._clear_cache()  # type: ignore[attr-defined]


# jaxlib keeps the NumPy memory of a dropped array until its next call, or until this hook runs.
# https://github.com/jax-ml/jax/blob/main/jax/_src/lib/__init__.py
release_buffers: Any = getattr(lib, "_xla_gc_callback", None)
