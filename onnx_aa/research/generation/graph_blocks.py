"""What random graphs are made of: single operators, and the patterns that optimisers look for.

`g.near` marks where a near miss departs from its pattern.
"""

from __future__ import annotations

from collections.abc import Callable
from math import pi, prod
from typing import Any, TypeVar

import numpy as np
from onnx import TensorProto

from onnx_aa.research.generation.graph_builder import ROWS, Builder, Tensor

Block = TypeVar("Block", bound=Callable[[Builder, Tensor], object])
BLOCKS: list[tuple[Callable[[Builder, Tensor], object], tuple[int, ...]]] = []

_UNARY = """Abs Neg Relu Relu Sigmoid Tanh Erf Sin Cos Atan Asinh Softplus Softsign HardSwish Mish
    Gelu Selu Identity Dropout Floor Ceil Round Sign"""
_WITH_ALPHA = "LeakyRelu Elu Celu HardSigmoid ThresholdedRelu"
_REDUCTIONS = "Sum Mean Mean Max Min L1 L2 SumSquare LogSumExp"


def block(*ranks: int, share: int = 1) -> Callable[[Block], Block]:
    """Register a block that starts from a float of one of these ranks, or of any."""

    def register(function: Block) -> Block:
        BLOCKS.extend([(function, ranks)] * share)
        return function

    return register


@block(share=3)
def activation(g: Builder, x: Tensor) -> Tensor:
    if g.chance(0.2):
        return g("Clip", x, g.pick(0.0, 0.0, -1.0, None), g.pick(6.0, 1.0, 0.5, None))
    if g.chance(0.25):
        return g(g.some(_WITH_ALPHA), x, alpha=g.pick(0.25, 1.0, 1.5))
    return g(g.some(_UNARY), x)


@block(share=2)
def bounds(g: Builder, x: Tensor) -> None:
    for _ in range(2):
        op, low, high = g.some("Relu Clip Clip Min Max"), g.pick(-1.0, 0.0, 0.5), g.pick(0.5, 2.0)
        low, high = g.near((low, high), (-2.0, -0.5), (1.0, 3.0))
        x = g(op, x, *{"Relu": [], "Clip": [low, high], "Min": [high], "Max": [low]}[op])


@block()
def twins(g: Builder, x: Tensor) -> None:
    op, alpha = g.some(_WITH_ALPHA), 0.5
    g(g.some("Sub Max"), g(op, x, alpha=alpha), g(op, x, alpha=g.near(alpha, 0.51, 1.0)))


@block()
def bounded_function(g: Builder, x: Tensor) -> None:
    if g.chance():
        g(g.some("Exp Tan Asin Acos Atanh Sinh Cosh"), g("Clip", x, -0.75, 0.75))
    else:
        g(g.some("Log Sqrt Reciprocal Acosh"), g("Add", g("Abs", x), 1.5))


@block(share=3)
def arithmetic(g: Builder, x: Tensor) -> Tensor:
    operands = [x, g.like(x)]
    if g.chance(0.2):
        return g(g.some("Sum Mean Max Min"), *operands, g.like(x))
    return g(g.some("Add Add Sub Mul Mul Max Min PRelu"), *operands[:: g.pick(1, -1)])


@block(share=2)
def with_numbers(g: Builder, x: Tensor) -> None:
    for _ in range(g.pick(1, 2)):
        number = g.pick(0.0, 1.0, 1.0, -1.0, 2.0, 3.0, 0.5, 1.001, 1 + 2**-17, 1e-3, 1e-9)
        op = g.some("Add Sub Mul Max Min Div Pow" if number > 0.1 else "Add Sub Mul Max")
        x = g(op, x, g.near(np.full((), number), np.full([1] * g.pick(1, x.rank + 1), number)))


@block()
def selection(g: Builder, x: Tensor) -> None:
    if g.chance(0.8):
        chosen = g(g.some("Greater Less GreaterOrEqual LessOrEqual"), x, g.like(x))
    else:  # No noise would show that two floats are all but equal, but a step before it does.
        chosen = g("Equal", g("Round", x), 1.0)
    if g.chance(0.4):
        chosen = g(g.some("And Or Xor"), chosen, g("Less", g.like(x), 0.5))
    chosen = g("Not", chosen) if g.chance(0.3) else chosen
    if g.chance(0.7):
        g("Where", chosen, x, g.like(x))
    else:
        g("Mul", x, g("Cast", chosen, to=TensorProto.FLOAT))


