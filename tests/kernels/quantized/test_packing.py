"""Pack, Unpack and DequantizePacked."""

import re

import numpy as np
import onnx
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import onnx_aa as aa
from tests.oracles import reference
from tests.support import assert_matches

if not onnx.defs.has("DequantizePacked"):
    pytest.skip("this onnx does not have these operators yet", allow_module_level=True)

FORMATS = re.findall(
    r"\| (gguf:\w+) \| \w+ \| (\d+) \| (\d+) \|", onnx.defs.get_schema("DequantizePacked").doc
)


@example(group=(3, 39), count=41, output_type=12, axis=0)
@example(group=(256, 1), count=5, output_type=12, axis=1)
@given(
    group=st.sampled_from([(2, 1), (16, 1), (32, 1), (256, 1), (3, 5), (5, 3), (256, 4), (2, 31)]),
    count=st.integers(0, 9),
    output_type=st.sampled_from([2, 12]),
    axis=st.sampled_from([0, -1]),
)
def test_packing_matches_the_reference_and_unpacks(
    library, pytestconfig, group, count, output_type, axis
):
    if library.name == "jax" and not pytestconfig.getoption("full"):
        pytest.skip("JAX compiles for two seconds for each example; --full runs them")
    radix, size = group
    x = np.random.default_rng(count).integers(0, radix, (2, count), np.uint8)
    x = x if axis else x.T
    attributes = {"radix": radix, "group_size": size, "axis": axis}
    packed = reference("Pack", x, opset=29, output_type=output_type, **attributes)
    assert_matches(library.run("Pack", x, output_type=output_type, **attributes), packed)
    assert_matches(library.run("Unpack", packed, count, **attributes), x)


@pytest.mark.x32
def test_32_bit_words_need_no_wider_type(library):
    x = np.full(11, 7, np.uint8)
    packed = library.run("Pack", x, bits=3, output_type=12)
    assert_matches(packed, np.array([2**32 - 1, 1], np.uint32))
    assert_matches(library.run("Unpack", packed, 11, bits=3), x)


def check_random_blocks(runner, name, elements, size):
    # So many blocks reach every row of the largest table.
    x = np.random.default_rng(0).integers(0, 256, 600 * int(size), np.uint8)
    attributes = {"format": name, "shape": [300, 2 * int(elements)]}
    with np.errstate(all="ignore"):
        expected = reference("DequantizePacked", x, opset=29, **attributes)
    # XLA flushes subnormal scales to zero.
    atol = 2.0**-119 if runner.name == "jax" else 0
    assert_matches(runner.run("DequantizePacked", x, **attributes), expected, rtol=0, atol=atol)


@pytest.mark.only("numpy", "torch", "strict")
@pytest.mark.parametrize(("name", "elements", "size"), FORMATS)
def test_every_format_decodes_random_bytes_exactly(library, name, elements, size):
    check_random_blocks(library, name, elements, size)
    empty = library.run("DequantizePacked", np.zeros(0, np.uint8), format=name, shape=[2, 0])
    assert_matches(empty, np.zeros((2, 0), np.float32))


@pytest.mark.full
@pytest.mark.x32
@pytest.mark.only("jax")
@pytest.mark.parametrize(("name", "elements", "size"), FORMATS)
def test_every_format_decodes_in_32_bits(library, name, elements, size):
    check_random_blocks(library, name, elements, size)


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("Pack", {}, "either"),
        ("Pack", {"bits": 9}, "from 1 to 8"),
        ("Pack", {"bits": 2, "radix": 4, "group_size": 1}, "either"),
        ("Pack", {"radix": 3, "group_size": 10**12}, r"below 2 \*\* 63"),
        ("Unpack", {"bits": 4, "count": 9}, '9 codes take 5 words, but "X" has 2'),
        ("Unpack", {"bits": 4, "count": -1}, '"count" is -1'),
        ("DequantizePacked", {"format": "Q4_0", "shape": [32]}, "gguf:q4_0"),
        ("DequantizePacked", {"format": "gguf:q4_0", "shape": [0, 31]}, "multiple of 32"),
        ("DequantizePacked", {"format": "gguf:q4_0", "shape": [32]}, r"the shape \[18\]"),
    ],
)
def test_refusals(library, op_type, attributes, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run(op_type, np.ones(2, np.uint8), **attributes)


def test_a_code_that_does_not_fit_is_refused():
    with pytest.raises(aa.InvalidArgumentError, match="holds the code 4"):
        aa.ops.Pack(np.array([3, 4], np.uint8), bits=2)
