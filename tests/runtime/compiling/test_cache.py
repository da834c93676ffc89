"""Compiled code is kept on disk, and is found again only where it gives the right results."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import onnx
import pytest

import onnx_aa as aa
from onnx_aa.runtime.compiling import cache, versions
from tests.oracles import run_onnxruntime
from tests.runtime.compiling.models import CHAIN, LAYER, floats
from tests.support import ROOT, assert_matches, parse, require_compiler

pytestmark = [pytest.mark.only("torch", "jax"), pytest.mark.x32]
on_jax = pytest.mark.only("jax")
"""What does not depend on the library is tried where compiling is quick."""


class Cache:
    def __init__(self, library, folder, compiled):
        self.library, self.folder, self._compiled = library, folder, compiled

    @property
    def entries(self):
        return sorted(self.folder.iterdir())

    def compilations(self, model=LAYER, feeds=None, backend=None, **options):
        """How many a new session needs. Its results must be the interpreter's."""
        before, model = self._compiled.call_count, parse(model) if type(model) is str else model
        backend = backend or self.library.backend
        compiled, plain = (aa.Session(model, backend, compile=c, **options) for c in (True, False))
        for each in feeds or [{"x": floats(2, 3)}]:
            assert_matches(compiled.run(None, each), aa.to_numpy(plain.run(None, each)), atol=1e-4)
        return self._compiled.call_count - before


@pytest.fixture
def move_jax_cache(library, monkeypatch):
    """Turns off JAX's own persistent cache, which `--full` uses, or gives it another folder."""
    if library.name != "jax":
        yield None
        return
    import jax
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    def move(folder, least_seconds=0.0):
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", least_seconds)
        reset_cache()

    folder = jax.config.jax_compilation_cache_dir
    least_seconds = jax.config.jax_persistent_cache_min_compile_time_secs
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)  # For a child process.
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    move(None)
    yield move
    move(folder, least_seconds)


@pytest.fixture
def stored(library, tmp_path, monkeypatch, move_jax_cache):
    require_compiler(library)
    if library.backend.compiler.settings is None:
        pytest.skip("code is not stored for this device or release")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(cache.SIZE_VARIABLE)
    monkeypatch.setattr(versions, "compile_phase", compiled := Mock(wraps=versions.compile_phase))
    return Cache(library, tmp_path / "onnx_aa" / "compiled", compiled)


def test_another_process_serves_new_sizes_with_no_compiler_and_no_stored_weight(stored, tmp_path):
    model = parse("""g (float[N, 512] x) => (float[N, 512] y) <float step = {0.01}> {
        a = MatMul(x, w)
        q, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, codes, zero)
        b = Cast<to = 1>(sums)
        c = Mul(b, step)
        y = Add(a, c)
    }""")
    weights = {"w": floats(512, 512), "codes": (floats(512, 512, seed=1) * 20).astype(np.int8)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    assert stored.compilations(model, [{"x": floats(n, 512)} for n in (9, 10, 11)]) >= 2
    for entry in stored.entries:
        assert not any(x.tobytes()[:256] in entry.read_bytes() for x in weights.values())
        assert entry.stat().st_size < weights["w"].nbytes / 2

    onnx.save(model, tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", x := floats(12, 512))
    program = """
import sys, numpy as np, onnx_aa as aa
from onnx_aa.runtime.compiling import versions
versions.compile_phase = None
y = aa.Session("model.onnx", sys.argv[1], compile=True)(x=np.load("x.npy"))["y"]
np.save("y.npy", aa.to_numpy(y))
assert "torch._inductor" not in sys.modules
"""
    paths = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "backends"]))}
    command = [sys.executable, "-c", program, stored.library.name]
    subprocess.run(command, cwd=tmp_path, env=os.environ | paths, check=True)
    assert_matches(np.load(tmp_path / "y.npy"), run_onnxruntime(model, {"x": x})[0], atol=1e-3)


@on_jax
def test_any_change_of_the_model_or_its_options_compiles_anew(stored):
    assert (stored.compilations(), stored.compilations()) == (1, 0)
    changes = {"two = {2}": "two = {4}", "{1, 0,": "{1, 5,", "Div": "Sub", "Gemm": "Gemm<beta=2.0>"}
    for old, new in changes.items():
        assert stored.compilations(LAYER.replace(old, new)) == 1
    options = {"weights": {"b": floats(4)}, "optimize": False, "native": False}
    for name, value in (options | {"limits": aa.Limits(check_indices=False)}).items():
        assert stored.compilations(**{name: value}) == 1
    assert stored.compilations() == 0


