"""OrtValue, I/O binding and the settings, each beside onnxruntime where that is defined."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import Queue
from threading import Event

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import onnx_aa as aa
from tests.load.models import X, Y, affine
from tests.support import assert_matches, parse

either_runtime = pytest.mark.parametrize("ort", [aa, onnxruntime], ids=["ours", "theirs"])
TURN = "g (float[N, 2] x) => (float[2, N] t, float[N, 2] n) { t = Transpose(x)  n = Neg(x) }"


def start(ort, text=TURN, options=None, **keywords):
    model = parse(text) if isinstance(text, str) else text
    return ort.InferenceSession(model.SerializeToString(), options, **keywords)


@either_runtime
def test_an_ortvalue_describes_and_shares_its_array(ort):
    x = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(x)
    facts = value.shape(), value.data_type(), value.element_type(), value.device_name()
    assert facts == (list(X.shape), "tensor(float)", onnx.TensorProto.FLOAT, "cpu")
    assert (value.data_ptr(), value.tensor_size_in_bytes()) == (x.ctypes.data, x.nbytes)
    kinds = value.has_value(), value.is_tensor(), value.is_tensor_sequence()
    assert kinds == (True, True, False)
    value.update_inplace(2 * X)
    assert_matches([x, value.numpy(), np.asarray(value)], [2 * X] * 3)
    assert ort.OrtValue.from_dlpack(x).data_ptr() == x.ctypes.data
    assert ort.OrtValue.ortvalue_from_shape_and_type([3], np.int8).data_type() == "tensor(int8)"
    bits = np.ones(2, ml_dtypes.bfloat16).view(np.uint16)
    half = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    assert half.data_type() == "tensor(bfloat16)"


@either_runtime
def test_ortvalues_are_fed_and_returned(ort):
    session, feeds = start(ort), {"x": ort.OrtValue.ortvalue_from_numpy(X)}
    assert_matches(session.run(["n"], feeds), [-X])
    assert_matches([y.numpy() for y in session.run_with_ort_values(None, feeds)], [X.T, -X])


def run_bound(ort, session):
    x, n = X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("n", "cpu", 0, onnx.TensorProto.FLOAT, n.shape, n.ctypes.data)
    binding.bind_output("t")
    for factor in (1, 3):
        x[...] = factor * X
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        assert_matches(n, -x)
        assert_matches([y.numpy() for y in binding.get_outputs()], [-x, x.T])
        copies = binding.copy_outputs_to_cpu()
        assert copies[1].flags.c_contiguous

    binding.clear_binding_outputs()
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_output("n", ort.OrtValue.ortvalue_from_numpy(x))  # In place.
    session.run_with_iobinding(binding)
    assert_matches(x, -3 * X)


def test_onnxruntime_reads_and_writes_bound_buffers():
    run_bound(onnxruntime, start(onnxruntime))


def test_bound_buffers_are_read_and_written_at_each_run(library):
    run_bound(aa, start(aa, providers=[library.backend]))


def test_an_empty_tensor_may_be_bound_without_an_address():
    session = start(aa)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, (0, 2), 0)
    binding.bind_output("n", "cpu", 0, np.float32, (0, 2), 0)
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].shape() == [0, 2]


@pytest.mark.parametrize(
    "buffer", [np.zeros((1, 1), "f"), np.zeros(X.shape, "d"), np.zeros(X.size, "f")]
)
def test_a_buffer_that_does_not_fit_is_left_alone(buffer):
    session = start(aa)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    with pytest.raises(aa.InvalidArgumentError, match="no output is bound"):
        session.run_with_iobinding(binding)
    binding.bind_output("n", "cpu", 0, buffer.dtype, buffer.shape, buffer.ctypes.data)
    with pytest.raises(aa.InvalidArgumentError, match=r'output "n".*does not fit'):
        session.run_with_iobinding(binding)
    assert not buffer.any()


@pytest.mark.parametrize(
    "arguments",
    [
        ("cpu", 0, np.float32, (2,), 0),
        ("cpu", 0, np.float32, (-1,), 64),
        ("cpu", 0, object, (2,), 64),
        ("cpu", 0, 99, (2,), 64),
        ("abacus", 0, np.float32, (0,), 64),
    ],
)
def test_what_is_no_buffer_is_refused(arguments):
    with pytest.raises(aa.InvalidArgumentError):
        start(aa).io_binding().bind_input("x", *arguments)


def test_results_are_in_c_order(library):
    (t,) = start(aa, providers=[library.backend]).run(["t"], {"x": np.ones((3, 2), "f")})
    assert t.flags.c_contiguous


@either_runtime
def test_a_missing_feed_is_a_value_error(ort):
    with pytest.raises(ValueError, match="x"):
        start(ort).run(None, {})


def test_run_async_reports_results_and_errors():
    session, answers = start(aa), Queue()
    session.run_async(["n"], {"x": X}, lambda *answer: answers.put(answer), "first")
    results, *rest = answers.get(timeout=60)
    assert_matches(results, [-X])
    assert rest == ["first", ""]
    session.run_async(["n"], {}, lambda *answer: answers.put(answer), None)
    results, _, error = answers.get(timeout=60)
    assert results == []
    assert "has no feed" in error


@pytest.mark.parametrize("kind", ["float", "float[?, ?]"])
def test_output_shapes_are_inferred(kind):
    model = parse(
        f"g (float[N, 2] x) => ({kind} t, {kind} c, int64[?, ?] z) "
        "{ t = Transpose(x)  c = Concat<axis=1>(x, x)  z = NonZero(x) }"
    )
    if kind == "float":
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
    ours, theirs = ([y.shape for y in start(o, model).get_outputs()] for o in (aa, onnxruntime))
    assert ours == theirs == [[2, "N"], ["N", 4], [2, None]]


@either_runtime
def test_a_free_dimension_can_be_given_a_size(ort):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("N", 5)
    assert start(ort, options=options).get_inputs()[0].shape == [5, 2]


def spy(function, options=None, text="g (float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }"):
    """A session whose Relu calls a function."""
    backend = replace(aa.get_backend("numpy"), overrides={"relu": lambda ctx, x: function() or x})
    return start(aa, text, options, providers=[backend])


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_the_thread_count_holds_during_a_run_and_is_then_restored():
    seen = []
    session = spy(lambda: seen.append(blas_threads()), aa.SessionOptions(intra_op_num_threads=1))
    with threadpool_limits(2, "blas"):
        session.run(None, {"x": X})
        assert (seen, blas_threads()) == ([{1}], {2})


def test_terminate_stops_a_loop_from_another_thread():
    text = """g (float[N, 2] x, bool go) => (float[N, 2] y) {
        y = Loop("", go, x) <body = b (int64 i, bool c, float[N, 2] a) => (bool d, float[N, 2] z)
            { d = Identity(c)  z = Relu(a) }> }"""
    running, options = Event(), aa.RunOptions()
    session = spy(running.set, text=text)
    with ThreadPoolExecutor() as pool:
        run = pool.submit(session.run, None, {"x": X, "go": np.array(True)}, options)
        running.wait(60)
        options.terminate = True
        with pytest.raises(aa.Error, match="terminate"):
            run.result(60)
    options.terminate = False
    assert_matches(session.run(None, {"x": X, "go": np.array(False)}, options), [X])


@either_runtime
def test_a_profile_has_each_run_and_node(ort, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "p")
    session = start(ort, options=options)
    for _ in range(2):
        session.run(None, {"x": X})
    path = session.end_profiling()
    assert list(map(str, tmp_path.iterdir())) == [path]
    with open(path, encoding="utf-8") as file:
        events = json.load(file)
    nodes = [e["args"]["op_name"] for e in events if e["name"].endswith("_kernel_time")]
    assert sorted(nodes) == ["Neg", "Neg", "Transpose", "Transpose"]
    assert sum(event["name"] == "model_run" for event in events) == 2
    assert start(ort).end_profiling() == ""


def test_external_data_of_bytes_is_found_and_a_copy_is_saved(tmp_path):
    path, copy = tmp_path / "model.onnx", tmp_path / "out" / "copy.onnx"
    copy.parent.mkdir()
    model = affine()
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
        )
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    with pytest.raises(aa.InvalidModelError, match="external file"):
        aa.InferenceSession(path.read_bytes())
    options = aa.SessionOptions(optimized_model_filepath=str(copy))
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(tmp_path))
    assert_matches(aa.InferenceSession(path.read_bytes(), options).run(None, {"x": X}), [Y])
    assert_matches(onnxruntime.InferenceSession(copy).run(None, {"x": X}), [Y])
    assert aa.InferenceSession(path)._model_path == str(path)


@either_runtime
def test_an_initializer_can_be_replaced(ort):
    options, w = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32([3, 4]))
    options.add_initializer("w", w)
    text = "g (float[N, 2] x) => (float[N, 2] y) <float[2] w = {1, 2}> { y = Mul(x, w) }"
    assert_matches(start(ort, text, options).run(None, {"x": X}), [X * np.float32([3, 4])])


def test_settings_that_cannot_be_met_are_refused(tmp_path):
    with pytest.raises(aa.InvalidArgumentError, match="register_kernel"):
        aa.SessionOptions().register_custom_ops_library("ops.so")
    with pytest.raises(aa.InvalidArgumentError, match=r"\.ort format"):
        start(aa, options=aa.SessionOptions(optimized_model_filepath=str(tmp_path / "m.ort")))


def test_a_session_with_a_thread_count_can_be_pickled():
    session = start(aa, options=aa.SessionOptions(intra_op_num_threads=1))
    assert_matches(pickle.loads(pickle.dumps(session)).run(["n"], {"x": X}), [-X])


@pytest.mark.only("numpy")
def test_installed_as_onnxruntime(library):
    program = """
