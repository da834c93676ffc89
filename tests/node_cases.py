"""The node cases that the onnx package generates."""

import pickle
import re
import warnings
from collections import defaultdict
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from packaging.version import Version

import onnx_aa as aa
from onnx_aa.core.output import replacing
from tests.support import CACHE, assert_matches


@cache
def node_cases():
    """By name. Generating them takes seconds, so they are kept for later runs."""
    file = CACHE / f"node_cases-onnx{onnx.__version__}-numpy{np.__version__}.pickle"
    if not file.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(action="ignore"), replacing(file) as scratch:
            scratch.write_bytes(pickle.dumps(collect_testcases(None)))
    return {case.name: case for case in pickle.loads(file.read_bytes())}


def operator_of(name):
    """The operator that a case is about. An expanded case goes by the case that it came from."""
    nodes = node_cases()[name.partition("_expanded")[0]].model.graph.node
    return max(nodes, key=lambda node: node.op_type.lower() in name.replace("_", "")).op_type


def _features(name):
    graph = node_cases()[name].model.graph
    for side, values in enumerate((graph.input, graph.output)):
        yield from ((side, value.type.tensor_type.elem_type) for value in values)
    for node in graph.node:
        yield node.op_type
        if "_expanded" not in name:
            yield len(node.input), len(node.output), "arity"
            yield from ((given.name, given.s, np.sign(given.i)) for given in node.attribute)


@cache
def sampled_cases():
    """The names of the cases that add something to the earlier ones of their operator.

    That is an element type, a number of inputs or outputs, an attribute, a mode or a sign. Among
    the expanded cases, it is an element type or an operator of the body.
    """
    names, covered = set(), defaultdict(set)
    for name in sorted(node_cases()):
        known, features = covered[operator_of(name), "_expanded" in name], set(_features(name))
        if not (features <= known or why_unmatchable(name)):
            names.add(name)
            known |= features
    return names


INVERSE_DFT_CASES = ("test_dft_inverse", "test_dft_inverse_opset19")


CORRECTED = re.compile(
    r"test_(adam_multiple|attention_\w+_qk_matmul_(bias|softcap)\w*|qlinearmatmul_.D_int8_\w+"
    r"|averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    r"|maxunpool_export_with_output_shape|resize_downsample_scales_(cubic|linear)_align_corners)"
)
"""The cases whose model or values in onnx 1.21 are not those of 1.24."""
IS_OLD_ONNX = Version(onnx.__version__) < Version("1.24")


def why_unmatchable(name, library=None):
    if IS_OLD_ONNX and CORRECTED.fullmatch(name):
        return "onnx has corrected it by release 1.24"
    if name in INVERSE_DFT_CASES and library == "torch":
        return (
            "on torch only: it expects 1.9e-7, the rounding error of NumPy's FFT, to within 1e-7, "
            "where the true value and torch's are 0; it is tested against the true values"
        )
    if name in INVERSE_DFT_CASES and library == "ndonnx":
        return "it expects the rounding error of NumPy's FFT, which a product of matrices lacks"
    if name.startswith("test_bernoulli"):
        return "it expects particular random draws; Bernoulli is tested statistically"
    if name == "test_attention_4d_causal_fp16_expanded":
        return "as written, it needs a float16 Softmax that rounds at each step; ours rounds once"
    if "logsoftmax_small_log_probability" in name and name.endswith(("expanded", "ver18")):
        return "it expects more precision than its expanded graph holds"
    return None


def falls_back(backend, case):
    """Whether any node of the case needs NumPy, because the backend cannot run it."""
    session = aa.Session(case.model, backend, fallback="allow")
    return any(place.is_fallback for place in session.placement())


def data_sets(case):
    """Each pair of feeds and expected outputs."""
    names = [value.name for value in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        yield dict(zip(names, map(_value, inputs), strict=True)), list(map(_value, outputs))


def check_case(runner, case, **options):
    for feeds, expected in data_sets(case):
        assert_case_matches(case, runner.run_model(case.model, feeds, **options), expected)


def assert_case_matches(case, actual, expected):
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected, strict=True):
        # ONNX's own runner allows bfloat16 two units in the last place.
        is_bfloat16 = getattr(other, "dtype", None) == "bfloat16"
        assert_matches(one, other, max(case.rtol, 2**-6 * is_bfloat16), case.atol)


def _value(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return list(map(_value, value))
    return value if value is None or isinstance(value, dict) else np.asarray(value)
