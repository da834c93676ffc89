"""With layers, a stored tensor is one parameter, and a saved file computes what the module does."""

import copy
import pickle
import random

import numpy as np
import onnx
import pytest

import onnx_aa as aa
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse

pytestmark = pytest.mark.only("torch")

SQUARE = "{0.1, 0.2, -0.3, 0.4}"
TIES = {
    "equal matrices": f"""<float[2,2] v = {SQUARE}, float[2,2] w = {SQUARE}> {{
        a = MatMul(x, v)
        y = MatMul(a, w) }}""",
    "equal matrices in one module": f"""<float[2,2] v = {SQUARE}, float[2,2] w = {SQUARE}> {{
        ["/net/MatMul"] a = MatMul(x, v)
        ["/net/MatMul_1"] b = MatMul(a, w)
        ["/net_1/MatMul"] y = MatMul(b, w) }}""",
    "a head that equals a table": f"""<float[2,2] t = {SQUARE}, float[2,2] w = {SQUARE},
        int64[2] at = {{1, 0}}> {{
        a = Gather(t, at)
        b = Add(a, x)
        y = Gemm<transB = 1>(b, w) }}""",
    "read both ways": """<float[3,2] w = {0.1, 0.2, 0.3, -0.4, 0.5, 0.6}> {
        a = Gemm<transB = 1>(x, w)
        y = MatMul(a, w) }""",
    "square, through a Transpose and by another node": f"""<float[2,2] w = {SQUARE}> {{
        a = MatMul(x, w)
        t = Transpose(w)
        b = MatMul(a, t)
        y = Mul(b, w) }}""",
    "behind an Identity": f"""<float[2,2] w = {SQUARE}> {{
        same = Identity(w)
        ["/a/MatMul"] a = MatMul(x, w)
        ["/b/MatMul"] y = MatMul(a, same) }}""",
    "a table read both ways": f"""<float[2,2] w = {SQUARE}, int64[2] at = {{1, 0}}> {{
        a = MatMul(x, w)
        t = Transpose(w)
        b = Gather(w, at)
        c = Gather(t, at)
        d = Mul(a, b)
        y = Add(d, c) }}""",
    "a shared bias": f"""<float[2,2] v = {SQUARE}, float[2,2] w = {{1, 0, 0.5, 1}},
        float[2] shift = {{0.1, 0.2}}> {{
        a = Gemm(x, v, shift)
        y = Gemm(a, w, shift) }}""",
}
MERGED = f"""<float[2,2] "a.weight" = {SQUARE}, float[2,2] w = {{1, 0, 0.5, 1}},
    float[2] zeros = {{0, 0}}, int8[2,2] q = {{1, 2, 3, -4}}, float unit = {{0.1}}> {{
    a = Gemm(x, "a.weight", zeros)
    floats = DequantizeLinear(q, unit)
    b = MatMul(a, floats)
    c = Gemm<transB = 1>(b, "a.weight", zeros)
    ["/head/Gemm"] y = Gemm(c, w, zeros) }}"""
DYNAMIC = """<int8[2,2] q = {10, 20, 30, -40}, float unit = {0.01}, float[2] shift = {0.1, 0.2}> {
    steps, scale, zero = DynamicQuantizeLinear(x)
    sums = MatMulInteger(steps, q, zero)
    floats = Cast<to = 1>(sums)
    scales = Mul(scale, unit)
    a = Mul(floats, scales)
    y = Add(a, shift) }"""
X = np.float32([[1, -2], [0.5, 3]])


def model_of(body):
    if body != "4 bits":
        return parse(f"g (float[2,2] x) => (float[2,N] y) {body}")
    model = parse("""g (float[2,2] x) => (float[2,N] y) <int64[2] times = {1, 8},
        uint8[2,1,8] q = {1,35,69,103,137,171,205,239,9,8,7,6,5,4,3,2},
        float[2] units = {0.01, 0.02}, float[2] shift = {0.1, 0.2}> {
        wide = Tile(x, times)
        y = com.microsoft.MatMulNBits<K = 16, N = 2, bits = 4, block_size = 16>(
            wide, q, units, , , shift) }""")
    if all(opset.domain != "com.microsoft" for opset in model.opset_import):
        model.opset_import.add(domain="com.microsoft", version=1)
    return model


