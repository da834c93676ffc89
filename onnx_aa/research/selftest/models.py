"""Models of real sizes with seeded weights, in the nodes that exporters and quantisers write."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnx_aa.core.value_types import HostArray

Built: TypeAlias = tuple[onnx.ModelProto, dict[str, HostArray]]
_MICROSOFT = "com.microsoft"
_BLOCK = 32


class _Graph:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[TensorProto] = []
        self._feeds: dict[str, HostArray] = {}

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        return self.many(1, op, *inputs, **attributes)[0]

    def many(self, count: int, op: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Add a node. An input that is no name becomes a weight."""
        names = [x if isinstance(x, str) else self._weight(x) for x in inputs]
        made = [f"{op}_{len(self._nodes)}_{index}" for index in range(count)]
        self._nodes.append(helper.make_node(op, names, made, **attributes))
        return made

    def normal(self, *shape: int, terms: int = 1) -> HostArray:
        return self.rng.standard_normal(shape, np.float32) * np.float32(terms**-0.5)

    def feed(self, x: HostArray) -> str:
        self._feeds[name := f"input_{len(self._feeds)}"] = x
        return name

    def built(self, *results: str) -> Built:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self._feeds.items()
        ]
        outputs = [helper.make_tensor_value_info(y, TensorProto.FLOAT, None) for y in results]
        graph = helper.make_graph(self._nodes, "selftest", inputs, outputs, self._weights)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10), self._feeds

    def _weight(self, value: Any) -> str:
        x = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self._weights.append(numpy_helper.from_array(x, f"weight_{len(self._weights)}"))
        return str(self._weights[-1].name)


def _as_bytes(w: HostArray) -> tuple[HostArray, float]:
    """Within ±63, past which onnxruntime saturates on x86 without VNNI."""
    scale = float(np.abs(w).max() / 63)
    return np.rint(w / scale).astype(np.int8), scale


def transformer(is_quantized: bool) -> Built:
    """An encoder of MiniLM's sizes, on 128 tokens. Its quantisation is dynamic."""
    g, width, heads, tokens = _Graph(), 384, 12, 128

    def linear(x: str, terms: int, count: int) -> str:
        w = g.normal(terms, count, terms=terms)
        if is_quantized:
            (q, x_scale, zero), (w, scale) = g.many(3, "DynamicQuantizeLinear", x), _as_bytes(w)
            sums = g("Cast", g("MatMulInteger", q, w, zero), to=TensorProto.FLOAT)
            return g("Add", g("Mul", sums, g("Mul", x_scale, scale)), g.normal(count, terms=100))
        return g("Add", g("MatMul", x, w), g.normal(count, terms=100))

    def norm(x: str) -> str:
        return g(
            "LayerNormalization", x, 1 + g.normal(width, terms=100), g.normal(width, terms=100)
        )

    def split(x: str, *order: int) -> str:
        return g("Transpose", g("Reshape", linear(x, width, width), [0, 0, heads, -1]), perm=order)

    x = norm(g("Gather", g.normal(30522, width), g.feed(g.rng.integers(30522, size=(1, tokens)))))
    mask = g.feed(np.float32(np.arange(tokens) >= 120).reshape(1, 1, 1, -1) * -1e4)
    for _ in range(6):
        scores = g("MatMul", split(x, 0, 2, 1, 3), split(x, 0, 2, 3, 1))
        weights = g("Softmax", g("Add", g("Div", scores, (width / heads) ** 0.5), mask))
        mixed = g("Transpose", g("MatMul", weights, split(x, 0, 2, 1, 3)), perm=[0, 2, 1, 3])
        x = norm(g("Add", linear(g("Reshape", mixed, [0, 0, -1]), width, width), x))
        x = norm(g("Add", linear(g("Gelu", linear(x, width, 4 * width)), 4 * width, width), x))
    return g.built(x)


