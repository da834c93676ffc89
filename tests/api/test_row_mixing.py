"""`aa.map_batches` gives the results of the whole array, or refuses the model."""

import numpy as np
import pytest

import onnx_aa as aa
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse

pytestmark = pytest.mark.libraries

ROWS = np.random.default_rng(0).normal(size=(7, 4)).astype("f")
CONSTANTS = """<
    int64 zero = {0}, int64 one = {1}, int64 four = {4}, float huge = {1000},
    int64[1] first = {0}, int64[1] second = {1}, int64[1] last = {-1}, int64[1] front = {-999},
    int64[2] wide = {4, -1}, int64[2] halves = {-1, 2}, float[4] w = {1, 2, 3, 4}
>"""
COUNT = "s = Shape(x)  n = Gather(s, zero)"
MIXING = {
    "ReduceMean": "m = ReduceMean(x, first)  y = Sub(x, m)",
    "ReduceMax": "m = ReduceMax(x)  c = Greater(m, huge)  y = Where(c, huge, x)",
    "Softmax": "p = Softmax<axis = 0>(x)  c = Greater(p, huge)  y = Where(c, p, x)",
    "CumSum": "c = Greater(x, huge)  i = Cast<to = 7>(c)  t = CumSum(i, zero)  y = Cast<to = 1>(t)",
    "Gemm": "t = Gemm<transB = 1>(x, x)  y = MatMul(t, x)",
    "Slice": "y = Slice(x, last, front, first, last)",
    "Reshape": "t = Reshape(x, wide)  y = Transpose(t)",
    "BatchNormalization": "y, a, b = BatchNormalization<training_mode = 1>(x, w, w, w, w)",
    "DynamicQuantizeLinear": "q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)",
    "Gather": f"{COUNT}  t = Cast<to = 1>(n)  c = Greater(t, huge)  y = Where(c, huge, x)",
    "RandomUniformLike": "t = RandomUniformLike<seed = 1.0>(x)  y = Add(x, t)",
    "RandomNormal": "t = RandomNormal<shape = [4]>()  y = Add(x, t)",
    "Scan": """t, y = Scan<num_scan_inputs = 1, body = b (old, row) => (new, out) {
        new = Add(old, row)  out = Identity(new) }>(w, x)""",
    "SequenceAt": """q = SplitToSequence<axis = 0>(x)  head = SequenceAt(q, zero)
        a = SequenceErase(q, zero)  b = SequenceInsert(a, head)
        y = ConcatFromSequence<axis = 0>(b)""",
}
APART = {
    "along features": "p = Softmax<axis = 1>(x)  t = CumSum(p, one)  y = CastLike(t, x)",
    "a constant of its type": "t = CastLike(four, x)  y = Mul(x, t)",
    "another size": "s = Shape(x)  k = Gather(s, one)  t = Cast<to = 1>(k)  y = Div(x, t)",
    "merged with heads": "h = Reshape(x, halves)  p = Softmax(h)  s = Shape(x)  y = Reshape(p, s)",
    "time first": """t = Transpose(x)  h = Reshape(t, last)  p = Tanh(h)  u = Reshape(p, wide)
        y = Transpose(u)""",
    "an element of each row": f"""{COUNT}  r = Range(zero, n, one)  o = Mul(r, four)
        i = ArgMax<axis = 1, keepdims = 0>(x)  j = Add(i, o)  flat = Reshape(x, last)
        t = Gather(flat, j)  u = Unsqueeze(t, second)  y = Sub(x, u)""",
    "a loop over rows": f"""{COUNT}  y = Loop<body = b (int64 i, bool go) => (go, out) {{
        row = Gather(x, i)  out = Softmax(row) }}>(n, "")""",
    "a sequence of columns": """q = SplitToSequence<axis = 1>(x)  k = SequenceLength(q)
        t = ConcatFromSequence<axis = 1>(q)  c = Cast<to = 1>(k)  y = Mul(t, c)""",
    "idle dropout": "y = Dropout<seed = 1>(x)",
}


def model_of(nodes):
    return parse(f"g (float[N,4] x) => (float[N,4] y) {CONSTANTS} {{ {nodes} }}")


def in_chunks(model, rows):
    import dask.array

    lazy = aa.map_batches(model, {"x": dask.array.from_array(ROWS, (rows, 4))})
    return [lazy["y"].compute(scheduler="sync")]


@pytest.mark.parametrize("op_type", MIXING)
def test_the_node_that_mixes_rows_is_named(op_type):
    with pytest.raises(aa.InvalidArgumentError, match=f"^{op_type} .*depend on the chunks"):
        in_chunks(model_of(MIXING[op_type]), 4)


def test_one_chunk_may_mix_its_rows():
    assert_matches(in_chunks(model_of(MIXING["ReduceMean"]), -1), [ROWS - ROWS.mean(axis=0)])


@pytest.mark.parametrize("name", APART)
def test_rows_that_stay_apart_give_the_results_of_the_whole(name):
    model = model_of(APART[name])
    assert_matches(in_chunks(model, 3), run_onnxruntime(model, {"x": ROWS}))


def test_each_row_may_draw_its_own_numbers():
    (y,) = in_chunks(model_of("t = RandomNormalLike(x)  y = Add(x, t)"), 3)
    assert len(np.unique(y - ROWS)) == ROWS.size


@pytest.mark.models
def test_a_transformer_runs_unless_its_rows_share_a_scale():
    import dask.array

    from benchmarks.models import MODELS

    model = MODELS["minilm"]
    feeds = {name: x[:1, :12].reshape(3, 4) for name, x in model.feeds().items()}
    chunked = {name: dask.array.from_array(x, (2, 4)) for name, x in feeds.items()}
    (lazy,) = aa.map_batches(model.path(), chunked).values()
    expected = run_onnxruntime(model.path(), feeds)
    assert_matches([lazy.compute(scheduler="sync")], expected, atol=1e-4)
    with pytest.raises(aa.InvalidArgumentError, match=r"DynamicQuantizeLinear .* mixes rows"):
        aa.map_batches(MODELS["minilm_int8"].path(), chunked)
