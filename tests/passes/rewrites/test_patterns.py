"""Patterns fuse, their near misses keep their meaning, and results stay as they were."""

import re
from math import inf

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx_aa as aa
from onnx_aa.passes.rewrites.graph import Operation
from onnx_aa.runtime.plan import Timeline
from tests.oracles import run_onnxruntime
from tests.passes.rewrites.graphs import build, check, normal
from tests.passes.rewrites.patterns import MASK, PATTERNS, SEEN, typed
from tests.support import assert_matches

every_pattern = pytest.mark.parametrize("name", PATTERNS)


def run(runner, name, feeds=None, weights=None, swap=("", ""), **options):
    pattern = PATTERNS[name]
    feeds, weights = pattern.feeds | (feeds or {}), typed(pattern.weights | (weights or {}))
    return check(
        runner, pattern.nodes.replace(*swap), feeds, weights, opset=pattern.opset, **options
    )


@pytest.fixture
def spelt_out(monkeypatch):
    """The fused operators whose kernels left their work to the nodes that they stand for."""
    declined, spell_out = [], Operation.spell_out
    monkeypatch.setattr(Operation, "spell_out", lambda n: declined.append(n.op) or spell_out(n))
    return declined


@every_pattern
def test_pattern_runs_as_one_kernel_and_agrees_with_onnxruntime(backend, name, spelt_out):
    pattern = PATTERNS[name]
    assert run(backend, name) == pattern.becomes
    assert spelt_out == []
    model = build(pattern.nodes, pattern.feeds, typed(pattern.weights), opset=pattern.opset)
    expected = run_onnxruntime(model, pattern.feeds)
    assert_matches(backend.run_model(model, pattern.feeds), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["linear", "gemm_reshape_silu", "layer_norm", "rms_norm", "conv"])
def test_pattern_fuses_when_its_weights_are_fed(library, name, spelt_out):
    pattern = PATTERNS[name]
    fed = {key: x for key, x in pattern.weights.items() if x.dtype == np.float32}
    assert run(library, name, fed, {key: x * 0 for key, x in fed.items()}) == pattern.becomes
    assert spelt_out == []


@every_pattern
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.only("numpy", "torch")
def test_pattern_fuses_in_other_float_types(library, name, dtype):
    pattern = PATTERNS[name]
    feeds, weights = typed(pattern.feeds, dtype), typed(pattern.weights, dtype)
    names = check(library, pattern.nodes, feeds, weights, opset=pattern.opset)
    assert [name for name in names if name != "Cast" or dtype != np.float16] == pattern.becomes


@every_pattern
@pytest.mark.only("numpy")
def test_each_intermediate_can_be_asked_for(library, name):
    for value in re.findall(r"(\w+) = ", PATTERNS[name].nodes)[:-1]:
        run(library, name, outputs=("y", value))


@st.composite
def near_misses(draw, pattern):
    """The arguments of `check` for a pattern that is changed in a few small ways."""
    nodes, opset = pattern.nodes, pattern.opset
    feeds, weights, outputs = dict(pattern.feeds), dict(pattern.weights), ["y"]
    made = re.findall(r"(\w+) = ", nodes)
    for change in draw(st.lists(st.sampled_from(CHANGES), min_size=1, max_size=2, unique=True)):
        arrays = draw(st.sampled_from([feeds, weights or feeds]))
        name = draw(st.sampled_from([n for n in arrays if re.search(rf"\b{n}\b", nodes)] or ["x"]))
        x = arrays.get(name)
        is_float = x is not None and x.dtype.kind == "f"
        if change == "value" and is_float:
            arrays[name] = x * draw(st.sampled_from([1.01, 2, -1, 0]))
        elif change == "shape" and x is not None and x.dtype.kind != "i":
            arrays[name] = draw(st.sampled_from(RESHAPINGS))(np.asarray(x))
        elif change == "fed" and is_float:
            feeds[name] = x
        elif change == "axis":
            axis = draw(st.sampled_from([0, 1, 2, 3, -2]))
            nodes = re.sub(
                r"(ax[ei]s=\[?)-?\d", rf"\g<1>{axis}", nodes, count=draw(st.integers(0, 1))
            )
        elif change == "keepdims":
            nodes = nodes.replace("ReduceMean<", "ReduceMean<keepdims=0,", 1)
        elif change == "operator":
            nodes = nodes.replace(*draw(st.sampled_from(SWAPS)), 1)
        elif change == "order":
            call = draw(
                st.sampled_from(re.findall(r"(?:Add|Mul|Div|Sub)\(\w+, \w+\)", nodes) or [""])
            )
            nodes = nodes.replace(call, re.sub(r"\((\w+), (\w+)\)", r"(\2, \1)", call))
        elif change == "shared":
            nodes += f" extra = Identity({draw(st.sampled_from(made))})"
            outputs.append("extra")
        elif change == "opset" and opset < 18:
            opset = draw(st.sampled_from([9, 11, 13]))
    dtype = draw(st.sampled_from([np.float32, np.float64]))
    return nodes, typed(feeds, dtype), typed(weights, dtype), tuple(outputs), opset


