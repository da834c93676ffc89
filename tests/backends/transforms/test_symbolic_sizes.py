"""Graphs that are traced with symbolic sizes, and are right at other sizes than the example's."""

import warnings

import numpy as np
import pytest
from onnx import numpy_helper

import onnx_aa as aa
from tests.backends.transforms.libraries import export
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse

pytestmark = [pytest.mark.only("torch", "jax"), pytest.mark.x32]

SHAPE = ("b", 4, "h + 8", "w + 8")
EXAMPLE, OTHERS = (2, 4, 11, 14), [(3, 4, 20, 9), (1, 4, 10, 17)]
SIZES = "s = Shape(x)  h = Shape<start = 2, end = 3>(x)  w = Shape<start = 3>(x)"
CONSTANTS = {
    **{name: np.int64([n]) for n, name in enumerate(["zero", "one", "two", "three", "four"])},
    "last": np.int64([-1]),
    "back": np.int64([-2]),
    "far": np.int64([2**63 - 1]),
    "far_back": np.int64([-(2**63)]),
    "naught": np.int64(0),
    "unit": np.int64(1),
    "pair": np.int64([-1, 2]),
    "margins": np.int64([0, 0, 2, 1, 0, 0, 3, -1]),
    "half": np.float32(0.5),
    "most": np.float32(0.7),
    "double": np.float32([1, 1, 2, 2]),
    "uneven": np.float32([1, 1, 1.5, 0.75]),
    "rounded": np.float32([1, 1, 0.7, 0.7]),
    "table": np.arange(12, dtype=np.float32),
    "filters": np.random.default_rng(0).standard_normal((4, 4, 3, 3), np.float32),
    "split_filters": np.random.default_rng(1).standard_normal((4, 2, 3, 2), np.float32),
    "gates": np.random.default_rng(2).standard_normal((1, 16, 4), np.float32) / 2,
}
RESIZE = "t = Concat<axis = 0>(w, h)  y = Resize<axes = [2, 3], %s>(x, , , t)"
MODE = "coordinate_transformation_mode"
POOL = "kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1]"
ROWS = "r = ReduceMean<keepdims = 0>(x, two)  v = Transpose<perm = [2, 0, 1]>(r)"
CASES = {
    "shape as a result": "n = Size(x)  u = Unsqueeze(n, zero)  y = Concat<axis = 0>(s, u)",
    "size as data": "f = Cast<to = 1>(w)  r = Sqrt(f)  y = Div(x, r)",
    "reshape": "n = Mul(h, w)  t = Concat<axis = 0>(zero, last, n)  y = Reshape(x, t)",
    "flatten": "f = Flatten<axis = 3>(x)  y = Softmax<axis = 0>(f)",
    "expand": "t = Concat<axis = 0>(h, last)  e = Equal(t, last)  u = Where(e, one, t)"
    "  y = Expand(table, u)",
    "comparison": "e = Equal(s, one)  g = Greater(h, w)  y = Xor(e, g)",
    "choice of a size": "g = Less(h, w)  n = Where(g, h, w)  y = ConstantOfShape(n)",
    "quotient": "d = Sub(h, w)  q = Div(d, three)  m = Mod(d, four)  a = Abs(q)  n = Add(a, m)"
    "  y = ConstantOfShape(n)",
    "half a size": "f = Cast<to = 1>(h)  p = Mul(f, half)  r = Ceil(p)  n = Cast<to = 7>(r)"
    "  y = ConstantOfShape(n)",
    "a multiple": "f = Cast<to = 1>(h)  p = Mul(f, half)  r = Ceil(p)  d = Div(r, half)"
    "  n = Cast<to = 7>(d)  y = ConstantOfShape(n)",
    "einsum": 'y = Einsum<equation = "bchw,bdhw->bcd">(x, x)',
    "einsum of three": 'y = Einsum<equation = "...hw,...hv,...hv->...wv">(x, x, x)',
    "expand to a higher rank": "t = Concat<axis = 0>(three, s)  y = Expand(x, t)",
    "rounded share": "f = Cast<to = 1>(h)  p = Mul(f, most)  r = Floor(p)  n = Cast<to = 7>(r)"
    "  y = ConstantOfShape(n)",
    "range": "n = Squeeze(h)  y = Range(unit, n, unit)",
    "range by NonZero": "o = ConstantOfShape<value = int64[1] {1}>(h)  y = NonZero(o)",
    "float range": "n = Squeeze(h)  f = Cast<to = 1>(n)  o = Cast<to = 1>(unit)"
    "  y = Range(o, f, o)",
    "slice": "a = Slice(x, one, last, two)  y = Slice(a, zero, far, three, two)",
    "backward slice": "a = Slice(x, back, far_back, two, back)  y = Concat<axis = 2>(a, x)",
    "split": "y, z = Split<axis = 2, num_outputs = 2>(x)",
    "tile": "t = Concat<axis = 0>(one, one, w, two)  y = Tile(x, t)",
    "pad": "y = Pad(x, margins)",
    "reflect": 'y = Pad<mode = "reflect">(x, margins)',
    "pad to a multiple": "n = Neg(w)  m = Mod(n, four)  t = Concat<axis = 0>(m, zero, zero, zero)"
    "  p = Reshape(t, pair)  q = Slice(p, last, far_back, zero, last)  r = Reshape(q, last)"
    "  a = Concat<axis = 0>(two, three)  y = Pad(x, r, , a)",
    "triangle": "t = Trilu(x)  y = CumSum(t, last)",
    "gather elements": "i = ArgMax<axis = 2>(x)  y = GatherElements<axis = 2>(x, i)",
    "top k": "y, i = TopK(x, three)",
    "normalization": "a = LayerNormalization<axis = 2>(x, x)  y = MeanVarianceNormalization(a)",
    "product": "t = Transpose<perm = [0, 1, 3, 2]>(x)  p = MatMul(x, t)  a = Softmax(p)"
    "  y = MatMul(a, x)",
    "convolution": "y = Conv<strides = [2, 1], pads = [1, 2, 1, 0], dilations = [1, 2]>"
    "(x, filters)",
    "same padding": 'y = Conv<strides = [2, 2], auto_pad = "SAME_LOWER">(x, filters)',
    "transposed": "y = ConvTranspose<strides = [2, 2], pads = [1, 0, 0, 1], group = 2>"
    "(x, split_filters)",
    "max pool": f"y = MaxPool<{POOL}, ceil_mode = 1>(x)",
    "positions of maxima": f"z, y = MaxPool<{POOL}>(x)",
    "average pool": f"y = AveragePool<{POOL}, ceil_mode = 1>(x)",
    "global pool": "a = GlobalAveragePool(x)  m = GlobalMaxPool(x)  y = Add(a, m)",
    "nearest": "y = Resize(x, , double)",
    "nearest by a fraction": "y = Resize(x, , uneven)",
    "nearest to sizes": RESIZE % f'{MODE} = "asymmetric", nearest_mode = "floor"',
    "linear by a rounded scale": 'y = Resize<mode = "linear">(x, , rounded)',
    "linear to sizes": RESIZE % f'mode = "linear", {MODE} = "align_corners"',
    "cubic": RESIZE % f'mode = "cubic", {MODE} = "pytorch_half_pixel"',
    "recurrence": f"{ROWS}  y = LSTM<hidden_size = 4>(v, gates, gates)",
    "branch on a size": "m = Min(h, far)  l = Less(m, w)  g = Squeeze(l)  y = If(g) <"
    "then_branch = a () => (p) { p = Neg(x) },  else_branch = b () => (q) { q = Exp(x) }>",
}
NOT_PADDED = {"top k"}
"""A compiled session on JAX compiles these for each size."""
SAMPLE = ["expand", "rounded share", "backward slice", "pad to a multiple", "max pool", "cubic"]
NAMES = [pytest.param(name, marks=[] if name in SAMPLE else pytest.mark.full) for name in CASES]


