"""Small models keep to their counts of launches on a GPU, and to their results."""

import re

import numpy as np
import pytest

import onnx_aa as aa
from tests.passes.rewrites.graphs import build
from tests.support import assert_matches

pytestmark = pytest.mark.only("torch")
RANDOM = np.random.default_rng(0)


def normal(*shape, dtype="f"):
    return RANDOM.standard_normal(shape).astype(dtype)


def layer_norm(dtype="f"):
    weights = {"w": normal(16, dtype=dtype), "b": normal(16, dtype=dtype)}
    return "y = LayerNormalization(x, w, b)", {"x": normal(2, 3, 16, dtype=dtype)}, weights


def rms_norm(dtype="f"):
    feeds = {"x": normal(2, 3, 16, dtype=dtype)}
    return "y = SimplifiedLayerNormalization(x, w)", feeds, {"w": normal(16, dtype=dtype)}


def gather():
    return "y = Gather(x, i)", {"x": normal(5, 4), "i": np.array([4, -5, 0, 2, -1])}, {}


def added_mask(dtype="f"):
    nodes = """k = Transpose<perm=[0,1,3,2]>(x)  s = MatMul(x, k)  m = Add(s, mask)
        p = Softmax(m)  y = MatMul(p, x)"""
    mask = np.triu(np.full((5, 5), np.finfo(dtype).min, dtype), 1)
    return nodes, {"x": normal(2, 2, 5, 8, dtype=dtype), "mask": mask}, {}


def where_mask(dtype="f"):
    nodes, feeds, _ = added_mask(dtype)
    nodes = nodes.replace("Add(s, mask)", "Where(mask, low, s)")
    return nodes, feeds | {"mask": feeds["mask"] < 0}, {"low": np.array(np.finfo(dtype).min)}


def cached_token(dtype="f"):
    nodes = """y = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>
        (x, key, key, past, past, last, total, cos, sin)"""
    shapes = {"x": (2, 1, 64), "key": (2, 1, 32), "past": (2, 2, 5, 16)}
    feeds = {name: normal(*shape, dtype=dtype) for name, shape in shapes.items()}
    angles = normal(9, 8, dtype=dtype)
    tables = {"cos": np.cos(angles), "sin": np.sin(angles), "total": np.array(6, np.int32)}
    return nodes, feeds | {"last": np.int32([5, 5])}, tables


