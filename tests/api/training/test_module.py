"""`aa.to_torch`."""

import copy
import io
import pickle
import pickletools
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnx_aa as aa
from tests.api.training.models import DIGITS, IMAGES, LINEAR, NOISY, SCATTERED, B, W, X
from tests.oracles import run_onnxruntime
from tests.support import ROOT, assert_matches, parse, require_compiler

pytestmark = pytest.mark.only("torch")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_parameters_and_buffers_have_the_models_own_names(torch):
    module = aa.to_torch(DIGITS)
    stored = {tensor.name for tensor in onnx.load(DIGITS).graph.initializer}
    statistics = {f"norm{i}.running_{kind}" for i in (1, 2) for kind in ("mean", "var")}
    assert isinstance(module, torch.nn.Module)
    assert dict(module.named_buffers()).keys() == statistics
    assert dict(module.named_parameters()).keys() == stored - statistics
    assert module.state_dict().keys() == stored
    assert module.get_parameter("classifier.bias") is module.classifier.bias
    expected = run_onnxruntime(DIGITS, {"images": IMAGES})
    assert_matches(module(torch.from_numpy(IMAGES)), expected)
    assert_matches(module(images=torch.from_numpy(IMAGES)), expected)


def test_awkward_names_are_kept(torch):
    names = [
        "/a/b.0/c_output_0",
        "onnx::Conv_1",
        "x.1",
        "x.1.b",
        "training",
        "forward.type",
        "a..b",
    ]
    weights = ", ".join(f'float[2] "{name}" = {{1, 2}}' for name in names)
    terms = ", ".join(f'"{name}"' for name in names)
    module = aa.to_torch(parse(f"g () => (y) <{weights}> {{ y = Sum({terms}) }}"))
    assert sorted(dict(module.named_parameters())) == sorted(names)
    module.load_state_dict(dict.fromkeys(names, torch.from_numpy(B)))
    assert_matches(module.eval()(), (7 * B,))


def test_loaded_statistics_take_effect_and_are_saved(torch, tmp_path):
    module, images = aa.to_torch(DIGITS), torch.from_numpy(IMAGES)
    before = module(images)
    module.load_state_dict({name: x * 1.5 for name, x in module.state_dict().items()})
    aa.save(DIGITS, module, tmp_path / "tuned.onnx")
    assert not torch.allclose(module(images)[0], before[0])
    assert_matches(module(images), run_onnxruntime(tmp_path / "tuned.onnx", {"images": IMAGES}))


@pytest.mark.parametrize("method", ["float", "double", "half", "bfloat16"])
def test_an_optimiser_trains_it_in_each_float_type(torch, method):
    # Inside another module, which reaches ours without calling its `half`.
    module = getattr(torch.nn.Sequential(aa.to_torch(LINEAR)), method)()
    x = getattr(torch.from_numpy(X), method)()
    optimiser = torch.optim.SGD(module.parameters(), lr=1)
    module(x)[0].sum().backward()
    optimiser.step()
    (y,) = module(x)
    assert y.dtype == module[0].w.dtype == x.dtype
    assert_matches(y.float(), X @ (W - X.T @ np.ones_like(X)) + B - 2)


def test_conversions_retype_constants_and_casts_even_without_weights(torch):
    module = aa.to_torch(
        parse("""g (int64[2] n) => (float[2] y) <float[2] mask = {0, -3.4e38}> {
            x = Cast<to = 1>(n)
            y = Add(x, mask)
        }""")
    )
    (y,) = module.to(torch.float16)(torch.tensor([1, -100]))
    assert y.dtype == torch.float16
    assert y[0] == 1 and -torch.inf < y[1] < -1e4
    assert module.to("cpu")(torch.tensor([1, 1]))[0].dtype == torch.float16
    assert module.float()(torch.tensor([1, 1]))[0][1] == -3.4e38


def test_it_moves_between_devices(torch):
    module = aa.to_torch(DIGITS, float_dtype=torch.float64).to("meta")
    (y,) = module(torch.from_numpy(IMAGES))
    assert (y.device.type, y.shape, y.dtype) == ("meta", (4, 10), torch.float64)
    module.to_empty(device="cpu").load_state_dict(aa.to_torch(DIGITS).state_dict())
    assert_matches(module(IMAGES)[0].float(), run_onnxruntime(DIGITS, {"images": IMAGES})[0])


