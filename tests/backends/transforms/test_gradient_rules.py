"""The gradients that the rules give, and that a program without gradients holds no rule."""

import importlib
import itertools

import numpy as np
import pytest
from scipy import special

import onnx_aa as aa
from onnx_aa.dispatch.gradients import RULES
from onnx_aa.kernels._kernel import KERNELS
from onnx_aa.research.atlas import kinks
from tests.backends.transforms.libraries import at_once, grad, record
from tests.backends.transforms.test_one_gradient import forward
from tests.load.test_atan2 import CONSTANTS, TORCH
from tests.passes.rewrites.graphs import build
from tests.support import assert_matches, parse

pytestmark = pytest.mark.only("torch", "jax")
f = np.float32


def transforms(runner):
    return importlib.import_module("torch.func" if runner.name == "torch" else "jax")


def function_of(runner, nodes, x):
    shape = ", ".join(map(str, x.shape))
    session = runner.session(f"g (float[{shape}] x) => (y) <float c = {{0.5}}> {{ {nodes} }}")
    return lambda x: session.run(None, {"x": x})[0]


def test_each_rule_names_an_operator():
    assert RULES.keys() <= {op_type for _, op_type in KERNELS}


@pytest.mark.parametrize("kink", kinks(), ids=lambda kink: kink.node)
def test_gradient_at_a_kink_is_the_one_in_the_atlas(library, kink):
    function = function_of(library, f"y = {kink.node}", f(kink.x))

    def both(x):
        def loss(x):
            return function(x).sum()

        return grad(library, loss)(x), forward(library, loss, x, x * 0 + 1)

    found = at_once(library, both)(library.array(f(kink.x)))
    assert_matches(found, [f(kink.slopes), np.array(np.sum(kink.slopes), f)], rtol=1e-4)


@pytest.mark.only("torch")
@pytest.mark.parametrize("kink", [k for k in kinks() if k.torch], ids=lambda kink: kink.node)
def test_the_atlas_quotes_torch(kink):
    import torch

    if kink.node.startswith("HardSwish") and torch.__version__ < "2.8":
        pytest.skip("this torch has the slopes from between the two kinks")
    x = torch.tensor(f(kink.x), requires_grad=True)
    eval(kink.torch, {"x": x, "c": torch.tensor([0.5]), "F": torch.nn.functional}).sum().backward()
    assert_matches(x.grad, f(kink.slopes), rtol=1e-4)


def test_softplus_is_smooth_at_zero_also_when_spelt_with_kinks(library):
    x = f([-1, 0, 2])
    nodes = """zero = Sub(c, c) one = Add(c, c) top = Max(x, zero) size = Abs(x) minus = Neg(size)
        small = Exp(minus) total = Add(small, one) rest = Log(total) y = Add(top, rest)"""
    spelt = function_of(library, nodes, x)
    first = grad(library, lambda x: spelt(x).sum())
    assert_matches(at_once(library, first)(library.array(x)), special.expit(x))
    first = grad(library, lambda x: library.call("Softplus", x).sum())
    second = at_once(library, grad(library, lambda x: first(x).sum()))
    assert_matches(second(library.array(x)), special.expit(x) * special.expit(-x))


@pytest.mark.parametrize("optimize", [True, False])
def test_an_exported_atan2_is_smooth_on_the_y_axis(library, optimize):
    b, a = f([1, -2, 3, 1, 1e-30, 1e30, 0]), f([0, -0.0, 4, 1e-30, 0, -1e30, 0])
    session = library.session(build(TORCH, {"b": b, "a": a}, CONSTANTS), optimize=optimize)

    def loss(point):
        return session.run(None, dict(zip("ba", point, strict=True)))[0].sum()

    found = at_once(library, grad(library, loss))([library.array(b), library.array(a)])
    squares = np.float64(a) ** 2 + np.float64(b) ** 2 + 1e-300
    assert_matches(found, [f(a / squares), f(-b / squares)], atol=1e-37)


def test_a_users_kernel_in_an_atan2_keeps_its_gradient(library):
    b, a = f([3]), f([4])
    kernels = {"Div": lambda ctx, a, b: a / b}
    session = library.session(build(TORCH, {"b": b, "a": a}, CONSTANTS), kernels=kernels)
    gradient = grad(library, lambda b: session({"b": b, "a": library.array(a)})["y"].sum())
    assert_matches(gradient(library.array(b)), f([4 / 25]))


@pytest.mark.parametrize("rank", [4, 3, 2, 0])
def test_det_has_the_derivatives_of_its_polynomial(library, rank):
    x = np.float64([[2, 1, 0, 1], [1, 3, 1, 0], [0, 1, 4, 2], [1, 0, 2, 5]])
    x[rank:] = 2 * x[0] if rank else 0
    signs = {p: np.linalg.det(np.eye(4)[list(p)]) for p in itertools.permutations(range(4))}
    first, second = np.zeros((4, 4)), np.zeros((4,) * 4)
    for (p, sign), i in itertools.product(signs.items(), range(4)):
        first[i, p[i]] += sign * np.prod([x[k, p[k]] for k in range(4) if k != i])
        for j in set(range(4)) - {i}:
            rest = [x[k, p[k]] for k in range(4) if k not in (i, j)]
            second[i, p[i], j, p[j]] += sign * np.prod(rest)

    gradient = grad(library, lambda x: library.call("Det", x))
    both = at_once(library, lambda x: (gradient(x), transforms(library).jacfwd(gradient)(x)))
    assert_matches(both(library.array(x)), [first, second], atol=1e-9)