CHANGES = ["value", "shape", "fed", "axis", "keepdims", "operator", "order", "shared", "opset"]
SWAPS = [
    ("Add(", "Sub("),
    ("Sub(", "Add("),
    (" Mul(", " Add("),
    ("Div(", "Mul("),
    ("Sqrt(", "Abs("),
]
RESHAPINGS = [
    lambda x: x[None],
    lambda x: np.stack([x, x]),
    lambda x: x[..., None],
    lambda x: x.reshape(*(1,) * (5 - x.ndim), *x.shape),
    lambda x: x[0] if x.ndim else x,
    lambda x: x[:1] if x.ndim else x,
    lambda x: x[:0] if x.ndim else x,
    lambda x: x[..., :1] if x.ndim else x,
]


@every_pattern
@pytest.mark.only("numpy", "torch", "strict")  # JAX would compile for each new shape.
def test_near_misses_give_the_same_results_and_errors(library, name):
    @settings(max_examples=3 * settings().max_examples)
    @given(near_misses(PATTERNS[name]))
    def compare(arguments):
        with np.errstate(all="ignore"):
            check(library, *arguments)

    with np.errstate(all="ignore"):
        compare()


@pytest.mark.parametrize(
    ("name", "weights", "swap"),
    [
        ("gelu", {"root": np.float64(1.414)}, ("", "")),
        ("gelu", {"half": np.full(4, 0.5)}, ("", "")),
        ("gelu", {}, ("Mul(x, a)", "Mul(d, a)")),
        ("gelu_tanh", {"k": np.float64(0.0447)}, ("", "")),
        ("gelu_tanh", {"three": np.float64(5)}, ("", "")),
        ("rms_norm", {}, ("[-1]", "[-2]")),
        ("rms_norm", {"one": np.float64(2), "two": np.float64(6)}, ("", "")),
        ("attention", {}, ("axis=-1", "axis=-2")),
        ("attention_guarded", {"zero": np.float64(1)}, ("", "")),
        ("attention_where_seen", {"hidden": np.float64(-2)}, ("", "")),
    ],
)
@pytest.mark.only("numpy")
def test_near_miss_is_left_alone(library, name, weights, swap):
    assert PATTERNS[name].becomes[0] not in run(library, name, None, weights, swap)


@pytest.mark.parametrize(
    ("name", "feeds", "swap"),
    [
        ("layer_norm", {}, ("[-1]", "[1]")),
        ("linear", {"b": normal(2, 2, 1, 4)}, ("", "")),
        ("attention_guarded", {"mask": normal(3, 2, 2, 4, 4)}, ("", "")),
        ("attention_guarded", {}, ("axis=3", "axis=2")),
    ],
)
@pytest.mark.only("numpy", "torch", "strict")
def test_shapes_that_a_fused_kernel_cannot_take_run_as_written(
    library, name, feeds, swap, spelt_out
):
    assert run(library, name, feeds, None, swap) == PATTERNS[name].becomes
    assert spelt_out


