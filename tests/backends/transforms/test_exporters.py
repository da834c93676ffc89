"""Sizes, slices and branches that values decide, under `jit` and through the exporters."""

import io
from importlib.resources import files

import numpy as np
import pytest

import onnx_aa as aa
from tests.backends.transforms.libraries import export, grad, record, require_symbols
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse

pytestmark = [pytest.mark.only("torch", "jax"), pytest.mark.x32]

CONSTANTS = """<float half = {0.5}, int64 naught = {0}, int64 unit = {1}, int64[1] zero = {0},
    int64[1] one = {1}, int64[1] two = {2}, int64[2] both = {0, 1}, int64[2] widths = {2, 3}>"""


def model_of(nodes, inputs="float[N, 4] x"):
    return parse(f"g ({inputs}) => (y) {CONSTANTS} {{ {nodes} }}")


def random(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def function_of(library, model):
    function, params = aa.to_function(model, library.name)
    return lambda *inputs: function(params, *inputs)


def check(library, model, function, *inputs):
    feeds = dict(zip((value.name for value in model.graph.input), inputs, strict=True))
    assert_matches(function(*map(library.array, inputs)), run_onnxruntime(model, feeds), 1e-4)


def assert_refuses(function, *inputs, match):
    """What `jax.export` makes cannot raise, and gives NaN instead."""
    try:
        (y,) = aa.to_numpy(function(*inputs))
    except Exception as error:
        assert match in str(error)
    else:
        assert np.isnan(y).all()


FOUND = "m = Greater(x, half)  p = NonZero(m)  t = Transpose(p)  v = GatherND(x, t)"
COUNT = "m = Greater(x, half)  c = Cast<to = 7>(m)  n = ReduceSum<keepdims = 0>(c)"
FROM_DATA = {
    "NonZero": "m = Greater(x, half)  y = NonZero(m)",
    "what NonZero finds": f"{FOUND}  e = Exp(v)  y = ScatterND(x, t, e)",
    "a matrix of it": f"{FOUND}  u = Unsqueeze(v, one)  w = Concat<axis = 1>(u, u)  y = Softmax(w)",
    "its maximum": f"{FOUND}  a = ReduceMax(v)  b = ReduceMin(v, zero)  y = Concat<axis = 0>(a, b)",
    "Compress": "s = ReduceMin<keepdims = 0>(x, one)  m = Less(s, half)"
    "  y = Compress<axis = 0>(x, m)",
    "the best of them": f"{FOUND}  s = Shape(v)  k = Min(s, two)  y, i = TopK(v, k)",
    "a range": f"{COUNT}  y = Range(naught, n, unit)",
    "a shape": f"{COUNT}  u = Unsqueeze(n, zero)  s = Concat<axis = 0>(u, two)"
    "  y = ConstantOfShape(s)",
    "an end": f"{COUNT}  u = Unsqueeze(n, zero)  y = Slice(x, zero, u)",
    "a branch for none": f"""{FOUND}  n = Size(v)  e = Equal(n, naught)
        y = If(e) <then_branch = a () => (q) {{ q = ConstantOfShape(zero) }},
            else_branch = b () => (r) {{ h = ReduceMax(v)  r = Sub(v, h) }}>""",
}


@pytest.mark.only("torch")
@pytest.mark.parametrize("name", FROM_DATA)
def test_torch_exports_a_size_from_data_for_any_count(library, name):
    model, single = model_of(FROM_DATA[name]), np.full((3, 4), 0.25, np.float32)
    exported = export(library, aa.to_torch(model), [("n", 4)], [library.array(random(3, 4))])
    single[1, 2] = 0.75
    for x in (random(6, 4, seed=1), single, single * 0, single + 1):
        check(library, model, exported, x)


@pytest.mark.only("jax")
@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("NonZero", 'NonZero .* node "y": the size of its result .* `outputs=`'),
        ("Compress", 'Compress .* node "y": the size of its result .* `outputs=`'),
        ("a range", 'Range .* node "y", input "n": .* depends on "x"'),
    ],
)
def test_jax_refuses_it_with_the_node_and_the_remedy(library, name, problem):
    with pytest.raises(aa.InvalidArgumentError, match=problem):
        record(library, function_of(library, model_of(FROM_DATA[name])), ())(random(3, 4))


DETECTOR = """g (float[1, N, 4] boxes, float[1, 2, N] scores) => (rows, found)
    <int64[1] most = {3}, float[1] overlap = {0.3}, float[1] least = {0.6}, int64 box = {2}> {
    rows = NonMaxSuppression(boxes, scores, most, overlap, least)
    kept = Gather<axis = 1>(rows, box)
    found = Gather<axis = 1>(boxes, kept)
}"""