def train(torch, module):
    module.zero_grad()
    module(X)[0].tanh().sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    return module


@pytest.mark.parametrize("name", TIES)
def test_it_trains_as_the_module_without_layers_does(torch, name, check_saved):
    model = model_of(TIES[name])
    plain, layered = (train(torch, aa.to_torch(model, layers=flag)) for flag in (False, True))
    assert len(list(layered.parameters())) == len(list(plain.parameters()))
    assert_matches(layered(X), aa.to_numpy(plain(X)), atol=1e-6)
    fresh = aa.to_torch(model, layers=True)
    fresh.load_state_dict(layered.state_dict())
    assert_matches(train(torch, fresh)(X), aa.to_numpy(train(torch, plain)(X)), atol=1e-6)
    saved = onnx.load(check_saved(model, fresh, x=X))
    assert saved.graph.node == model.graph.node


def test_a_transposed_tie_outlasts_a_functional_call(torch):
    module = aa.to_torch(model_of(TIES["read both ways"]), layers=True)
    (expected,) = aa.to_numpy(module(X))
    for state in (module.state_dict(), dict(reversed(module.state_dict().items()))):
        doubled = {key: 2 * x for key, x in state.items()}
        assert_matches(torch.func.functional_call(module, doubled, (X,)), [4 * expected])
        assert module.linear_1.weight_t is module.linear.weight


@pytest.mark.parametrize("op", ["MatMul", "Mul"])
def test_a_weight_that_is_read_in_two_types_is_one_parameter(torch, op, check_saved):
    model = model_of(f"""<float16[2,2] w = {{15360, 16384, 16896, 17408}}> {{
        wide = Cast<to = 1>(w) a = MatMul(x, wide) half = Cast<to = 10>(a)
        b = {op}(half, w) y = Cast<to = 1>(b) }}""")
    (weight,) = (module := aa.to_torch(model, layers=True)).parameters()
    weight.data *= 2
    assert_matches(module(X), [4 * run_onnxruntime(model, {"x": X})[0]])
    check_saved(model, module, x=X)


def test_a_transposed_tie_holds_when_compiled_or_retyped(torch):
    model = model_of(TIES["square, through a Transpose and by another node"])
    expected = aa.to_numpy(train(torch, aa.to_torch(model))(X))
    assert_matches(train(torch, aa.to_torch(model, layers=True).double()).float()(X), expected)
    module = aa.to_torch(model, layers=True)
    fast = torch.compile(module, backend="aot_eager", fullgraph=torch.__version__ >= "2.6")
    fast(torch.from_numpy(X))[0].tanh().sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert_matches(module(X), expected)
    torch.compiler.reset()


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 9))]
)
@pytest.mark.parametrize(
    "body", [MERGED, DYNAMIC, "4 bits", *TIES.values()], ids=["merged", "dynamic", "4 bits", *TIES]
)
def test_after_any_history_the_file_computes_what_the_module_does(torch, body, seed, tmp_path):
    model, path, choices = model_of(body), tmp_path / "model.onnx", random.Random(f"{seed}{body}")
    onnx.save(model, path)
    module = aa.to_torch(path, layers=True).requires_grad_()
    checkpoints = [copy.deepcopy(module.state_dict())]
    steps = ["train", "nudge", "keep", "restore", "copy", "pickle", "resize", *["save"] * 3]
    history = ["train", "save", "restore", "save", *choices.choices(steps, k=20), "save"]
    for step in history:
        if step == "train":
            train(torch, module)
        elif step == "nudge":
            choices.choice(list(module.parameters())).data += 0.1
        elif step == "keep":
            checkpoints.append({key: x.clone() for key, x in module.state_dict().items()})
        elif step == "restore":
            state = choices.choice(checkpoints)
            if body == MERGED:
                module.head = torch.nn.Linear(2, len(state["head.bias"]))
            module.load_state_dict(state)
        elif step in ("copy", "pickle"):
            module = copy.deepcopy(module) if step == "copy" else pickle.loads(pickle.dumps(module))
        elif step == "resize" and body == MERGED:
            module.head = torch.nn.Linear(2, choices.randint(1, 3))
        elif step == "save":
            aa.save(choices.choice([path, path, path, model]), module, path)
            assert_matches(module(X), run_onnxruntime(path, {"x": X}), rtol=1e-4, atol=1e-4)
            graph = onnx.load(path).graph
            read = {name for node in graph.node for name in node.input}
            assert read >= {tensor.name for tensor in graph.initializer}


