"""A compiled session beside torch's mutable tensors, gradients, traces and settings."""

import gc
import os
import subprocess
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest

import onnx_aa as aa
from tests.runtime.compiling.models import CHAIN, floats
from tests.support import assert_matches, parse, require_compiler

pytestmark = pytest.mark.only("torch")


def test_changing_a_result_changes_no_feed_weight_or_other_result(compiler):
    text = """g (float[2] x) => (float[1, 2] view, float[2] fixed, float[2] a, float[2] b) <
        float[2] w = {1, 2}, int64[1] axes = {0}
    > {
        view = Unsqueeze(x, axes)
        fixed = Neg(w)
        a = Add(x, w)
        b = Add(x, w)
    }"""
    session, x = compiler.session(text, optimize=False), compiler.array(np.float32([3, 4]))
    for _ in range(2):
        results = session.run(None, {"x": x})
        for result, expected in zip(results, ([[3, 4]], [-1, -2], [4, 6], [4, 6]), strict=True):
            assert_matches(result, np.float32(expected))
            result.zero_()
    assert compiler.calls == 2


def test_gradients_and_transforms_go_through_the_interpreter(compiler):
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    session, x = compiler.session(CHAIN), floats(2)
    value, slope = np.exp(-x * x) + x, 1 - 2 * x * np.exp(-x * x)

    def run(x):
        return session({"x": x})["y"]

    leaf = compiler.array(x).requires_grad_()
    run(leaf).sum().backward()
    assert_matches(leaf.grad, slope)
    tensor = leaf.detach()
    assert_matches(torch.func.grad(lambda x: run(x).sum())(tensor), slope)
    assert_matches(torch.func.jvp(run, (tensor,), (torch.ones_like(tensor),))[1], slope)
    assert_matches(torch.vmap(run)(tensor[None]), value[None])
    assert_matches(make_fx(run)(tensor * 2)(tensor), value)
    assert compiler.count == 0

    with torch.inference_mode():
        assert_matches(run(leaf), value)
    with torch.no_grad():
        assert_matches(run(leaf), value)
    assert (compiler.count, compiler.calls) == (1, 2)


def test_a_shape_that_the_callers_trace_hides_names_the_node_and_the_input(compiler):
    from torch.fx.experimental.proxy_tensor import make_fx

    session = compiler.session(
        "g (float[4] x, int64[2] s) => (float[M, N] y) { y = Reshape(x, s) }"
    )
    feeds = compiler.array(floats(4)), compiler.array(np.array([2, 2]))
    with pytest.raises(aa.InvalidArgumentError, match=r'Reshape.*node "y", input "s"'):
        make_fx(lambda x, s: session({"x": x, "s": s})["y"])(*feeds)


def test_signatures_share_their_packed_weights_which_go_with_the_session(library):
    import torch

    def packed_weights():
        gc.collect()
        return sum(type(x) is torch.Tensor and x.is_mkldnn for x in gc.get_objects())

    if not (library.backend.on_cpu and torch.backends.mkldnn.is_available()):
        pytest.skip("only oneDNN has packed weights")
    require_compiler(library)
    before, w = packed_weights(), floats(256, 256)
    text = "g (float[N, 256] x, float[256, 256] w) => (y) { y = MatMul(x, w) }"
    session = library.session(text, compile=True, weights={"w": w})
    for x in (floats(16, 256), floats(17, 256)):
        assert_matches(session({"x": x})["y"], x @ w, atol=1e-4)
        assert packed_weights() == before + 1
    del session
    assert packed_weights() == before


def test_a_missing_cpp_compiler_is_a_dispatch_error(library, tmp_path):
    require_compiler(library)
    model = tmp_path / "chain.onnx"
    model.write_bytes(parse(CHAIN).SerializeToString())
    program = """
import sys, onnx_aa as aa
try:
    aa.Session(sys.argv[1], "torch", compile=True)({"x": [1.0, 2.0]})
except aa.DispatchError as error:
    print(error)
"""
    settings = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", program, model]
    message = subprocess.check_output(command, env=os.environ | settings, text=True)
    assert "failed to compile" in message
    assert "C++ compiler" in message


def test_an_old_torch_has_no_compiler(library, monkeypatch):
    import torch
    from onnx_aa_backends.torch.compiler import compiler_for

    for version, has_one in (("2.5.1", False), ("2.6.0", True), ("2.13.0+cpu", True)):
        monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
        assert (compiler_for(library.backend.device) is not None) == has_one


def test_a_replay_reads_its_feeds_and_hands_out_none_of_its_buffers(library, monkeypatch):
    """On a mock of `torch.cuda`, whose graph repeats the work into the same tensors."""
    import torch
    from onnx_aa_backends.torch import compiler

    monkeypatch.setattr(torch, "cuda", cuda := MagicMock())
    x, calls = torch.zeros(2), []

    def code(arrays):
        calls.append([-arrays[0], (arrays[0] > 3).any()])
        return calls[-1]

    def replay():
        for buffer, y in zip(calls[1], code([x]), strict=True):  # The second call is captured.
            buffer.copy_(y)

    cuda.CUDAGraph().replay.side_effect = replay
    run = compiler._replayed(code, [x], x.device)
    first, second = run([torch.tensor([1.0, 2])]), run([torch.tensor([3.0, 4])])
    assert [y.tolist() for y in (*first, *second)] == [[-1, -2], False, [-3, -4], True]
    cuda.graph.side_effect = RuntimeError("operation not permitted when stream is capturing")
    assert compiler._replayed(code, [x], x.device) is code


def test_a_graph_that_computes_nothing_gives_copies(compiler):
    session = compiler.session("g (float[2] x) => (y) { y = Identity(x) }", optimize=False)
    y = session(x=(x := compiler.array(floats(2))))["y"]
    assert_matches(y, floats(2))
    assert (compiler.calls, y.data_ptr() == x.data_ptr()) == (1, False)


def test_one_row_times_wide_matrices(compiler):
    text = "g (float[3, 1, 5] a, float[3, 5, 128] b) => (y) { y = MatMul(a, b) }"
    compiler.check(compiler.session(text), text, a=floats(3, 1, 5), b=floats(3, 5, 128))


def test_a_chain_of_look_ups(compiler):
    steps = " ".join(f"i{n + 1} = Gather(table, i{n})" for n in range(17))
    text = f"g (int64[40] table, int64[19] i0) => (i17) {{ {steps} }}"
    table = np.random.default_rng(0).permutation(40) - 20
    compiler.check(compiler.session(text), text, table=table, i0=np.arange(19))
