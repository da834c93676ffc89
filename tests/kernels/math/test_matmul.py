"""Matrix products and determinants."""

import gc

import ml_dtypes
import numpy as np
import onnx.parser
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx_aa as aa
from tests.kernels.floats import assert_microsoft_agrees, normal
from tests.support import assert_matches

sizes = st.integers(0, 3)


def full_range(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


@given(st.data(), sizes, st.sampled_from([np.float32, np.float64]))
def test_matmul_is_numpys(backend, data, depth, dtype):
    left = data.draw(st.sampled_from([(), (0,), (2,), (3, 2), (2, 1, 2)]))
    right = data.draw(st.sampled_from([(depth,), (depth, 0), (depth, 2), (3, depth, 2)]))
    a, b = normal(*left, depth, dtype=dtype), normal(*right, seed=1, dtype=dtype)
    assert_matches(backend.run("MatMul", a, b), a @ b)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_integer_matmul_is_exact_and_wraps(backend, dtype):
    a, b = full_range(dtype, 2, 300), full_range(dtype, 300, 3)
    assert_matches(backend.run("MatMul", a, b), a @ b)


@pytest.mark.x32
def test_integer_matmul_is_exact_without_64_bits(library):
    a, b = full_range(np.int32, 2, 300), full_range(np.int32, 300)
    assert_matches(library.run("MatMul", a, b), a @ b)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_accumulate_in_float32(backend, dtype):
    a, expected = np.ones((2, 4096), dtype), np.full((2, 2), 4096, dtype)
    assert_matches(backend.run("MatMul", a, a.T), expected)
    assert_matches(backend.run("Gemm", a, a, np.zeros(2, dtype), transB=1), expected)
    assert_matches(backend.run("Einsum", a, a, equation="ik,jk"), expected)


@given(sizes, sizes, st.booleans(), st.sampled_from([1.0, 0.5]), st.sampled_from([1.0, -2.0]))
def test_gemm_takes_any_rank_since_opset_29(backend, rank, depth, transposed, alpha, beta):
    a, b = normal(*(2, 3, 2)[:rank], depth), normal(depth, 3)
    c = normal(*(*a.shape[:-1], 3)[-depth:])
    given_a = a.swapaxes(-1, -2) if transposed and rank else a
    y = backend.run("Gemm", given_a, b, c, alpha=alpha, beta=beta, transA=int(transposed))
    assert_matches(y, alpha * (a @ b) + beta * c)


def test_gemm_ignores_c_when_beta_is_zero(backend):
    a, c = normal(2, 2), np.full(2, np.nan, np.float32)
    assert_matches(backend.run("Gemm", a, a, c, beta=0.0), a @ a)


def test_integer_gemm_is_exact_for_whole_factors_and_truncates_otherwise(library):
    big, one = np.array([[2**60 + 1]]), np.array([[1]])
    assert_matches(library.run("Gemm", big, one, one, alpha=3.0, beta=-2.0), 3 * big - 2)
    assert_matches(library.run("Gemm", -7 * one, one, one, alpha=0.5), -2 * one)


def test_gemm_broadcasts_only_when_told_before_opset_7(library):
    a, c = normal(2, 2), normal(2)
    assert_matches(library.run("Gemm", a, a, c, broadcast=1, opset=6), a @ a + c)
    with pytest.raises(aa.InvalidArgumentError, match=r'"C" has the shape \[2\]'):
        library.run("Gemm", a, a, c, opset=6)


@pytest.mark.parametrize(
    ("a", "b", "options"),
    [
        ((2, 3, 4), (5, 4), {"transB": 1, "alpha": 0.5}),
        ((4,), (4, 5), {"transA": 1}),
        ((3, 2, 4), (4, 2, 5), {"transBatchA": 1, "transBatchB": 1}),
        ((4, 2, 1, 3), (2, 1, 4, 5), {"transBatchA": 1, "transA": 1}),
    ],
)
def test_fused_matmul(backend, a, b, options):
    assert_microsoft_agrees(backend, "FusedMatMul", normal(*a), normal(*b), **options)


@given(st.integers(0, 7), sizes, st.integers(1, 4), st.booleans())
@pytest.mark.full_on_jax
def test_grouped_matmul_multiplies_each_row_by_its_groups(backend, tokens, picks, groups, skewed):
    x, weights, bias = normal(tokens, 3), normal(groups, 3, 2), normal(groups, 2)
    chosen = np.random.default_rng(0).integers(groups, size=(tokens, picks))
    chosen = np.maximum(chosen, groups - 2) if skewed else chosen
    y = backend.run("GroupedMatMul", x, weights.mT, chosen, bias, transB=1)
    assert_matches(y, np.einsum("mk,mskn->msn", x, weights[chosen]) + bias[chosen])


@pytest.mark.x32
def test_grouped_matmul_without_64_bits(library):
    x, weights, chosen = normal(2, 3), normal(2, 3, 2), np.array([[1], [0]], np.int32)
    y = library.run("GroupedMatMul", x, weights, chosen)
    assert_matches(y, np.einsum("mk,mskn->msn", x, weights[chosen]))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bA,Ac", [(2, 3), (3, 2)]),
        ("aB", [(2, 3)]),
        ("iij->ji", [(2, 2, 3)]),
        ("iii", [(2, 2, 2)]),
        ("...ij, ...jk -> k...i", [(2, 1, 2, 3), (1, 3, 3, 2)]),
        ("ij,ij->j", [(2, 1), (2, 3)]),
        ("ij,ij->", [(2, 1), (2, 3)]),
        (",i", [(), (3,)]),
        ("ij,jk", [(2, 0), (0, 3)]),
        ("ij,kl,jk->il", [(2, 3), (2, 3), (3, 2)]),
    ],
)
def test_einsum_is_numpys(backend, equation, shapes):
    operands = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    y = backend.run("Einsum", *operands, equation=equation)
    assert_matches(y, np.einsum(equation, *operands))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_small_integer_einsum_wraps(library, dtype):
    a, b = full_range(dtype, 2, 5), full_range(dtype, 5, 3)
    y = library.run("Einsum", a, b, equation="ij,jk->k")
    assert_matches(y, np.einsum("ij,jk->k", a, b))


