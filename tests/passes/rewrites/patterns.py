"""Each pattern as exporters write it, and what it must become."""

from dataclasses import dataclass
from math import inf, pi, sqrt

import numpy as np

from tests.passes.rewrites.graphs import normal


@dataclass(frozen=True)
class Pattern:
    nodes: str
    feeds: dict
    weights: dict
    becomes: list
    opset: int = 17


def _floats(**numbers):
    """Numbers in float64, from which a test rounds them to its own type."""
    return {name: np.float64(number) for name, number in numbers.items()}


ROWS = {"x": normal(2, 3, 4)}
IMAGE = {"x": normal(1, 2, 4, 4)}
HEADS = {name: normal(2, 2, 4, 4, seed=seed) for seed, name in enumerate("qkv")}
AFFINE = {"g": normal(4, seed=1), "b": normal(4, seed=2)}
LAYER = {"w": normal(4, 4), "b": normal(4)}
FILTERS = {"w": normal(2, 2, 3, 3), "b": normal(2)}
STATISTICS = {"s": normal(2, seed=1), "t": normal(2, seed=2), "m": normal(2, seed=3)}
ERF = _floats(root=sqrt(2), inverse=sqrt(0.5), one=1, half=0.5)
TANH = _floats(c=sqrt(2 / pi), k=0.044715, one=1, half=0.5, three=3)
NORM = _floats(two=2, eps=0.25, one=1, power=-0.5)
SCALE = _floats(s=0.5, zero=0, hidden=-inf)
SEEN = np.tril(np.ones((4, 4), bool))
MASK = np.where(SEEN, 0, -inf).astype(np.float32)

CONV = "c = Conv<pads=[1,1,1,1]>(x, w, b)"
VARIANCE = "p = Pow(d, two) n = ReduceMean<axes=[-1]>(p) e = Add(n, eps)"
WEIGH = "p = Softmax<axis=-1>(a) y = MatMul(p, v)"