def square_projection():
    model = parse('g (float[2,4] x) => (float[2,4] y) { y = MatMul(x, "proj.weight") }')
    weight = np.random.default_rng(0).standard_normal((4, 4), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "proj.weight"))
    return model


@pytest.mark.parametrize("convert", [dict, aa.to_numpy])
def test_a_plain_dict_is_saved_only_in_the_models_layout(torch, convert, disturb, tmp_path):
    model, path = square_projection(), tmp_path / "saved.onnx"
    plain, layered = (
        convert(dict(disturb(aa.to_torch(model, layers=flag)).named_parameters()))
        for flag in (False, True)
    )
    aa.save(model, plain, path)
    assert_matches(aa.to_function(path)[1]["proj.weight"], aa.to_numpy(plain["proj.weight"]))
    with pytest.raises(aa.InvalidArgumentError, match="may be that of a module with layers"):
        aa.save(model, layered, path)


def test_a_dict_that_would_leave_a_tied_copy_behind_is_refused(torch, disturb, tmp_path):
    model = parse("""g (int64[1] x) => (y) <float[3,2] "table.weight" = {1, 2, 3, 4, 5, 6},
        float[2,3] val_1 = {1, 3, 5, 2, 4, 6}> {
        a = Gather("table.weight", x)
        y = MatMul(a, val_1) }""")
    params = dict(disturb(aa.to_torch(model, layers=True)).named_parameters())
    assert list(params) == ["table.weight"]
    with pytest.raises(aa.InvalidArgumentError, match="may be that of a module with layers"):
        aa.save(model, params, tmp_path / "saved.onnx")


HOOKS = {
    "result": lambda part: part.register_forward_hook(lambda _, x, y: y * 2),
    "input": lambda part: part.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "in place": lambda part: part.register_forward_hook(lambda _, x, y: [y[0].mul_(2), None][1]),
}


@pytest.mark.parametrize("mode", ["enable_grad", "inference_mode"])
@pytest.mark.parametrize("path", ["", "proj"])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_is_left_out_of_a_file_only_if_it_observes(torch, hook, path, mode, check_saved):
    model, x = square_projection(), torch.ones(2, 4)
    module = aa.to_torch(model, layers=True)
    module.get_submodule(path).register_forward_hook(lambda _, x, y: y)
    module.get_submodule(path).register_forward_pre_hook(lambda _, x: None)
    handle = HOOKS[hook](module.get_submodule(path))
    with pytest.raises(aa.InvalidArgumentError, match="has not been seen to run"):
        check_saved(model, module, x=x)
    with getattr(torch, mode)():
        module(x)
    with pytest.raises(aa.InvalidArgumentError, match="hook that changes values"):
        check_saved(model, module, x=x)
    handle.remove()
    check_saved(model, module, x=x)