def test_a_detector_exports_on_torch_and_is_refused_on_jax(library):
    model, example = parse(DETECTOR), [random(1, 6, 4), random(1, 2, 6)]
    if library.name == "jax":
        with pytest.raises(aa.InvalidArgumentError, match=r"NonMaxSuppression .* `outputs=`"):
            record(library, function_of(library, model), ())(*example)
        return
    shapes = [(1, "n", 4), (1, 2, "n")]
    exported = export(library, aa.to_torch(model), shapes, list(map(library.array, example)))
    for count, scale in [(40, 1), (5, 1), (9, 0.1)]:
        scores = np.round(random(1, 2, count, seed=2) * scale, 1)  # With ties.
        check(library, model, exported, random(1, count, 4, seed=1), scores)


@pytest.mark.only("torch")
def test_torch_exports_a_size_that_is_drawn(library):
    nodes = "s = Shape<end = 1>(x)  z = ConstantOfShape(s)  r = RandomUniformLike<high = 9.0>(z)"
    model = model_of(f"{nodes}  m = ReduceMax(r)  n = Cast<to = 7>(m)  y = ConstantOfShape(n)")
    x = library.array(random(1, 4))
    exported = export(library, aa.to_torch(model), [x.shape], [x])
    assert len(lengths := {len(exported(x)[0]) for _ in range(30)}) > 1 and max(lengths) < 9


@pytest.mark.parametrize("chosen", ["p = NonZero(m)", "f = Mul(i, k)  p = Unique(f)"])
def test_what_shapes_and_constants_decide_is_no_data(library, chosen):
    nodes = "s = Shape(x)  n = Gather(s, naught)  i = Range(naught, n, unit)  k = Mod(i, two)"
    model = model_of(f"{nodes}  m = Equal(k, zero)  {chosen}  y = Gather(x, p)")
    traced = record(library, function_of(library, model), [library.array(random(5, 4))])
    check(library, model, traced, random(5, 4, seed=1))


WINDOWS = {
    "a sum": "s = Unsqueeze(i, zero)  e = Add(s, two)  y = Slice(x, s, e)",
    "a block": "j = Add(i, unit)  a = Mul(i, one)  b = Mul(j, one)  y = Slice(x, a, b, zero)",
    "two axes": "u = Unsqueeze(i, zero)  s = Concat<axis = 0>(u, zero)  e = Add(s, widths)"
    "  y = Slice(x, s, e, both)",
    "a width from a shape": "w = Shape<start = 1>(x)  h = Div(w, two)  s = Reshape(i, one)"
    "  e = Add(h, s)  y = Slice(x, s, e, zero, one)",
}


@pytest.mark.parametrize("name", WINDOWS)
def test_slice_of_a_fixed_width_at_a_traced_start(library, name):
    model = model_of(WINDOWS[name], "float[N, 4] x, int64 i")
    example = [library.array(x) for x in (random(5, 4), np.array(0))]
    exported = export(library, function_of(library, model), [("n + 2", 4), ()], example)
    for start in (0, 3, 5, -4):
        check(library, model, exported, random(7, 4), np.array(start))
    for start in (5, -9):
        assert_refuses(exported, example[0], library.array(np.array(start)), match="past an end")


@pytest.mark.only("jax")
def test_such_a_slice_has_a_gradient(library):
    function = function_of(library, model_of(WINDOWS["a sum"], "float[N, 4] x, int64 i"))
    gradient = record(library, grad(library, lambda x, i: function(x, i)[0].sum()), ())
    assert gradient(random(4, 4), 1)[:, 0].tolist() == [0, 1, 1, 0]


def test_a_loop_whose_last_slice_is_shorter_stays_right(library):
    model = parse("""g (float[5] x) => (y)
        <int64 trips = {3}, float start = {0}, int64[1] two = {2}> {
        y = Loop(trips, "", start) <body = b (int64 i, bool going, float old) => (going, new) {
            s = Mul(i, two)  e = Add(s, two)  part = Slice(x, s, e)
            total = ReduceSum<keepdims = 0>(part)  new = Add(old, total)
        }>
    }""")
    x = np.float32([1, 2, 4, 8, 16])
    traced = record(library, function_of(library, model), [library.array(x)])
    assert traced(library.array(x))[0] == 31


