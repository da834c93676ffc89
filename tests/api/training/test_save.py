"""`aa.save`."""

import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

import onnx_aa as aa
from onnx_aa.api.training import save
from onnx_aa.cli import main
from tests.api.training.models import DIGITS, IMAGES, LINEAR, SCATTERED, B, W, X
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse

FEEDS = {"images": IMAGES}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def external(path):
    """The digits model at `path`, with its weights beside it."""
    onnx.save(onnx.load(DIGITS), path, save_as_external_data=True, location="model.onnx.data")
    return path


def trained(model, *options):
    fn, params = aa.to_function(model, *options)
    return fn, {name: weight * 0.5 for name, weight in params.items()}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_onnxruntime_gives_the_trained_results(library, path):
    fn, params = trained(SCATTERED, library.backend)
    aa.save(SCATTERED, params, path)
    onnx.checker.check_model(path)
    assert len(onnx.load(path).functions) == 1
    for taken in map(np.array, (True, False)):
        expected = run_onnxruntime(path, {"x": B, "c": taken})
        assert_matches(fn(params, library.array(B), taken), expected)


@pytest.mark.parametrize(
    "form",
    [str, lambda p: p.read_bytes(), onnx.load, ir.load],
    ids=["path", "bytes", "proto", "ir"],
)
def test_all_else_stays_as_it_was_given(form, path):
    aa.save(form(DIGITS), {"classifier.bias": np.arange(10.0)}, path)
    expected = ir.to_proto(ir.load(DIGITS)) if form is ir.load else onnx.load(DIGITS)
    expected.graph.initializer[-1].raw_data = np.arange(10, dtype="<f4").tobytes()
    assert onnx.printer.to_text(onnx.load(path)) == onnx.printer.to_text(expected)


def test_the_given_proto_is_not_changed_and_maps_survive(path):
    text = """g (float[2,2] x) => (seq(map(int64, float)) y) <float[2] w = {1, 1}> {
        scores = Mul(x, w)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(scores)
    }"""
    model = parse(text)
    aa.save(model, {"w": B}, path)
    assert model == parse(text)
    assert run_onnxruntime(path, {"x": X}) == [[{0: 5, 1: 12}, {0: 15, 1: -24}]]


@pytest.mark.parametrize("name", ["float64", "bfloat16"])
def test_weights_go_back_in_their_original_types(name, path):
    _, params = aa.to_function(LINEAR, float_dtype=name)
    aa.save(LINEAR, {key: -weight for key, weight in params.items()}, path)
    assert_matches(run_onnxruntime(path, {"x": X}), [-X @ W - B])


def test_a_sparse_weight_is_saved_dense(path):
    model = parse("g (float[2] x) => (float[2] y) { y = Mul(x, w) }")
    values, indices = numpy_helper.from_array(B[:1], "w"), numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2]))
    aa.save(model, {"w": aa.to_function(model)[1]["w"] + 1}, path)
    assert_matches(run_onnxruntime(path, {"x": B}), [B * np.float32([1, 6])])


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"W": W}, 'no weight "W". Did you mean "w"'),
        ({"w": B}, r"shape \[2\], but \[2, 2\]"),
        ({"b": W}, r"shape \[2, 2\], but \[2\]"),
        ({"w": W.astype(np.int32)}, "Only floats"),
        ([W], "Give a dict"),
    ],
)
def test_what_does_not_fit_is_refused(params, message, path):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        aa.save(LINEAR, params, path)
    assert not contents(path.parent)


@pytest.mark.parametrize("form", [str, ir.load], ids=["path", "ir"])
def test_external_data_goes_beside_the_new_file(external, form):
    fn, params = trained(external)
    target = external.parent / "elsewhere" / "tuned.onnx"
    target.parent.mkdir()
    aa.save(form(external), {"conv1.weight": params["conv1.weight"]}, target)
    aa.save(target, params, target.with_name("again.onnx"))
    assert len(contents(target.parent)["tuned.onnx"]) < len(
        contents(target.parent)["tuned.onnx.data"]
    )
    assert_matches(run_onnxruntime(target.with_name("again.onnx"), FEEDS), fn(params, IMAGES))


