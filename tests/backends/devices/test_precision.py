"""float32 means float32 on accelerators, and integer products are exact."""

import re

import numpy as np
import pytest

from tests.support import Runner, assert_matches

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype("f")


PRODUCTS = {
    "MatMul": ([normal(3, 8), normal(8, 2)], {}),
    "Gemm": ([normal(3, 8), normal(8, 2), normal(2)], {}),
    "Einsum": ([normal(3, 8), normal(8, 2)], {"equation": "ij,jk->ik"}),
    "Conv": ([normal(1, 4, 5, 5), normal(2, 4, 3, 3), normal(2)], {"pads": [1, 1, 1, 1]}),
    "ConvTranspose": ([normal(1, 4, 3, 3), normal(4, 2, 2, 2)], {"strides": [2, 2]}),
    "Attention": ([normal(1, 2, 3, 8) for _ in "qkv"], {}),
    "LSTM": ([normal(5, 1, 3), normal(1, 8, 3), normal(1, 8, 2)], {"hidden_size": 2}),
}
CONVOLUTIONS = ["Conv", "ConvTranspose"]


def call(runner, op_type, inputs=None):
    own, attributes = PRODUCTS[op_type]
    return runner.call(op_type, *(inputs or own), **attributes, outputs=1)


def error_of(y, op_type):
    with Runner("numpy") as host:
        exact = call(host, op_type, [x.astype("d") for x in PRODUCTS[op_type][0]])
    return np.abs(y.numpy(force=True) - exact).max()


@pytest.mark.only("torch")
@pytest.mark.parametrize("op_type", PRODUCTS)
def test_cuda_does_not_round_to_tf32_and_no_setting_changes(cuda, op_type, monkeypatch):
    import torch

    for setter in ("_set_cudnn_allow_tf32", "_set_cublas_allow_tf32", "_set_fp32_precision_setter"):
        monkeypatch.setattr(torch._C, setter, pytest.fail, raising=False)
    with Runner("torch", "cuda") as runner:
        assert error_of(call(runner, op_type), op_type) < 1e-5
    # cuDNN's recurrent layers have no switch of their own.
    assert "lstm" not in dict(cuda.calls)


@pytest.mark.only("torch")
@pytest.mark.parametrize("op_type", CONVOLUTIONS)
def test_convolution_uses_cudnn_unless_torch_would_replay_it_in_tf32(cuda, op_type):
    with Runner("torch", "cuda") as runner:
        call(runner, op_type)
        assert dict(cuda.calls)["_convolution"]["allow_tf32"] is False
        cuda.calls.clear()
        inputs = [runner.array(x).requires_grad_() for x in PRODUCTS[op_type][0]]
        assert error_of(call(runner, op_type, inputs), op_type) < 1e-5
    assert not [name for name, _ in cuda.calls if name.lstrip("_").startswith("conv")]


@pytest.fixture
def tf32():
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.only("torch")
@pytest.mark.parametrize("op_type", ["MatMul", *CONVOLUTIONS])
def test_tf32_is_used_when_asked_for(cuda, tf32, op_type):
    with Runner("torch", "cuda") as runner:
        assert 1e-4 < error_of(call(runner, op_type), op_type) < 0.1


@pytest.mark.only("torch")
@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32"])
def test_integer_products_are_exact_on_cuda_even_with_tf32(cuda, tf32, dtype):
    limits = np.iinfo(dtype)
    a, b = (RANDOM.integers(limits.min, limits.max, s, dtype) for s in [(3, 40), (40, 2)])
    with Runner("torch", "cuda") as runner:
        assert_matches(runner.run("MatMul", a, b), a @ b)
        assert_matches(runner.run("Gemm", a, b), a @ b)
        assert_matches(runner.run("Einsum", a, b, equation="ij,jk->ik"), a @ b)


@pytest.mark.only("torch")
def test_products_of_bytes_are_exact_on_cuda_even_with_tf32(cuda, tf32):
    a, b = (RANDOM.integers(200, 256, shape, np.uint8) for shape in [(2, 600), (600, 3)])
    exact = a.astype("i") @ b.astype("i")
    with Runner("torch", "cuda") as runner:
        assert_matches(runner.run("MatMulInteger", a, b), exact)
        y = runner.run("ConvInteger", a[:, :, None, None], b.T[:, :, None, None])
        assert_matches(y, exact[:, :, None, None])


def precisions(runner, op_type):
    """What each product in the jaxpr is told."""
    import jax

    inputs = [runner.array(x) for x in PRODUCTS[op_type][0]]
    text = str(jax.make_jaxpr(lambda *arrays: call(runner, op_type, arrays))(*inputs))
    told = re.findall(r"precision=\(Precision\.(\w+)", text)
    assert len(told) == len(re.findall(r"(?:dot_general|conv_general_dilated)\[", text))
    return set(told)


@pytest.mark.only("jax")
@pytest.mark.parametrize("op_type", PRODUCTS)
def test_jax_multiplies_at_the_highest_precision_unless_asked(backend, op_type):
    import jax

    assert precisions(backend, op_type) == {"HIGHEST"}
    assert jax.config.jax_default_matmul_precision is None
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions(backend, op_type) == {"HIGH"}


@pytest.mark.only("jax")
@pytest.mark.parametrize("op_type", [*CONVOLUTIONS, "Attention"])
@pytest.mark.parametrize(("dtype", "level"), [("float16", "HIGH"), ("bfloat16", "DEFAULT")])
def test_jax_leaves_halves_to_the_matrix_units(library, op_type, dtype, level):
    """HIGH is TF32 on a GPU, which holds any float16. No device's DEFAULT rounds a bfloat16."""
    import jax

    inputs = [library.array(x).astype(dtype) for x in PRODUCTS[op_type][0]]
    slope = jax.grad(lambda *arrays: call(library, op_type, arrays).astype("f").sum())
    text = str(jax.make_jaxpr(slope)(*inputs))
    assert set(re.findall(r"precision=\(Precision\.(\w+)", text)) == {level}


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    ("op_type", "left", "right"),
    [
        ("MatMul", (2, 3, 4), (4, 5)),
        ("MatMul", (2, 1, 3, 4), (3, 4, 5)),
        ("MatMul", (4,), (4, 5)),
        ("Gemm", (3, 4), (4, 5)),
    ],
)
def test_cuda_adds_no_partial_sums_as_halves(cuda, op_type, left, right):
    import torch

    a, b = np.broadcast_to(np.float16([4e4, 4e4, -4e4, -39968]), left), np.ones(right, "e")
    bias = [np.ones(5, "e")] * (op_type == "Gemm")
    with Runner("torch", "cuda") as runner:
        y = runner.run(op_type, a, b, *bias)
    assert_matches(y, sum(bias, np.float16(a.astype("f") @ b.astype("f"))))
    if len(left) > 1:
        assert torch.float32 in [keywords.get("out_dtype") for _, keywords in cuda.calls]
