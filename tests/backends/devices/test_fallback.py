"""A node that the device cannot run goes to NumPy alone, and never without a word."""

import warnings
from dataclasses import replace

import numpy as np
import onnx.parser
import pytest

import onnx_aa as aa
from onnx_aa.core import transfer
from tests.support import assert_matches, parse

pytestmark = [pytest.mark.only("torch", "jax", "strict"), pytest.mark.filterwarnings("error")]

X = np.array([[-1, 2], [3, -4]], "f")
CHAIN = "g (float[2,2] x) => (float[2,2] y) { a = Neg(x)  b = Relu(a)  y = Add(b, x) }"
CHAIN_RESULT = np.maximum(-X, 0) + X
STRINGS = "g (float[2,2] x) => (float[2,2] y) { s = Cast<to=8>(x)  y = Cast<to=1>(s) }"


def lacking_relu(runner, error=None):
    """Make the runner's library raise where it meets Relu. Returns the list of attempts."""
    attempts = []

    def relu(ctx, x):
        attempts.append(x)
        raise error or NotImplementedError("no relu on this chip.\nThese chips have it: ...")

    runner.backend = replace(runner.backend, overrides={"relu": relu})
    return attempts


def fallbacks(session):
    return [(p.node, p.backend, p.reason) for p in session.placement() if p.is_fallback]


@pytest.mark.parametrize("optimize", [False, True])
def test_node_that_raises_runs_in_numpy_and_warns_once(library, optimize):
    lacking_relu(library)
    session = library.session(CHAIN, fallback="warn", optimize=optimize)
    assert fallbacks(session) == []
    with pytest.warns(aa.FallbackWarning, match='Relu .*node "b": .* no relu on this chip') as seen:
        results = [session.run(["y", "b"], {"x": library.array(X)}) for _ in range(2)]
    assert len(seen) == 1
    assert_matches(results[1], [CHAIN_RESULT, np.maximum(-X, 0)])
    assert not transfer.is_on_host(results[1][1])
    assert fallbacks(session) == [("b", "numpy", f"{library.backend} says: no relu on this chip")]


def test_allow_is_silent_but_shows_in_the_placement(library):
    lacking_relu(library)
    session = library.session(CHAIN, fallback="allow")
    assert_matches(session.run(None, {"x": X}), [CHAIN_RESULT])
    assert [node for node, *_ in fallbacks(session)] == ["b"]


def test_error_policy_refuses_with_the_librarys_message(library):
    lacking_relu(library)
    session = library.session(CHAIN, fallback="error")
    for _ in range(2):
        with pytest.raises(aa.DispatchError, match=r'^Relu .*"b": \S+ says: no relu') as raised:
            session.run(None, {"x": X})
    assert isinstance(raised.value.__cause__, NotImplementedError)
    assert fallbacks(session) == []


def test_only_the_missing_part_of_a_fused_layer_leaves(library):
    lacking_relu(library)
    model = """g (float[2,2] x) => (float[2,2] y)
    <float[2,2] w = {1, 0, 0, 2}, float[2] b = {1, 1}> {
        p = MatMul(x, w)  s = Add(p, b)  y = Relu(s)
    }"""
    session = library.session(model)
    assert_matches(session.run(None, {"x": X}), [np.maximum(X * [1, 2] + 1, 0).astype("f")])
    assert [node for node, *_ in fallbacks(session)] == ["y"]


def test_node_in_a_branch_leaves_alone(library):
    lacking_relu(library)
    model = """g (bool c, float[2,2] x) => (float[2,2] y) {
        y = If(c) <then_branch = t () => (float[2,2] r) { r = Relu(x) },
                   else_branch = e () => (float[2,2] n) { n = Neg(x) }>
    }"""
    session = library.session(model)
    assert_matches(session.run(None, {"c": np.array(True), "x": X}), [np.maximum(X, 0)])
    assert [node for node, *_ in fallbacks(session)] == ["r"]


@pytest.mark.parametrize(
    ("error", "ours"),
    [
        (ValueError("shapes differ"), aa.InvalidArgumentError),
        (MemoryError("out of memory"), aa.DispatchError),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), aa.DispatchError),
    ],
)
def test_mistakes_and_lack_of_memory_are_not_retried(library, error, ours):
    attempts = lacking_relu(library, error)
    session = library.session(CHAIN)
    with pytest.raises(ours, match=str(error)) as raised:
        session.run(None, {"x": X})
    assert raised.value.__cause__ is error
    assert (len(attempts), fallbacks(session)) == (1, [])


def test_mistake_that_only_numpy_gets_to_see_is_no_fallback(library):
    def matmul(ctx, a, b):
        raise NotImplementedError

    library.backend = replace(library.backend, overrides={"matmul": matmul})
    context = aa.EagerContext()
    session = library.session("g (float[?,?] x) => (float[?,?] y) { y = MatMul(x, x) }")
    with pytest.raises(aa.InvalidArgumentError, match=r"\[1, 2\]"):
        session.run(None, {"x": X[:1]})
    with aa.use(library.backend), pytest.raises(aa.InvalidArgumentError):
        context.dispatch("MatMul", [[1.0, 2.0]], [[1.0, 2.0]])
    assert fallbacks(session) == []