@on_jax
def test_a_weight_that_changes_in_its_file_compiles_anew(stored, tmp_path):
    path = tmp_path / "model.onnx"
    for scale in (2, 3):
        model = parse("g (float[2, 3] x) => (y) { y = Mul(x, w) }")
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(scale), "w"))
        path.with_suffix(".data").unlink(missing_ok=True)
        onnx.save(model, path, save_as_external_data=True, location="model.data", size_threshold=0)
        assert stored.compilations(path) == 1


@on_jax
def test_branches_that_differ_only_in_an_attribute_keep_their_own_code(stored):
    branch = "b () => (float[2] r) {{ a = Elu<alpha={}>(x) b = Abs(a) c = Exp(b) r = Tanh(c) }}"
    text = f"""g (float[2] x) => (y) <float zero = {{0}}> {{
        total = ReduceSum<keepdims = 0>(x)
        positive = Greater(total, zero)
        y = If(positive) <then_branch = {branch.format(0.1)}, else_branch = {branch.format(0.9)}>
    }}"""
    feeds = [{"x": np.float32(x)} for x in ([-1, 2], [-1, -2])]
    assert [stored.compilations(text, feeds, native=False) for _ in range(2)] == [2, 0]


@on_jax
def test_other_settings_source_or_processor_compile_anew(stored, monkeypatch):
    import jax

    assert stored.compilations() == 1
    with jax.default_matmul_precision("float32"):
        assert stored.compilations() == 1
    read_bytes, read_text = cache.Path.read_bytes, cache.Path.read_text
    changes = [
        (cache.Path, "read_bytes", lambda file: read_bytes(file) + b"#" * (file.name == "run.py")),
        (cache.Path, "read_text", lambda file, **more: f"{read_text(file, **more)}\nflags: new"),
        (np, "__version__", "0.1"),
        (jax, "__version__", "0.1"),
        (cache, "_IMPORTED", 0),  # The files are newer than the modules.
    ]
    for change in changes:
        with monkeypatch.context() as patch:
            patch.setattr(cache, "_installation", cache._installation.__wrapped__)
            patch.setattr(*change)
            assert stored.compilations() == 1
    assert len(stored.entries) == 1 + len(changes)
    assert stored.compilations() == 0


@pytest.mark.only("torch")
def test_the_key_has_the_settings_of_torch_but_no_trace_of_compiling(stored):
    import torch
    from torch._inductor import config

    settings = stored.library.backend.compiler.settings
    usual, threads = settings(), torch.get_num_threads()
    with config.patch({"cpp.enable_unsafe_math_opt_flag": True}):
        assert settings() != usual
    with config.patch({"aot_inductor.metadata": {"AOTI_DEVICE_KEY": "cpu"}}):
        assert settings() == usual
    torch.set_num_threads(threads + 1)
    with_more_threads = settings()
    torch.set_num_threads(threads)
    assert settings() == usual != with_more_threads


@on_jax
def test_what_a_key_cannot_cover_is_not_stored(stored):
    feeds, backend = [{"x": floats(2)}], stored.library.backend
    stored.compilations(CHAIN, feeds, kernels={"Neg": lambda ctx, x: x})
    with aa.register_kernel("Neg", lambda ctx, x: x):
        stored.compilations(CHAIN, feeds)
    overrides = {**backend.overrides, "relu": lambda ctx, x: x}
    stored.compilations(CHAIN, feeds, replace(backend, overrides=overrides))
    dropout = """g (float[2] x) => (y) <float ratio = {0.5}, bool yes = {1}> {
        y = Dropout<seed = 1>(x, ratio, yes)
    }"""
    stored.compilations(dropout, feeds)
    assert not stored.folder.exists() or not stored.entries


@on_jax
def test_a_damaged_entry_is_rebuilt(stored):
    stored.compilations(LAYER.replace("Div", "Sub"))
    (other,) = stored.entries
    stored.compilations()
    (entry,) = set(stored.entries) - {other}
    whole = entry.read_bytes()
    flipped = whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]
    for damaged in (b"", whole[:-1], flipped, other.read_bytes()):
        entry.write_bytes(damaged)
        assert (stored.compilations(), stored.compilations()) == (1, 0)