def convolutional(is_quantized: bool) -> Built:
    """A residual network of ResNet-18's sizes, on one image. Its quantisation is static."""
    g = _Graph()

    def rounded(x: str) -> str:
        step = [0.0625, np.uint8(128)]
        return g("DequantizeLinear", g("QuantizeLinear", x, *step), *step) if is_quantized else x

    def conv(x: str, channels: int, count: int, size: int, stride: int) -> str:
        w: Any = g.normal(count, channels, size, size, terms=channels * size * size)
        w = g("DequantizeLinear", *_as_bytes(w)) if is_quantized else w
        bias = g.normal(count, terms=100)
        return g("Conv", x, w, bias, strides=[stride] * 2, pads=[size // 2] * 4)

    x, channels = rounded(g.feed(g.normal(1, 3, 224, 224))), 64
    x = rounded(g("Relu", conv(x, 3, channels, 7, 2)))
    x = rounded(g("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
    for count in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = count // channels
        inner = rounded(g("Relu", conv(x, channels, count, 3, stride)))
        around = rounded(conv(x, channels, count, 1, stride)) if stride > 1 else x
        x = rounded(g("Relu", g("Add", rounded(conv(inner, count, count, 3, 1)), around)))
        channels = count
    features = g("Flatten", g("GlobalAveragePool", x))
    return g.built(g("Gemm", features, g.normal(1000, channels, terms=channels), transB=1))


def decoder(is_quantized: bool) -> Built:
    """One token after 127 others, in 12 layers of SmolLM2's sizes. Its weights have 4 bits."""
    g, width, inner, past = _Graph(), 576, 1536, 127

    def linear(x: str, terms: int, count: int) -> str:
        if not is_quantized:
            return g("MatMul", x, g.normal(terms, count, terms=terms))
        packed = g.rng.integers(256, size=(count, terms // _BLOCK, _BLOCK // 2), dtype=np.uint8)
        scales = g.normal(count * terms // _BLOCK, terms=21 * terms)
        sizes = {"K": terms, "N": count, "bits": 4, "block_size": _BLOCK, "accuracy_level": 4}
        return g("MatMulNBits", x, packed, scales, domain=_MICROSOFT, **sizes)

    def norm(x: str) -> str:
        return g("SimplifiedLayerNormalization", x, 1 + g.normal(width, terms=100), axis=-1)

    angles = np.outer(np.arange(2048), 1e5 ** -np.linspace(0, 1, 32)).astype(np.float32)
    lengths = g.feed(np.array([past], np.int32)), g.feed(np.asarray(past + 1, np.int32))
    x, caches = g.feed(g.normal(1, 1, width)), list[str]()
    for _ in range(12):
        packed = linear(norm(x), width, width + 2 * 192)
        cache = [g.feed(g.normal(1, 3, past, 64)) for _ in range(2)]
        inputs = [packed, "", "", *cache, *lengths, np.cos(angles), np.sin(angles)]
        heads = {"num_heads": 9, "kv_num_heads": 3, "do_rotary": 1}
        mixed, *present = g.many(3, "GroupQueryAttention", *inputs, domain=_MICROSOFT, **heads)
        y = norm(x := g("Add", x, linear(mixed, width, width)))
        gate = linear(y, width, inner)
        gated = g("Mul", g("Mul", gate, g("Sigmoid", gate)), linear(y, width, inner))
        x, caches = g("Add", x, linear(gated, inner, width)), caches + present
    return g.built(linear(norm(x), width, 49152), *caches)


MODELS: dict[str, tuple[Callable[[], Built], float]] = {
    "transformer": (partial(transformer, False), 1e-4),
    "convolutional": (partial(convolutional, False), 1e-4),
    "decoder": (partial(decoder, False), 1e-4),
    "transformer_int8": (partial(transformer, True), 0.1),
    "convolutional_int8": (partial(convolutional, True), 0.05),
    "decoder_int4": (partial(decoder, True), 0.05),
}
"""With the relative error allowed. Quantising an activation turns one ULP into a whole step, and
at `accuracy_level` 4, which the genai builder sets, a product may round its input to 8 bits."""
