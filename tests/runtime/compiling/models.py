"""Small models that several test files share."""

import numpy as np

CHAIN = """chain (float[N] x) => (float[N] y) {
    a = Neg(x)
    b = Mul(a, x)
    c = Exp(b)
    y = Add(c, x)
}"""

LAYER = """layer (float[2, 3] x) => (float[2, 4] y) <
    float[3, 4] w = {1, 2, 3, 4, -5, 6, -7, 8, 9, -1, 2, -3},
    float[4] b = {1, 0, -1, 2},
    float two = {2}
> {
    a = Gemm(x, w, b)
    c = Pow(a, two)
    y = Div(c, two)
}"""


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