def test_users_kernel_is_not_retried(library):
    def relu(ctx, x):
        if ctx.xp is library.backend.xp:
            raise NotImplementedError("not yet")
        return x

    with pytest.raises(aa.DispatchError, match="not yet"):
        library.run_model(CHAIN, {"x": X}, kernels={"Relu": relu})


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize("transform", ["grad", "vmap"])
def test_nothing_is_retried_under_a_transform(library, transform):
    functions = pytest.importorskip("jax" if library.name == "jax" else "torch.func")
    lacking_relu(library)
    session = library.session(CHAIN)
    function = getattr(functions, transform)(lambda x: session.run(None, {"x": x})[0].sum())
    with pytest.raises(aa.DispatchError, match=r"no relu on this chip.* traced or need gradients"):
        function(library.array(X[None] if transform == "vmap" else X))


def test_eager_call_falls_back_and_warns_once(library):
    lacking_relu(library)
    context = aa.EagerContext()
    with aa.use(library.backend):
        with pytest.warns(aa.FallbackWarning, match="no relu on this chip") as seen:
            results = [context.dispatch("Relu", x) for x in ([-1.0, 2.0], [-1.0], [-1.0])]
        with pytest.raises(aa.DispatchError, match="no relu on this chip"):
            aa.EagerContext(fallback="error").dispatch("Relu", [1.0])
    assert len(seen) == 1
    assert not transfer.is_on_host(results[0])
    assert_matches(results[0], np.array([0, 2], "f"))


def test_graph_in_an_eager_call_warns_or_refuses(library):
    branch = onnx.parser.parse_graph(
        """b () => (float[1] y) {
            c = Constant<value=string[1] {"2.5"}>()  y = Cast<to=1>(c)
        }"""
    )
    arguments = {"cond": library.array(np.array(True)), "then_branch": branch}
    with pytest.warns(aa.FallbackWarning, match=r"If .*Cast .*cannot compute in string"):
        y = aa.EagerContext().dispatch("If", **arguments, else_branch=branch)
    assert_matches(y, np.array([2.5], "f"))
    with pytest.raises(aa.DispatchError, match="forbids"):
        aa.EagerContext(fallback="error").dispatch("If", **arguments, else_branch=branch)


LATE = """<ir_version: 10, opset_import: ["" : 21, "mine" : 1]>
g (float[2,2] x) => (float[2,2] y) { a = mine.Same(x)  %s }"""


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [("y = Relu(a)", "no relu on this chip"), ("s = Cast<to=8>(a)  y = Cast<to=1>(s)", "string")],
)
def test_node_after_a_users_kernel_is_reported(library, nodes, reason):
    lacking_relu(library)
    options = {"kernels": {"mine.Same": lambda ctx, x: x}}
    session = library.session(LATE % nodes, fallback="warn", **options)
    with pytest.warns(aa.FallbackWarning, match=reason):
        session.run(None, {"x": abs(X)})
    assert_matches(session.run(None, {"x": abs(X)}), [abs(X)])
    assert "y" in [node for node, *_ in fallbacks(session)]
    with pytest.raises(aa.DispatchError, match=f"{reason}.* forbids"):
        library.run_model(LATE % nodes, {"x": X}, fallback="error", **options)


def test_warning_that_is_made_an_error_stays_what_it_is(library):
    lacking_relu(library)
    with warnings.catch_warnings(action="error"), pytest.raises(aa.FallbackWarning):
        library.run_model(CHAIN, {"x": X}, fallback="warn")


def test_missing_type_is_reported_when_the_session_is_made(library):
    with pytest.warns(aa.FallbackWarning, match="cannot compute in string"):
        session = aa.Session(parse(STRINGS), library.backend)
    assert_matches(session.run(None, {"x": X}), [X])
    with pytest.raises(aa.DispatchError, match="cannot compute in string"):
        aa.Session(parse(STRINGS), library.backend, fallback="error")


@pytest.mark.only("torch")
def test_torchs_own_refusals_are_recognised(library):
    import torch

    with pytest.raises(RuntimeError) as no_kernel:
        torch.ones(2, dtype=torch.int32).softmax(0)
    with pytest.raises(RuntimeError) as mistake:
        torch.ones(2) + torch.ones(3)
    is_unsupported = aa.get_backend("torch").is_unsupported
    assert [is_unsupported(raised.value) for raised in (no_kernel, mistake)] == [True, False]


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("MPS: Unsupported Border padding mode"),
        RuntimeError("Not implemented for long on MPS"),
        RuntimeError("ConvTranspose 3D is not supported on MPS"),
        TypeError("Cannot convert a MPS Tensor to float64 dtype as MPS doesn't support float64"),
    ],
)
def test_what_mps_lacks_is_not_blamed_on_the_arguments(library, error):
    backend = aa.get_backend("torch")
    assert (backend.is_unsupported(error), backend.is_argument_error(error)) == (True, False)
