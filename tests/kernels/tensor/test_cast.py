"""Cast, CastLike and BitCast."""

import ml_dtypes
import numpy as np
import pytest
from onnx_ir import DataType

import onnx_aa as aa
from tests.oracles import runtime
from tests.support import assert_matches

T = DataType
FLOAT8 = [T.FLOAT8E4M3FN, T.FLOAT8E4M3FNUZ, T.FLOAT8E5M2, T.FLOAT8E5M2FNUZ]
FLOAT6 = [type_ for type_ in T if type_.name.startswith("FLOAT6")]  # An old onnx_ir has none.
SMALL_FLOATS = [*FLOAT8, *FLOAT6, T.FLOAT4E2M1]
SMALL_INTEGERS = [T.INT4, T.UINT4, T.INT2, T.UINT2]
NUMERIC = [t for t in T if t.is_floating_point() or t.is_integer() or t == T.BOOL]

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in cast")


def every_value(type_):
    dtype = type_.numpy()
    return np.arange(2**type_.bitwidth, dtype=f"u{dtype.itemsize}").view(dtype)


def ladder(type_):
    """The positive values in the order of their codes, and the first that would overflow."""
    values = every_value(type_).astype(np.float64)
    values = np.unique(np.abs(values[np.isfinite(values)]))
    step = 2.0 ** (np.floor(np.log2(values[-1])) - ml_dtypes.finfo(type_.numpy()).nmant)
    return np.append(values, values[-1] + step)


def around_midpoints(type_, source):
    """Each value, each midpoint and its two neighbours in `source`, with what they round to."""
    values = ladder(type_)
    low, high = values[:-1], values[1:]
    middle = ((low + high) / 2).astype(source)
    even = np.where(np.arange(len(low)) % 2, high, low)
    x = np.concatenate([low, np.nextafter(middle, 0), middle, np.nextafter(middle, np.inf)])
    y = np.concatenate([low, low, even, high])
    return np.concatenate([x, -x]).astype(source), np.concatenate([y, -y])


def padded(x):
    """One length for all types, so that JAX compiles once."""
    return np.resize(x, 1024)


def assert_same(actual, expected):
    assert_matches(actual, expected, rtol=0, atol=0)
    numbers = ~np.isnan(expected.astype(np.float64))
    signs = (np.signbit(x.astype(np.float64))[numbers] for x in (actual, expected))
    np.testing.assert_array_equal(*signs)


@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("to", SMALL_FLOATS, ids=str)
def test_small_floats_round_every_midpoint_to_even(library, to, saturate, source):
    x, y = map(padded, around_midpoints(to, source))
    if saturate or to not in FLOAT8:
        y = np.clip(y, -float(to.max), float(to.max))
    assert_same(library.run("Cast", x, to=to, saturate=saturate), y.astype(to.numpy()))


@pytest.mark.parametrize("to", [T.FLOAT16, T.BFLOAT16], ids=str)
def test_doubles_become_halves_in_one_rounding(library, to):
    x, y = around_midpoints(to, np.float64)
    normal = np.abs(x) >= np.finfo(np.float32).smallest_normal  # XLA flushes the rest.
    assert_same(library.run("Cast", x[normal], to=to), y[normal].astype(to.numpy()))


def test_integers_become_bfloat16_in_one_rounding(library):
    tie = 2**60 + 2**52
    y = library.run("Cast", np.array([tie, tie + 1, -tie - 1, -tie + 1]), to=T.BFLOAT16)
    up = 2.0**60 + 2.0**53
    assert_same(y, np.array([2.0**60, up, -up, -(2.0**60)], ml_dtypes.bfloat16))


@pytest.mark.parametrize("source", [*SMALL_FLOATS, *SMALL_INTEGERS, T.FLOAT8E8M0], ids=str)
def test_small_types_widen_exactly(library, source):
    x = padded(every_value(source))
    assert_same(library.run("Cast", x, to=T.FLOAT), x.astype(np.float32))


