"""Programs written for onnxruntime get the same answers from `import onnx_aa as onnxruntime`."""

import json
import sys
from dataclasses import asdict, fields

import numpy as np
import onnxruntime
import pytest

import onnx_aa as aa
from onnx_aa.core import libraries
from tests.load.models import X, Y, affine
from tests.support import assert_matches, parse

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
MANY_TYPES = """
<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3], producer_name: "maker",
 domain: "org.example", doc_string: "About it", metadata_props: ["labels" : "a,b"]>
typed (float[N, 2] x, int64 n, float[?, 2] w, seq(float[2]) list)
    => (float[N, 2] y, int64 m, seq(map(int64, float)) scores, seq(float[2]) same)
    <float[1, 2] w = {10, 20}> {
    y = Add(x, w)  m = Neg(n)  same = Identity(list)
    scores = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5]>(x)
}"""


def both(model):
    data = model.SerializeToString()
    return aa.InferenceSession(data), onnxruntime.InferenceSession(data, providers=[CPU])


@pytest.mark.parametrize("method", ["get_inputs", "get_outputs", "get_overridable_initializers"])
def test_inputs_and_outputs_are_described_as_onnxruntime_does(method):
    ours, theirs = (
        [(arg.name, arg.type, arg.shape) for arg in getattr(session, method)()]
        for session in both(parse(MANY_TYPES))
    )
    assert ours == theirs


@pytest.mark.parametrize("model", [parse(MANY_TYPES), affine()], ids=["set", "unset"])
def test_metadata_is_that_of_onnxruntime(model):
    ours, theirs = both(model)
    metadata = asdict(ours.get_modelmeta())
    assert metadata == {name: getattr(theirs.get_modelmeta(), name) for name in metadata}
    assert ours.get_providers() == theirs.get_providers()


@pytest.mark.x32
@pytest.mark.filterwarnings("ignore::onnx_aa.FallbackWarning")
@pytest.mark.parametrize("names", [None, [], ["m", "y"]])
def test_results_are_writable_numpy_arrays_on_any_backend(library, names):
    data = parse(MANY_TYPES).SerializeToString()
    feeds = {"x": X, "n": np.array(3), "list": [X[0], X[1]]}
    session = aa.InferenceSession(data, providers=[library.backend])
    results = session.run(output_names=names, input_feed=feeds, run_options=aa.RunOptions())
    assert all(type(result) is np.ndarray and result.flags.writeable for result in results[:2])
    assert_matches(results, onnxruntime.InferenceSession(data).run(names, feeds))


def test_options_have_onnxruntimes_names_and_defaults():
    for kind in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(aa, kind)(), getattr(onnxruntime, kind)()
        for name in (field.name for field in fields(ours) if field.init):
            expected = getattr(theirs, name)
            assert getattr(ours, name) == getattr(expected, "value", expected), name
    for kind in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        members = getattr(onnxruntime, kind).__members__
        assert getattr(aa, kind).__members__ == {name: m.value for name, m in members.items()}


@pytest.mark.parametrize("level", aa.GraphOptimizationLevel)
def test_a_usual_program_runs(level):
    aa.set_default_logger_severity(3)
    aa.set_default_logger_verbosity(0)
    aa.enable_telemetry_events()
    aa.disable_telemetry_events()
    options = aa.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = level, 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = aa.get_available_providers()
    session = aa.InferenceSession(affine().SerializeToString(), options, providers)
    assert providers[-1] == CPU
    assert session._session._program.options.optimize == (level.name != "ORT_DISABLE_ALL")
    assert_matches(session.run(None, {session.get_inputs()[0].name: X}), [Y])


