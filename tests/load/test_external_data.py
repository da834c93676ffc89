"""Weights in files beside the model are copied, and nothing outside its folder is read."""

import os
import sys

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

import onnx_aa as aa
from onnx_aa.load import external
from tests.load.models import (
    W,
    X,
    Y,
    function,
    refer_to_file,
    returning,
    with_functions,
    write,
    write_external,
)
from tests.support import assert_matches

needs_links = pytest.mark.skipif(sys.platform == "win32", reason="links need privileges there")


@pytest.mark.parametrize("offset", [0, 3, 4096])
def test_data_may_lie_at_any_offset_in_a_subfolder(library, tmp_path, offset):
    folder = tmp_path / "мои модели"
    path = write_external(folder, "数据/w 1.bin", offset=offset, length=8)
    (folder / "数据").mkdir()
    (folder / "数据/w 1.bin").write_bytes(bytes(offset) + W.tobytes() + b"more")
    assert_matches(library.run_model(path, {"x": X}), [Y])


def test_packed_weights_are_unpacked(tmp_path):
    weight = np.array([-8, 7, 1], ml_dtypes.int4)
    path = tmp_path / "model.onnx"
    onnx.save(returning(weight), path, save_as_external_data=True, size_threshold=0)
    assert_matches(aa.Session(path)()["w"], weight)


@pytest.mark.parametrize("give", [str, ir.load])
def test_subgraphs_functions_and_constants_have_external_data_too(tmp_path, give):
    model = with_functions(
        """go = Constant<value = bool {1}>()  c = Constant<value = float[2] {0, 0}>()
        b = If(go) <then_branch = t () => (r) <float[2] k = {0, 0}> { r = Add(x, k) },
                    else_branch = e () => (n) { n = Neg(x) }>
        s = Add(b, c)  t = local.f(s)  y = Add(t, w)""",
        function("f (p) => (q)", "k = Constant<value = float[2] {0, 0}>() q = Mul(p, k)"),
    )
    model.graph.initializer.append(numpy_helper.from_array(W, "w"))
    nodes = model.graph.node
    tensors = [nodes[1].attribute[0].t, nodes[2].attribute[0].g.initializer[0]]
    for tensor in [*tensors, model.functions[0].node[0].attribute[0].t, *model.graph.initializer]:
        refer_to_file(tensor, "w.bin")
    W.tofile(tmp_path / "w.bin")
    session = aa.Session(give(write(model, tmp_path / "model.onnx")))
    assert_matches(session({"x": X})["y"], (X + 2 * W) * W + W)


def test_the_working_folder_may_change_after_loading(tmp_path, monkeypatch):
    write_external(tmp_path / "here")
    W.tofile(tmp_path / "here/w.bin")
    monkeypatch.chdir(tmp_path / "here")
    session = aa.Session("model.onnx")
    monkeypatch.chdir(tmp_path)
    assert_matches(session({"x": X})["y"], Y)


@pytest.fixture(params=["memory", "disk", "no room"])
def data_file(request, tmp_path, monkeypatch):
    """The file of W, beside model.onnx, with each place that its copy may take."""
    if request.param != "memory":
        monkeypatch.setattr(external, "_IN_MEMORY", 0)
    if request.param == "no room":
        monkeypatch.setattr(external, "_SPARE_BYTES", 2**70)
    write_external(tmp_path)
    W.tofile(tmp_path / "w.bin")
    return tmp_path / "w.bin"


@pytest.mark.parametrize("give", [str, ir.load])
@pytest.mark.parametrize("content", [(2 * W).tobytes(), b""], ids=["overwritten", "emptied"])
def test_a_loaded_model_keeps_its_weights(library, data_file, give, content):
    path = data_file.with_name("model.onnx")
    used, unused = (aa.Session(give(path), library.backend) for _ in range(2))
    fn, params = aa.to_function(give(path), library.backend)
    assert_matches(used({"x": X})["y"], Y)
    data_file.write_bytes(content)
    assert_matches([used({"x": X})["y"], unused({"x": X})["y"], *fn(params, X)], [Y] * 3)
    assert sorted(os.listdir(path.parent)) == ["model.onnx", "w.bin"] or os.name == "nt"


@pytest.mark.parametrize("content", [b"", bytes(16)])
def test_data_that_changes_while_it_is_read_is_refused(data_file, monkeypatch, content):
    def extents(file, size):
        data_file.write_bytes(content)
        yield 0, size

    monkeypatch.setattr(external, "_extents", extents)
    with pytest.raises(aa.InvalidModelError, match=r"w\.bin.*changed while it was read"):
        aa.Session(data_file.with_name("model.onnx"))