def model_of(nodes):
    model = parse(f"g (float[B, 4, H, W] x) => (y) {{ {SIZES}  {nodes} }}")
    model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in CONSTANTS.items())
    return model


def picture(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def exported(library, model, **options):
    session = library.session(model, **options)
    example = library.array(picture(EXAMPLE))
    return export(library, lambda x: session.run(None, {"x": x}), [SHAPE], [example])


def check(library, model, function, shapes):
    for x in map(picture, shapes):
        ((found,), (expected,)) = function(library.array(x)), run_onnxruntime(model, {"x": x})
        found = aa.to_numpy(found).astype(expected.dtype)  # With x64 off, JAX narrows integers.
        assert_matches(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_export_is_right_at_other_sizes(library, name):
    model = model_of(CASES[name])
    check(library, model, exported(library, model), OTHERS)


@pytest.mark.full
@pytest.mark.parametrize("name", ["expand", "convolution", "transposed", "average pool", "nearest"])
def test_export_node_for_node_on_portable_primitives(library, name):
    model, library.native = model_of(CASES[name]), False
    check(library, model, exported(library, model, optimize=False), OTHERS)


@pytest.mark.only("jax")
@pytest.mark.parametrize("name", NAMES)
def test_padding_of_a_compiled_session_changes_nothing(library, name, monkeypatch):
    monkeypatch.setattr("onnx_aa.runtime.compiling.versions._BEFORE_PADDING", 0)
    model = model_of(CASES[name])
    session = library.session(model, compile=True)
    shapes = [(2, 4, 9, 9), (3, 4, 11, 14), (4, 4, 16, 10), (2, 4, 13, 16)]
    with warnings.catch_warnings(record=True, action="always") as caught:
        check(library, model, lambda x: session.run(None, {"x": x}), shapes)
    reasons = [str(each.message) for each in caught if each.category is aa.FallbackWarning]
    assert bool(reasons) == (name in NOT_PADDED), reasons


@pytest.mark.parametrize(
    "nodes",
    [
        "[odd] y = Squeeze(x)",
        "[odd] y = Resize(x, , rounded)",
        '[odd] y = Resize<mode = "linear", antialias = 1>(x, , uneven)',
        "f = Cast<to = 1>(h)  r = Sqrt(f)  [odd] n = Cast<to = 7>(r)  y = ConstantOfShape(n)",
        "a = Cast<to = 1>(h)  b = Cast<to = 1>(w)  r = Div(a, b)  n = Cast<to = 7>(r)"
        "  [odd] y = ConstantOfShape(n)",
        "[odd] y = RandomNormalLike<seed = 1.0>(x)",
    ],
)
def test_what_cannot_stay_symbolic_is_refused_by_name(library, nodes):
    with pytest.raises(aa.InvalidArgumentError, match=r'node "odd": .*symbolic'):
        exported(library, model_of(nodes))


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    "nodes",
    [
        "n = Squeeze(b)  m = Squeeze(two)  y = Range(n, m, unit)",
        "n = Sub(two, b)  m = Max(n, zero)  y = ConstantOfShape(m)",
        "n = Min(b, two)  y = ConstantOfShape(n)",
        "n = Min(b, two)  m = Squeeze(n)  y = Range(naught, m, unit)",
        "n = Div(one, b)  y = ConstantOfShape(n)",
        "n = Mod(one, b)  y = ConstantOfShape(n)",
        "y = Slice(x, one, far, zero)",
        "y = Slice(x, zero, two, zero)",
        "y = Slice(x, back, far, zero)",
        "y = Slice(x, far, far_back, zero, last)",
        "y = Greater(b, one)",
    ],
)
def test_torch_export_is_right_at_size_1(library, nodes):
    """torch reasons as if each size were 2 or more."""
    model = model_of(f"b = Shape<end = 1>(x)  {nodes}")
    function = export(library, aa.to_torch(model), [SHAPE], [library.array(picture((5, 4, 9, 9)))])
    check(library, model, function, [(1, 4, 9, 9), (6, 4, 9, 9)])


@pytest.mark.only("jax")
def test_slice_stops_at_the_end_of_its_axis(library):
    model = model_of("y = Slice(table, one, h)")
    check(library, model, exported(library, model), OTHERS)


@pytest.mark.only("jax")
def test_table_of_positions_is_taken_to_be_long_enough_and_then_checked(library):
    model = model_of("p = Slice(table, zero, w)  y = Add(x, p)")
    function = exported(library, model)
    check(library, model, function, [(3, 4, 9, 9), (1, 4, 9, 12)])
    with pytest.raises(ValueError, match="refining shapes") as caught:
        function(library.array(picture((1, 4, 9, 13))))
    assert "past the end of an axis of size 12" in str(caught.value.__cause__)