@pytest.fixture
def devices(monkeypatch):
    """The names of the devices that start. NumPy stands in for each."""
    names, get_backend = [], libraries.get_backend

    def start(name):
        if name not in ("numpy", *names):
            raise aa.DeviceInitError(f"there is no {name}.")
        return get_backend("numpy")

    monkeypatch.setattr(libraries, "get_backend", start)
    return names


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("provider", "starting", "chosen"),
    [
        (CPU, [], "numpy"),
        ((CPU, {"device_id": 0}), [], "numpy"),
        (CUDA, ["torch:cuda", "jax:gpu"], "torch:cuda"),
        (CUDA, ["jax:gpu"], "jax:gpu"),
        ((CUDA, {"device_id": "1", "other": 2}), ["torch:cuda:1"], "torch:cuda:1"),
        ("DmlExecutionProvider", ["directml"], "directml"),
    ],
)
def test_providers_stand_for_backends(devices, provider, starting, chosen):
    devices += starting
    assert libraries.first_that_starts([provider, CPU]) == chosen


def test_available_providers_are_those_that_start(devices):
    assert (aa.get_available_providers(), aa.get_device()) == ([CPU], "CPU")
    devices.append("jax:gpu")
    assert (aa.get_available_providers(), aa.get_device()) == ([CUDA, CPU], "GPU")


@pytest.mark.usefixtures("devices")
@pytest.mark.parametrize("kind", [aa.Session, aa.InferenceSession])
def test_providers_that_are_passed_over_give_one_warning(kind):
    providers = ["TensorrtExecutionProvider", (CUDA, {"device_id": 0}), CPU]
    with pytest.warns(aa.FallbackWarning, match="Tensorrt.*CUDA") as warnings:
        session = kind(affine(), providers=providers)
    assert len(warnings) == 1
    assert_matches(session.run(None, {"x": X}), [Y])


@pytest.mark.parametrize(
    "keywords",
    [
        {"providers": ["nunpy"]},
        {"providers": [3]},
        {"providers": [CPU], "provider_options": [{}] * 2},
    ],
)
def test_malformed_providers_are_refused(keywords):
    with pytest.raises(aa.InvalidArgumentError):
        aa.InferenceSession(affine(), **keywords)


@pytest.mark.libraries
@pytest.mark.models
def test_the_wrapper_of_silero_vad(monkeypatch):
    import torch

    from benchmarks.models import MODELS

    threads = torch.get_num_threads()
    import silero_vad

    torch.set_num_threads(threads)  # Importing silero_vad sets it to one.
    speech = MODELS["silero"].feeds()["input"].ravel()
    audio = torch.from_numpy(np.concatenate([np.tile(speech, 20), np.zeros(4000, np.float32)]))
    expected = silero_vad.load_silero_vad(onnx=True).audio_forward(audio, 16000)

    monkeypatch.setitem(sys.modules, "onnxruntime", aa)
    model = silero_vad.load_silero_vad(onnx=True)
    assert isinstance(model.session, aa.InferenceSession)
    assert_matches(model.audio_forward(audio, 16000), expected.numpy(), rtol=1e-4, atol=1e-5)


@pytest.mark.libraries
@pytest.mark.models
def test_the_wrapper_of_piper(monkeypatch, tmp_path):
    import piper
    from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP

    from benchmarks.models import MODELS, relative_error

    config = {
        "num_symbols": 256,
        "num_speakers": 1,
        "audio": {"sample_rate": 22050},
        "espeak": {"voice": "en"},
        "inference": {"noise_scale": 0, "noise_w": 0},
        "phoneme_id_map": DEFAULT_PHONEME_ID_MAP,
    }
    (tmp_path / "voice.json").write_text(json.dumps(config))

    def speak(session_type):
        voice = piper.PiperVoice.load(MODELS["piper"].path(), tmp_path / "voice.json")
        assert isinstance(voice.session, session_type)
        return np.concatenate([chunk.audio_float_array for chunk in voice.synthesize("Good day.")])

    expected = speak(onnxruntime.InferenceSession)
    monkeypatch.setattr(piper.voice, "onnxruntime", aa)
    assert relative_error(speak(aa.InferenceSession), expected) < MODELS["piper"].bound