def test_saving_over_the_source_spares_its_session_and_adds_no_files(external):
    session = aa.Session(external)
    for _ in range(3):
        fn, params = trained(external)
        aa.save(external, params, external)
        onnx.checker.check_model(external)
        assert_matches(run_onnxruntime(external, FEEDS), fn(params, IMAGES))
        assert len(contents(external.parent)) == 2
    assert_matches(session.run(None, FEEDS), run_onnxruntime(DIGITS, FEEDS))


@pytest.mark.parametrize("most_inline", [save._MAX_INLINE, 10000])
def test_no_save_changes_a_data_file_that_a_copy_may_read(external, monkeypatch, most_inline):
    monkeypatch.setattr(save, "_MAX_INLINE", most_inline)
    copies = []
    for _ in range(3):
        copies.append((external.read_bytes(), run_onnxruntime(external, FEEDS)))
        aa.save(external, trained(external)[1], external)
    for content, expected in copies:
        external.write_bytes(content)
        assert_matches(run_onnxruntime(external, FEEDS), expected)


def test_the_models_own_data_file_is_refused_as_a_target(path):
    onnx.save(onnx.load(DIGITS), path, save_as_external_data=True, location="w.npy")
    before, target = contents(path.parent), path.with_name("w.npy")
    with pytest.raises(aa.InvalidArgumentError, match="holds external data"):
        aa.save(path, {}, target)
    assert main(["run", str(path), "--value", "logits", "-o", str(target)]) != 0
    assert contents(path.parent) == before


def test_a_source_that_shares_the_targets_data_keeps_it(external):
    backup = external.with_name("backup.onnx")
    backup.write_bytes(external.read_bytes())
    aa.save(backup, trained(backup)[1], external)
    assert_matches(run_onnxruntime(backup, FEEDS), run_onnxruntime(DIGITS, FEEDS))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot limit the size of files")
def test_a_full_disk_leaves_the_old_files_whole(external):
    before = contents(external.parent)
    program = """
import resource, sys, onnx_aa as aa
resource.setrlimit(resource.RLIMIT_FSIZE, (10000, 10000))
aa.save(sys.argv[1], {"classifier.bias": [0.0] * 10}, sys.argv[1])
"""
    result = subprocess.run([sys.executable, "-c", program, external], capture_output=True)
    assert b"InvalidArgumentError: cannot write" in result.stderr
    assert contents(external.parent) == before


def test_a_failure_after_the_data_is_written_leaves_the_old_files_whole(external, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    before = contents(external.parent)
    monkeypatch.setattr(save, "_MAX_INLINE", 10000)
    monkeypatch.setattr(onnx, "save_model", interrupt)
    with pytest.raises(KeyboardInterrupt):
        aa.save(external, trained(external)[1], external)
    assert contents(external.parent) == before


def test_a_model_too_large_for_one_file_gets_external_data(path, monkeypatch):
    monkeypatch.setattr(save, "_MAX_INLINE", 10000)
    aa.save(DIGITS, {}, path)
    assert sorted(contents(path.parent)) == ["model.onnx", "model.onnx.data"]
    assert_matches(run_onnxruntime(path, FEEDS), run_onnxruntime(DIGITS, FEEDS))


@pytest.mark.full
def test_a_model_past_two_gigabytes(path):
    rows = 2**19 + 1
    model = parse("g (int64[1] at) => (float[1,1024] y) { y = Gather(table, at) }")
    table = model.graph.initializer.add(name="table", data_type=1, dims=[rows, 1024])
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="zeros")
    path.write_bytes(model.SerializeToString())
    with path.with_name("zeros").open("wb") as file:
        file.truncate(rows * 4096)
    _, params = aa.to_function(path)
    params["table"][-1] = 1
    aa.save(path, params, path)
    assert_matches(run_onnxruntime(path, {"at": np.int64([-1])}), [np.ones((1, 1024), "f")])
    path.with_name("model.onnx.data").unlink()
