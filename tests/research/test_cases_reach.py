"""The default cases reach the sizes, values and attributes at which fast kernels go wrong."""

import numpy as np
import pytest
from onnx import helper

import onnx_aa as aa
from onnx_aa.research.generation.cases import find_operator
from onnx_aa.research.operator_check import difference, inputs_of
from scripts import mutation

pytestmark = [pytest.mark.only("numpy"), pytest.mark.usefixtures("library")]
SEEDS = pytest.mark.parametrize("seed", [0, pytest.param(7, marks=pytest.mark.full)])


def inputs(op, seed):
    return [list(inputs_of(case).values()) for case in aa.testing.cases(op, seed=seed)]


@SEEDS
@pytest.mark.parametrize("op", ["Transpose", "MatMul", "Add", "Gather", "Concat", "Softmax"])
def test_sizes_lie_on_both_sides_of_tiles(op, seed):
    shapes = [x.shape for arrays in inputs(op, seed) for x in arrays]
    sizes = {size for shape in shapes for size in shape}
    assert any(len(shape) > 1 and min(shape[-2:]) > 8 for shape in shapes)
    assert {0, 1, 1031} <= sizes
    assert {8, 16, 64} & sizes
    assert {7, 15, 31} & sizes
    assert {9, 17, 33, 35, 67} & sizes


@SEEDS
def test_pairs_of_products_pass_int16(seed):
    pairs = [(a, b) for a, b, *_ in inputs("MatMulInteger", seed) if a.size and b.size]
    mixed = [(a, b) for a, b in pairs if (a.dtype, b.dtype) == (np.uint8, np.int8)]
    assert any(2 * int(a.max()) * int(b.max()) >= 2**15 for a, b in mixed)


@SEEDS
@pytest.mark.parametrize("op", ["Add", "Max", "Equal", "Transpose"])
def test_each_integer_type_has_its_whole_range(op, seed):
    arrays = [x for given in inputs(op, seed) for x in given if x.dtype.kind in "iu" and x.size]
    reached = {x.dtype.name for x in arrays if x.max() == np.iinfo(x.dtype).max}
    assert reached >= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


@SEEDS
def test_where_has_nan_in_the_operand_that_is_not_chosen(seed):
    floats = [given for given in inputs("Where", seed) if given[1].dtype == np.float32]
    assert any(np.isnan(np.where(condition, y, x)).any() for condition, x, y in floats)


@SEEDS
@pytest.mark.parametrize(("op", "weight"), [("Conv", "W"), ("Gemm", "B"), ("LSTM", "R")])
def test_weights_are_both_initializers_and_feeds(op, weight, seed):
    assert {weight in case.feeds for case in aa.testing.cases(op, seed=seed)} == {False, True}


@SEEDS
@pytest.mark.parametrize(
    ("op", "name", "count"),
    [
        ("Resize", "coordinate_transformation_mode", 6),
        ("Resize", "nearest_mode", 4),
        ("Resize", "keep_aspect_ratio_policy", 3),
        ("Pad", "mode", 4),
        ("ScatterND", "reduction", 5),
        ("Conv", "auto_pad", 4),
        ("GridSample", "padding_mode", 3),
        ("Attention", "qk_matmul_output_mode", 4),
        ("Cast", "round_mode", 3),
    ],
)
def test_each_value_of_an_enumerated_attribute_occurs(op, name, count, seed):
    default = find_operator(op, None).default_of(name)
    found = {default.encode() if isinstance(default, str) else default}
    for case in aa.testing.cases(op, seed=seed):
        given = case.model.graph.node[0].attribute
        found.update(helper.get_attribute_value(a) for a in given if a.name == name)
    assert len(found) == count


def cast_with_ties_away(ctx, input, to, saturate=True, round_mode="up"):
    if input.dtype == np.float32 and to == 16:
        input = (input.view(np.uint32) + 0x8000 & 0xFFFF0000).view(np.float32)  # Ties go up.
    return aa.ops.Cast(input, to=to, saturate=saturate, round_mode=round_mode)


@SEEDS
@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        ("ThresholdedRelu", lambda ctx, x, alpha: np.where(x >= alpha, x, 0)),
        ("Greater", lambda ctx, a, b: a.astype(float) > b.astype(float)),
        ("Relu", lambda ctx, x: x * (x > 0)),
        ("Cast", cast_with_ties_away),
    ],
)
def test_a_fault_at_one_point_is_caught(op, kernel, seed):
    def is_wrong(case):
        session = aa.Session(case.model, "numpy", optimize=False, kernels={op: kernel})
        return difference(case, session.run(None, case.feeds)) is not None

    cases = aa.testing.cases(op, seed=seed, hard=False)
    wanted = ("float32", "int64")
    usual = [case for case in cases if next(iter(inputs_of(case).values())).dtype in wanted]
    assert set(map(is_wrong, usual)) == {False, True}


def test_the_oracle_clips_to_the_limit_of_the_models_own_type():
    for case in aa.testing.cases("Clip", dtypes=["float32"], choices=True):
        assert difference(case, aa.Session(case.model, "numpy").run(None, case.feeds)) is None


def test_mutants_are_caught_and_the_definition_is_restored():
    counts = mutation.main(["LRN", "--count", "6", "--longer", "4"])
    assert counts["caught"]
    assert counts.total() == 6
    aa.testing.check_operator("LRN", count=2, backends=["numpy"])
    assert mutation.outcome(inputs, inputs.__code__, mutation.cases_of("LRN", 0, 20)) is None
