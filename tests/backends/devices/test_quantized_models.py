"""What quantised and language models ask of a GPU."""

import numpy as np
import pytest

import onnx_aa as aa
from tests.passes.rewrites.graphs import build, normal
from tests.support import assert_matches

pytestmark = pytest.mark.only("torch")


@pytest.mark.parametrize(
    ("op", "x", "w"),
    [("MatMulInteger", (3, 4096), (4096, 5)), ("ConvInteger", (1, 512, 4, 4), (2, 512, 3, 3))],
)
def test_products_of_bytes_are_exact_without_float64(library, cuda, monkeypatch, op, x, w):
    dtypes, random = set(), np.random.default_rng(0)
    monkeypatch.setattr(cuda, "check_tensor", lambda x: dtypes.add(str(x.dtype)))
    feeds = {"x": random.integers(250, 256, x).astype(np.uint8)}
    model = build(f"y = {op}(x, w)", feeds, {"w": random.integers(120, 128, w).astype(np.int8)})
    y = aa.Session(model, "torch", "cuda")(feeds)["y"]
    assert_matches(aa.to_numpy(y), aa.Session(model)(feeds)["y"])
    assert "torch.float32" in dtypes
    assert "torch.float64" not in dtypes


@pytest.mark.parametrize("tokens", [1, 3])
def test_grouped_attention_has_the_heads_that_fused_kernels_take(
    library, cuda, monkeypatch, tokens
):
    """CUDA's kernel for float32 and for masks needs as many key heads as query heads."""
    heads = []

    def check_call(name, arguments):
        if name == "scaled_dot_product_attention":
            heads.append({x.shape[1] for x in arguments[:3]})

    monkeypatch.setattr(cuda, "check_call", check_call)
    feeds = {"x": normal(1, tokens, 64), "past": normal(1, 2, 5, 8)}
    feeds |= {"last": np.int32([4 + tokens]), "total": np.array(5 + tokens, np.int32)}
    nodes = """y = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>
        (x, "", "", past, past, last, total)"""
    model = build(nodes, feeds)
    y = aa.Session(model, "torch", "cuda")(feeds)["y"]
    assert_matches(aa.to_numpy(y), aa.Session(model)(feeds)["y"], atol=1e-5)
    assert list(map(len, heads)) == [1]
