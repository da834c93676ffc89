"""Compares boxes in one compiled call."""

from __future__ import annotations

from functools import partial

import jax

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.tuned.networks import overlaps
from onnx_aa_backends._overrides import override


@override(overlaps)
def jax_overlaps(
    ctx: Context, table: Array, numbers: Array, threshold: float, *, first: int
) -> Array:
    compiled = ctx.once(overlaps, lambda: jax.jit(partial(overlaps, ctx), static_argnames="first"))
    return compiled(table, numbers, threshold, first=first)