def four_bits(level=4, block=32):
    nodes = f"""y = com.microsoft.MatMulNBits<K=256, N=256, block_size={block},
        accuracy_level={level}>(x, codes, scales, zeros)"""
    codes = RANDOM.integers(0, 256, (256, 256 // block, block // 2), np.uint8)
    zeros = RANDOM.integers(0, 256, (256, -(-128 // block)), np.uint8)
    weights = {"codes": codes, "scales": normal(256, 256 // block) / 80, "zeros": zeros}
    return nodes, {"x": normal(1, 2, 256)}, weights


def bytes_(rows=20, dtype=np.int8, zero=0):
    nodes = "y = com.microsoft.DynamicQuantizeMatMul(x, w, scale, zero, bias)"
    w = RANDOM.integers(0, 256, (24, 24)).astype(dtype)
    weights = {"w": w, "scale": abs(normal(24)) / 99, "zero": np.full(24, zero, dtype)}
    return nodes, {"x": normal(1, rows, 24)}, weights | {"bias": normal(24)}


def reflection():
    return 'y = Pad<mode="reflect">(x, pads)', {"x": normal(9)}, {"pads": np.array([2, 1])}


def integer_conv():
    x, w = (RANDOM.integers(0, 256, shape, np.uint8) for shape in [(1, 2, 5, 5), (3, 2, 3, 3)])
    return "y = ConvInteger<pads=[1,1,1,1]>(x, w)", {"x": x}, {"w": w}


def stacked(layers, nodes, feeds, weights):
    """The model whose layers each take the one before as `x`. Their own values are numbered."""
    own, text = "|".join(re.findall(r"(\w+) = ", nodes)), ""
    for i in range(layers):
        layer = re.sub(rf"\b({own})\b", rf"\g<1>_{i}", nodes)
        text += (re.sub(r"\bx\b", f"y_{i - 1}", layer) if i else layer) + "\n"
    return build(text + f"y = Identity(y_{layers - 1})", feeds, weights), feeds


def counted(layers, layer):
    from tests.backends.devices.simulated import count_launches

    return count_launches(*stacked(layers, *layer))


def expected(model, feeds):
    return aa.Session(model, "numpy", native=False)(feeds)["y"]


@pytest.mark.parametrize(
    ("make", "each", "once", "tolerance"),
    [
        (layer_norm, 1, 5, 1e-5),
        (rms_norm, 2, 5, 1e-5),
        (gather, 3, 2, 0),
        (added_mask, 2, 8, 1e-4),
        (where_mask, 3, 11, 1e-4),
        (cached_token, 12, 2, 1e-4),
        (four_bits, 3, 0, 0.1),
        (bytes_, 18, 5, 0),
        (reflection, 1, 0, 0),
    ],
)
def test_launches_of_each_layer_and_of_the_whole_run(library, make, each, once, tolerance):
    layer = make()
    device, (y,) = counted(3, layer)
    assert device.launches.total() <= 3 * each + once, device.launches
    assert (device.uploads, device.reads) == (0, once > 0)
    assert_matches(y, expected(*stacked(3, *layer)), rtol=0, atol=tolerance)


def test_integer_convolution_uploads_its_table_once(library):
    layer = integer_conv()
    device, (y,) = counted(1, layer)
    assert device.uploads == 0
    assert_matches(y, expected(*stacked(1, *layer)))


@pytest.mark.parametrize("block", [32, 256])
def test_four_bits_stay_packed_where_the_model_lets_its_input_be_rounded(library, block):
    layer = four_bits(block=block)
    device, (y,) = counted(1, layer)
    assert device.written < layer[2]["codes"].nbytes / 4
    assert_matches(y, expected(*stacked(1, *layer)), atol=0.05)
    layer = four_bits(level=0, block=block)
    assert_matches(counted(1, layer)[1][0], expected(*stacked(1, *layer)), atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "is_native"),
    [(bytes_(1), True), (bytes_(17, np.uint8, 128), True), (bytes_(20, np.uint8, 9), False)],
)
def test_products_of_bytes_are_exact_in_cublas_or_without_it(library, layer, is_native):
    device, (y,) = counted(1, layer)
    assert ("_int_mm" in device.launches) == is_native
    assert_matches(y, expected(*stacked(1, *layer)), rtol=0, atol=0)


@pytest.mark.parametrize("make", [added_mask, where_mask, cached_token])
def test_attention_of_halves_never_leaves_the_choice_of_cudnn_to_torch(library, make):
    layer = make("e")
    device, (y,) = counted(1, layer)
    kernels = device.ATTENTIONS & device.launches.keys()
    assert len(kernels) == 1
    assert "scaled_dot_product_attention" not in kernels
    assert_matches(y, expected(*stacked(1, *layer)), atol=0.02)


def spoil(feeds, name, value, where=...):
    x = feeds[name].copy()
    x[where] = value
    return feeds | {name: x}


@pytest.mark.parametrize(
    ("make", "name", "value", "where"),
    [
        (layer_norm, "x", 3e30, (0, 0, 0)),
        (rms_norm, "x", 3e30, (0, 0, 0)),
        (rms_norm, "x", np.nan, (0, 0, 0)),
        (added_mask, "mask", -np.inf, 1),
        (where_mask, "mask", True, 1),
        (cached_token, "last", 3, 1),
        (bytes_, "x", 0, ...),
        (bytes_, "x", 1e-41, ...),
        (bytes_, "x", 2.5, ...),
        (bytes_, "x", -2.5, ...),
    ],
)
def test_input_that_breaks_an_assumption_is_right_and_costs_one_repeat(
    library, cuda, make, name, value, where
):
    model, usual = stacked(1, *make())
    session, feeds, calls = aa.Session(model, "torch:cuda"), spoil(usual, name, value, where), []
    for given in (usual, feeds, feeds, usual):
        cuda.calls.clear()
        y = session(given)["y"]
        calls.append(len(cuda.calls))
        assert_matches(y, expected(model, given), atol=1e-5)
    assert calls[2] < calls[1] or (make is bytes_ and abs(value) > 1)


def test_bad_index_is_found_among_more_checks_than_may_wait(library, cuda):
    nodes = """y = Loop(trips, "", x) <body = b (int64 n, bool c, float[5,4] a) => (bool d, r) {
        d = Identity(c)  j = Gather(i, n)  t = Gather(a, j)  r = Add(a, t) }>"""
    feeds = {"x": np.zeros((5, 4), "f"), "i": np.zeros(300, np.int64)}
    session = aa.Session(build(nodes, feeds, {"trips": np.array(300)}), "torch:cuda")
    assert_matches(session(feeds)["y"], feeds["x"])
    with pytest.raises(aa.InvalidArgumentError, match="out of range for an axis of size 5"):
        session(spoil(feeds, "i", 5, 2))


def test_mask_that_changes_in_place_between_runs_is_read_anew(library, cuda):
    import torch

    model, feeds = stacked(2, *added_mask())
    session, mask = aa.Session(model, "torch:cuda"), torch.tensor(feeds["mask"], device="cuda")
    session(feeds | {"mask": mask})
    y = session(feeds | {"mask": mask.zero_()})["y"]
    assert_matches(y, expected(model, spoil(feeds, "mask", 0)), atol=1e-4)


def test_mask_that_a_users_kernel_changes_between_its_calls_is_read_anew(library, cuda):
    def twice(ctx, x, mask):
        own = mask.clone()
        aa.ops.Attention(x, x, x, own)
        return aa.ops.Attention(x, x, x, own.zero_())

    _, feeds, _ = added_mask()
    session = aa.Session(build("y = Add(x, mask)", feeds), "torch:cuda", kernels={"Add": twice})
    assert_matches(session(feeds)["y"], aa.ops.Attention(*[feeds["x"]] * 3), atol=1e-5)


@pytest.mark.parametrize("make", [rms_norm, added_mask, where_mask, four_bits, gather])
def test_gradient_on_cuda_is_that_on_the_cpu(library, cuda, make):
    import torch

    model, feeds = stacked(2, *make())

    def gradient(device):
        x = torch.tensor(feeds["x"], device=device).requires_grad_()
        y = aa.Session(model, "torch", device)(feeds | {"x": x})["y"]
        return torch.autograd.grad(y.sin().sum(), x)[0]

    assert_matches(gradient("cuda"), gradient("cpu"), atol=1e-3)


def swapped(codes, tiles):
    from tests.backends.devices.simulated import pack_4_bits

    return pack_4_bits(codes << 4 | codes >> 4, tiles)


def missing(*arguments):
    raise RuntimeError("_weight_int4pack_mm_cuda is not available for build.")


@pytest.mark.parametrize(
    ("make", "kernel", "faulty"),
    [
        (four_bits, "_convert_weight_to_int4pack", swapped),
        (four_bits, "_weight_int4pack_mm", missing),
        (bytes_, "_int_mm", lambda a, b: (a.double() @ b.double()).int() + 1),
    ],
)
def test_form_that_differs_from_its_definition_declines(library, monkeypatch, make, kernel, faulty):
    from tests.backends.devices.simulated import CUDA_KERNELS

    monkeypatch.setitem(CUDA_KERNELS, kernel, faulty)
    layer = make()
    device, (y,) = counted(1, layer)
    assert not CUDA_KERNELS.keys() & device.launches.keys()
    assert_matches(y, expected(*stacked(1, *layer)), atol=1e-5)
