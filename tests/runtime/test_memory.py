"""Weights are in memory once, and runs leave nothing behind."""

import copy
import gc
import subprocess
import sys
import textwrap
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx_aa as aa
from tests.load.models import affine, refer_to_file, write
from tests.support import parse

MIB = 2**20
LOOKUP = "g (int64[N] i) => (y) { y = Gather(w, i) }"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")

PRELUDE = """
import re, sys
from pathlib import Path
import onnx_aa as aa

def memory(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

backend, warm_up, *paths = sys.argv[1:]
aa.Session(warm_up, backend)({"i": [0, 1]})
before = memory("VmRSS")
"""


def in_new_process(code, backend, folder, *paths):
    """The numbers that the code prints, in a process that has run a small model already."""
    small = parse(LOOKUP)
    small.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2, np.float32), "w"))
    warm_up = write(small, folder / "small.onnx")
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), backend, warm_up, *paths]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return list(map(float, result.stdout.split()))


RUN = """
    session = aa.Session(paths[0], backend)
    print(*aa.to_numpy(session({"i": [0, -1]})["y"]), memory("VmHWM") - before)
"""


@on_linux
@pytest.mark.only("numpy", "torch", "jax")
def test_a_weight_in_the_model_file_is_held_once(library, tmp_path):
    model = parse(LOOKUP)
    weight = np.full(32 * MIB, 3, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    path = write(model, tmp_path / "model.onnx")
    *values, peak = in_new_process(RUN, library.name, tmp_path, path)
    path.unlink()
    assert values == [3, 3]
    assert peak < 1.25 * weight.nbytes


@on_linux
@pytest.mark.only("numpy", "torch", "jax")
def test_3_gib_of_external_data_is_mapped(library, tmp_path):
    model, size = parse(LOOKUP), 3 * 2**30
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[size // 4])
    refer_to_file(weight, "w.bin")
    with open(tmp_path / "w.bin", "wb") as file:  # A sparse file, which takes no room.
        file.seek(size - 4)
        file.write(np.float32(7).tobytes())
    *values, peak = in_new_process(RUN, library.name, tmp_path, write(model, tmp_path / "m.onnx"))
    assert values == [0, 7]
    assert peak < 100 * MIB


@on_linux
def test_runaway_models_are_refused_under_a_memory_cap(tmp_path):
    claims = parse(LOOKUP)
    claims.graph.initializer.add(name="w", data_type=1, dims=[2**32], raw_data=bytes(8))
    fills = parse("g (int64[2] i) => (y) { y = ConstantOfShape(i) }")
    broadcasts = parse("""g (int64[2] i) => (y) <int64[2] row = {1, 1048576}> {
        a = ConstantOfShape(row)  b = Transpose(a)  y = Add(a, b)
    }""")
    paths = [write(m, tmp_path / f"{i}.onnx") for i, m in enumerate([claims, fills, broadcasts])]
    paths.append(tmp_path / "long field.onnx")
    paths[-1].write_bytes(b"\x3a\xff\xff\xff\xff\x7f")
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + 2**29,) * 2)
        for path in paths:
            try:
                aa.Session(path, backend)({"i": [2**20, 2**20]})
            except aa.Error:
                print(memory("VmHWM") - before)
    """
    peaks = in_new_process(code, "numpy", tmp_path, *paths)
    assert len(peaks) == len(paths)
    assert max(peaks) < 100 * MIB


def test_memory_is_flat_over_10_000_runs_with_changing_shapes(library):
    # JAX compiles and keeps a program for each shape. On the others, no shape comes twice.
    shapes = 4 if library.name == "jax" else 10_000
    session, batch = library.session(affine()), np.ones((shapes, 2), np.float32)

    def blocks_after(runs):
        for run in runs:
            session.run(None, {"x": batch[: run % shapes]})
        gc.collect()
        return sys.getallocatedblocks()

    early = blocks_after(range(2000))
    assert blocks_after(range(2000, 10_000)) - early < 2000  # One leak a run would be 8,000.


WEIGHT_READERS = {
    "plain": "y = MatMul(x, w)",
    "folded": "v = Neg(w)  y = MatMul(x, v)",
    "in a branch": """s = ReduceSum<keepdims = 0>(x)  b = Cast<to = 9>(s)
        y = If(b) <then_branch = t () => (p) { p = MatMul(x, w) },
                   else_branch = e () => (q) { q = Neg(x) }>""",
}


@pytest.mark.parametrize("reader", WEIGHT_READERS)
@pytest.mark.parametrize("make", [aa.Session, aa.to_function])
def test_dropped_model_frees_its_weights_at_once(library, tmp_path, make, reader):
    model = parse(f"g (float[N,1024] x) => (y) {{ {WEIGHT_READERS[reader]} }}")
    model.graph.initializer.append(numpy_helper.from_array(np.ones((1024, 4096), "f4"), "w"))
    onnx.save(model, tmp_path / "model.onnx")
    x = np.ones((2, 1024), np.float32)

    def use():
        made = make(tmp_path / "model.onnx", library.backend)
        made({"x": x}) if make is aa.Session else made[0](made[1], x)

    def is_freed():
        gc.disable()
        tracemalloc.start()
        try:
            use()
            held, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            gc.enable()
        return held < MIB < 16 * MIB < peak

    use()
    # JAX's worker thread may hold an operand for a moment after the result is ready.
    assert any(is_freed() for _ in range(8 if library.name == "jax" else 1))


def test_dropping_a_session_runs_no_collector_and_leaves_its_copy_whole():
    session = aa.Session(parse(LOOKUP), weights={"w": np.ones(8 * MIB, np.float32)})
    gc.disable()
    try:
        before = gc.get_stats()
        session = copy.copy(session)
        assert session({"i": [0]})["y"] == 1
        del session
        assert gc.get_stats() == before
    finally:
        gc.enable()


@on_linux
@pytest.mark.only("jax")
def test_result_that_finds_no_memory_is_an_error(library):
    program = """
import resource, numpy, onnx_aa as aa, jax.numpy as jnp
column = jnp.ones((50000, 1))
resource.setrlimit(resource.RLIMIT_DATA, (5 * 10**9, 5 * 10**9))
try:
    aa.to_numpy(aa.ops.Add(column, column.T))
except aa.DispatchError as error:
    print(error)
"""
    assert "Out of memory" in subprocess.check_output([sys.executable, "-c", program], text=True)
