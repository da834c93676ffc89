"""What is compiled around data-dependent shapes, control flow and fallbacks."""

import numpy as np
import pytest

import onnx_aa as aa
from tests.runtime.compiling.models import CHAIN, floats
from tests.support import assert_matches

pytestmark = pytest.mark.only("torch", "jax")


def chain(source, result):
    """Just enough nodes to be worth compiling."""
    a, b, c = (f"{result}_{letter}" for letter in "abc")
    return f"""
        {a} = Neg({source})
        {b} = Mul({a}, {source})
        {c} = Exp({b})
        {result} = Add({c}, {source})
    """


def test_work_that_needs_no_data_dependent_shape_goes_into_the_first_stretch(compiler):
    text = f"""g (float[4] x) => (float[1, N] y, float[4] z) <float zero = {{0}}> {{
        {chain("x", "a")}
        positive = Greater(x, zero)
        where = NonZero(positive)
        picked = Gather(a, where)
        {chain("picked", "y")}
        {chain("a", "z")}
    }}"""
    session = compiler.session(text)
    for x, count in ([1, -1, 2, -2], 2), ([-3, 1, -1, 1], 2), ([1, 1, 1, -1], 3):
        compiler.check(session, text, x=np.float32(x))
        assert compiler.count == count
    assert compiler.calls == 6


def test_a_few_trivial_steps_are_not_compiled(compiler):
    text = """g (float[4] x) => (int64[N, 1] y) {
        a = Neg(x)
        b = NonZero(a)
        y = Transpose(b)
    }"""
    compiler.check(compiler.session(text), text, x=np.float32([0, 1, 0, 2]))
    assert compiler.count == 0


@pytest.mark.only("jax")
def test_of_many_stretches_only_those_with_weights_are_compiled(compiler):
    parts = [
        f"{chain(f'x{i}', f'y{i}')} x{i + 1} = Compress<axis = 0>(y{i}, keep)" for i in range(5)
    ]
    text = f"""g (float[2] x0, bool[2] keep) => (y) <float[2] w = {{1, 2}}> {{
        {" ".join(parts)}
        {chain("x5", "z")}
        y = Mul(z, w)
    }}"""
    compiler.check(compiler.session(text), text, x0=floats(2), keep=np.ones(2, bool))
    assert compiler.count == 1


def test_a_computed_tensor_may_decide_a_shape(compiler):
    text = f"""g (float[2] x) => (float[N] y) {{
        {chain("x", "a")}
        total = ReduceSum(a)
        size = Cast<to = 7>(total)
        ones = ConstantOfShape<value = float[1] {{1}}>(size)
        y = Mul(ones, total)
    }}"""
    session = compiler.session(text)
    for x in ([1, 2], [3, 4]):
        compiler.check(session, text, x=np.float32(x))
    assert (compiler.count, compiler.calls) == (1, 2)


def test_a_fallback_runs_between_stretches(compiler):
    text = f"""g (string[2] words) => (float[2] y) {{
        x = Cast<to = 1>(words)
        {chain("x", "y")}
    }}"""
    session = compiler.session(text, fallback="allow")
    for words in (["1", "2"], ["0.5", "-1"]):
        compiler.check(session, text, words=np.array(words, dtype=object))
    assert (compiler.count, compiler.calls) == (1, 2)


def test_a_feed_that_decides_a_branch_is_part_of_the_signature(compiler):
    text = f"""g (float[2] x, bool flag) => (float[N] y) {{
        y = If(flag) <
            then_branch = a () => (float[2] first) {{ {chain("x", "first")} }},
            else_branch = b () => (float[4] second) {{ second = Concat<axis = 0>(x, x) }}
        >
    }}"""
    session = compiler.session(text)
    for seed, flag in enumerate([True, False, True]):
        compiler.check(session, text, x=floats(2, seed=seed), flag=np.array(flag))
    assert (compiler.count, compiler.calls) == (2, 3)


@pytest.mark.parametrize("other", ["Neg(x)", "Concat<axis = 0>(x, x)"])
def test_a_branch_on_data_is_taken_afresh_and_is_compiled(compiler, other):
    text = f"""g (float[2] x) => (float[N] y) <float zero = {{0}}> {{
        total = ReduceSum<keepdims = 0>(x)
        positive = Greater(total, zero)
        y = If(positive) <
            then_branch = a () => (float[2] first) {{ {chain("x", "first")} }},
            else_branch = b () => (float[N] second) {{ second = {other} }}
        >
    }}"""
    session = compiler.session(text)
    for x in ([1, 2], [-1, -2], [3, -1]):
        compiler.check(session, text, x=np.float32(x))
    is_in_lax = compiler.name == "jax" and other == "Neg(x)"
    assert (compiler.count, compiler.calls) == (1, 3 if is_in_lax else 2)


