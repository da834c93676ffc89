"""Every array is made on the call's device, and a static run reads at most one flag back."""

from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest
from array_api_compat import device as device_of

import onnx_aa as aa
from benchmarks.models import MODELS
from onnx_aa.core.namespaces import amended
from onnx_aa.core.overrides import RESCUES
from onnx_aa.kernels._kernel import KERNELS
from onnx_aa.primitives.indexing import sort_order
from onnx_aa.primitives.quantization import dynamic_quantize
from onnx_aa.research.explain import reachable
from tests.backends.devices.cases import is_native, needs_values
from tests.node_cases import check_case, data_sets
from tests.support import Runner, assert_matches, parse

UNCHECKED = aa.Limits(check_indices=False)
NATIVE = pytest.mark.parametrize("native", [True, False], ids=["native", "portable"])


def tensors(values):
    for value in values:
        if isinstance(value, list):
            yield from tensors(value)
        elif hasattr(value, "dtype"):
            yield value


def check_devices(runner, results, expected):
    for result, wanted in zip(tensors(results), tensors(expected), strict=True):
        assert result.shape == wanted.shape
        if is_native(runner.backend, wanted):
            assert device_of(result) == runner.backend.device


def check_case_in_place(runner, case):
    feeds, expected = next(data_sets(case))
    check_devices(runner, runner.session(case.model).run(None, feeds), expected)
    check_case(runner, case)


def may_leave_range(case):
    """Whether a node's range is rescued or assumed, for which a run reads one flag."""
    kernels = (KERNELS.get((node.domain, node.op_type), {}) for node in case.model.graph.node)
    used = (f for versions in kernels for k in versions.values() for f in reachable(k.function))
    return any(function in (*RESCUES, sort_order, dynamic_quantize) for function in used)


def counting_reads(backend):
    """The backend as if it were an accelerator, and the list of what is read from it."""
    reads = []

    def download(x):
        reads.append(x.shape)
        return backend.download(x)

    return replace(backend, on_cpu=False, download=download), reads


@pytest.mark.only("jax")
@pytest.mark.sample(every=100, operators=8)
def test_case_on_a_second_jax_device(case):
    with Runner("jax", "cpu:1") as runner:
        check_case_in_place(runner, case)


@pytest.mark.only("torch")
@pytest.mark.sample(every=10)
@NATIVE
def test_case_on_fake_tensors(case, native):
    from torch._subclasses.fake_tensor import FakeTensorMode

    with Runner("torch", "meta", native) as runner:
        if needs_values(case, runner.backend):
            pytest.skip("it needs the values of a tensor, and fake tensors have none")
        feeds, expected = next(data_sets(case))
        if not all(is_native(runner.backend, value) for value in tensors(expected)):
            pytest.skip("torch cannot compute in an output's type, so its values are converted")
        with FakeTensorMode(allow_non_fake_inputs=True):
            results = runner.session(case.model).run(None, feeds)
        check_devices(runner, results, expected)


@pytest.mark.only("torch")
@pytest.mark.sample(every=10)
def test_case_on_simulated_cuda(cuda, case):
    with Runner("torch", "cuda") as runner:
        feeds, expected = next(data_sets(case))
        results = runner.session(case.model, limits=UNCHECKED).run(None, feeds)
        is_returned_as_it_is = all(is_native(runner.backend, y) for y in tensors(expected))
        if is_returned_as_it_is and not needs_values(case, runner.backend):
            assert cuda.reads <= may_leave_range(case)
        check_devices(runner, results, expected)
        if cuda.ATTENTIONS & dict(cuda.calls).keys() and expected[0].dtype == "float16":
            pytest.skip("placed rightly, but its values come from the CPU's float16 attention")
        check_case(runner, case)