@block()
def casts(g: Builder, x: Tensor) -> None:
    to = g.pick(TensorProto.FLOAT, TensorProto.INT32, TensorProto.BOOL)
    y = g("Cast", g("Relu", x) if to == TensorProto.BOOL else x, to=to)
    if y.contents[0].dtype == np.int32 and g.chance():
        y = g(g.some("Div Mod Mul BitwiseAnd BitwiseXor"), y, np.int32(g.pick(2, 3, -2)))
    g("CastLike", y, x) if g.chance(0.3) else g("Cast", y, to=TensorProto.FLOAT)


@block(1, 2, 3, 4, share=2)
def reduction(g: Builder, x: Tensor) -> None:
    axes = g.pick([g.axis(x)], [-1], list(range(1, x.rank)) or [0])
    y = g(f"Reduce{g.some(_REDUCTIONS)}", x, axes=axes, keepdims=(keeps := g.pick(0, 1)))
    if keeps and g.chance():
        g(g.some("Sub Mul"), x, y)


@block(1, 2, 3, 4, share=4)
def along_an_axis(g: Builder, x: Tensor) -> None:
    axis, flag = g.axis(x), g.pick(0, 1)
    match g.some("Softmax Softmax LogSoftmax Hardmax CumSum ArgMax TopK Split Gather Scatter"):
        case "CumSum":
            g("CumSum", x, axis, exclusive=flag, reverse=g.pick(0, 1))
        case "ArgMax":
            at = g(g.some("ArgMax ArgMin"), x, axis=axis, select_last_index=flag)
            g("GatherElements", g.like(x), at, axis=axis)
        case "TopK":
            g.many(2, "TopK", x, [g.pick(1, 2) if x.shape[axis] else 1], axis=axis, largest=flag)
        case "Split":
            parts = g.many(2, "Split", x, axis=axis, split=[1, x.size(axis) - 1])
            g("Concat", *g.near(parts, parts[::-1]), axis=axis)
        case "Gather":
            g("Gather", x, g.pick(0, -1, [0], [1, 0, -1], [[0, 1], [1, 1]]), axis=axis)
        case "Scatter":
            g("ScatterND", x, [[0]], g("Neg", g("GatherND", x, [[-1]])))
        case op:
            y = g(op, x, axis=axis)
            g("Log", y) if op == "Softmax" and g.chance(0.2) else None


@block(2, 3, 4, share=2)
def transposes(g: Builder, x: Tensor) -> None:
    order = g.rng.permutation(x.rank)
    y = g("Transpose", x, perm=order.tolist())
    if g.chance(0.6):
        y = activation(g, y) if g.chance() else y
        g("Transpose", y, perm=g.near(np.argsort(order), order).tolist())