import importlib.metadata, importlib.util, numpy as np, onnx_aa as aa, pytest
aa.install_as_onnxruntime()
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, NoSuchFile
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert onnxruntime.InferenceSession is aa.InferenceSession
assert importlib.util.find_spec("onnxruntime")
assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
assert len(list(importlib.metadata.distributions(name="onnxruntime"))) == 2
assert TypeHelper.ort_type_to_numpy_type("tensor(int64)") is np.int64
for kind in (NoSuchFile, Fail):
    with pytest.raises(kind):
        onnxruntime.InferenceSession("missing.onnx")
with pytest.raises(InvalidArgument):
    onnxruntime.SessionOptions().get_session_config_entry("missing")
with pytest.raises(ModuleNotFoundError):
    import onnxruntime.quantization
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@either_runtime
def test_the_address_of_a_transposed_array_holds_its_elements_in_c_order(ort):
    x = np.arange(6, dtype=np.float32).reshape(2, 3).T
    session, value = start(ort), ort.OrtValue.ortvalue_from_numpy(x)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, value.shape(), value.data_ptr())
    binding.bind_output("n")
    session.run_with_iobinding(binding)
    assert_matches(binding.copy_outputs_to_cpu(), [-x])


@either_runtime
def test_a_dlpack_capsule_shares_its_memory(ort):
    x = np.zeros((2, 3), np.float32)
    ort.OrtValue.from_dlpack(x.__dlpack__()).update_inplace(x + 1)
    assert_matches(x, np.ones_like(x))


