"""The rules that give a model one gradient in every library. Kernels know nothing of them.

An operator without a rule has the derivative of its kernel's formula. docs/transforms.md lists
what the rules give.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

from onnx_aa.core.backend import Backend
from onnx_aa.core.context import Context
from onnx_aa.core.namespaces import amended
from onnx_aa.core.value_types import FLOATS, Array, Value
from onnx_aa.dispatch.operator import Operator
from onnx_aa.dispatch.parameters import Role
from onnx_aa.kernels.math.unary import ATAN2_PARTS
from onnx_aa.primitives.matmul import upcast

Function = Callable[..., Array]


@dataclass(frozen=True)
class Node:
    """What a rule knows about the call that it differentiates."""

    ctx: Context
    attributes: Mapping[str, Any]
    run: Function
    """The kernel, as a function of the tensors. Keywords replace attributes."""
    detach: Function

    def hold(self, where: Array, x: Array) -> Array:
        """`x`, which passes no gradient where the condition holds, not even NaN."""
        return self.ctx.xp.where(where, self.detach(x), x)


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Its functions take the node, the result `y` as a constant, and then the node's tensors."""

    applies: Callable[[Mapping[str, Any]], bool] = lambda attributes: True
    guarded: bool = False
    """A result that is NaN or infinite passes on a gradient of 0 as 0. The kernel must accept
    tensors that are broadcast to the result's shape."""
    is_steep: Function | None = None
    """Of the tensors alone: marks guarded results that are finite, but whose slope is not."""
    surrogate: Function | None = None
    """A function with the operator's values, whose derivatives stand for the kernel's."""
    needed_at: Function | None = None
    """Marks where the kernel's own derivatives will not do. Without it, that is everywhere."""
    needed_for: int | None = None
    """The position of a tensor, if only gradients by that one need the surrogate."""
    guards_roots: bool = False
    """Within the kernel, `xp.sqrt` has the rule of Sqrt."""


def with_gradient_rule(
    wire: Callable[[dict[str, Any]], Callable[..., Value]],
    attributes: dict[str, Any],
    operator: Operator,
    roles: Sequence[Role],
    ctx: Context,
    backend: Backend,
) -> Callable[..., Value]:
    """`wire(attributes)`, a function of a call's inputs, with the operator's rule if it has one."""
    function = wire(attributes)
    rule = None if backend.gradient is None else _rule_of(operator, attributes)
    if rule is None or not rule.applies(attributes) or ctx.output_types[0] not in FLOATS:
        return function
    if rule.guards_roots:
        root = partial(ctx.guard_gradient, ctx.xp.sqrt, is_steep=RULES["Sqrt"].is_steep)
        ctx.xp = amended(ctx.xp, sqrt=root)
        return function
    positions = [index for index, role in enumerate(roles) if role is Role.DEVICE]

    def differentiate(inputs: Sequence[Value]) -> Array:
        others = [None if index in positions else x for index, x in enumerate(inputs)]

        def run(*tensors: Array, **changes: Any) -> Array:
            given = dict(zip(positions, tensors, strict=True))
            kernel = wire(attributes | changes) if changes else function
            return kernel(*(given.get(index, x) for index, x in enumerate(others)))

        node = Node(ctx, attributes, run, backend.detach)
        tensors = [inputs[index] for index in positions]
        is_needed = rule.needed_for is None or backend.may_differentiate(tensors[rule.needed_for])
        if rule.surrogate is not None and is_needed:
            run = partial(_with_surrogate, rule, node, backend)
        if rule.guarded:
            return ctx.guard_gradient(run, *tensors, is_steep=rule.is_steep)
        return run(*tensors)

    def ruled(*inputs: Value) -> Value:
        for index in positions:
            if backend.may_differentiate(inputs[index]):
                return differentiate(inputs)
        return function(*inputs)

    return ruled


def _rule_of(operator: Operator, attributes: Mapping[str, Any]) -> Rule | None:
    kernel = operator.kernel
    if kernel is ATAN2_PARTS.get(kernel.op_type):
        return _ATAN2.get(kernel.op_type)
    if attributes.get("broadcast") and attributes.get("axis") is not None:
        return None  # Before opset 7, such operands do not line up with the result.
    return RULES.get(kernel.op_type) if operator.is_built_in else None