@pytest.mark.parametrize("op_type", ["ScatterElements", "ScatterND"])
def test_a_scatter_that_multiplies_has_a_forward_derivative(library, op_type):
    at = np.int64([0, 0, 1]).reshape((3, 1) if op_type == "ScatterND" else 3)
    jacobian = transforms(library).jacfwd(
        lambda updates: library.call(op_type, f([2, 5]), at, updates, reduction="mul")
    )
    found = at_once(library, jacobian)(library.array(f([3, 4, 7])))
    assert_matches(found, f([[8, 6, 0], [0, 0, 5]]))


@pytest.mark.only("torch")
@pytest.mark.parametrize(("op_type", "gates"), [("Attention", 0), ("LSTM", 4), ("GRU", 3)])
def test_dual_tensors_pass_what_torch_would_fuse(library, op_type, gates):
    import torch

    random = np.random.default_rng(0)
    shapes = [(64, 2, 4), (1, 4 * gates, 4), (1, 4 * gates, 4)] if gates else [(1, 2, 3, 4)] * 3
    x, *others = (library.array(random.normal(size=shape).astype(f)) for shape in shapes)
    options = {"hidden_size": 4} if gates else {}
    options |= {"linear_before_reset": 1} if op_type == "GRU" else {}

    def loss(x):
        y = library.call(op_type, x, *others, **options)
        return (y[0] if isinstance(y, tuple) else y).sum()

    expected = torch.func.grad(loss)(x).sum().numpy()
    assert_matches(forward(library, loss, x, torch.ones_like(x)), expected, rtol=1e-4)


RULED = """g (float[2, 2] x) => (y) <float[2] w = {1, 2}> {
    p = Mul(x, w)  s = Softmax(p)  r = Sqrt(s)  l = LeakyRelu(r)  h = HardSigmoid(l)  y = Det(h)
}"""


@pytest.mark.only("torch")
def test_an_exported_module_holds_no_rule():
    import torch

    def operations():
        program = torch.export.export(aa.to_torch(parse(RULED)).eval(), (torch.ones(2, 2),))
        return [node.target for node in program.graph.nodes]

    found = operations()
    with torch.no_grad():
        assert found == operations()


@pytest.mark.only("jax")
def test_a_jitted_function_holds_no_rule_until_it_is_differentiated(library, monkeypatch):
    import jax

    def operations():
        function, params = aa.to_function(parse(RULED), "jax")
        text = jax.export.export(jax.jit(function))(params, np.ones((2, 2), f)).mlir_module()
        return text.count("stablehlo.")

    found = operations()
    for op_type in list(RULES):
        monkeypatch.delitem(RULES, op_type)
    assert found == operations()


def test_a_graph_that_is_differentiated_later_keeps_the_rules(library):
    x = library.array(f([[2, 6], [1, 3]]))
    example = x.clone().requires_grad_() if library.name == "torch" else x
    recorded = record(library, lambda x: library.call("Det", x), [example])
    assert_matches(grad(library, recorded)(x), f([[3, -1], [-6, 2]]), atol=1e-4)


def test_forward_mode_nests_through_a_guard(library):
    def loss(x):
        return library.call("Where", x > 0, library.call("Log", x), 0.0).sum()

    jacfwd = transforms(library).jacfwd
    found = at_once(library, jacfwd(jacfwd(loss)))(library.array(f([0, 2])))
    assert_matches(found, f([[0, 0], [0, -0.25]]))


def test_a_power_of_a_negative_number_has_no_slope_by_its_exponent(library):
    gradient = grad(library, lambda point: library.call("Pow", *point).sum())
    found = at_once(library, gradient)(library.array([f([-3, 2]), f([2])]))
    assert_matches(found, [f([-6, 4]), f([4 * np.log(2)])])


def test_a_distance_of_zero_has_no_gradient(library):
    rows, options = f([[0, 0], [3, 4]]), {"metric": "euclidean", "domain": "com.microsoft"}
    gradient = grad(library, lambda a: library.call("CDist", a, rows, **options).sum())
    assert_matches(at_once(library, gradient)(library.array(rows[:1])), f([[-0.6, -0.8]]))


def test_an_optimiser_at_rest_has_a_gradient(library):
    zero, options = f([0]), {"epsilon": 0.5, "domain": "ai.onnx.preview.training"}

    def loss(g):
        return library.call("Adagrad", f([1]), np.int64([0]), zero, g, zero, **options)[0].sum()

    assert_matches(at_once(library, grad(library, loss))(library.array(zero)), f([-2]))


@pytest.mark.parametrize("opset", [1, 13])
def test_equal_values_are_standardised_by_epsilon_alone(library, opset):
    def loss(x):
        return library.call("MeanVarianceNormalization", x, opset=opset)[0, 0, 0, 0]

    found = at_once(library, grad(library, loss))(library.array(np.ones((1, 2, 1, 2), f)))
    assert_matches(found, f([[[[5e8, -5e8]], [[0, 0]]]]))
