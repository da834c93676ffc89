"""Small models that several of these tests share."""

from importlib.resources import files
from pathlib import Path

import numpy as np

from tests.support import parse

DIGITS = Path(str(files("onnx_aa") / "data" / "digits.onnx"))
IMAGES = np.load(DIGITS.with_suffix(".npz"))["images"][:4]
X = np.float32([[1, 2], [3, -4]])
W = np.float32([[1, 2], [3, 4]])
B = np.float32([5, 6])

LINEAR = parse("""g (float[N,2] x) => (float[N,2] y) <float[2,2] w = {1, 2, 3, 4}> {
    b = Constant<value_floats = [5.0, 6.0]>()
    h = MatMul(x, w)
    y = Add(h, b)
}""")

NOISY = parse("""g (float[N] x) => (float[N] y, float[N] z) {
    noise = RandomNormalLike(x)
    y = Add(x, noise)
    z = RandomUniformLike<low = 2.0, high = 3.0>(x)
}""")

# A weight in every place that can hold one.
SCATTERED = parse("""<ir_version: 10, opset_import: ["" : 13, "local" : 1]>
g (float[2] x, bool c) => (float[2] y) <float[2] w = {1, 2}, int64 two = {2}> {
    a = Mul(x, w)
    b = If(c) <
        then_branch = t () => (float[2] r) <float[2] k = {3, 4}> { r = Mul(a, k) },
        else_branch = e () => (float[2] k) { k = Constant<value = float[2] {5, 6}>() }>
    d = Loop(two, , b) <body = l (int64 i, bool go, float[2] s) => (bool more, float[2] next) {
        more = Identity(go)
        step = Constant<value_floats = [7.0, 8.0]>()
        next = Add(s, step)
    }>
    e = local.Layer<shift = float[2] {9, 10}>(d)
    y = local.Layer(e)
}
<domain: "local", opset_import: ["" : 13]>
Layer <shift: tensor = float[2] {11, 12}> (x) => (y) {
    gain = Constant<value = float[2] {2, 3}>()
    offset = Constant<value: tensor = @shift>()
    scaled = Mul(x, gain)
    y = Add(scaled, offset)
}""")
SCATTERED_WEIGHTS = {
    "w": [1, 2],
    "b/then_branch/k": [3, 4],
    "b/else_branch/k": [5, 6],
    "step": [7, 8],
    "e/shift": [9, 10],
    "shift": [11, 12],
    "gain": [2, 3],
}
