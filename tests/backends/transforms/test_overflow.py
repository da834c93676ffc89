"""A result that is not finite reaches the gradient if it reaches the loss, and only then."""

import importlib

import numpy as np
import pytest

import onnx_aa as aa
from tests.backends.transforms.libraries import at_once, grad, record, vmap
from tests.support import assert_matches, parse

pytestmark = pytest.mark.only("torch", "jax")
f = np.float32
IS_USED = np.array([True, False, True])
FAULTS = {
    "Exp": (100, lambda xp, x: xp.exp(x)),
    "Log": (0, lambda xp, x: xp.log(x)),
    "Sqrt": (-1, lambda xp, x: xp.sqrt(x)),
    "Reciprocal": (0, lambda xp, x: 1 / x),
    "Sinh": (-100, lambda xp, x: xp.sinh(x)),
    "Acos": (2, lambda xp, x: xp.acos(x)),
    "Atanh": (1, lambda xp, x: xp.atanh(x)),
    "Mul": (np.inf, lambda xp, x: x * x),
    "Div": (0, lambda xp, x: x / x),
    "Pow": (40, lambda xp, x: x**x),
}


def losses(library, op_type):
    """Ours, the library's own, and a point with a used fault, an unused one and a plain value."""
    point, plain = FAULTS[op_type]
    xp = importlib.import_module("torch" if library.name == "torch" else "jax.numpy")

    def ours(x):
        y = library.call(op_type, *[x] * (1 + (op_type in ("Mul", "Div", "Pow"))))
        return library.call("Where", IS_USED, y, 0.0).sum()

    return ours, lambda x: plain(xp, x).sum(), library.array(f([point, point, 0.5]))


def where_used(x):
    return np.where(IS_USED, aa.to_numpy(x), f(0))


@pytest.mark.parametrize("op_type", FAULTS)
def test_a_used_fault_has_the_gradient_of_the_library(library, op_type):
    ours, plain, x = losses(library, op_type)
    found, expected = at_once(library, lambda x: [grad(library, g)(x) for g in (ours, plain)])(x)
    assert not np.isfinite(aa.to_numpy(found)[0])
    assert_matches(found, where_used(expected))


@pytest.mark.parametrize("op_type", ["Exp", "Mul"])
def test_also_untraced_and_under_vmap(library, op_type):
    ours, plain, x = losses(library, op_type)
    expected = where_used(grad(library, plain)(x))
    assert_matches(grad(library, ours)(x), expected)
    inside = vmap(library, grad(library, ours))
    outside = grad(library, lambda x: vmap(library, ours)(x).sum())
    for gradient in (inside, outside):
        assert_matches(at_once(library, gradient)(x[None]), expected[None])


def test_second_derivatives(library):
    ours, _, x = losses(library, "Exp")
    expected = f([np.inf, 0, np.exp(0.5)])
    first = grad(library, ours)
    assert_matches(at_once(library, grad(library, lambda x: first(x).sum()))(x), expected)
    module = importlib.import_module("torch.func" if library.name == "torch" else "jax")
    forward = at_once(library, lambda x: module.jvp(first, (x,), (x * 0 + 1,))[1])
    assert_matches(forward(x), expected)


def test_a_fault_that_the_loss_does_not_feel_passes_nothing(library):
    def sigmoid(x):
        return library.call("Reciprocal", 1 + library.call("Exp", -x)).sum()

    gradient = at_once(library, grad(library, sigmoid))(library.array(f([-200, 0])))
    assert_matches(gradient, f([0, 0.25]))


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
def test_a_used_row_of_nan_reaches_the_gradient(library, op_type):
    def loss(x):
        return library.call("Where", IS_USED, library.call(op_type, x)[:, 0], 0.0).sum()

    x = library.array(f([[np.inf, 1], [np.inf, 1], [0, 1]]))
    used, unused, plain = aa.to_numpy(at_once(library, grad(library, loss))(x))
    assert np.isnan(used[0])
    assert not unused.any()
    assert np.isfinite(plain).all()


@pytest.mark.only("torch")
@pytest.mark.parametrize("op_type", ["Exp", "Mul", "Log"])
def test_a_recorded_graph_that_is_differentiated_later(library, op_type):
    ours, plain, x = losses(library, op_type)
    expected = where_used(grad(library, plain)(x))
    loss = record(library, ours, [x.requires_grad_()])(x)
    (1e-30 * loss).backward()
    assert loss.item() == plain(x).item()
    assert_matches(abs(x.grad) * 1e30, expected)


@pytest.mark.only("torch")
def test_grad_scaler_skips_a_step_whose_loss_overflowed(library):
    import torch

    model = parse("g (float[2] x) => (y) <float[2] w = {1, 1}> { p = Mul(x, w)  y = Exp(p) }")
    module = aa.to_torch(model)
    optimiser, scaler = torch.optim.SGD([module.w], 0.1), torch.amp.GradScaler("cpu")
    scaler.scale(module(torch.tensor([100.0, 1.0]))[0].sum()).backward()
    scaler.step(optimiser)
    assert module.w.tolist() == [1, 1]
