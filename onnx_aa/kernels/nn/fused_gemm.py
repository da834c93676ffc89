"""onnxruntime's fusion of Gemm with the activation that follows it."""

from __future__ import annotations

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._kernel import MICROSOFT, kernel
from onnx_aa.kernels.legacy import early
from onnx_aa.kernels.math.matmul import gemm_7
from onnx_aa.kernels.nn import activations
from onnx_aa.kernels.nn._named_activations import Table

_ACTIVATIONS: Table = {
    "Elu": (activations.elu, {"alpha": 1.0}),
    "HardSigmoid": (activations.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "LeakyRelu": (activations.leaky_relu, {"alpha": 0.01}),
    "ParametricSoftplus": (early.parametric_softplus, {"alpha": 1.0, "beta": 1.0}),
    "Relu": (activations.relu, {}),
    "ScaledTanh": (early.scaled_tanh, {"alpha": 1.0, "beta": 1.0}),
    "Selu": (activations.selu, {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323}),
    "Sigmoid": (activations.sigmoid, {}),
    "Softplus": (activations.softplus, {}),
    "Softsign": (activations.softsign, {}),
    "Tanh": (lambda ctx, x: ctx.xp.tanh(x), {}),
    "ThresholdedRelu": (activations.thresholded_relu, {"alpha": 1.0}),
}


@kernel(
    "FusedGemm", domain=MICROSOFT, signature="A: T, B: T, C?: T -> Y: T", constraints={"T": FLOATS}
)
def fused_gemm(
    ctx: Context,
    a: Array,
    b: Array,
    c: Array | None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transa: bool = False,
    transb: bool = False,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Array:
    y = gemm_7(ctx, a, b, c, alpha, beta, transa, transb)
    if not activation:
        return y
    check_choice("activation", activation, _ACTIVATIONS)
    function, defaults = _ACTIVATIONS[activation]
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    values = {
        name: usual if given[name] is None else given[name] for name, usual in defaults.items()
    }
    return function(ctx, y, **values)
