"""The DirectML backend, on a simulated device that has torch-directml's limits."""

import sys
from functools import partial
from operator import lshift, rshift

import ml_dtypes
import numpy as np
import pytest

import onnx_aa as aa
from onnx_aa import ops
from onnx_aa.cli import main
from tests.node_cases import check_case
from tests.support import Runner, assert_matches, parse

pytestmark = pytest.mark.only("torch")

NEGATE = "g ({0}[2] x) => ({0}[2] y) {{ y = Neg(x) }}"


@pytest.mark.sample(every=10)
def test_case(directml, case):
    with Runner("directml") as runner:
        check_case(runner, case)


@pytest.mark.parametrize(
    ("device", "index"),
    [(None, 0), (1, 1), ("1", 1), ("privateuseone:1", 1), ("discrete", 1), ("4090", 1)],
)
def test_adapter_is_chosen_by_index_or_name(directml, device, index):
    backend = aa.get_backend("directml", device)
    assert (backend.name, backend.device.index) == ("directml", index)


@pytest.mark.parametrize("device", [2, -1, 7, "cuda"])
def test_unknown_adapter_is_refused_with_the_list(directml, device):
    with pytest.raises(aa.DeviceInitError, match=r"0 \(Integrated Graphics 770\), 1 \(Discrete"):
        aa.get_backend("directml", device)


def test_onnxruntimes_provider_name_and_device_id_are_understood(directml):
    providers = [("DmlExecutionProvider", {"device_id": 1}), "CPUExecutionProvider"]
    session = aa.Session(parse(NEGATE.format("float")), providers=providers)
    (y,) = session.run(None, {"x": np.array([1, 2], "f")})
    assert str(y.device) == "privateuseone:1"
    assert_matches(y, np.array([-1, -2], "f"))