def test_a_cut_takes_a_new_head_and_functional_call_works(torch):
    body = aa.to_torch(LINEAR, outputs=["h"])
    assert list(body.state_dict()) == ["w"]
    results = torch.func.functional_call(body, {"w": torch.from_numpy(X)}, torch.from_numpy(W))
    assert_matches(results, (W @ X,))


def test_another_library_is_refused():
    with pytest.raises(aa.InvalidArgumentError, match="use `to_function`"):
        aa.to_torch(LINEAR, backend="numpy")


def through_torch_save(module):
    import torch

    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_pickle(module):
    return pickle.loads(pickle.dumps(module))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle, through_torch_save])
def test_copies_are_whole_and_independent(torch, duplicate):
    module, x = aa.to_torch(SCATTERED).double(), torch.from_numpy(B).double()
    with torch.no_grad():
        module.gain *= 2
        expected = aa.to_numpy(module(x, True))
        twin = duplicate(module)
        module.w.zero_()
    assert_matches(twin(x, True), expected)
    assert_matches(duplicate(twin)(x, True), expected)


def test_a_pickle_outlives_its_files_and_names_nothing_of_ours_but_the_module(torch, tmp_path):
    model = parse("""<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3, "local" : 1]>
    g (int64[1] at) => (seq(map(int64, float)) y) {
        row = Gather(table, at)
        real = Cast<to = 1>(row)
        shares = local.Old(real)
        flat = Flatten(shares)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(flat)
    }
    <domain: "local", opset_import: ["" : 11]> Old (x) => (y) { y = Softmax(x) }""")
    table = np.ones((2**20, 2, 1), np.int8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    module = aa.to_torch(tmp_path / "model.onnx", fallback="allow", limits=aa.Limits(max_nodes=9))
    data = pickle.dumps(module, protocol=2)
    for file in tmp_path.iterdir():
        file.unlink()
    named = {arg for op, arg, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    assert {n for n in named if "onnx" in n} == {"onnx_aa_backends.torch.module OnnxModule"}
    assert pickle.loads(data)(torch.tensor([3])) == ([{0: 0.5, 1: 0.5}],)


def test_torchs_generator_seeds_it(torch):
    module, x = aa.to_torch(NOISY), torch.zeros(4)
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws += [module(x)[0], module(x)[0]]
    assert [torch.equal(draws[0], draw) for draw in draws] == [True, False, True, False]
    assert_matches(module(x, seed=3), aa.to_function(NOISY)[0]({}, x.numpy(), seed=3))


@pytest.fixture
def compiled(torch):
    """`torch.compile`, with a backend that keeps its forward graphs in `compiled.graphs`."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.backends.debugging import boxed_nop

    def keep(graph, examples):
        compile_.graphs.append(graph)
        return boxed_nop(graph, examples)

    def compile_(module, **options):
        backend = aot_autograd(fw_compiler=keep, bw_compiler=boxed_nop)
        return torch.compile(module, backend=backend, **options)

    compile_.graphs = []
    yield compile_
    torch.compiler.reset()


def test_torch_compile_gets_one_graph_that_trains(torch, compiled):
    module, images = aa.to_torch(DIGITS, outputs=["logits"]), torch.from_numpy(IMAGES)
    fast = compiled(module, fullgraph=True)
    for _ in range(2):
        results = [each(images)[0].sum() for each in (module, fast)]
        expected, found = (torch.autograd.grad(y, module.conv1.weight) for y in results)
        assert_matches(found, aa.to_numpy(expected), rtol=1e-4, atol=1e-4)
        module.load_state_dict({name: x * 0.5 for name, x in module.state_dict().items()})
    (graph,) = compiled.graphs
    assert "convolution" in graph.code
    assert_matches(fast(images[:3]), aa.to_numpy(module(images[:3])), atol=1e-5)


def test_torch_compile_freezes_neither_draws_nor_conditions(torch, compiled):
    noisy = compiled(aa.to_torch(NOISY))
    assert not torch.equal(noisy(torch.zeros(4))[0], noisy(torch.zeros(4))[0])
    module, x = aa.to_torch(SCATTERED), torch.from_numpy(B)
    fast = compiled(module)
    for taken in map(torch.tensor, (True, False)):
        assert_matches(fast(x, taken), aa.to_numpy(module(x, taken)))


def test_torch_compile_follows_seeds_and_autocast(torch, compiled):
    noisy, x = aa.to_torch(NOISY), torch.zeros(4)
    for seed in (3, torch.tensor(4), torch.tensor(5)):
        assert_matches(compiled(noisy)(x, seed=seed), aa.to_numpy(noisy(x, seed=seed)), atol=1e-5)
    module, x = aa.to_torch(LINEAR), torch.from_numpy(X) / 3
    fast = compiled(module, fullgraph=True)
    for enabled in (True, False):
        with torch.autocast("cpu", enabled=enabled):
            assert torch.equal(fast(x)[0], module(x)[0])


def test_torch_compile_tells_modules_apart_and_takes_their_constants(torch, compiled):
    x = torch.ones(2, requires_grad=True)
    texts = [f"g (float[N] x) => (y) <float k = {{{k}}}> {{ y = Mul(x, k) }}" for k in range(3)]
    for factor, text in enumerate(texts):
        (y,) = compiled(aa.to_torch(parse(text)), fullgraph=True)(x)
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [factor, factor]


def test_torch_compile_interprets_a_data_dependent_shape(torch, compiled):
    module = aa.to_torch(parse("g (float[N] x) => (y) { y = NonZero(x) }"))
    with pytest.raises(Exception, match="NonZero"):
        compiled(module, fullgraph=True)(torch.ones(2))
    for x in ([0.0, 1.0], [1.0, 1.0]):
        assert compiled(module)(torch.tensor(x))[0].tolist() == [np.flatnonzero(x).tolist()]
    with pytest.raises(aa.InvalidArgumentError, match="rank 2, not 1"):
        compiled(module)(torch.ones(2, 2))


@pytest.mark.full
def test_torch_compile_with_inductor(torch):
    module, x = aa.to_torch(LINEAR), torch.from_numpy(X)
    torch.compile(module)(x)[0].sum().backward()
    assert_matches(module.w.grad, X.T @ np.ones_like(X))


def with_weights(text, **shapes):
    model, random = parse(text), np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = random.uniform(-1, 1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


def test_inductor_takes_attention_whose_scores_are_divided_by_a_tensor(torch, library):
    require_compiler(library)
    text = """g (float[2, 2, 4, 8] x, float[2, 1, 1, 4] mask) => (y) <float root = {2.8}> {
        keys = Transpose<perm = [0, 1, 3, 2]>(x)
        products = MatMul(x, keys)
        scores = Div(products, root)
        masked = Add(scores, mask)
        weights = Softmax(masked)
        y = MatMul(weights, x)
    }"""
    module, x = aa.to_torch(parse(text)), torch.arange(128.0).sin().view(2, 2, 4, 8)
    mask = torch.tensor([0, 0, -torch.inf, 0, *[-torch.inf] * 4]).view(2, 1, 1, 4)
    with torch.no_grad():
        found = torch.compile(module, fullgraph=True)(x, mask)
        assert_matches(found, aa.to_numpy(module(x, mask)))


@pytest.mark.parametrize("grad", [False, pytest.param(True, marks=pytest.mark.full)])
def test_inductor_takes_a_branch_that_reads_a_convolutions_result(torch, library, grad):
    require_compiler(library)
    text = """g (float[1, 3, 5, 4] x, bool taken) => (y) {
        c = Conv(x, w)
        y = If(taken) <
            then_branch = first () => (a) { a = Sin(c) },
            else_branch = second () => (b) { b = Cos(c) }
        >
    }"""
    module = aa.to_torch(with_weights(text, w=(4, 3, 2, 2)))
    x = torch.arange(60.0).sin().view(1, 3, 5, 4)
    fast = torch.compile(module)
    for taken in map(torch.tensor, (True, False)):
        with torch.set_grad_enabled(grad):
            (found,), (expected,) = fast(x, taken), module(x, taken)
        assert_matches(found, aa.to_numpy(expected), atol=1e-5)
        if grad:
            slopes = [torch.autograd.grad(y.sum(), module.w) for y in (found, expected)]
            assert_matches(slopes[0], aa.to_numpy(slopes[1]), atol=1e-4)


@pytest.mark.full
def test_inductor_finishes_a_chain_of_guarded_gradients(torch, library):
    """Each guard reads its inputs many times, and Inductor would spell the chain out for each."""
    require_compiler(library)
    nodes = "a = Mul(x, x)  b = Gelu(a)  c = Mul(b, a)  d = Div(c, x)  y = Mul(d, d)"
    module = aa.to_torch(parse(f"g (float[3] x) => (y) {{ {nodes} }}"))
    x = torch.tensor([-1.0, 0.5, 1.5], requires_grad=True)
    found, expected = (
        torch.autograd.grad(each(x)[0].sum(), x) for each in (torch.compile(module), module)
    )
    assert_matches(found, aa.to_numpy(expected))


def test_a_guards_graph_is_right_for_any_layout_of_its_input(torch, compiled):
    """Inductor drops copies, and repeats steps on tensors that it saved with channels last."""
    module = aa.to_torch(parse("g (float[2, 3, 4, 5] x) => (y) { y = Mul(x, x) }"))
    x, aten = torch.arange(120.0).view(2, 3, 4, 5).requires_grad_(), torch.ops.aten
    compiled(module)(x)
    (graph,) = compiled.graphs
    assert "as_strided" in graph.code
    for node in graph.graph.nodes:
        if node.target is aten.clone.default:
            node.replace_all_uses_with(node.args[0])
        elif node.target is aten.view.default:
            node.target = aten.reshape.default
    graph.recompile()
    found = graph([x.detach().contiguous(memory_format=torch.channels_last)])[0]
    assert torch.equal(found, x * x)


def quantized_layer():
    model = parse("""g (float[rows, 40] x) => (y) <uint8 w_zero = {120}, float step = {0.01}> {
        q, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, zero, w_zero)
        floats = Cast<to = 1>(sums)
        scales = Mul(scale, step)
        y = Mul(floats, scales)
    }""")
    w = np.random.default_rng(0).integers(0, 256, (40, 24), np.uint8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    return aa.to_torch(model)


def test_inductor_gives_a_quantized_layers_results_and_gradients(torch, library):
    require_compiler(library)
    module = quantized_layer()
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for rows in (3, 37):
        x = torch.arange(rows * 40.0).sin().view(rows, 40).requires_grad_()
        (found,), (expected,) = compiled(x), module(x)
        assert_matches(found, aa.to_numpy(expected))
        slopes = [torch.autograd.grad(y.sum(), x)[0] for y in (found, expected)]
        assert slopes[1].any()
        assert_matches(slopes[0], aa.to_numpy(slopes[1]))


def test_only_a_graph_that_stays_on_this_processor_uses_its_byte_products(torch):
    from onnx_aa_backends.torch.byte_products import _has_byte_products
    from torch._dynamo.backends.common import aot_autograd

    if torch.__version__ < "2.9":
        pytest.skip("this torch does not tell compiling from exporting")
    module, x, graphs = quantized_layer(), torch.arange(120.0).sin().view(3, 40), []
    record = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        torch.compile(module, backend=record, fullgraph=True)(x)
    assert ("_int_mm" in graphs[0].code) == _has_byte_products()
    for strict in (False, True):
        program = torch.export.export(module, (x,), strict=strict).run_decompositions()
        assert "_int_mm" not in program.graph_module.code


def test_distributed_data_parallel_averages_gradients(torch, tmp_path):
    command = [sys.executable, "-m", "tests.api.training.distributed_worker", tmp_path]
    root = ROOT
    workers = [subprocess.Popen([*command, rank], cwd=root) for rank in "01"]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    module = aa.to_torch(DIGITS, outputs=["logits"])
    module(torch.from_numpy(IMAGES))[0].mean().backward()
    for rank in "01":
        found = np.load(tmp_path / f"{rank}.npy")
        assert_matches(module.conv1.weight.grad, found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(torch, use_reentrant):
    from torch.utils.checkpoint import checkpoint

    module, images = aa.to_torch(DIGITS), torch.tensor(IMAGES, requires_grad=True)
    expected = torch.autograd.grad(module(images)[0].square().sum(), module.conv1.weight)
    checkpoint(module, images, use_reentrant=use_reentrant)[0].square().sum().backward()
    assert_matches((module.conv1.weight.grad,), aa.to_numpy(expected))
