"""Every operator has one gradient: on torch and JAX, forward and reverse, native and portable.

Each call is tried at random points, and at ones that are full of zeros, ties and bounds. Where
finite differences from both sides agree, that gradient is also theirs.
"""

import numpy as np
import pytest

import onnx_aa as aa
from tests.backends.transforms.calls import ON_NUMPY, each, leaves
from tests.backends.transforms.libraries import at_once, grad
from tests.backends.transforms.test_gradients import CALLS, Check
from tests.support import Runner

VALUES = {
    "zeros": [0],
    "ones": [1],
    "minus ones": [-1],
    "zeros and ones": [0, 1],
    "whole numbers": [-3, -2, -1, 0, 0, 1, 2, 3],
    "halves": [-2.5, -1.5, -0.5, 0, 0.5, 1.5, 2.5],
}
SAMPLE = {
    "test_maxpool_2d_same_upper",
    "test_l1normalization_axis_0",
    "test_gridsample_reflection_padding",
}


def points(check):
    """By name: the random point, and that point with some or all of its inputs made awkward."""
    random = np.random.default_rng(0)
    yield "random", check.point
    for name, values in VALUES.items():

        def draw(x, values=values):
            return np.asarray(random.choice(values, x.shape), x.dtype)

        awkward = {index: each(draw, value) for index, value in check.point.items()}
        yield name, awkward
        for index in awkward if len(awkward) > 1 else ():
            yield f"{name} in input {index}", check.point | {index: awkward[index]}


def derivatives(runner, check):
    """A function from a point to the loss's gradient, and its slope along the directions."""

    def arrays(point):
        return {index: runner.array(value) for index, value in point.items()}

    def loss(point):
        return sum(y.sum() for y in check.terms(runner, point))

    def both(point):
        return grad(runner, loss)(point), forward(runner, loss, point, arrays(check.directions))

    function = at_once(runner, both) if check.call.is_traceable else both

    def at(point):
        gradient, slope = aa.to_numpy(function(arrays(point)))
        return flat(gradient), slope

    return at


def forward(runner, function, point, directions):
    if runner.name == "jax":
        import jax

        return jax.jvp(function, [point], [directions])[1]
    import torch
    from torch.autograd import forward_ad
    from torch.utils._pytree import tree_map

    with forward_ad.dual_level():  # `torch.func.jvp` builds on this, and excludes more fast paths.
        y, slope = forward_ad.unpack_dual(
            function(tree_map(forward_ad.make_dual, point, directions))
        )
    return torch.zeros_like(y) if slope is None else slope


def flat(point):
    return np.concatenate([x.ravel() for index in sorted(point) for x in leaves(point[index])])


def one_sided_slopes(check, point):
    """Along the directions, from both sides and by two steps. None if there is no loss to take."""

    def loss(step):
        def move(value, direction):
            if isinstance(value, list):
                return list(map(move, value, direction))
            return np.asarray(value + step * direction)

        moved = {index: move(point[index], check.directions[index]) for index in point}
        return sum(y.sum(dtype=float) for y in check.terms(ON_NUMPY, moved))

    try:
        outputs = check.call.with_inputs(point).run(ON_NUMPY)
        if any(outputs[index].shape != w.shape for index, w in check.weights.items()):
            return None  # Ties shorten the result of Unique.
        with np.errstate(all="ignore"):
            here, steps = loss(0), (check.step * k for k in (-1, 1, -2, 2))
            return [(loss(step) - here) / step for step in steps] if np.isfinite(here) else None
    except aa.InvalidArgumentError:
        return None


def disagreements(check, runners):
    functions = {name: derivatives(runner, check) for name, runner in runners.items()}
    direction = flat(check.directions)
    for where, point in points(check):
        slopes = one_sided_slopes(check, point)
        if slopes is None:
            continue
        found = {name: function(point) for name, function in functions.items()}
        first, _ = next(iter(found.values()))
        tolerance = check.tolerance * (np.linalg.norm(np.nan_to_num(first)) + 1)
        for name, (gradient, slope) in found.items():
            if not np.isfinite(gradient).all():
                yield f"{where}, {name}: the loss is finite, and its gradient is not"
            elif not np.allclose(gradient, first, rtol=0, atol=tolerance):
                yield f"{where}, {name}: the gradient differs by {np.abs(gradient - first).max()}"
            elif not abs(slope - gradient @ direction) <= tolerance:
                yield f"{where}, {name}: forward {slope}, reverse {gradient @ direction}"
        # Over a rise that is narrower than the step, as of x / sqrt(x * x + 1e-12), doubling the
        # step halves the difference quotient, which then says nothing about the slope.
        converges = np.ptp(slopes) <= min(tolerance / 2, (abs(slopes[0]) + 1) / 4)
        if converges and abs(first @ direction - slopes[0]) > 2 * tolerance:
            yield f"{where}: the slope is {first @ direction}, and by differences {slopes[0]}"


def calls():
    return [
        pytest.param(call, id=call.name, marks=() if call.name in SAMPLE else pytest.mark.full)
        for chosen in CALLS.values()
        for call in chosen
    ]


@pytest.mark.only("jax")
@pytest.mark.parametrize("call", calls())
def test_every_way_gives_the_same_gradient(library, call):
    pytest.importorskip("torch")
    with Runner("torch") as native, Runner("torch", native=False) as portable:
        runners = {"torch": native, "portable torch": portable, "jax": library}
        if call.keywords.get("reduction") in ("max", "min", b"max", b"min"):
            del runners["portable torch"]  # It shares a tie among three by halves, not by thirds.
        found = list(disagreements(Check(call), runners))
    assert not found, "\n".join(found)