@on_jax
def test_code_from_the_persistent_cache_of_jax_is_not_stored(stored, move_jax_cache, tmp_path):
    move_jax_cache(str(tmp_path / "jax"))
    assert (stored.compilations(), stored.compilations()) == (1, 0)
    stored.entries[0].unlink()
    assert (stored.compilations(), stored.compilations(), stored.entries) == (1, 1, [])


@on_jax
def test_only_what_is_private_to_the_user_is_read(stored, monkeypatch):
    stored.compilations()
    (entry,) = stored.entries
    assert [path.stat().st_mode & 0o777 for path in (stored.folder, entry)] == [0o700, 0o600]
    entry.chmod(0o666)
    assert (stored.compilations(), stored.compilations()) == (1, 0)
    stored.folder.chmod(0o777)
    assert (stored.compilations(), stored.compilations()) == (1, 1)
    stored.folder.chmod(0o700)
    monkeypatch.setattr(os, "getuid", lambda: entry.stat().st_uid + 1)
    assert stored.compilations() == 1


@on_jax
def test_the_entry_that_was_used_longest_ago_makes_room(stored, monkeypatch):
    first, second, third = (LAYER.replace("Div", op) for op in ("Add", "Sub", "Mul"))
    for model in (first, second):
        stored.compilations(model)
    for entry in stored.entries:
        os.utime(entry, (1, 1))
    room = int(1.25 * sum(entry.stat().st_size for entry in stored.entries))
    monkeypatch.setattr(cache, "size_limit", lambda: room)
    assert [stored.compilations(model) for model in (first, third, first, second)] == [0, 1, 0, 1]
    assert len(stored.entries) == 2


@on_jax
def test_a_reader_finds_a_whole_entry_while_others_write_it(stored):
    shelf = cache.CodeCache(stored.library.backend, "name", list)

    def write_and_read(number):
        shelf.store("key", "variant", bytes([number]) * 2**20, {})
        return [(len(found), len(set(found[::4096]))) for found in shelf.load("key")]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write_and_read, range(16))) == [[(2**20, 1)]] * 16
    assert len(stored.entries) == 1


@on_jax
def test_it_can_be_turned_off_and_does_without_a_folder(stored, monkeypatch, tmp_path):
    monkeypatch.setenv(cache.SIZE_VARIABLE, "0")
    assert (stored.compilations(), stored.compilations(), stored.folder.exists()) == (1, 1, False)
    monkeypatch.setenv(cache.SIZE_VARIABLE, "much")
    with pytest.raises(aa.InvalidArgumentError, match="whole number of megabytes"):
        stored.compilations()
    monkeypatch.setenv(cache.SIZE_VARIABLE, "1")
    (tmp_path / "onnx_aa").write_text("a file in the folder's place")
    assert stored.compilations() == 1


@on_jax
def test_constants_that_a_trace_makes_on_the_host_are_stored(stored):
    text = """g (float[1, 2, 4, 4] x) => (y) <
        float step = {0.1}, uint8 zero = {3}, int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1},
        float[4] scales = {1, 1, 1.5, 1.5}
    > {
        padded = Pad<mode = "reflect">(x, pads)
        resized = Resize<mode = "linear">(padded, , scales)
        q = QuantizeLinear(resized, step, zero)
        y = MaxPool<kernel_shape = [2, 2], pads = [1, 1, 1, 1]>(q)
    }"""
    assert [stored.compilations(text, [{"x": floats(1, 2, 4, 4)}]) for _ in range(2)] == [1, 0]


@on_jax
def test_the_code_around_a_random_node_is_stored(stored):
    text = CHAIN.replace("a = Neg(x)", "noise = RandomNormalLike<seed = 1.0>(x) a = Neg(noise)")
    assert [stored.compilations(text, [{"x": floats(2)}]) for _ in range(2)] == [1, 0]


@pytest.mark.only("torch")
def test_a_step_that_failed_to_trace_is_not_tried_again(stored):
    text = """g (float[30, 1, 2] x, float[1, 2, 2] w) => (y) {
        each, first = RNN<hidden_size = 2>(x, w, w)
        other, second = RNN<hidden_size = 2, direction = "reverse">(x, w, w)
        y = Add(first, second)
    }"""
    feeds = [{"x": floats(30, 1, 2), "w": floats(1, 2, 2)}]
    assert [stored.compilations(text, feeds) for _ in range(2)] == [1, 0]