@pytest.mark.only("torch")
@pytest.mark.parametrize(("op_type", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_cudnn_gets_a_contiguous_state(cuda, monkeypatch, op_type, gates):
    import torch

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    x, w, r = torch.randn(5, 2, 3), torch.randn(1, gates * 4, 3), torch.randn(1, gates * 4, 4)
    options = {"hidden_size": 4} | ({"linear_before_reset": 1} if op_type == "GRU" else {})

    def run(device):
        state = torch.ones(1, device=device).expand(1, 2, 4)
        arrays = (each.to(device) for each in (x, w, r))
        return aa.to_numpy(aa.dispatch(op_type, *arrays, None, None, state, **options))

    assert_matches(run("cuda"), run("cpu"), atol=1e-5)
    assert op_type.lower() in dict(cuda.calls)


@pytest.mark.only("torch")
def test_attention_on_cuda_takes_a_mask_of_the_lowest_float(cuda):
    q = np.random.default_rng(0).standard_normal((1, 2, 4, 8), np.float32)
    low = np.finfo(np.float32).min
    mask = np.float32([[low] * 4, [low, 0, -1, low], [low, low, low / 2, low], [-np.inf] * 4])
    with Runner("torch", "cuda") as runner:
        y = runner.run("Attention", q, q, q, mask)
    assert "scaled_dot_product_attention" in dict(cuda.calls)
    assert_matches(y, aa.dispatch("Attention", q, q, q, mask), atol=1e-5)


@pytest.mark.only("jax")
@pytest.mark.sample(every=100, operators=8)
def test_case_is_lowered_for_cuda_and_tpu(case):
    import jax

    with Runner("jax") as runner:
        feeds, expected = next(data_sets(case))
        if needs_values(case, runner.backend):
            pytest.skip("it needs the values of a tensor, and exported code has none")
        if not all(is_native(runner.backend, x) for x in tensors([*feeds.values(), *expected])):
            pytest.skip("JAX cannot compute in a type of its inputs or outputs")
        session = aa.Session(case.model, replace(runner.backend, on_cpu=False))
        # Vectors and scalars may be sizes or other parameters, so only the others are traced.
        traced = {name: x for name, x in feeds.items() if getattr(x, "ndim", 0) > 1}
        run = jax.jit(lambda arrays: session.run(None, feeds | arrays))
        exported = jax.export.export(run, platforms=["cuda", "tpu"])(traced)
    assert [y.shape for y in exported.out_avals] == [y.shape for y in tensors(expected)]


@pytest.mark.only("strict")
@pytest.mark.sample(every=20)
@pytest.mark.parametrize("device", ["no_float64", "no_x64"])
def test_case_on_a_device_without_wide_types(case, device):
    with Runner("strict", device) as runner:
        check_case_in_place(runner, case)


@pytest.mark.only("strict")
@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
@pytest.mark.parametrize(
    ("op_type", "total"),
    [
        ("ReduceSum", 9),
        ("ReduceProd", 24),
        ("ReduceMean", 3),
        ("ReduceL1", 9),
        ("ReduceSumSquare", 29),
    ],
)
def test_integer_totals_need_no_wide_types(op_type, total, dtype):
    with Runner("strict", "no_x64") as runner:
        found = runner.run(op_type, np.array([2, 3, 4], dtype))
    assert_matches(found, np.array([total], dtype))


@pytest.mark.only("strict")
def test_counting_needs_no_wide_types():
    x, weights = np.float32([[1], [2], [3]]), np.float32([[[10]], [[100]]])
    with Runner("strict", "no_x64") as runner:
        y = runner.run("GroupedMatMul", x, weights, np.array([[1], [0], [1]]))
        assert y.ravel().tolist() == [100, 20, 300]
        assert runner.run("NonZero", x - 2).tolist() == [[0, 2], [0, 0]]
        assert runner.run("Unique", x % 2).tolist() == [0, 1]


def test_static_run_reads_nothing_back(library):
    data = files("onnx_aa") / "data"
    feeds = {"images": np.load(data / "digits.npz")["images"][:2]}
    backend, reads = counting_reads(library.backend)
    results = aa.Session(data / "digits.onnx", backend).run(None, feeds)
    assert reads == []
    assert_matches(results, aa.Session(data / "digits.onnx").run(None, feeds), atol=1e-5)


@pytest.mark.only("torch", "jax", "strict")
def test_data_dependent_shape_is_counted_as_a_read(library):
    backend, reads = counting_reads(library.backend)
    model = """g (float[4] x, float[2] s) => (float[?,?] y) {
        r = Relu(s)  shape = Cast<to=7>(r)  y = Reshape(x, shape)
    }"""
    library.backend = backend
    (y,) = library.run_model(model, {"x": np.zeros(4, "f"), "s": np.array([4, 1], "f")})
    assert (y.shape, reads) == ((4, 1), [(2,)])


@pytest.mark.only("torch", "jax", "strict")
def test_indices_on_an_accelerator_are_checked_with_one_read(library):
    backend, reads = counting_reads(library.backend)
    model = "g (float[3] x, int64[2] i, int64[2] j) => (y) { a = Gather(x, i)  y = Gather(a, j) }"
    session, x, good = aa.Session(parse(model), backend), np.float32([1, 2, 3]), np.array([-1, 0])
    assert_matches(session({"x": x, "i": good, "j": good})["y"], np.float32([1, 3]))
    assert reads == [()]
    with pytest.raises(aa.InvalidArgumentError, match=r'node "y".*out of range.*size 2'):
        session({"x": x, "i": good, "j": np.array([0, 2])})


@pytest.mark.only("torch")
def test_bad_index_of_an_eager_call_never_reaches_cuda(cuda):
    import torch

    x, indices = torch.ones(3, device="cuda"), torch.tensor([3], device="cuda")
    with pytest.raises(aa.InvalidArgumentError, match="out of range for an axis of size 3"):
        aa.ops.Gather(x, indices)
    assert "index_select" not in dict(cuda.calls)


@pytest.mark.models
@pytest.mark.only("torch")
@pytest.mark.parametrize("name", ["resnet50", "minilm"])
def test_real_model_reads_back_one_flag_for_its_means_and_indices(cuda, name):
    model = MODELS[name]
    feeds = model.feeds()
    results = aa.Session(model.path(), "torch:cuda", fallback="error").run(None, feeds)
    assert cuda.reads == 1
    assert {str(result.device) for result in results} == {"cuda:0"}
    assert_matches(results, aa.Session(model.path(), "torch").run(None, feeds), 1e-3, 1e-3)


@pytest.mark.models
@pytest.mark.only("torch")
@pytest.mark.parametrize("name", ["piper", "minilm"])
def test_no_upload_of_a_warm_run_waits_for_the_device(cuda, name):
    session, feeds = aa.Session(MODELS[name].path(), "torch:cuda"), MODELS[name].feeds()
    session.run(None, feeds)
    cuda.uploads_that_wait = 0
    session.run(None, feeds)
    assert cuda.uploads_that_wait == 0


@pytest.mark.models
@pytest.mark.only("jax")
@pytest.mark.parametrize("name", ["resnet50", "minilm"])
def test_real_model_is_lowered_for_cuda_and_tpu(library, name):
    import jax

    function, params = aa.to_function(MODELS[name].path(), replace(library.backend, on_cpu=False))
    exported = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])
    assert "stablehlo.dot_general" in exported(params, **MODELS[name].feeds()).mlir_module()


