"""torch's own tools work on a module with layers, and the default one refuses those it must."""

import copy
import pickle
import pickletools

import numpy as np
import onnx
import pytest

import onnx_aa as aa
from tests.api.training.models import DIGITS, IMAGES
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse

pytestmark = pytest.mark.only("torch")


@pytest.fixture
def module(torch):
    return aa.to_torch(DIGITS, layers=True)


@pytest.fixture
def images(torch):
    return torch.from_numpy(IMAGES)


def test_hooks_see_and_change_what_a_layer_does(module, images):
    seen = []
    module.conv1.register_forward_hook(lambda layer, inputs, y: seen.append(inputs[0]))
    module.classifier.register_forward_hook(lambda layer, inputs, y: 0 * y)
    assert_matches(module(images)[0], np.full((4, 10), 0.1, np.float32))
    assert_matches(seen, [IMAGES])


def test_a_hooks_own_exception_arrives_as_it_is(module, images):
    module.conv1.register_forward_pre_hook(lambda layer, inputs: {}["stop"])
    with pytest.raises(KeyError, match="stop"):
        module(images)


@pytest.mark.parametrize("bias", [True, False])
def test_a_new_head_is_called_and_saved(torch, module, images, check_saved, bias):
    module.classifier = torch.nn.Linear(128, 2, bias=bias)
    assert module(images)[0].shape == (4, 2)
    onnx.checker.check_model(check_saved(DIGITS, module, images=images), full_check=True)


def test_what_the_file_cannot_express_is_not_saved(torch, module, tmp_path):
    with pytest.raises(aa.InvalidArgumentError, match="Give the module itself"):
        aa.save(DIGITS, module.state_dict(), tmp_path / "saved.onnx")
    module.classifier = torch.nn.Sequential(module.classifier, torch.nn.ReLU())
    with pytest.raises(aa.InvalidArgumentError, match='"classifier" is a Sequential'):
        aa.save(DIGITS, module, tmp_path / "saved.onnx")
    module.conv1.stride = (2, 2)
    with pytest.raises(aa.InvalidArgumentError, match='"conv1" has another stride'):
        aa.save(DIGITS, module, tmp_path / "saved.onnx")


def test_only_its_own_train_wakes_a_layer_that_was_exported_for_inference(module, images):
    expected = run_onnxruntime(DIGITS, {"images": IMAGES})
    assert_matches(module.train()(images), expected, atol=1e-5)
    module.norm1.train()
    module(images)
    assert (module.norm1.num_batches_tracked, module.norm2.num_batches_tracked) == (1, 0)


@pytest.mark.parametrize("layers", [False, True])
def test_pruned_and_parametrised_weights_train_and_are_saved(torch, images, check_saved, layers):
    from torch.nn.utils import parametrize, prune

    module = aa.to_torch(DIGITS, layers=layers)
    prune.l1_unstructured(module.conv1, "weight", 0.5)
    parametrize.register_parametrization(module.classifier, "weight", torch.nn.Tanh())
    before, optimiser = module.conv1.weight.clone(), torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(2):
        module(images)[0][:, 0].log().sum().backward()
        optimiser.step()
    saved = aa.to_function(check_saved(DIGITS, module, images=images))[1]["conv1.weight"]
    assert np.array_equal(saved == 0, before == 0)
    assert not np.array_equal(saved, aa.to_numpy(before))


@pytest.mark.parametrize("change", ["hook", "replacement"])
def test_the_default_module_refuses_what_it_would_ignore(torch, images, change):
    module = aa.to_torch(DIGITS)
    if change == "hook":
        module.classifier.register_forward_hook(print)
    else:
        module.classifier = torch.nn.Linear(128, 10)
    with pytest.raises(aa.InvalidArgumentError, match=r'"classifier" has .*layers=True'):
        module(images)


def test_scopes_are_indexed_like_the_lists_that_they_stand_for(torch):
    model = parse("""g (float[1] x) => (y)
        <float[1,1] "h.0.weight" = {2}, float[1,1] "h.1.weight" = {3}> {
        a = MatMul(x, "h.0.weight")
        y = MatMul(a, "h.1.weight")
    }""")
    module = aa.to_torch(model, layers=True)
    module.h[0] = module.h[1]
    assert module(torch.ones(1))[0].tolist() == [9]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_calls_its_own_layers(module, images, disturb, check_saved, duplicate):
    twin, expected = duplicate(module), aa.to_numpy(module(images))
    disturb(module)
    assert_matches(twin(images), expected)
    check_saved(DIGITS, disturb(twin), images=images)


def test_a_pickle_names_one_class_of_ours(module):
    operations = pickletools.genops(pickle.dumps(module, protocol=2))
    named = {name for op, name, _ in operations if op.name == "GLOBAL" and "onnx" in name}
    assert named == {"onnx_aa_backends.torch.layers LayeredModule"}


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16"])
def test_it_takes_another_float_type(torch, dtype):
    model = parse("""g (int64[1] x) => (y)
        <float[2,2] table = {1, 2, 3, 4}, float[2,2] w = {1, 0, 1, 1}> {
        a = Gather(table, x)
        b = Relu(a)
        y = MatMul(b, w)
    }""")
    converted = aa.to_torch(model, layers=True).to(getattr(torch, dtype))
    for module in (converted, aa.to_torch(model, layers=True, float_dtype=dtype)):
        (y,) = module(torch.tensor([1]))
        assert y.dtype == module.linear.weight.dtype == getattr(torch, dtype)
        assert y.tolist() == [[7, 4]]