@pytest.mark.parametrize("fault", ["ImportError", "OSError", "RuntimeError"])
def test_detection_survives_a_package_that_fails_to_load(directml, fault, tmp_path, monkeypatch):
    (tmp_path / "torch_directml.py").write_text(f"raise {fault}('libd3d12.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["torch_directml"]
    assert "directml" not in aa.available_backends()
    with pytest.warns(aa.FallbackWarning, match=r"libd3d12\.so is missing"):
        session = aa.Session(parse(NEGATE.format("float")), providers=["directml"])
    assert session.backend.name == "numpy"


def test_detection_survives_a_machine_without_adapters(directml, capsys):
    directml.ADAPTERS = ()
    assert "directml" not in aa.available_backends()
    assert main(["backends", "directml"]) == 0
    assert "finds no adapter" in capsys.readouterr().out


def test_starting_allocates_nothing(directml):
    aa.get_backend("directml")
    assert directml.calls == []


def test_tensors_on_the_device_bring_its_backend(directml):
    import torch

    x = torch.ones(2).to("privateuseone:1")
    session = aa.Session(parse(NEGATE.format("float")))
    session.run(None, {"x": x})
    assert session.backend is aa.get_backend("directml", 1)
    with pytest.warns(aa.FallbackWarning, match="directml.* cannot compute in bfloat16"):
        y = aa.EagerContext().dispatch("Cast", x, to=16)
    assert_matches(y, np.ones(2, ml_dtypes.bfloat16))


def test_another_plugins_tensors_are_left_to_torch(directml, monkeypatch):
    import torch

    with monkeypatch.context() as patch:
        patch.setitem(vars(torch), "privateuseone", object())
        assert aa.get_backend("torch", "privateuseone:0").name == "torch"


@pytest.mark.parametrize(("name", "dtype"), [("double", "float64"), ("bfloat16", "bfloat16")])
def test_missing_type_runs_in_numpy_and_never_reaches_the_device(directml, name, dtype):
    import torch

    with pytest.warns(aa.FallbackWarning, match=f"cannot compute in {name}"):
        session = aa.Session(parse(NEGATE.format(name)), "directml")
    (y,) = session.run(None, {"x": torch.ones(2, dtype=getattr(torch, dtype))})
    assert_matches(y, -np.ones(2, dtype))


def test_cpu_feed_is_widened_before_it_moves(directml):
    import torch

    model = parse("g (uint16[2] x) => (float[2] y) { y = Cast<to=1>(x) }")
    x = torch.from_numpy(np.array([1, 65535], np.uint16))
    assert_matches(aa.Session(model, "directml").run(None, {"x": x}), [np.array([1, 65535], "f")])


def test_gradients_are_not_cut_by_a_missing_type(directml):
    import torch

    model = parse(
        "g (float[2] x) => (float[2] y) { d = Cast<to=11>(x)  n = Neg(d)  y = Cast<to=1>(n) }"
    )
    session = aa.Session(model, "directml", fallback="allow", optimize=False)
    x = torch.ones(2).to("privateuseone:0").requires_grad_()
    with pytest.raises(aa.DispatchError, match="need gradients"):
        session.run(None, {"x": x})
    with pytest.raises(aa.DispatchError, match="need gradients"):
        aa.EagerContext(fallback="allow").dispatch("Cast", x, to=11)
    with torch.no_grad():
        assert_matches(session.run(None, {"x": x}), [-np.ones(2, "f")])


def test_tile_and_pad_stay_within_the_limits(directml):
    x = np.arange(24, dtype="f").reshape(2, 1, 3, 2, 2)
    with Runner("directml") as runner:
        repeats = np.array([2, 3, 1, 2, 2])
        assert_matches(runner.run("Tile", x, repeats), np.tile(x, repeats))
        padded = runner.run("Pad", x[0, 0, :, 0], np.array([-1, 0, 0, 1]))
        assert_matches(padded, np.array([[4, 5, 0], [8, 9, 0]], "f"))


def test_probit_subtracts_no_tensor_from_a_float(directml):
    attributes = {"coefficients": [1.0], "post_transform": "PROBIT", "domain": "ai.onnx.ml"}
    with Runner("directml") as runner:
        y = runner.run("LinearRegressor", np.array([[0.5], [0.975]], "f"), **attributes)
    assert_matches(y, np.array([[0], [1.96]], "f"), atol=0.01)


def test_the_simulated_limits_are_real_obstacles(directml):
    import torch

    x = torch.ones(1, 1, 2, 2).to("privateuseone:0")
    for attempt in [
        lambda: x.bfloat16(),
        lambda: x.double(),
        lambda: 1.0 - x,
        lambda: x + torch.ones(2),
        lambda: x.repeat(1, 1, 1, 1, 2),
        lambda: x.unique(return_counts=True),
        lambda: torch.eye(2, device=x.device),
        lambda: torch.nn.functional.pad(x, [-1, 1]),
        lambda: torch.nn.functional.avg_pool2d(x, 2, divisor_override=1),
    ]:
        with pytest.raises(pytest.fail.Exception):
            attempt()


def test_refusal_by_the_library_falls_back(directml, monkeypatch):
    import torch

    def refuse(message):
        raise RuntimeError(message)

    directml.refuse = refuse
    monkeypatch.setattr(torch, "relu", lambda x: 1.0 - x)
    x = torch.tensor([-1.0, 2.0]).to("privateuseone:0")
    with pytest.warns(aa.FallbackWarning, match="does not support Double"):
        y = aa.EagerContext().dispatch("Relu", x)
    assert y.device == x.device
    assert_matches(y, np.array([0, 2], "f"))
    with pytest.raises(aa.InvalidArgumentError):
        ops.Add(x, torch.ones(3).to(x.device))


def missing_calls(torch):
    random = torch.Generator().manual_seed(0)
    floats = torch.randn(3, 7, generator=random) * 3
    floats[0, :4] = torch.tensor([-0.0, -0.5, torch.inf, -torch.nan])
    for dtype in (torch.uint8, torch.int8, torch.int32, torch.int64):
        info = torch.iinfo(dtype)
        x = torch.randint(info.min, info.max, (3, 7), generator=random, dtype=dtype)
        x[0, :2] = torch.tensor([info.min, info.max])
        amounts = torch.tensor([0, 1, 2, 3, 5, info.bits - 1, info.bits], dtype=dtype)
        for shift in (lshift, rshift):
            yield shift, x, amounts
            yield from ((shift, x, amount) for amount in amounts.tolist())
        yield torch.amin, x, 1
    yield torch.amin, floats, 0
    yield torch.amin, floats > 0, 0
    yield from ((function, floats) for function in (torch.trunc, torch.signbit))
    yield from ((torch.roll, floats, *rest) for rest in [(1,), (-9, 1), ((1, 2), (0, 1))])
    yield from ((torch.cumprod, floats[1:].round(), axis) for axis in (0, 1))
    for size in (0, 1, 8, 13):
        ordered = floats[1:].flatten()[:size].round().sort().values
        for side in ("left", "right"):
            yield partial(torch.searchsorted, side=side), ordered, floats.round()


def test_operations_that_the_wheel_lacks_give_torchs_results(directml):
    import torch

    device = aa.get_backend("directml").device
    for function, *arguments in missing_calls(torch):
        moved = [x.to(device) if torch.is_tensor(x) else x for x in arguments]
        assert_matches(function(*moved), function(*arguments).numpy(), 0, 0)


def test_a_determinant_is_known_to_need_numpy(directml):
    model = parse("g (float[2, 2] x) => (float y) { y = Det(x) }")
    with pytest.warns(aa.FallbackWarning, match="no function for Det"):
        session = aa.Session(model, "directml")
    assert_matches(session(x=np.float32([[1, 2], [3, 4]]))["y"], np.float32(-2))