def _with_surrogate(rule: Rule, node: Node, backend: Backend, *tensors: Array) -> Array:
    assert rule.surrogate is not None
    y = node.run(*tensors)
    if 0 in y.shape or 0 in tensors[0].shape:
        return y
    # Where looking stalls no device, it is far quicker than a surrogate that is not needed.
    needed_at = rule.needed_at if backend.on_cpu and not backend.is_traced(y) else None
    if needed_at and not node.ctx.xp.any(needed_at(node, node.detach(y), *tensors)):
        return y
    return backend.differentiate_as(partial(rule.surrogate, node), y, tensors)


def _at_zero(node: Node, y: Array, x: Array, *others: Array) -> Array:
    return x == 0


def _kink_at_zero(slope: Function) -> Rule:
    """At zero, the derivative is the one from the left: `slope(node, *tensors)`."""

    def surrogate(node: Node, y: Array, x: Array, *others: Array) -> Array:
        xp, is_kink = node.ctx.xp, x == 0
        line = xp.where(is_kink, upcast(node.ctx, x), 0.0) * slope(node, x, *others)
        return xp.where(is_kink, line, node.run(x, *others))

    return Rule(surrogate=surrogate, needed_at=_at_zero)


def _slope_at_minus_one(node: Node, x: Array, *others: Array) -> Array:
    return -node.run(-node.ctx.xp.ones_like(x), *others)


def _flat_where(is_flat: Function) -> Rule:
    """For a reduction, which has the gradient 0 where `is_flat(y)`."""

    def surrogate(node: Node, y: Array, x: Array) -> Array:
        keeps_rank = y.ndim == x.ndim
        kept = y if keeps_rank else node.run(node.detach(x), keepdims=True)
        return node.hold(is_flat(y), node.run(node.hold(is_flat(kept), x)))

    return Rule(surrogate=surrogate, needed_at=lambda node, y, x: is_flat(y))


def _lp_pool(node: Node, y: Array, x: Array) -> Array:
    """No zero has a slope, whether it is the whole of its window or not."""
    return node.hold(y == 0, node.run(node.hold(x == 0, x)))


def _unit_norm(node: Node, y: Array, x: Array) -> Array:
    is_zero = node.ctx.xp.all(x == 0, axis=node.attributes.get("axis", -1), keepdims=True)
    return node.hold(is_zero, node.run(node.hold(is_zero, x)))


def _standardized(node: Node, y: Array, x: Array) -> Array:
    """Where all values are equal, the deviation has no slope, and epsilon alone divides."""
    xp, given, every = node.ctx.xp, node.attributes, range(x.ndim)
    before_opset_9 = [axis for axis in every if axis != 1 or given.get("across_channels")]
    axes = tuple(given.get("axes", before_opset_9) or every)
    is_flat = xp.all(y == 0, axis=axes, keepdims=True)
    move = upcast(node.ctx, xp.where(is_flat, x - node.detach(x), 0.0))
    line = (move - xp.mean(move, axis=axes, keepdims=True)) / given.get("epsilon", 1e-9)
    return xp.where(is_flat, line, node.run(node.hold(is_flat, x)))


def _power(node: Node, y: Array, x: Array, power: Array) -> Array:
    """The slope by the exponent takes a logarithm, so a negative number has none."""
    xp, is_negative = node.ctx.xp, x < 0
    fixed = node.run(xp.where(is_negative, x, 1.0), node.detach(power))
    return xp.where(is_negative, fixed, node.run(xp.where(is_negative, 1.0, x), power))


def _hard_sigmoid(node: Node, y: Array, x: Array) -> Array:
    return node.hold((y == 0) | (y == 1), node.run(x))


def _hard_swish(node: Node, y: Array, x: Array) -> Array:
    return node.ctx.xp.where(x >= 3, x, node.hold(x <= -3, node.run(x)))