def test_it_works_under_autocast_checkpoints_vmap_and_on_another_device(torch, module, images):
    from torch.utils.checkpoint import checkpoint

    expected, dtypes = aa.to_numpy(module(images)), []
    assert_matches(torch.vmap(module)(images[:, None])[0][:, 0], expected[0], atol=1e-5)
    checkpoint(module, images, use_reentrant=False)[0][0, 0].backward()
    assert module.conv1.weight.grad.any()
    module.classifier.register_forward_hook(lambda layer, inputs, y: dtypes.append(y.dtype))
    with torch.autocast("cpu"):
        assert_matches(module(images), expected, atol=0.05)
    assert dtypes == [torch.bfloat16]
    assert module.to("meta")(images)[0].is_meta


def test_torch_compile_follows_weights_modes_and_replaced_layers(torch, module, images, disturb):
    fast = torch.compile(module, backend="aot_eager", fullgraph=torch.__version__ >= "2.6")

    def replace_head():
        module.classifier = torch.nn.Linear(128, 10)

    for change in (
        lambda: disturb(module),
        lambda: disturb(module),
        module.norm1.train,
        replace_head,
    ):
        change()
        results = (each(images)[0][:, 0].sum() for each in (module, fast))
        expected, found = (torch.autograd.grad(y, module.conv1.weight) for y in results)
        assert_matches(found, aa.to_numpy(expected), atol=1e-5)
    assert module.norm1.num_batches_tracked == 4
    torch.compiler.reset()


def test_torch_compile_takes_weights_that_are_in_no_layer(torch):
    model = parse("""g (float[1] x) => (y) <float[1] gain = {2}, float[1,1] w = {3}> {
        a = Mul(x, gain)
        y = MatMul(a, w)
    }""")
    module = aa.to_torch(model, layers=True)
    torch.compile(module, backend="aot_eager", fullgraph=torch.__version__ >= "2.6")(torch.ones(1))[
        0
    ].backward()
    assert (module.gain.grad.item(), module.linear.weight.grad.item()) == (3, 2)
    torch.compiler.reset()


def test_hooks_run_on_each_call_under_torch_compile(torch, module, images):
    seen = []
    module.conv1.register_forward_hook(lambda layer, inputs, y: seen.append(y.sum().item()))
    fast = torch.compile(module, backend="aot_eager")
    for _ in range(2):
        fast(images)
    assert len(seen) == 2
    torch.compiler.reset()


def quantized(form, tmp_path):
    """Two linear layers, as onnxruntime's quantisers write them."""
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = parse("""g (float[N,32] x) => (float[N,32] y) {
        ["/first/MatMul"] a = MatMul(x, w)
        ["/first/Add"] b = Add(a, shift)
        ["/second/MatMul"] y = MatMul(b, v)
    }""")
    random, path = np.random.default_rng(0), tmp_path / "model.onnx"
    for name, shape in {"w": (32, 32), "shift": 32, "v": (32, 32)}.items():
        weight = random.standard_normal(shape, np.float32) / 6
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))

    class Reader:
        get_next = iter([{"x": 2 * random.standard_normal((64, 32), np.float32)}, None]).__next__

    if form == "4 bits":
        (quantizer := MatMulNBitsQuantizer(model, block_size=16)).process()
        model = quantizer.model.model
    # Without VNNI, onnxruntime's sums of products saturate unless the weights have 7 bits.
    options = {"reduce_range": True, "op_types_to_quantize": ["MatMul"]}
    if form == "dynamic":
        quantization.quantize_dynamic(model, path, **options)
    elif form == "QDQ":
        quantization.quantize_static(model, path, Reader(), **options)
    else:
        onnx.save(model, path)
    return path


@pytest.mark.libraries
@pytest.mark.parametrize("form", ["float", "4 bits", "dynamic", "QDQ"])
def test_lora_trains_and_is_saved_merged_or_not(torch, form, tmp_path, check_saved):
    from peft import LoraConfig, get_peft_model

    path, x = quantized(form, tmp_path), torch.randn(4, 32)
    module = aa.to_torch(path, layers=True)
    assert module.first.weight.requires_grad == (form == "float")
    assert onnx.load(check_saved(path, module, x=x)) == onnx.load(path)
    tuned = get_peft_model(module, LoraConfig(target_modules=["first"]))
    optimiser, losses = torch.optim.Adam(tuned.parameters(), 0.01), []
    for _ in range(15):
        losses.append(tuned(x)[0].square().mean())
        optimiser.zero_grad()
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 2
    check_saved(path, tuned, x=x)
    saved = onnx.load(check_saved(path, tuned.merge_and_unload(), x=x))
    onnx.checker.check_model(saved, full_check=True)
    read = {name for node in saved.graph.node for name in node.input}
    assert read >= {tensor.name for tensor in saved.graph.initializer}


@pytest.mark.libraries
def test_torch_compile_follows_an_adapters_switch(torch, module, images):
    from peft import LoraConfig, get_peft_model

    tuned = get_peft_model(
        module, LoraConfig(target_modules=["classifier"], init_lora_weights=False)
    )
    fast = torch.compile(module, backend="aot_eager", fullgraph=torch.__version__ >= "2.6")
    assert_matches(fast(images), aa.to_numpy(module(images)))
    with tuned.disable_adapter():
        assert_matches(fast(images), run_onnxruntime(DIGITS, {"images": IMAGES}), atol=1e-5)
    torch.compiler.reset()


def test_instance_norm_of_one_element_gives_its_bias(torch):
    model = parse("""g (float[1, 2, L] x) => (y) <float[2] s = {2, 3}, float[2] b = {4, 5}>
        { y = InstanceNormalization(x, s, b) }""")
    (y,) = aa.to_torch(model, layers=True)(torch.tensor([[[7.0], [9.0]]]))
    assert_matches(y.detach(), np.float32([[[4], [5]]]), atol=1e-3)