@pytest.mark.parametrize("opset", [19, 23, 24])
@pytest.mark.parametrize("to", FLOAT8, ids=str)
def test_infinity_saturates_in_fnuz_types_only_from_opset_24(library, to, opset):
    x = padded(np.array([np.inf, -np.inf, 1e30, np.nan], np.float32))
    largest = float(to.max)
    infinity = np.nan if opset < 24 and "FNUZ" in to.name else largest
    expected = padded(np.array([infinity, -infinity, largest, np.nan], to.numpy()))
    assert_same(library.run("Cast", x, to=to, opset=opset), expected)
    assert_same(library.run("CastLike", x, expected, opset=opset), expected)


@pytest.mark.parametrize(
    ("mode", "factors"),
    [("up", [1, 2, 2, 2, 2]), ("down", [1, 1, 1, 1, 1]), ("nearest", [1, 1, 1, 2, 2])],
)
def test_round_mode_chooses_the_power_of_two(backend, mode, factors):
    powers = 2.0 ** np.arange(-126, 127)[:, None]
    x = (powers * [1, 1 + 2**-23, 1.5 - 2**-23, 1.5, 2 - 2**-23]).astype(np.float32)
    y = backend.run("Cast", x, to=T.FLOAT8E8M0, round_mode=mode)
    assert_same(y, (powers * factors).astype(ml_dtypes.float8_e8m0fnu))


@pytest.mark.parametrize(
    ("saturate", "codes"), [(1, [0, 254, 254, 255]), (0, [255, 255, 255, 255])]
)
def test_float8e8m0_saturates_or_gives_nan(backend, saturate, codes):
    x = np.array([0, np.inf, 3e38, np.nan], np.float32)
    y = backend.run("Cast", x, to=T.FLOAT8E8M0, saturate=saturate)
    assert y.view(np.uint8).tolist() == codes


@pytest.mark.parametrize("to", [*SMALL_INTEGERS, T.INT8, T.UINT16, T.UINT32], ids=str)
def test_integers_keep_their_low_bits(library, to):
    x = np.concatenate([np.arange(-20, 20), [200, -(2**31) - 1, 2**40 + 70_000]])
    expected = (x - int(to.min)) % 2**to.bitwidth + int(to.min)
    assert_matches(library.run("Cast", x, to=to), expected.astype(to.numpy()))


@pytest.mark.parametrize("to", SMALL_INTEGERS, ids=str)
def test_floats_truncate_to_small_integers_or_become_zero(library, to):
    x = np.append(np.arange(-18, 18, 0.5), [np.nan, np.inf]).astype(np.float32)
    whole = np.trunc(x)
    expected = np.where((whole >= int(to.min)) & (whole <= int(to.max)), whole, 0)
    assert_matches(library.run("Cast", x, to=to), expected.astype(to.numpy()))


@pytest.mark.parametrize(
    ("to", "expected"),
    [
        (T.UINT8, [255, 44, 0, 0, 0, 0]),
        (T.INT16, [-1, 300, 0, 0, 0, 0]),
        (T.INT32, [-1, 300, -(2**31), -(2**31), -(2**31), -(2**31)]),
        (T.UINT32, [2**32 - 1, 300, 3_000_000_000, 0, 2**31, 0]),
        (T.INT64, [-1, 300, 3_000_000_000, -(2**63), -(2**63), -(2**63)]),
        (T.UINT64, [2**64 - 1, 300, 3_000_000_000, 0, 2**63, 0]),
        (T.BOOL, [True] * 6),
    ],
)
def test_floats_out_of_range_give_one_answer_everywhere(library, to, expected):
    x = np.array([-1.9, 300.9, 3e9, np.inf, -np.inf, np.nan], np.float32)
    assert_matches(library.run("Cast", x, to=to), np.array(expected, to.numpy()))


@pytest.mark.parametrize("source", [*NUMERIC, T.STRING], ids=str)
def test_every_type_converts_to_every_other(library, source, request):
    if library.name == "jax" and not request.config.getoption("full"):
        targets = [T.FLOAT, T.INT32]  # All 676 pairs take JAX minutes to compile.
    else:
        targets = [*NUMERIC, T.STRING]

    def ones(type_):
        return np.full(1024, "1" if type_ == T.STRING else 1, type_.numpy())

    for to in targets:
        assert_matches(library.run("Cast", ones(source), to=to), ones(to))