PATTERNS = {
    "gelu": Pattern(
        "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)",
        ROWS, ERF, ["*Activation"],
    ),
    "gelu_halved_first": Pattern(
        "h = Mul(half, x) d = Mul(inverse, x) e = Erf(d) a = Add(one, e) y = Mul(a, h)",
        ROWS, ERF, ["*Activation"],
    ),
    "gelu_tanh": Pattern(
        "h = Mul(x, half) p = Pow(x, three) m = Mul(p, k) s = Add(x, m) i = Mul(s, c) "
        "t = Tanh(i) a = Add(t, one) y = Mul(h, a)",
        ROWS, TANH, ["*Activation"],
    ),
    "gelu_tanh_factored": Pattern(
        "l = Mul(x, c) m = Mul(k, x) n = Mul(m, x) s = Add(one, n) i = Mul(l, s) t = Tanh(i) "
        "a = Add(t, one) h = Mul(a, half) y = Mul(x, h)",
        ROWS, TANH, ["*Activation"],
    ),
    "silu": Pattern("s = Sigmoid(x) y = Mul(s, x)", ROWS, {}, ["*Activation"]),
    "cube": Pattern("y = Pow(x, three)", ROWS, TANH, ["*WholePower"]),
    "layer_norm": Pattern(
        f"m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) {VARIANCE} r = Sqrt(e) u = Div(d, r) "
        "s = Mul(u, g) y = Add(s, b)",
        ROWS, NORM | AFFINE, ["*LayerNorm"],
    ),
    "layer_norm_with_axes_as_input": Pattern(
        "m = ReduceMean(x, axes) d = Sub(x, m) c = Sub(x, m) p = Mul(c, d) "
        "n = ReduceMean(p, axes) e = Add(eps, n) r = Pow(e, power) y = Mul(r, d)",
        ROWS, NORM | {"axes": np.array([1, 2])}, ["*LayerNorm"], opset=18,
    ),
    "rms_norm": Pattern(
        f"d = Identity(x) {VARIANCE} r = Sqrt(e) i = Div(one, r) u = Mul(x, i) y = Mul(g, u)",
        ROWS, NORM | AFFINE, ["*RMSNorm"],
    ),
    "linear": Pattern(
        "m = MatMul(x, w) a = Add(b, m) r = Add(a, x) y = Relu(r)", ROWS, LAYER, ["*Linear"]
    ),
    "linear_and_gelu": Pattern(
        "l = MatMul(x, w) z = Add(l, b) d = Div(z, root) e = Erf(d) a = Add(e, one) "
        "m = Mul(z, a) y = Mul(m, half)",
        ROWS, LAYER | ERF, ["*Linear"],
    ),
    "gemm_reshape_silu": Pattern(
        "g = Gemm<transB=1>(x, w, b) r = Reshape(g, shape) s = Sigmoid(r) y = Mul(r, s)",
        {"x": normal(6, 4)}, LAYER | {"shape": np.array([2, 3, 4])}, ["*Linear", "Reshape"],
    ),
    "conv": Pattern(f"{CONV} a = Add(x, c) y = Relu(a)", IMAGE, FILTERS, ["*Conv"]),
    "padded_conv_and_relu6": Pattern(
        "a = Exp(x) p = Pad(a, edge) c = Conv<pads=[1,0,0,0], strides=[2,1]>(p, w, b) "
        "y = Clip(c, low, high)",
        IMAGE, FILTERS | _floats(low=0, high=6) | {"edge": np.array([0, 0, 0, 1, 0, 0, 2, 1])},
        ["Exp", "*Conv"], opset=18,
    ),
    "conv_and_batch_norm": Pattern(
        f"{CONV} y = BatchNormalization<epsilon=0.25>(c, s, t, m, v)",
        IMAGE, FILTERS | STATISTICS | {"v": np.float32([0.5, 2])}, ["Conv"],
    ),
    "conv_scaled_and_shifted": Pattern(
        "c = Conv<pads=[1,1,1,1]>(x, w) m = Mul(s, c) y = Add(m, t)",
        IMAGE, FILTERS | {"s": normal(2, 1, 1), "t": normal(1, 2, 1, 1)}, ["Conv"],
    ),
    "attention": Pattern(f"a = MatMul(q, k) {WEIGH}", HEADS, {}, ["*Attention"]),
    "attention_scaled_after": Pattern(
        f"m = MatMul(q, k) d = Div(m, s) a = Add(d, mask) {WEIGH}",
        HEADS | {"mask": MASK}, SCALE, ["*Attention"],
    ),
    "attention_with_bias_and_divisor": Pattern(
        f"m = MatMul(q, k) d = Div(m, n) e = Add(bias, d) a = Add(e, mask) {WEIGH}",
        HEADS | {"mask": MASK, "bias": normal(2, 4, 4), "n": np.array(2, np.float32)},
        {}, ["*Attention"],
    ),
    "attention_guarded": Pattern(
        "l = Mul(q, s) r = Mul(k, s) m = MatMul(l, r) a = Add(m, mask) p = Softmax<axis=3>(a) "
        "n = IsNaN(p) c = Where(n, zero, p) y = MatMul(c, v)",
        HEADS | {"mask": MASK}, SCALE, ["*Attention"],
    ),
    "attention_where_seen": Pattern(
        f"m = MatMul(q, k) a = Where(mask, m, hidden) {WEIGH}",
        HEADS | {"mask": SEEN}, SCALE, ["*Attention"],
    ),
    "attention_where_hidden": Pattern(
        f"m = MatMul(q, k) a = Where(mask, hidden, m) {WEIGH}",
        HEADS | {"mask": ~SEEN}, SCALE, ["*Attention"],
    ),
}  # fmt: skip


def typed(arrays, dtype=np.float32):
    return {n: np.asarray(x, dtype if x.dtype.kind == "f" else None) for n, x in arrays.items()}