def test_a_copy_from_dlpack_refuses_writes_that_would_be_lost():
    x = np.arange(6.0).reshape(2, 3).T
    value = aa.OrtValue.from_dlpack(x)
    assert value.numpy().tobytes("A") == x.tobytes("C")
    with pytest.raises(aa.InvalidArgumentError, match="read-only"):
        value.update_inplace(x)


@either_runtime
@pytest.mark.parametrize("more", [{}, {"state": None, "w": None}])
def test_optional_inputs_may_be_left_out(ort, more):
    text = """g (float[2] x, optional(float[2]) state, float[2] w) => (bool has, float[2] y)
        <float[2] w = {1, 2}> { has = OptionalHasElement(state)  y = Add(x, w) }"""
    results = start(ort, text).run(None, {"x": np.zeros(2, np.float32), **more})
    assert_matches(results, [np.array(False), np.float32([1, 2])])


@either_runtime
@pytest.mark.parametrize("name", ["elsewhere", "x", "n"])
def test_a_shared_initializer_that_the_model_lacks_is_ignored(ort, name, tmp_path):
    options, x = ort.SessionOptions(), np.ones((1, 2), np.float32)
    options.add_initializer(name, shared := ort.OrtValue.ortvalue_from_numpy(5 * x))
    options.optimized_model_filepath = str(tmp_path / "copy.onnx")
    assert_matches(start(ort, options=options).run(["n"], {"x": x}), [-x])
    assert_matches(shared.numpy(), 5 * x)