@pytest.mark.parametrize("has_kernel_copy", [True, False])
def test_a_file_with_holes_is_copied_whole(data_file, monkeypatch, has_kernel_copy):
    if not has_kernel_copy:
        monkeypatch.delattr(os, "copy_file_range", raising=False)
    with data_file.open("r+b") as file:
        file.seek(2**21 + 8)
        file.write(W.tobytes())
        file.truncate(2**22)
    for offset, weight in [(0, W), (2**20, 0 * W), (2**21 + 8, W), (2**22 - 8, 0 * W)]:
        path = write_external(data_file.parent, offset=offset, length=8)
        assert_matches(aa.Session(path).run(["w"], {"x": X}), [weight])


def test_an_inference_session_keeps_its_weights_when_its_providers_change(data_file):
    session = aa.InferenceSession(data_file.with_name("model.onnx"))
    (2 * W).tofile(data_file)
    session.set_providers(["CPUExecutionProvider"])
    assert_matches(session.run(None, {"x": X}), [Y])


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


@pytest.fixture
def cached(tmp_path):
    """A model in the layout of the Hugging Face cache. The blob of its data is yet to be made."""
    blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/1/onnx"
    link(snapshot / "w.bin", blobs / "data")
    return link(snapshot / "model.onnx", write_external(blobs)), blobs / "data"


@needs_links
def test_model_and_data_may_be_links_into_one_blob_folder(cached):
    path, blob = cached
    W.tofile(blob)
    assert_matches(aa.Session(path)({"x": X})["y"], Y)


@needs_links
def test_a_blob_may_be_a_link_into_the_marked_store_of_the_cache(cached, tmp_path):
    path, blob = cached
    (tmp_path / "blobs/ab").mkdir(parents=True)
    W.tofile(tmp_path / "blobs/ab/abcd")
    link(blob, tmp_path / "blobs/ab/abcd")
    with pytest.raises(aa.InvalidModelError, match="outside the model's folder, by a link"):
        aa.Session(path)
    (tmp_path / "blobs/.huggingface-shared-blobs").write_text("1\n")
    assert_matches(aa.Session(path)({"x": X})["y"], Y)


@needs_links
def test_a_folder_may_be_a_link_and_data_a_hard_link(tmp_path):
    write_external(tmp_path / "real")
    W.tofile(tmp_path / "original")
    (tmp_path / "real/w.bin").hardlink_to(tmp_path / "original")
    path = link(tmp_path / "alias", tmp_path / "real") / "model.onnx"
    assert_matches(aa.Session(path)({"x": X})["y"], Y)


@needs_links
@pytest.mark.parametrize(
    ("location", "how"),
    [
        ("../model_private/w.bin", '".."'),
        ("sub/../../model_private/w.bin", '".."'),
        ("{private}/w.bin", "an absolute path"),
        ("file_link", "a link"),
        ("folder_link/w.bin", "a link"),
    ],
)
def test_data_outside_the_folder_is_not_opened(library, tmp_path, monkeypatch, location, how):
    (private := tmp_path / "model_private").mkdir()
    W.tofile(private / "w.bin")
    path = write_external(tmp_path / "model", location.format(private=private))
    link(path.with_name("file_link"), private / "w.bin")
    link(path.with_name("folder_link"), private)
    opened, open_ = [], type(path).open
    monkeypatch.setattr(type(path), "open", lambda p, *a: opened.append(p) or open_(p, *a))
    with pytest.raises(aa.InvalidModelError, match=f"outside the model's folder, by {how}"):
        library.session(path)
    assert opened == [path]


@pytest.mark.parametrize(
    ("content", "entries", "cause"),
    [
        (None, {}, '"w.bin" is missing'),
        (b"", {}, "too short: it has 0 bytes"),
        (bytes(7), {}, "too short: it has 7 bytes"),
        (bytes(8), {"offset": 4}, "too short"),
        (bytes(8), {"length": 4}, "too few bytes"),
        (bytes(8), {"offset": -4}, "offset"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 8\n", {}, "Git LFS"),
    ],
)
def test_missing_or_short_data_is_refused_on_loading(library, tmp_path, content, entries, cause):
    path = write_external(tmp_path, **entries)
    if content is not None:
        (tmp_path / "w.bin").write_bytes(content)
    with pytest.raises(aa.InvalidModelError, match=rf"model\.onnx: .*{cause}"):
        library.session(path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes here")
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "w.bin")
    with pytest.raises(aa.InvalidModelError, match="no regular file"):
        aa.Session(write_external(tmp_path))


def test_a_given_weight_needs_no_file(tmp_path):
    assert_matches(aa.Session(write_external(tmp_path), weights={"w": W})({"x": X})["y"], Y)


@pytest.mark.parametrize("give", [bytes, onnx.load_model_from_string])
def test_a_model_without_a_path_cannot_have_external_data(tmp_path, monkeypatch, give):
    data = write_external(tmp_path).read_bytes()
    W.tofile(tmp_path / "w.bin")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(aa.InvalidModelError, match=r"\"w\.bin\".*Give the model's path"):
        aa.Session(give(data))