@pytest.mark.parametrize(
    ("name", "mask", "hidden", "row"),
    [
        ("attention_scaled_after", MASK - np.float32([[inf], [0], [0], [0]]), -inf, np.nan),
        ("attention_guarded", MASK - np.float32([[inf], [0], [0], [0]]), -inf, 0),
        ("attention_guarded", np.full((4, 4), np.finfo(np.float32).min), -inf, "mean"),
        ("attention_where_hidden", SEEN.T, -inf, np.nan),
        ("attention_where_hidden", SEEN.T, -1e9, "mean"),
    ],
)
def test_a_query_that_sees_no_key_gives_what_the_nodes_would(backend, name, mask, hidden, row):
    pattern, weights = PATTERNS[name], {"hidden": np.float64(hidden)}
    assert run(backend, name, {"mask": mask}, weights) == ["*Attention"]
    feeds = pattern.feeds | {"mask": mask}
    (y,) = backend.run_model(build(pattern.nodes, feeds, typed(pattern.weights | weights)), feeds)
    mean = feeds["v"].mean(axis=2)
    assert_matches(y[:, :, 0], mean if row == "mean" else np.full_like(mean, row))


@pytest.mark.parametrize("name", ["attention", "attention_guarded", "attention_where_seen"])
@pytest.mark.parametrize("poisoned", "qkv")
def test_nan_reaches_the_same_results_in_fused_attention(backend, name, poisoned):
    x = PATTERNS[name].feeds[poisoned].copy()
    x[0, 0, 2, 3] = np.nan
    assert run(backend, name, {poisoned: x}) == ["*Attention"]


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.only("numpy", "torch", "strict")
def test_attention_without_a_heads_axis_fuses(library, rank, spelt_out):
    feeds = {name: normal(*(3, 4, 4)[-rank:], seed=seed) for seed, name in enumerate("qkv")}
    assert run(library, "attention_scaled_after", feeds) == ["*Attention"]
    assert spelt_out == []


def test_dynamic_quantisation_keeps_every_rounding(backend, spelt_out):
    nodes = """a, s, z = DynamicQuantizeLinear(x) m = MatMulInteger(a, w, z, wz)
        c = Cast<to=1>(m) t = Mul(s, ws) u = Mul(c, t) y = Add(b, u)"""
    feeds, w = {"x": normal(2, 3, 4)}, (normal(4, 4) * 40).astype(np.int8)
    weights = {"w": w, "wz": np.int8([0, 1, 2, 3]), "ws": normal(4, seed=1), "b": normal(4)}
    expected = ["DynamicQuantizeLinear", "Mul", "*QuantizedLinear"]
    assert check(backend, nodes, feeds, weights) == expected
    assert spelt_out == []
    model = build(nodes, feeds, weights)
    plain = backend.run_model(model, feeds, optimize=False)
    assert_matches(backend.run_model(model, feeds), plain, rtol=0, atol=0)


@pytest.mark.only("numpy")
def test_operators_with_the_broadcasting_of_opset_6_are_left_alone(library):
    nodes = "m = MatMul(x, w) y = Add<broadcast=1, axis=0>(m, b)"
    weights = {"w": normal(4, 4, seed=1), "b": normal(4)}
    assert check(library, nodes, {"x": normal(4, 4)}, weights, opset=6) == ["*Linear", "Add"]


@pytest.mark.only("numpy")
def test_batch_normalization_in_training_is_not_folded(library):
    swap = ("epsilon=0.25", "training_mode=1")
    assert run(library, "conv_and_batch_norm", swap=swap) == ["Conv", "BatchNormalization"]


@pytest.mark.only("numpy", "torch")
@pytest.mark.parametrize("opset", [11, 17])
def test_attention_fuses_in_bfloat16_where_softmax_takes_only_float32(library, opset):
    feeds = PATTERNS["attention_scaled_after"].feeds
    nodes = "m = MatMul(q, k) a = Add(m, mask) p = Softmax<axis=3>(a) y = MatMul(p, v)"
    model = build(nodes, feeds, opset=opset)
    session, timeline = library.session(model, float_dtype="bfloat16"), Timeline(library.backend)
    with timeline.recording():
        y = aa.to_numpy(session(feeds)["y"]).astype(np.float32)
    assert {span.operator for span in timeline.spans} & {"Attention", "Softmax"} == {"Attention"}
    assert_matches(y, run_onnxruntime(model, feeds)[0], atol=0.05)
