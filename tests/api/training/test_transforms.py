"""The pure function under each library's transforms."""

from pathlib import Path

import numpy as np
import pytest

import onnx_aa as aa
from tests.api.training.models import LINEAR, SCATTERED, B, W, X
from tests.support import assert_matches, parse, require_compiler

pytestmark = pytest.mark.x32
# The gradients of sum(x @ w + b).
BY_W, BY_B, BY_X = X.T @ np.ones_like(X), np.float32([2, 2]), np.ones_like(X) @ W.T


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize("options", [{}, {"native": False}, {"compile": True}], ids=str)
def test_grad_and_vmap(library, options):
    if "compile" in options:
        require_compiler(library)
    transforms = pytest.importorskip({"torch": "torch.func", "jax": "jax"}[library.name])
    fn, params = aa.to_function(LINEAR, library.backend, **options)
    gradient = transforms.grad(lambda p, x: fn(p, x)[0].sum(), (0, 1))
    by_params, by_x = gradient(params, library.array(X))
    assert_matches([by_params["w"], by_params["b"], by_x], [BY_W, BY_B, BY_X])

    batch = library.array(np.stack([X, 2 * X]))
    assert_matches(transforms.vmap(fn, (None, 0))(params, batch), (np.stack([X, 2 * X]) @ W + B,))
    each, _ = transforms.vmap(gradient, (None, 0))(params, batch)
    assert_matches(each["w"], np.stack([BY_W, 2 * BY_W]))


@pytest.mark.only("torch", "jax")
def test_gradients_reach_weights_in_subgraphs_and_functions(library):
    transforms = pytest.importorskip({"torch": "torch.func", "jax": "jax"}[library.name])
    fn, params = aa.to_function(SCATTERED, library.backend)
    found = transforms.grad(lambda p: fn(p, library.array(B), True)[0].sum())(params)
    # y = ((x * w * k + 2 * step) * gain + e/shift) * gain + shift
    assert {key: aa.to_numpy(g).tolist() for key, g in found.items()} == {
        "w": [60, 216],
        "b/then_branch/k": [20, 108],
        "b/else_branch/k": [0, 0],
        "step": [8, 18],
        "e/shift": [2, 3],
        "shift": [1, 1],
        "gain": [125, 394],
    }


@pytest.mark.only("torch")
def test_autograd(library):
    fn, params = aa.to_function(LINEAR, library.backend)
    x = library.array(X).requires_grad_()
    fn({**params, "w": params["w"].requires_grad_()}, x)[0].sum().backward()
    assert_matches([params["w"].grad, x.grad], [BY_W, BY_X])


@pytest.mark.only("jax")
def test_jit_freezes_neither_weights_nor_inputs(library):
    import jax

    fn, params = aa.to_function(LINEAR, "jax")
    compiled = jax.jit(fn)
    assert_matches(compiled(params, X), (X @ W + B,))
    assert_matches(compiled({"w": X, "b": -B}, W), (W @ X - B,))
    assert_matches(compiled(params, x=W), (W @ W + B,))


@pytest.mark.only("jax")
def test_export(library):
    import jax

    fn, params = aa.to_function(LINEAR, "jax")
    exported = jax.export.export(jax.jit(fn))(params, X)
    assert_matches(exported.call({"w": X, "b": -B}, W), (W @ X - B,))


@pytest.mark.only("torch")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
class TestJitTrace:
    def test_first_and_second_call_record_one_graph(self, library):
        import torch

        module = aa.to_torch(Path(aa.__file__).parent / "data" / "digits.onnx").eval()
        x = torch.linspace(0, 1, 256).reshape(4, 1, 8, 8)
        traced = torch.jit.trace(module, (x,), check_trace=True)
        torch.testing.assert_close(traced(1 - x), module(1 - x))

    @pytest.mark.parametrize(
        "nodes",
        [
            "e = Cast <to = 17> (x)  y = Cast <to = 1> (e)",
            "y = BitCast <to = 6> (x)",
            """a = Constant <value_ints = [1, 1, 4]> ()  r = Reshape(x, a)
            y = AveragePool <kernel_shape = [2], auto_pad = "SAME_UPPER"> (r)""",
            's = Constant <value_floats = [1.0, 1.5]> ()  y = Resize <mode = "linear"> (x, , s)',
            "b = Cast <to = 2> (x)  y = MatMulInteger(b, b)",
            "i = Cast <to = 7> (x)  y = Gather(x, i)",
        ],
    )
    def test_tables_and_values_are_not_those_of_the_example(self, library, nodes):
        import torch

        model = parse(f"g (float[2, 2] x) => (y) {{ {nodes} }}", opset=26)
        traced, x = torch.jit.trace(aa.to_torch(model), (torch.zeros(2, 2),)), X[:2, :2] % 1.7
        assert_matches(list(traced(torch.tensor(x))), aa.Session(model).run(None, {"x": x}))

    def test_a_branch_is_not_frozen(self, library):
        import torch

        model = parse("""g (bool c, float x) => (y) { y = If(c) <
            then_branch = a () => (p) { p = Neg(x) },
            else_branch = b () => (q) { q = Abs(x) }> }""")
        with pytest.raises(aa.Error, match="condition"):
            torch.jit.trace(aa.to_torch(model), (torch.tensor(True), torch.tensor(1.0)))