@pytest.mark.only("torch")
def test_overflow_on_an_accelerator_calls_no_layer_twice(cuda):
    import torch

    model = parse("""g (float[2,2] x, float[2] large) => (y, mean) <float[2,2] w = {1, 2, 3, 4}> {
        y = MatMul(x, w)  mean = ReduceMean(large) }""")
    module, calls = aa.to_torch(model, layers=True, device="cuda"), []
    module.linear.register_forward_hook(lambda *arguments: calls.append(1))
    with torch.no_grad():
        _, mean = module(torch.ones(2, 2, device="cuda"), torch.full((2,), 3e38, device="cuda"))
    assert calls == [1]
    assert_matches(mean, np.float32([3e38]))


@pytest.mark.only("torch")
def test_error_that_follows_from_an_overflow_on_an_accelerator_is_not_raised(cuda):
    model = parse("""g (float[2] x) => (y) <float unit = {1.5e38}> {
        mean = ReduceMean(x)  n = Div(mean, unit)  shape = Cast<to = 7>(n)  y = Reshape(x, shape)
    }""")
    x = np.float32([3e38, 3e38])
    assert_matches(aa.Session(model, "torch:cuda")({"x": x})["y"], x)


@pytest.mark.parametrize("place", [-np.inf, 0, np.inf])
def test_nan_is_the_largest_wherever_the_library_sorts_it(library, place):
    xp = library.backend.xp

    def argsort(x, **options):
        return xp.argsort(xp.where(x != x, xp.full_like(x, place), x), **options)

    def only_floats(x, **options):
        return (argsort if xp.isdtype(x.dtype, "real floating") else xp.argsort)(x, **options)

    library.backend = replace(library.backend, xp=amended(xp, argsort=only_floats), overrides={})
    x = np.float32([np.inf, -np.nan, 1, -np.inf, np.nan, 1])
    model = """g (float[6] x) => (down, up, distinct) <int64[1] k = {6}> {
        a, down = TopK(x, k)  b, up = TopK<largest=0>(x, k)  distinct = Unique(x) }"""
    down, up, distinct = library.run_model(model, {"x": x})
    assert (down.tolist(), up.tolist()) == ([1, 4, 0, 2, 5, 3], [3, 2, 5, 0, 1, 4])
    assert_matches(distinct, np.float32([-np.inf, 1, np.inf, np.nan]))
