"""The Gradient operator, for libraries that differentiate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import FLOATS, UNKNOWN, Array, Type, type_name
from onnx_aa.kernels._kernel import Body, kernel


def _types(attributes: Mapping[str, Any], input_types: Sequence[Type]) -> Sequence[Type]:
    xs = input_types[: len(attributes["xs"])]
    for type_ in [*xs, *(attributes["body"].infer(input_types) or ())]:
        if type_ not in FLOATS and type_ != UNKNOWN:
            raise InvalidArgumentError(
                f'"xs" and "y" must name floats, but one is a {type_name(type_)}. Name an input '
                'that has no gradient in "zs".'
            )
    return xs


# The loader gives the node a `body`: the part of its graph from "xs" and "zs" to "y".
@kernel(
    "Gradient",
    domain="ai.onnx.preview.training",
    signature="Inputs...: any -> Outputs...: any",
    output_types=_types,
    halves=True,
)
def gradient(
    ctx: Context,
    inputs: Sequence[Array],
    body: Body,
    xs: tuple[str, ...],
    y: str,
    zs: tuple[str, ...] = (),
) -> tuple[Array, ...]:
    """The gradient of sum(y) by each of `xs`, at the inputs.

    The inputs are values for `xs`, and then for `zs`, the other tensors that y depends on.
    """

    def total(*variables: Array) -> Array:
        (result,) = body(*variables, *inputs[len(xs) :])
        return ctx.xp.sum(ctx.to_device(result))

    return tuple(ctx.gradient(total, inputs[: len(xs)]))