@block(share=3)
def reshapes(g: Builder, x: Tensor) -> None:
    for _ in range(g.pick(1, 2)):
        match g.some("merge split flat Flatten Unsqueeze Squeeze computed Expand Tile"):
            case "merge":
                x = g("Reshape", x, [*[0] * (x.rank - 2), -1])
            case "split":
                x = g("Reshape", x, [*[0] * (x.rank - 1), 2, x.size(-1) // 2])
            case "flat":
                x = g("Reshape", x, g.pick([-1], [1, -1], [0, -1], [-1, 0]))
            case "Flatten":
                x = g("Flatten", x, axis=g.axis(x))
            case "Unsqueeze":
                x = g("Unsqueeze", x, axes=[g.pick(*range(-1, x.rank))])
            case "Squeeze":
                x = g("Squeeze", x, axes=[g.pick(*(i for i, n in enumerate(x.shape) if n == 1))])
            case "computed":
                size = g("Unsqueeze", g("Gather", g("Shape", x), g.axis(x)), axes=[0])
                x = g("Reshape", x, g("Concat", *[size, [-1]][:: g.pick(1, -1)], axis=0))
            case "Expand":
                x = g("Expand", x, g.pick([1], [2, *[1] * x.rank], [1] * (x.rank + 1)))
            case _:
                x = g("Tile", x, np.array([g.pick(1, 1, 2) for _ in x.shape], np.int64))


@block(1, 2, 3, 4, share=2)
def slices(g: Builder, x: Tensor) -> None:
    axis, end = g.axis(x), np.iinfo(np.int64).max
    for _ in range(g.pick(1, 2)):
        spans = [(0, end, 1), (1, end, 1), (0, -1, 1), (0, end, 2), (-1, -end, -1), (0, 2, 1)]
        start, stop, step = g.pick(*spans)
        x = g("Slice", x, [start], [stop], [axis], [step])
    if g.chance(0.4):
        g("Concat", x, *[activation(g, x)] * g.pick(0, 1, 2), axis=g.axis(x))


@block(1, 2, 3)
def from_sizes(g: Builder, x: Tensor) -> None:
    shape = g("Shape", x)
    match g.some("Range ConstantOfShape Size Trilu"):
        case "Range":
            steps = g("Range", 0, g("Gather", shape, -1), 1)
            g("Add", x, g("Cast", steps, to=TensorProto.FLOAT))
        case "ConstantOfShape":
            g(g.some("Add Max Mul"), g("ConstantOfShape", shape), g.like(x))
        case "Size":
            g("Div", x, g("Cast", g("Size", x), to=TensorProto.FLOAT))
        case _:
            g("Expand", g("Trilu", x, g.pick(None, 1, -1), upper=g.pick(0, 1)), shape)


def _finish_layer(g: Builder, y: Tensor) -> None:
    y = g("Add", y, g.like(y)) if g.chance(0.3) else y
    if g.chance(0.6):
        g.pick(activation, gelu, gate)(g, y)


@block(1, 2, 3, share=3)
def linear(g: Builder, x: Tensor) -> None:
    terms, width = x.size(-1), g.width()
    if x.rank == 2 and g.chance():
        flips = g.pick(0, 1)
        w = g.weight(*(terms, width)[:: -1 if flips else 1], terms=terms)
        bias, scales = g.pick(None, g.weight(width)), [g.near(1.0, 0.5), g.near(1.0, 2.0)]
        y = g("Gemm", x, w, bias, transB=flips, alpha=scales[0], beta=scales[1])
        y = _batch_norm(g, y) if g.chance(0.4) else y
    elif g.chance(0.15):
        y = g("Einsum", x, g.weight(width, terms, terms=terms), equation="...i,ji->...j")
    else:
        w = g.weight(terms, width, terms=terms)
        y = g("MatMul", x, g("Transpose", g("Transpose", w)) if g.chance(0.1) else w)
        bias = g.weight(*g.near([width], [1, 1, width], [2, 1, 1, width], [1]))
        y = g("Add", *[y, bias][:: g.pick(1, -1)])
    _finish_layer(g, y)


def _window(g: Builder, rank: int) -> dict[str, Any]:
    kernel = [g.pick(1, 2, 3, 3) for _ in range(rank)]
    pads = [g.pick(size // 2, size - 1, 0) for size in kernel * 2]
    return {"kernel_shape": kernel, "pads": pads, "strides": [g.pick(1, 1, 2) for _ in kernel]}


def _padded(g: Builder, x: Tensor) -> Tensor:
    pads = [0, g.near(0, 1), *[1] * (x.rank - 2), 0, 0, *[g.pick(0, 1)] * (x.rank - 2)]
    return g("Pad", x, pads, g.near(None, 1.0), mode=g.near("constant", "reflect", "edge"))


def _batch_norm(g: Builder, x: Tensor) -> Tensor:
    channels = x.size(1)
    statistics = [*(g.weight(channels) for _ in range(3)), g.rng.uniform(0.2, 2, channels)]
    return g("BatchNormalization", x, *statistics, epsilon=g.pick(1e-5, 0.1))


@block(3, 4, share=6)
def convolution(g: Builder, x: Tensor) -> None:
    x = _padded(g, x) if g.chance(0.25) else x
    window, channels = _window(g, x.rank - 2), x.size(1)
    group = g.pick(1, 1, channels, 2 - channels % 2)
    width = group * g.pick(1, 2) if group > 1 else g.width()
    op = g.some("Conv Conv Conv ConvTranspose")
    sides = (width, channels // group) if op == "Conv" else (channels, width // group)
    kernel = window["kernel_shape"]
    w = g.weight(*sides, *kernel, terms=channels // group * prod(kernel))
    window["dilations"] = [g.pick(1, 1, 1, 2) for _ in kernel]
    if op == "Conv" and g.chance(0.15):
        window = {"strides": window["strides"], "auto_pad": g.some("SAME_UPPER SAME_LOWER VALID")}
    y = g(op, x, w, g.weight(width) if g.chance() else None, group=group, **window)
    y = _batch_norm(g, y) if g.chance(0.4) else y
    if g.chance(0.3):
        per_channel = [width, *[1] * len(kernel)]
        y = g(g.some("Mul Add"), y, g.weight(*g.near(per_channel, [y.shape[-1] or 1])))
    _finish_layer(g, y)


@block(3, 4, share=6)
def image(g: Builder, x: Tensor) -> None:
    window = _window(g, x.rank - 2)
    match g.some("MaxPool AveragePool LpPool global Resize space Instance Batch LRN"):
        case "AveragePool":
            g(
                "AveragePool",
                _padded(g, x) if g.chance() else x,
                count_include_pad=g.pick(0, 1),
                **window,
            )
        case "global":
            g(g.some("GlobalAveragePool GlobalMaxPool"), x)
        case "Resize":
            scales = [1.0, 1.0, *[g.pick(2.0, 1.0, 3.0)] * (x.rank - 2)]
            g("Resize", x, None, scales, mode=g.some("nearest linear"))
        case "space":
            g(g.some("DepthToSpace SpaceToDepth"), x, blocksize=2)
        case "Instance":
            g("InstanceNormalization", x, g.weight(x.size(1)), g.weight(x.size(1)))
        case "Batch":
            _batch_norm(g, x)
        case "LRN":
            g("LRN", x if x.rank == 4 else g("Unsqueeze", x, axes=[2]), size=3, alpha=0.5)
        case op:
            g(op, _padded(g, x) if g.chance() else x, **window)


@block(2, 3, share=3)
def normalization(g: Builder, x: Tensor) -> None:
    width, epsilon = x.size(-1), g.pick(1e-5, 1e-2, 0.5)
    if g.chance(0.3):
        op = g.some("LayerNormalization RMSNormalization")
        g(op, g("Add", x, g.like(x)) if g.chance() else x, g.weight(width), epsilon=epsilon)
        return
    x = g("Sub", x, g("ReduceMean", x, axes=[g.near(-1, 0, -2)])) if g.chance(0.7) else x
    squares = g("Pow", x, g.near(2.0, 4.0)) if g.chance() else g("Mul", x, x)
    mean = g(g.near("ReduceMean", "ReduceSum"), squares, axes=[g.near(-1, -2)])
    root = g("Sqrt", g("Add", mean, epsilon))
    y = g("Div", x, root) if g.chance(0.7) else g("Mul", x, g("Reciprocal", root))
    if g.chance(0.8):
        y = g("Mul", y, g.weight(*g.near([width], [1], [1, 1, width])))
        g("Add", y, g.weight(width)) if g.chance(0.7) else None


@block()
def gelu(g: Builder, x: Tensor) -> Tensor:
    if g.chance(0.7):
        curve = g("Erf", g("Div", x, g.near(2**0.5, 1.4, 2.0)))
    else:
        cubic = g("Add", x, g("Mul", g("Pow", x, 3.0), g.near(0.044715, 0.05)))
        curve = g("Tanh", g("Mul", cubic, (2 / pi) ** 0.5))
    factors = [g.near(x, g.like(x)), g("Add", curve, g.near(1.0, 1.01)), g.near(0.5, 0.51)]
    first, second, third = (factors[i] for i in g.pick((0, 1, 2), (0, 2, 1), (1, 2, 0)))
    return g("Mul", g("Mul", first, second), third)


@block()
def gate(g: Builder, x: Tensor) -> Tensor:
    if g.chance(0.3):
        hard = g("Clip", g("Add", x, g.near(3.0, 2.0)), 0.0, g.near(6.0, 5.0))
        return g("Div", g("Mul", x, hard), 6.0)
    inner = g("Mul", x, 1.702) if g.chance(0.3) else x
    return g("Mul", g.near(x, g.like(x)), g("Sigmoid", inner))


@block(3, 4, share=3)
def attention(g: Builder, x: Tensor) -> None:
    if x.rank == 3 and g.chance():
        x = g("Transpose", g("Reshape", x, [0, 0, 2, -1]), perm=[0, 2, 1, 3])
    width = x.size(-1)
    k, v = (g("MatMul", x, g.weight(width, width, terms=width)) for _ in range(2))
    if x.rank == 4 and g.opset >= 23 and g.chance():
        g("Attention", x, k, v, is_causal=g.pick(0, 1))
        return
    swapped = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    scores = g("MatMul", x, g("Transpose", k, perm=swapped))
    scores = g("Div", scores, width**0.5) if g.chance() else g("Mul", scores, g.near(0.25, -0.25))
    if g.chance(0.4):
        scores = g("Add", scores, g.like(scores))
    elif g.chance():
        steps = g("Range", 0, g("Gather", g("Shape", x), -2), 1)
        seen = g(g.near("LessOrEqual", "Less"), steps, g("Unsqueeze", steps, axes=[1]))
        scores = g("Where", seen, scores, g.near(g.pick(-1e9, -np.inf), -2.0))
    g("MatMul", g("Softmax", scores, axis=g.near(-1, -2)), v)


@block(3)
def recurrent(g: Builder, x: Tensor) -> None:
    (op, gates), hidden = g.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4)), g.pick(2, 4)
    direction, ways = g.pick(("forward", 1), ("reverse", 1), ("bidirectional", 2))
    w, r = (g.weight(ways, gates * hidden, n, terms=n) for n in (x.size(-1), hidden))
    bias = g.weight(ways, 2 * gates * hidden) if g.chance() else None
    g.many(g.pick(1, 2), op, x, w, r, bias, hidden_size=hidden, direction=direction)


@block()
def embedding(g: Builder, x: Tensor) -> None:
    ids = g.input([g.pick("N", 2), g.pick("L", 4)], np.int64)
    if g.chance(0.7):
        g("Gather", g.weight(ROWS, g.width()), ids)
    else:
        g("OneHot", ids, ROWS, [-1.0, 2.0])


def _through_bytes(g: Builder, x: Tensor) -> Tensor:
    scale, zero = g.pick(1 / 16, 0.1, 0.3), g.pick(np.uint8(128), np.uint8(0), np.int8(-3))
    return g("DequantizeLinear", g("QuantizeLinear", x, scale, zero), g.near(scale, 0.2), zero)


@block(2, 3, 4, share=3)
def quantized(g: Builder, x: Tensor) -> None:
    is_conv, width = x.rank == 4, g.width()
    shape = [width, x.size(1), 1, g.pick(1, 2)] if is_conv else [x.size(-1), width]
    w = g.rng.randint(-63, 64, shape).astype(np.int8)  # Past that, x86 without VNNI saturates.
    scale = g.rng.uniform(0.005, 0.01, g.pick((), (width,)))
    op = "Conv" if is_conv else "MatMul"
    if g.chance(0.3):
        q, x_scale, zero = g.many(3, "DynamicQuantizeLinear", x)
        sums = g("Cast", g(f"{op}Integer", q, w, zero), to=TensorProto.FLOAT)
        g("Mul", sums, g("Mul", x_scale, scale.reshape(-1, 1, 1) if is_conv else scale))
        return
    zeros = np.zeros(scale.shape, np.int8)
    weight = g("DequantizeLinear", w, scale, zeros, axis=0 if is_conv else 1)
    y = g(op, _through_bytes(g, x) if g.chance(0.8) else x, weight)
    y = g("Relu", y) if g.chance(0.4) else y
    if g.chance(0.6):
        y = _through_bytes(g, y)
        _through_bytes(g, g.pick(arithmetic, activation)(g, y)) if g.chance(0.3) else None


@block(share=3)
def control_flow(g: Builder, x: Tensor) -> None:
    def step(y: Tensor) -> Tensor:
        return activation(g, g(g.some("Add Mul Sub"), y, g.like(y)))

    def always(value: Any) -> list[Any]:
        return [np.asarray(value)] * len(x.contents)

    match g.some("If If Loop Scan"):
        case "If":
            total = g.pick(g("ReduceSum", x, keepdims=0), g.constant(1.0))
            then, otherwise = (g.subgraph([], lambda: [step(x)]) for _ in range(2))
            g("If", g("Greater", total, 0.0), then_branch=then, else_branch=otherwise)
        case "Loop":
            formals = [always(0), always(True), x.contents]
            body = g.subgraph(formals, lambda _, goes, y: [goes, step(y), g("Neg", y)])
            g.many(2, "Loop", g.pick(1, 3), True, x, body=body)
        case _:
            state = g("ReduceMean", x, axes=[0], keepdims=0)
            formals = [state.contents, state.contents]
            body = g.subgraph(formals, lambda y, row: [step(g("Add", y, row)), g("Abs", y)])
            g.many(2, "Scan", state, x, body=body, num_scan_inputs=1)