@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2), (1, 1), (2, 1, 5, 5)])
def test_det(library, shape):
    x = normal(*shape, dtype=np.float64)
    assert_matches(library.run("Det", x), np.linalg.det(x))


@pytest.mark.parametrize(
    ("op_type", "shapes", "options", "message"),
    [
        ("MatMul", [(2, 3), (2, 3)], {}, "as many columns"),
        ("MatMul", [(), (1,)], {}, "as many columns"),
        ("Gemm", [(2, 2, 2), (2, 2)], {"opset": 13}, '"A" has the shape'),
        ("Gemm", [(1, 2), (2, 2), (2, 2)], {}, "does not broadcast"),
        ("Einsum", [(2, 3)], {"equation": "ii"}, "must be equal"),
        ("Einsum", [(2, 3)], {"equation": "i"}, "must name 2 axes"),
        ("Einsum", [(2, 3)], {"equation": "ij->k"}, "only the operands' letters"),
        ("Einsum", [(2, 3)], {"equation": "i1"}, "in letters"),
        ("Det", [(2, 3)], {}, r"Give it the shape \[2, 2\]"),
    ],
)
def test_refusals(backend, op_type, shapes, options, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        backend.run(op_type, *(normal(*shape) for shape in shapes), **options)


def test_negative_groups_are_refused(library):
    with pytest.raises(aa.InvalidArgumentError, match="index -1 is out of range"):
        library.run("GroupedMatMul", normal(1, 3), normal(2, 3, 2), np.array([[-1]]))


@pytest.mark.only("torch")
@pytest.mark.parametrize("most_to_pack", [0, 2**24])
def test_a_tied_weight_gives_the_same_packed_or_not(library, monkeypatch, most_to_pack):
    monkeypatch.setattr("onnx_aa_backends.torch.onednn._MOST_TO_PACK", most_to_pack)
    x, table = np.random.default_rng(0).standard_normal((2, 128, 64), dtype=np.float32)
    graph = onnx.parser.parse_graph("g (x) => (y) { w = Transpose(table) y = MatMul(x, w) }")
    session = aa.Session(graph, library.backend, weights={"table": table})
    assert_matches(session({"x": x})["y"], x @ table.T, atol=1e-4)


@pytest.mark.parametrize("shape", [(2304, 512), (512, 2304), (2305, 512)])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("rows", [(), (1,), (1, 1)])
def test_one_row_against_a_large_weight(library, shape, order, rows):
    rng = np.random.default_rng(0)
    x, w = (
        rng.standard_normal((*rows, shape[0]), np.float32),
        rng.standard_normal(shape, np.float32),
    )
    b, r = rng.standard_normal((2, shape[1]), np.float32)
    lead = "w = Identity(stored)" if order == "C" else "w = Transpose(stored)"
    nodes = "p = MatMul(x, w) q = Add(p, b) s = Add(q, r) y = Relu(s)"
    graph = onnx.parser.parse_graph(f"g (x, r) => (y) {{ {lead} {nodes} }}")
    weights = {"stored": w if order == "C" else w.T.copy(), "b": b}
    found = library.run_model(graph, {"x": x, "r": r.reshape(*rows, -1)}, weights=weights)
    expected = np.maximum(x.astype(np.float64) @ w + b + r, 0).astype(np.float32)
    assert_matches(found, [expected], atol=3e-4)


def test_only_a_constant_weight_is_kept_in_another_order_and_it_goes_with_its_session():
    from onnx_aa_backends._prepacking import _forms

    def copies():
        gc.collect()
        return sum(map(len, _forms.values()))

    graph = onnx.parser.parse_graph("g (x) => (y) { y = Gemm(x, w) }")
    x, w, before = np.ones((1, 2304), np.float32), np.ones((2304, 512), np.float32), copies()
    session = aa.Session(graph, weights={"w": w})
    assert_matches(session({"x": x})["y"], x @ w)
    assert copies() == before + 1
    del session
    assert copies() == before

    fn, params = aa.to_function(
        onnx.parser.parse_graph("g (x, w) => (y) { y = Gemm(x, w) }"), "numpy"
    )
    for value in (2, 3):
        w[:] = value
        assert_matches(fn(params, x, w), [x @ w])