def test_strings_are_read_and_written_as_onnxruntime_does(library):
    x = np.array([[0.1, -2.5, 314.15926], [np.nan, np.inf, -np.inf]], np.float32)
    texts = runtime("Cast", x, to=T.STRING, opset=21)
    assert_matches(library.run("Cast", x, to=T.STRING), texts)
    assert_same(library.run("Cast", texts, to=T.FLOAT), x)
    integers = np.array(["9007199254740993", "-12", "100.5", "-0.5"], object)
    assert library.run("Cast", integers, to=T.INT64).tolist() == [2**53 + 1, -12, 100, 0]


def test_opset_1_names_the_type(library):
    y = library.run("Cast", np.array(2.5, np.float32), to="INT32", opset=1)
    assert_matches(y, np.array(2, np.int32))


@pytest.mark.x32
def test_casts_to_64_bits_follow_the_librarys_mode(library):
    x = np.array([-2.5, 7], np.float32)
    assert library.run("Cast", x, to=T.INT64).tolist() == [-2, 7]
    assert library.run("Cast", x, to=T.DOUBLE).tolist() == [-2.5, 7]


@pytest.mark.parametrize("type_", [*FLOAT8, T.FLOAT8E8M0, T.FLOAT4E2M1, T.INT4, T.INT2], ids=str)
def test_bitcast_keeps_every_code_of_a_small_type(backend, type_):
    unsigned = T[f"UINT{type_.bitwidth}"]
    codes, values = padded(every_value(unsigned)), padded(every_value(type_))
    assert_same(backend.run("BitCast", codes, to=type_), values)
    # float32 carries these types, and keeps neither a NaN's payload nor, on XLA, 2 ** -127.
    wide = values.astype(np.float32)
    is_lost = (np.isnan(wide) & (type_ == T.FLOAT8E5M2)) | (
        (wide == 2.0**-127) & (backend.name == "jax")
    )
    assert_matches(backend.run("BitCast", values, to=unsigned)[~is_lost], codes[~is_lost])


@pytest.mark.parametrize(
    ("source", "to"),
    [
        (T.FLOAT16, T.BFLOAT16),
        (T.BFLOAT16, T.UINT16),
        (T.FLOAT, T.UINT32),
        (T.DOUBLE, T.INT64),
        (T.DOUBLE, T.COMPLEX64),
    ],
)
def test_bitcast_matches_a_numpy_view_both_ways(backend, source, to):
    x = np.array([[1.1, -2.7], [3.3, -700.3]]).astype(source.numpy()).T
    assert_matches(backend.run("BitCast", x, to=to), x.view(to.numpy()), rtol=0, atol=0)
    assert_same(backend.run("BitCast", x.view(to.numpy()), to=source), x)


@pytest.mark.x32
@pytest.mark.only("jax")
def test_bitcast_of_64_bits_gets_them(library):
    model = '<ir_version: 10, opset_import: ["" : 26]> g (double x) => (int64 y) '
    y = library.run_model(model + "{ y = BitCast<to = 7>(x) }", {"x": np.array(1.0)})
    assert_matches(y, [np.array(1.0).view(np.int64)])


@pytest.mark.parametrize(
    ("op_type", "x", "attributes", "message"),
    [
        ("Cast", np.array(["one"], object), {"to": T.FLOAT}, "cannot read the string 'one'"),
        ("Cast", np.array(["NaN"], object), {"to": T.INT32}, "as int32"),
        ("Cast", np.ones(1), {"to": T.FLOAT8E8M0, "round_mode": "even"}, "up, down, nearest"),
        ("Cast", np.ones(1), {"to": T.COMPLEX64}, "does not give"),
        ("BitCast", np.ones(1), {"to": T.INT32}, "64 bits and int32 has 32"),
    ],
)
def test_refusals(library, op_type, x, attributes, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run(op_type, x, **attributes)