@pytest.mark.parametrize("layers", [False, True])
def test_a_hook_that_is_added_after_compiling_is_noticed(torch, layers):
    module, x = aa.to_torch(square_projection(), layers=layers), torch.ones(2, 4)
    fast = torch.compile(module, backend="aot_eager")
    (expected,) = aa.to_numpy(fast(x))
    with HOOKS["result"](module.proj):
        if layers:
            assert_matches(fast(x), [2 * expected])
        else:
            with pytest.raises(aa.InvalidArgumentError, match='"proj" has a hook'):
                fast(x)
    assert_matches(fast(x), [expected])
    torch.compiler.reset()


LARGE = {
    "weight": """<float[2,2] w = {1e5, 1, 1, 1e5}> { h = MatMul(x, w) y = Tanh(h) }""",
    "bias": f"""<float[2,2] w = {SQUARE}, float[2] b = {{1e5, -1e5}}> {{
        h = Gemm(x, w, b) y = Tanh(h) }}""",
    "then a small weight": """<float[2,2] w = {1e5, 1, 1, 1e5}, float[2,2] v = {1e-9, 0, 0, 2e-9},
        float[2,2] u = {1000, 1, 2, 1000}> {
        a = MatMul(x, w) b = MatMul(a, u) y = MatMul(b, v) }""",
    "variance": """<float[2] s = {1, 2}, float[2] b = {0, 1}, float[2] m = {1, 0},
        float[2] v = {1e6, 1}> { y = BatchNormalization(x, s, b, m, v) }""",
    "table": """<float[2,2] t = {1e5, 1, 1, 1e5}, int64[2] at = {1, 0}> {
        a = Gather(t, at) b = Mul(a, x) y = Tanh(b) }""",
    "shared": """<float[2,2] w = {1e5, 1, 2, 1e5}> { a = MatMul(x, w) y = Div(a, w) }""",
}


@pytest.mark.parametrize("name", LARGE)
def test_a_weight_that_a_half_cannot_hold_keeps_its_type(torch, name, tmp_path):
    model, x = model_of(LARGE[name]), X / 8
    expected = [y.astype(np.float16) for y in run_onnxruntime(model, {"x": x})]
    converted = aa.to_torch(model, layers=True).half()
    made = aa.to_torch(model, layers=True, float_dtype="float16")
    for module in (converted, made, pickle.loads(pickle.dumps(converted))):
        assert_matches(module(x), expected, rtol=1e-2, atol=1e-3)
    aa.save(model, made, path := tmp_path / "saved.onnx")
    assert_matches(made.float()(x), run_onnxruntime(path, {"x": x}), rtol=1e-4)


@pytest.mark.parametrize("layers", [False, True])
def test_so_does_a_pruned_one(torch, layers):
    from torch.nn.utils import prune

    module = aa.to_torch(model_of(LARGE["weight"].replace("w", '"fc.weight"')), layers=layers)
    prune.l1_unstructured(module.fc, "weight", 0.5)
    assert_matches(module.half()(np.eye(2, dtype="f2")), [np.eye(2, dtype="f2")])


@pytest.mark.parametrize("is_head", [False, True])
@pytest.mark.parametrize(
    ("values", "second"), [("0, 0", "zeros"), ("0, 0", '"b.bias"'), ("1, 2", '"b.bias"')]
)
def test_saving_a_cut_leaves_a_merged_bias_outside_it(
    torch, disturb, tmp_path, is_head, values, second
):
    model = model_of(f"""<float[2,2] v = {SQUARE}, float[2,2] w = {{1, 0, 0.5, 1}},
        float[2] zeros = {{{values}}}> {{
        "b.bias" = Identity(zeros)
        a = Gemm(x, v, zeros)
        y = Gemm(a, w, {second}) }}""")
    onnx.save(model, path := tmp_path / "model.onnx")
    body, head = (aa.to_torch(path, layers=True, **{side: ["a"]}) for side in ("outputs", "inputs"))
    trained = head if is_head else body
    aa.save(path, trained, path)
    assert len(onnx.load(path).graph.initializer) == 3
    for _ in range(2):
        aa.save(path, disturb(trained), path)
        assert_matches(head(*body(torch.tensor(X))), run_onnxruntime(path, {"x": X}), atol=1e-5)