def _softplus(node: Node, y: Array, x: Array) -> Array:
    """Formulas that keep their range have two kinks at zero, which cancel only to first order."""
    xp, x = node.ctx.xp, upcast(node.ctx, x)
    is_positive = x > 0
    return xp.where(is_positive, x, 0.0) + xp.log1p(xp.exp(xp.where(is_positive, -x, x)))


def _mish(node: Node, y: Array, x: Array) -> Array:
    return x * node.ctx.xp.tanh(_softplus(node, y, x))


def _log_softmax(node: Node, y: Array, x: Array) -> Array:
    """A result of -inf has finite slopes, so only the rows of NaN are guarded."""
    xp = node.ctx.xp
    unguarded = node.run(node.hold(xp.isnan(y), x))
    return xp.where(y == -inf, unguarded, node.ctx.guard_gradient(node.run, x))


def _log_cum_sum_exp(node: Node, y: Array, x: Array) -> Array:
    xp, x = node.ctx.xp, upcast(node.ctx, x)
    largest = float(xp.finfo(x.dtype).max)
    finite = xp.where(x == inf, largest, xp.where(x == -inf, -largest, x))
    return node.run(finite)


def _has_border(attributes: Mapping[str, Any]) -> bool:
    is_linear = "linear" in attributes.get("mode", "linear")
    return is_linear and attributes.get("padding_mode", "zeros") != "zeros"


def _is_at_border(node: Node, y: Array, x: Array, grid: Array) -> Array:
    """Marks the coordinates that lie on the centre of an outermost pixel, or beyond it."""
    marks, is_aligned = [], node.attributes.get("align_corners")
    for axis, size in enumerate(x.shape[:1:-1]):
        unit = upcast(node.ctx, grid[..., axis]) + 1
        at = unit / 2 * (size - 1) if is_aligned else (unit * size - 1) / 2
        marks.append((at <= 0) | (at >= size - 1))
    return node.ctx.xp.stack(marks, axis=-1)


def _grid_sample(node: Node, y: Array, x: Array, grid: Array) -> Array:
    """torch mirrors the grid into the image first, and gives the border no slope."""
    if node.attributes["padding_mode"] == "reflection":
        turn = (grid + 1) % 4
        mirrored = node.ctx.xp.where(turn <= 2, turn - 1, 3 - turn)
        grid = node.ctx.xp.where(abs(grid) > 1, mirrored, grid)
    return node.run(x, node.hold(_is_at_border(node, y, x, grid), grid))


def _is_singular(node: Node, y: Array, x: Array) -> Array:
    xp = node.ctx.xp
    return xp.abs(y) < xp.finfo(y.dtype).smallest_normal


def _det(node: Node, y: Array, x: Array) -> Array:
    """At a singular U S Vᵀ, this is det(U) det(V) det(S + E) to second order in the move E."""
    xp, x, size = node.ctx.xp, upcast(node.ctx, x), x.shape[-1]
    is_singular = _is_singular(node, y, x)
    each, eye = is_singular[..., None, None], xp.eye(size, dtype=x.dtype, device=node.ctx.device)
    singular = xp.where(each, x, eye)
    u, s, vh = xp.linalg.svd(node.detach(singular))
    move = u.mT @ (singular - node.detach(singular)) @ vh.mT
    own, skipped = xp.sum(move * eye, axis=-1), eye == 1
    # The products of all singular values but two, or on the diagonal, but one.
    rest = xp.prod(xp.where(skipped | skipped[:, None], 1.0, s[..., None, None, :]), axis=-1)
    minors = (own[..., None] * own[..., None, :] - move * move.mT) / 2
    change = xp.sum(rest * xp.where(skipped, move, minors), axis=(-2, -1))
    series = change * xp.linalg.det(u) * xp.linalg.det(vh)
    return xp.where(is_singular, series, node.run(xp.where(each, eye, x)))