@either_runtime
@pytest.mark.parametrize("class_", ["SessionOptions", "RunOptions"])
def test_a_misspelt_setting_is_refused(ort, class_):
    with pytest.raises(AttributeError, match="log_severity"):
        getattr(ort, class_)().log_severity = 3


def without_cpu_fallback(ort):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return options


@either_runtime
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "providers", [None, ["CPUExecutionProvider"], [("CUDAExecutionProvider", {"device_id": 99})]]
)
def test_the_cpu_can_be_forbidden(ort, providers):
    with pytest.raises(Exception, match="fallback"):
        start(ort, options=without_cpu_fallback(ort), providers=providers)


@pytest.mark.only("torch")
def test_a_node_may_not_fall_back_to_a_forbidden_cpu(library):
    keywords = {"options": without_cpu_fallback(aa), "providers": [library.backend]}
    start(aa, **keywords)
    with pytest.raises(aa.Error, match="StringConcat"):
        start(aa, "g (string[1] x) => (y) { y = StringConcat(x, x) }", **keywords)


def test_set_seed_repeats_the_series_of_later_sessions(monkeypatch):
    monkeypatch.setattr("onnx_aa.api.onnxruntime.options._seed", None)
    text = """g (float[64] x) => (a, b, c) <float ratio = {0.5}, bool trains = {1}> {
        a = RandomUniformLike(x)  b = RandomUniformLike(x)  c = Dropout(x, ratio, trains)
    }"""

    def series(seed):
        aa.set_seed(seed)
        session = start(aa, text)
        return np.concatenate([session.run(None, {"x": np.ones(64, "f")}) for _ in range(2)])

    assert_matches(series(3), series(3))
    assert len(np.unique(np.concatenate([series(3), series(4)]), axis=0)) == 12


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_forked_process_gets_answers_and_the_environment_stays():
    program = f"""
import os, queue, time
os.environ.pop("KMP_DUPLICATE_LIB_OK", None)
before = dict(os.environ)
import numpy as np, onnx_aa as aa

def answer():
    results, options = queue.Queue(), aa.SessionOptions(intra_op_num_threads=1)
    session = aa.InferenceSession({parse(TURN).SerializeToString()!r}, options)
    session.run_async(["n"], {{"x": np.ones((1, 2), "f")}}, lambda y, *_: results.put(y), None)
    return results.get(timeout=30)[0].sum()

assert answer() == -2 and os.environ == before
time.sleep(0.1)  # The worker is idle again.
if not (child := os.fork()):
    os._exit(int(answer() != -2))
assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)
