"""onnxruntime's fusions of the gates around a recurrent or expert layer."""

from __future__ import annotations

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._kernel import MICROSOFT, kernel
from onnx_aa.kernels._shape_checks import check_rank, check_shape
from onnx_aa.kernels.nn.activations import softplus
from onnx_aa.kernels.quantized.matmul_nbits import NARROW_FLOATS


@kernel(
    "GatedAdd",
    domain=MICROSOFT,
    signature="X: T, Y: T, gate: T -> output: T",
    constraints={"T": NARROW_FLOATS},
)
def gated_add(ctx: Context, x: Array, y: Array, gate: Array) -> Array:
    check_rank("X", x, 1)
    check_shape("Y", y, x.shape)
    check_shape("gate", gate, (*x.shape[:-1], 1))
    return x + y * gate


@kernel(
    "GatedRMSNorm",
    domain=MICROSOFT,
    signature="X: T, scale: T, gate: T -> Y: T",
    constraints={"T": NARROW_FLOATS},
)
def gated_rms_norm(
    ctx: Context,
    x: Array,
    scale: Array,
    gate: Array,
    activation: str = "silu",
    epsilon: float = 1e-5,
) -> Array:
    check_choice("activation", activation, ("silu", "swish", "sigmoid"))
    check_rank("X", x, 1)
    check_shape("scale", scale, ("size",))
    check_shape("gate", gate, x.shape)
    width, size = x.shape[-1], scale.shape[0]
    if not size or width % size:
        raise InvalidArgumentError(
            f'"scale" has {size} elements, and the last axis of "X" has {width}. Give a divisor.'
        )
    heads = ctx.xp.reshape(x, (*x.shape[:-1], width // size, size))
    y = ctx.xp.reshape(ctx.primitives.rms_norm(heads, scale, axis=-1, epsilon=epsilon), x.shape)
    y = y * ctx.primitives.sigmoid(gate)
    return y if activation == "sigmoid" else y * gate


@kernel(
    "LinearAttentionGate",
    domain=MICROSOFT,
    signature="a: T, dt_bias: float, decay_scale: float, b?: T -> decay: T, beta?: T",
    constraints={"T": NARROW_FLOATS},
)
def linear_attention_gate(
    ctx: Context, a: Array, dt_bias: Array, decay_scale: Array, b: Array | None
) -> Array | tuple[Array, Array]:
    check_rank("a", a, 1)
    check_shape("dt_bias", dt_bias, a.shape[-1:])
    check_shape("decay_scale", decay_scale, a.shape[-1:])
    check_shape("b", b, a.shape)
    decay = decay_scale * softplus(ctx, a + dt_bias)
    return decay if b is None else (decay, ctx.primitives.sigmoid(b))
