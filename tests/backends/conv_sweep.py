"""Random convolutions on torch against NumPy: in sessions, as layers, and their gradients.

`python -m tests.backends.conv_sweep [COUNT]` sweeps under each instruction set, in child processes,
because a fault of oneDNN's may end one. The values are small integers, so float32 is exact.
"""

import os
import random
import subprocess
import sys
from math import prod
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import onnx_aa as aa

INSTRUCTION_SETS = ["ALL", "AVX512_CORE_BF16", "AVX512_CORE_VNNI", "AVX512_CORE", "AVX2", "SSE41"]
"""On a processor that lacks one, oneDNN takes the best below it."""


def draw(seed):
    """An operator, the shapes of its input and weight, and its attributes."""
    pick = random.Random(seed).choice
    while True:
        rank, is_square, is_transposed = pick([1, 2, 2, 2, 3]), pick([0, 1]), pick([0, 0, 0, 1])
        kernel, strides, dilations = (
            np.array([pick(sizes)] * rank if is_square else [pick(sizes) for _ in range(rank)])
            for sizes in ([1, 1, 2, 3, 3, 4, 5, 7], [1, 1, 1, 2, 2, 3, 5], [1, 1, 1, 1, 2, 3])
        )
        spans = (kernel - 1) * dilations + 1
        pads = np.array([[pick([0, 0, span // 2, span]) for span in spans] for _ in range(2)])
        pads[1] = pads[pick([0, 0, 0, 1])]
        counts = np.array([pick([1, 2, 3, 7, 30, 57, 224]) for _ in range(rank)])
        sizes = (counts - 1) * strides + spans - pads.sum(0) + [pick(range(s)) for s in strides]
        batch, group = pick([1, 1, 2, 17]), pick([1, 1, 1, 2, 32])
        takes, gives = (1, 1) if group == 32 else (pick([1, 1, 3, 16, 33]), pick([1, 8, 32, 64]))
        x = (batch, group * gives, *counts) if is_transposed else (batch, group * takes, *sizes)
        w = (group * gives, takes, *kernel)
        is_quick = batch * prod(w) * prod(counts) < 1e7 and batch * group * prod(sizes) < 1e5
        if is_quick and min(sizes - strides + 1 if is_transposed else sizes) > 0:
            lists = {"strides": strides, "dilations": dilations, "pads": pads.ravel()}
            attributes = {name: values.tolist() for name, values in lists.items()}
            x, w = tuple(map(int, x)), tuple(map(int, w))
            return "ConvTranspose" if is_transposed else "Conv", x, w, attributes | {"group": group}


def check(seed):
    import torch

    op_type, x_shape, w_shape, attributes = draw(seed)
    rng = np.random.default_rng(seed)
    x, w = (rng.integers(-2, 3, shape).astype(np.float32) for shape in (x_shape, w_shape))
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x", "w"], ["y"], **attributes)],
        "g",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, None)],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(w, "w")],
    )
    image = torch.from_numpy(x).movedim(1, -1).contiguous().movedim(-1, 1)
    expected = aa.Session(graph)(x=x)["y"]
    np.testing.assert_array_equal(aa.Session(graph, "torch")(x=image)["y"], expected)
    slopes = torch.from_numpy(rng.integers(-2, 3, expected.shape))

    def result_and_gradients(dtype, layers):
        module = aa.to_torch(graph, layers=layers).to(dtype)
        given = image.to(dtype).detach().requires_grad_()
        (y,) = module(given)
        gradients = torch.autograd.grad(y, [given, *module.parameters()], slopes.to(y.dtype))
        return [tensor.detach().double() for tensor in (y, *gradients)]

    exact = result_and_gradients(torch.float64, layers=False)  # oneDNN has no float64.
    np.testing.assert_array_equal(exact[0], expected)
    for dtype, error in [(torch.float32, 0), (torch.bfloat16, 2**-5)]:
        for actual, right in zip(result_and_gradients(dtype, seed % 2 == 1), exact, strict=True):
            np.testing.assert_allclose(actual, right, 0, error * float(right.abs().max()))


def sweep(seeds):
    for seed in seeds:
        print(seed, *draw(seed), flush=True)
        check(seed)


def sweep_in_child(isa, count):
    """The finished process. The last line of its output names the last shape that it tried."""
    start = INSTRUCTION_SETS.index(isa) * count
    code = f"from tests.backends.conv_sweep import sweep; sweep(range({start}, {start + count}))"
    return subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"ONEDNN_MAX_CPU_ISA": isa, "MALLOC_PERTURB_": "165"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )


if __name__ == "__main__":
    for isa in INSTRUCTION_SETS:
        child = sweep_in_child(isa, int(sys.argv[1]) if sys.argv[1:] else 2000)
        if child.returncode:
            sys.exit(f"{isa}: {child.stdout[-300:]}{child.stderr[-2000:]}")
        print(f"{isa}: all right", flush=True)
