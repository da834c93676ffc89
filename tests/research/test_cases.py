"""`aa.testing.cases` and `onnx-aa cases`."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx_aa as aa
from onnx_aa.cli import main
from onnx_aa.research.operator_check import inputs_of
from onnx_aa.testing import cases
from scripts.differential.__main__ import operator_versions
from tests.oracles import run_onnxruntime
from tests.support import assert_matches


def fingerprint(case):
    return case.model.SerializeToString(), [x.tobytes() for x in case.feeds.values()]


@pytest.mark.parametrize(("op", "versions"), list(operator_versions()), ids=str)
def test_every_version_has_valid_cases(op, versions):
    domain, _, op_type = op.rpartition(".")
    for version in versions:
        first, second = cases(op, version, count=2)
        assert first.choice is second.choice is None
        has_schema = onnx.defs.has(op_type, version, domain)
        if has_schema and not onnx.defs.get_schema(op_type, version, domain).deprecated:
            onnx.checker.check_model(first.model)
            onnx.checker.check_model(second.model)


def test_seed_decides_the_cases():
    one, again, other = ([*map(fingerprint, cases("Conv", seed=s, count=4))] for s in (1, 1, 2))
    assert one == again != other


def test_cases_vary():
    feeds = [case.feeds["X"] for case in cases("Sqrt", count=80)]
    assert {x.ndim for x in feeds} == {0, 1, 2, 3, 4}
    assert {x.dtype.name for x in feeds} == {"bfloat16", "float16", "float32", "float64"}
    assert any(x.size == 0 for x in feeds)
    assert any(np.isnan(x).any() for x in feeds)


def test_choices_are_marked_and_left_out():
    def divides_by_zero(case):
        return np.any(np.broadcast_arrays(*inputs_of(case).values())[1] == 0)

    assert not any(map(divides_by_zero, cases("Div", dtypes=[np.int32], count=60)))
    marked = filter(divides_by_zero, cases("Div", dtypes=["int32"], count=60, choices=True))
    assert {case.choice for case in marked} == {"integer division by zero"}


def test_asking_for_nothing_but_choices_is_no_empty_pass():
    with pytest.raises(aa.InvalidArgumentError, match="rests on our choice"):
        list(cases("Shrink", dtypes=["int8"], count=1))


def test_default_opset_is_not_a_deprecated_one():
    assert next(cases("Upsample")).model.opset_import[0].version == 9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"op": "Sofmax"}, 'Did you mean "Softmax"'),
        ({"op": "Gelu", "opset": 11}, "begins at opset 20"),
        ({"op": "And", "dtypes": ["float32"]}, "Choose from: bool"),
        ({"op": "Add", "seed": -1}, "seed is -1"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises(aa.Error, match=message):
        cases(**arguments)


def test_command_writes_cases_that_onnxruntime_passes(tmp_path):
    options = ["--opset", "13", "--dtypes", "float32", "--count", "3", "-o", str(tmp_path)]
    assert main(["cases", "Gemm", "Softmax", *options]) == 0
    folders = list(tmp_path.iterdir())
    assert len(folders) == 6
    for folder in folders:
        inputs = map(onnx.load_tensor, folder.glob("*/input_*.pb"))
        feeds = {tensor.name: numpy_helper.to_array(tensor) for tensor in inputs}
        expected = numpy_helper.to_array(onnx.load_tensor(folder / "test_data_set_0/output_0.pb"))
        data = json.loads((folder / "data.json").read_text())
        actual = run_onnxruntime(folder / "model.onnx", feeds)
        assert_matches(actual, [expected], data["rtol"], data["atol"])


def test_command_writes_nothing_if_a_name_is_wrong(tmp_path):
    assert main(["cases", "Relu", "Nothing", "-o", str(tmp_path)]) == 2
    assert not list(tmp_path.iterdir())


def test_sequences_are_saved_as_sequences(tmp_path):
    case = next(cases("SequenceConstruct", dtypes=["float32"]))
    saved = (case.save(tmp_path) / "test_data_set_0/output_0.pb").read_bytes()
    assert_matches(numpy_helper.to_list(onnx.SequenceProto.FromString(saved)), case.outputs[0])


def test_a_case_replaces_an_earlier_one_but_no_other_model(tmp_path):
    first, second = list(aa.testing.cases("Abs", count=2))[:2]
    first.save(tmp_path)
    second.save(tmp_path)
    own = onnx.load(tmp_path / "model.onnx")
    assert own.graph == second.model.graph
    own.producer_name = "pytorch"
    onnx.save(own, tmp_path / "model.onnx")
    with pytest.raises(aa.InvalidArgumentError, match="would be lost"):
        first.save(tmp_path)
    assert onnx.load(tmp_path / "model.onnx") == own