def _angle(node: Node, y: Array, a: Array, b: Array) -> Array:
    """atan2, which has the gradient 0 at the origin and at infinity."""
    xp, a, b = node.ctx.xp, upcast(node.ctx, a), upcast(node.ctx, b)
    size = node.detach(xp.maximum(xp.abs(a), xp.abs(b)))
    is_flat = (size == 0) | (size == inf)
    a, b, size = (xp.where(is_flat, 1.0, x) for x in (a, b, size))
    return xp.atan2(a / size, b / size)  # Its derivative squares both.


_GUARDED = Rule(guarded=True)
_AT_ONE = Rule(guarded=True, is_steep=lambda x: abs(x) == 1)

RULES: Mapping[str, Rule] = {
    **dict.fromkeys(("Mul", "Div", "Reciprocal", "Exp", "Expm1", "Log", "Log1p", "Erf"), _GUARDED),
    **dict.fromkeys(("Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh", "Tanh"), _GUARDED),
    **dict.fromkeys(("Asinh", "Atanh", "Softmax", "Sigmoid", "Softsign"), _GUARDED),
    **dict.fromkeys(("Swish", "SwiGLU", "GeGLU", "Activation", "WholePower"), _GUARDED),
    **dict.fromkeys(("Gelu", "QuickGelu", "Mod"), _GUARDED),
    **dict.fromkeys(("Asin", "Acos", "Acosh"), _AT_ONE),
    "Sqrt": Rule(guarded=True, is_steep=lambda x: x == 0),
    "Pow": Rule(
        guarded=True,
        is_steep=lambda x, power: (x == 0) & (power < 1),
        surrogate=_power,
        needed_at=lambda n, y, x, power: x < 0,
        needed_for=1,
    ),
    "Softplus": Rule(guarded=True, surrogate=_softplus, needed_at=_at_zero),
    "Mish": Rule(guarded=True, surrogate=_mish, needed_at=_at_zero),
    "HardSwish": Rule(guarded=True, surrogate=_hard_swish, needed_at=lambda n, y, x: abs(x) == 3),
    "HardSigmoid": Rule(surrogate=_hard_sigmoid, needed_at=lambda n, y, x: (y == 0) | (y == 1)),
    "LeakyRelu": _kink_at_zero(_slope_at_minus_one),
    "PRelu": _kink_at_zero(_slope_at_minus_one),
    "Elu": _kink_at_zero(lambda n, x: n.attributes["alpha"]),
    "Selu": _kink_at_zero(lambda n, x: n.attributes["alpha"] * n.attributes["gamma"]),
    **dict.fromkeys(("ReduceL2", "GlobalLpPool"), _flat_where(lambda y: y == 0)),
    **dict.fromkeys(("ReduceLogSum", "ReduceLogSumExp"), _flat_where(lambda y: y == -inf)),
    "LpPool": Rule(surrogate=_lp_pool, needed_at=_at_zero),
    "LpNormalization": Rule(surrogate=_unit_norm, needed_at=_at_zero),
    "Normalizer": Rule(surrogate=_unit_norm, needed_at=_at_zero),
    "MeanVarianceNormalization": Rule(
        applies=lambda attributes: attributes.get("normalize_variance", True),
        surrogate=_standardized,
        needed_at=lambda n, y, x: y == 0,
    ),
    **dict.fromkeys(("CDist", "Adagrad", "Adam"), Rule(guards_roots=True)),
    "LogSoftmax": Rule(surrogate=_log_softmax, needed_at=lambda n, y, x: ~n.ctx.xp.isfinite(y)),
    "LogCumSumExp": Rule(surrogate=_log_cum_sum_exp, needed_at=lambda n, y, x: abs(x) == inf),
    "GridSample": Rule(
        applies=_has_border,
        surrogate=_grid_sample,
        needed_at=_is_at_border,
        needed_for=1,
    ),
    "Det": Rule(surrogate=_det, needed_at=_is_singular),
}
"""By operator, for the built-in kernels of any domain."""

# The quotient has no slope where x is 0, but the angle has. So the quotient takes the angle's
# derivatives, and Atan hands them on. Of these two rules, neither makes sense alone.
_ATAN2 = {
    "Div": Rule(guarded=True, surrogate=_angle),
    "Atan": Rule(surrogate=lambda node, y, x: x),
}
