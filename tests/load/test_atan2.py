"""The atan2 that exporters spell out gives what their libraries give."""

import io
import warnings

import numpy as np
import onnx
import pytest

import onnx_aa as aa
from tests.passes.rewrites.graphs import build
from tests.support import assert_matches

TORCH = """slope = Div(b, a) t = Atan(slope) up = Greater(b, zero) left = Less(a, zero)
    more = Add(t, pi) less = Sub(t, pi) turned = Where(up, more, less) y = Where(left, turned, t)"""
TF2ONNX = """sx = Sign(a) sy = Sign(b) sx1 = Sub(sx, one) sy2 = Mul(sy, sy) sy21 = Sub(sy2, one)
    p = Mul(sx, sy21) q = Add(sy, p) r = Mul(q, sx1) turn = Mul(r, quarter) sx2 = Mul(sx, sx)
    sx21 = Sub(sx2, one) d = Add(a, sx21) slope = Div(b, d) t = Atan(slope) u = Mul(sx2, t)
    y = Add(u, turn)"""
CONSTANTS = {"zero": 0.0, "pi": np.pi, "one": 1.0, "quarter": -np.pi / 2}
POINTS = np.float32([0, -0.0, 1, -2, np.inf, -np.inf, np.nan])
GRID = {"b": POINTS[:, None], "a": POINTS}
ORIGIN = {"b": POINTS[:1], "a": POINTS[:1]}


@pytest.mark.parametrize("optimize", [True, False])
def test_torchs_spelling_is_atan2_on_the_axes_and_at_infinity(library, optimize):
    results = library.run_model(build(TORCH, GRID, CONSTANTS), GRID, optimize=optimize)
    assert_matches(results, [np.arctan2(GRID["b"], GRID["a"])])


def test_the_spelling_of_tf2onnx_is_atan2_on_the_axes():
    feeds = {"b": np.float32([[0], [1], [-2]]), "a": np.float32([0, 1, -2])}
    results = aa.Session(build(TF2ONNX, feeds, CONSTANTS)).run(None, feeds)
    assert_matches(results, [np.arctan2(feeds["b"], feeds["a"])])


@pytest.mark.parametrize("optimize", [True, False])
def test_other_readers_of_the_parts_get_what_the_specification_says(optimize):
    model = build(f"{TORCH} plain = Div(b, a)", ORIGIN, CONSTANTS, ["y", "slope", "plain", "up"])
    results = aa.Session(model, optimize=optimize).run(None, ORIGIN)
    assert_matches(results, [*np.float32([[0], [np.nan], [np.nan]]), np.array([False])])


@pytest.mark.parametrize(
    "change", [("Add(t, pi)", "Add(t, one)"), ("Less(a,", "Less(b,"), ("Div(b, a)", "Div(a, b)")]
)
def test_a_near_miss_still_gives_nan(change):
    model = build(TORCH.replace(*change), ORIGIN, CONSTANTS)
    assert np.isnan(aa.Session(model)(ORIGIN)["y"]).all()


def test_a_users_kernel_still_runs():
    kernels = {"Div": lambda ctx, a, b: a + b + 1}
    session = aa.Session(build(TORCH, ORIGIN, CONSTANTS), kernels=kernels)
    assert_matches(session(ORIGIN)["y"], np.float32([np.pi / 4]))


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    "dynamo", [False, pytest.param(True, marks=[pytest.mark.libraries, pytest.mark.full])]
)
def test_a_real_export_gives_torchs_phases_and_a_finite_gradient(dynamo):
    import torch

    class Phase(torch.nn.Module):
        def forward(self, b, a):
            return torch.atan2(b, a)

    b, a = torch.tensor([0.0, 0, 0, 1, -1, 3]), torch.tensor([0.0, -1, 1, 0, -2, 4])
    with warnings.catch_warnings(action="ignore"):
        file = None if dynamo else io.BytesIO()
        program = torch.onnx.export(Phase().eval(), (b, a), file, dynamo=dynamo)
    model = program.model_proto if dynamo else onnx.load_from_string(file.getvalue())
    (y,) = aa.to_torch(model)(b.requires_grad_(), a)
    assert_matches(y, torch.atan2(b, a).detach().numpy())
    y.sum().backward()
    assert b.grad.isfinite().all()
    assert_matches(b.grad[-2:], np.float32([-2 / 5, 4 / 25]))