def test_a_long_loop_is_not_unrolled(compiler):
    text = f"""g (float[2] x) => (float[2] y, float[20, 2] ys) <int64 trips = {{20}}> {{
        y, ys = Loop(trips, , x) <
            body = b (int64 i, bool go, float[2] old) => (bool more, float[2] new, float[2] row) {{
                more = Identity(go)
                {chain("old", "new")}
                row = Identity(new)
            }}
        >
    }}"""
    session = compiler.session(text)
    for seed in range(2):
        compiler.check(session, text, x=floats(2, seed=seed))
    assert (compiler.count, compiler.calls) == (1, 2 if compiler.name == "jax" else 40)


def test_a_loop_whose_end_depends_on_data_keeps_its_limit(compiler):
    text = """g (float x) => (float y) <float most = {100}, bool yes = {1}> {
        y = Loop("", yes, x) <
            body = b (int64 i, bool go, float old) => (bool more, float new) {
                new = Add(old, old)
                more = Less(new, most)
            }
        >
    }"""
    session = compiler.session(text, limits=aa.Limits(max_loop_trips=10))
    for x in (1, 30):
        compiler.check(session, text, x=np.array(x, np.float32))
    with pytest.raises(aa.LimitError, match=r"Loop.*10 trips"):
        aa.to_numpy(session.run(None, {"x": np.float32(-1)}))


@pytest.mark.parametrize("steps", [2, 30])
def test_a_recurrent_layer_is_compiled_unless_torch_would_unroll_many_steps(compiler, steps):
    text = f"""g (float[T, 1, 2] x, float[1, 12, 2] w, float[1, 12, 3] r) => (float[T, 1, 1, 3] y)
    {{
        {chain("x", "a")}
        hidden = LSTM<hidden_size = 3>(a, w, r)
        {chain("hidden", "y")}
    }}"""
    feeds = {"x": floats(steps, 1, 2), "w": floats(1, 12, 2), "r": floats(1, 12, 3)}
    compiler.check(compiler.session(text), text, **feeds)
    assert compiler.calls == (2 if (compiler.name, steps) == ("torch", 30) else 1)


@pytest.mark.only("jax")
def test_trees_are_left_to_the_interpreter(compiler):
    text = """g (float[N, 1] x) => (y) {
        y = ai.onnx.ml.TreeEnsembleRegressor<
            n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2],
            nodes_featureids = [0, 0, 0], nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"],
            nodes_values = [0.0, 0.0, 0.0], nodes_truenodeids = [1, 0, 0],
            nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0], target_nodeids = [1, 2],
            target_ids = [0, 0], target_weights = [3.0, 4.0]
        >(x)
    }"""
    assert_matches(compiler.session(text)(x=np.float32([[-1], [1]]))["y"], np.float32([[3], [4]]))
    assert compiler.count == 0


def test_a_sequence_crosses_the_compiled_function(compiler):
    text = """g (seq(float[2]) xs, float[2] x) => (seq(float[2]) ys) {
        a = Neg(x)
        ys = SequenceInsert(xs, a)
    }"""
    session = compiler.session(text)
    for seed in range(2):
        compiler.check(session, text, xs=[floats(2, seed=seed + 2)], x=floats(2, seed=seed))
    assert compiler.count == 1


def test_a_users_kernel_that_reads_values_is_interpreted(compiler):
    def neg(ctx, x):
        return x * -float(ctx.xp.sum(x))

    session = compiler.session(CHAIN, kernels={"Neg": neg})
    for x in (np.float32([1, 2]), np.float32([0.5, 0.25])):
        assert_matches(session.run(None, {"x": x}), [np.exp(-x * x * x.sum()) + x])


def test_a_users_kernel_is_traced_once(compiler):
    calls = []

    def neg(ctx, x):
        calls.append(x.shape)
        return -x

    session = compiler.session(CHAIN, kernels={"Neg": neg})
    for seed in range(3):
        compiler.check(session, CHAIN, x=floats(2, seed=seed))
    assert len(calls) == 1