@pytest.mark.only("torch")
def test_a_branch_for_other_shapes_is_refused_when_it_is_chosen(library):
    branches = """then_branch = a () => (p) { p = Reshape(x, widths) },
        else_branch = b () => (q) { q = Neg(x) }"""
    model = model_of(f"y = If(c) <{branches}>", "float[N, 4] x, bool c")
    example = [library.array(x) for x in (random(3, 4), np.array(False))]
    exported = export(library, function_of(library, model), [(3, 4), ()], example)
    check(library, model, exported, random(3, 4, seed=1), np.array(False))
    assert_refuses(exported, example[0], library.array(np.array(True)), match="12 elements")


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    "node",
    [
        'p = Pad<mode = "reflect">(x, pads)',
        'p = Resize<mode = "cubic">(x, , , sizes)',
        "s = Shape(x)  f = Cast<to = 1>(s)  m = ReduceSum(f)  w = Pad(x, pads)  p = Mul(w, m)",
    ],
)
def test_a_branch_may_make_tables(library, node):
    model = parse(f"""g (float[2, 3] x, bool c) => (y)
        <int64[4] pads = {{0, 0, 0, 1}}, int64[2] sizes = {{2, 4}}> {{
        y = If(c) <then_branch = a () => (p) {{ {node} }},
            else_branch = b () => (q) {{ q = Pad(x, pads) }}>
    }}""")
    example = [library.array(x) for x in (random(2, 3), np.array(True))]
    exported = export(library, aa.to_torch(model), [(2, 3), ()], example)
    for flag in (True, False):
        check(library, model, exported, random(2, 3, seed=1), np.array(flag))


@pytest.mark.only("torch")
@pytest.mark.filterwarnings("ignore")
def test_jit_trace_follows_shape_arithmetic(library):
    import torch

    nodes = "s = Shape(x)  n = Gather(s, naught)  u = Unsqueeze(n, zero)"
    model = model_of(f"{nodes}  t = Concat<axis = 0>(two, u, two)  y = Reshape(x, t)")
    traced = torch.jit.trace(aa.to_torch(model), library.array(random(3, 4)))
    check(library, model, traced, random(3, 4, seed=1))


@pytest.mark.only("torch")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_torchscript_exporter_is_refused(library):
    import torch

    require_symbols(library)
    module = aa.to_torch(files("onnx_aa") / "data" / "digits.onnx")
    for outer in (module, torch.nn.Sequential(module)):
        with pytest.raises(aa.InvalidArgumentError, match=r"aa\.save"):
            torch.onnx.export(outer, (torch.ones(1, 1, 8, 8),), io.BytesIO(), dynamo=False)


@pytest.mark.only("torch")
@pytest.mark.full
@pytest.mark.parametrize("freezing", [False, True])
def test_aotinductor_takes_shared_constants_and_names_as_text(library, tmp_path, freezing):
    import torch

    require_symbols(library)
    model = parse("""g (float[2, 1, 4] x, bool c) => (y)
        <float[1, 1, 2] w = {1, -2}, float half = {0.5}, int64 first = {0}, int64[1] odd = {7}> {
        scaled = Mul(w, half)  a = Conv(x, scaled)  b = Mul(a, half)  row = Gather(b, first)
        y = If(c) <then_branch = t () => (p) { p = Add(row, half) },
            else_branch = e () => (q) { q = Reshape(row, odd) }>
    }""")
    model.graph.node[-1].attribute[1].g.node[0].name = '"); abort(); //\\'
    example = tuple(library.array(x) for x in (random(2, 1, 4), np.array(True)))
    with torch.no_grad():
        file = torch._inductor.aoti_compile_and_package(
            torch.export.export(aa.to_torch(model), example),
            package_path=str(tmp_path / "model.pt2"),
            inductor_configs={"freezing": freezing},
        )
    compiled = torch._inductor.aoti_load_package(file)
    check(library, model, compiled, random(2, 1, 4, seed=1), np.array(True))


@pytest.mark.only("torch")
@pytest.mark.libraries
@pytest.mark.full
def test_the_dynamo_exporter_writes_a_valid_model(library):
    import torch

    path, x = files("onnx_aa") / "data" / "digits.onnx", random(2, 1, 8, 8)
    model = torch.onnx.export(
        aa.to_torch(path).eval(), (library.array(x),), dynamo=True
    ).model_proto
    results = run_onnxruntime(model, {model.graph.input[0].name: x})
    assert_matches(results, run_onnxruntime(path, {"images": x}), 1e-4, 1e-5)


REGROUPED = "g (float[N, 3] x) => (y) <int64[2] s = {3, -1}> { y = Reshape(x, s) }"
STRIDED = """g (float[2, 2, L] x) => (y) <float[2, 2, 1] w = {1, 2, 3, 4}, float zero = {0}> {
    a = Conv<strides = [2]>(x, w) b = ConvTranspose<strides = [2]>(a, w)
    s = ReduceSum<keepdims = 0>(b) c = Greater(s, zero)
    y = If(c) <then_branch = t () => (p) { p = Neg(b) }, else_branch = e () => (q) { q = Abs(b) }>
}"""


@pytest.mark.only("torch")
@pytest.mark.parametrize(("text", "shape"), [(REGROUPED, ("n", 3)), (STRIDED, (2, 2, "n"))])
def test_torch_exports_computed_sizes_with_no_condition_on_them(library, text, shape):
    model = parse(text)
    example, *others = (random(*(n if d == "n" else d for d in shape)) for n in (7, 9, 12))
    exported = export(library, aa.to_torch(model), [shape], [library.array(example)])
    for x in others:
        check(library, model, lambda x: [y.detach() for y in exported(x)], x)
