"""Whole models are traced at one size, and run at another."""

from functools import partial

import numpy as np
import pytest

import onnx_aa as aa
from benchmarks.models import MODELS, relative_error
from benchmarks.models.zoo import ZOO
from tests.backends.transforms.libraries import export, require_symbols
from tests.oracles import run_onnxruntime

pytestmark = [pytest.mark.models, pytest.mark.x32]

SIZES = {
    "text": [(17,), (29,)],
    "picture": [(128, 96), (160, 192)],
    "waveform": [(1700,), (2222,)],
}
SYMBOLS = {"text": ["l"], "picture": ["32 * h", "32 * w"], "waveform": ["l + 400"]}
UNDECIDED_IN_JAX = {"hubert"}
"""JAX cannot tell that two ways to work out a length agree, so only the batch is symbolic."""


def sample(*names):
    return [pytest.param(name, marks=[] if name in names else pytest.mark.full) for name in ZOO]


def two_feeds(model, is_resized):
    first, second = SIZES[model.kind] if is_resized else [(), ()]
    return model.feeds(2, *first), model.feeds(5, *second)


def arrays_of(library, feeds):
    return [library.array(x) for x in feeds.values()]


def check(library, model, function, feeds):
    results = aa.to_numpy(list(function(*arrays_of(library, feeds))))
    pairs = zip(results, run_onnxruntime(model.path(), feeds), strict=True)
    assert max(relative_error(*pair) for pair in pairs) <= model.bound


def check_export(library, name, function):
    model = ZOO[name]
    is_resized = model.is_resizable and not (library.name == "jax" and name in UNDECIDED_IN_JAX)
    example, other = two_feeds(model, is_resized)
    shape = ["b", *np.shape(next(iter(example.values())))[1:]]
    if is_resized:
        shape[-len(SYMBOLS[model.kind]) :] = SYMBOLS[model.kind]
    exported = export(library, function, [shape] * len(example), arrays_of(library, example))
    check(library, model, exported, other)


@pytest.mark.only("torch")
@pytest.mark.parametrize("name", sample("bart", "resnet"))
def test_torch_export(library, name):
    check_export(library, name, aa.to_torch(ZOO[name].path()))


@pytest.mark.only("jax")
@pytest.mark.parametrize("name", sample("bert", "resnet"))
def test_jax_export(library, name):
    check_export(library, name, partial(*aa.to_function(ZOO[name].path(), "jax")))


@pytest.mark.only("jax")
def test_resnet50_keeps_all_its_convolutions_for_a_tpu(library):
    import jax

    fn, params = aa.to_function(MODELS["resnet50"].path(), "jax")
    inputs = MODELS["resnet50"].feeds().values()
    text = jax.export.export(jax.jit(fn), platforms=["tpu"])(params, *inputs).mlir_module()
    assert text.count("stablehlo.convolution") == 53


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    ("name", "compiler"),
    [
        *(pytest.param(*each.values, "aot_eager", marks=each.marks) for each in sample("whisper")),
        pytest.param("bart", "inductor", marks=pytest.mark.full),
    ],
)
def test_torch_compile_makes_one_graph(library, name, compiler):
    import torch

    require_symbols(library)
    torch.compiler.reset()
    model = ZOO[name]
    example, other = two_feeds(model, model.is_resizable)
    fast = torch.compile(aa.to_torch(model.path()), fullgraph=True, dynamic=True, backend=compiler)
    with torch.no_grad():
        check(library, model, fast, example)
        with torch.compiler.set_stance("fail_on_recompile"):
            check(library, model, fast, other)


@pytest.mark.only("jax")
@pytest.mark.filterwarnings("error::onnx_aa.FallbackWarning")
@pytest.mark.parametrize("name", ["llama", pytest.param("wav2vec2", marks=pytest.mark.full)])
def test_compiled_session_pads_a_stream_of_lengths(library, name):
    model = ZOO[name]
    session = library.session(model.path(), compile=True)
    ((shortest,), _) = SIZES[model.kind]
    for batch, more in [(2, 0), (2, 1), (3, 7), (4, 15), (2, 2)]:
        feeds = model.feeds(batch, shortest + more)
        check(library, model, lambda *_, feeds=feeds: session.run(None, feeds), feeds)


@pytest.mark.only("torch")
@pytest.mark.parametrize("name", ["silero", pytest.param("piper", marks=pytest.mark.full)])
def test_torch_exports_branches_and_sizes_from_data(library, name):
    model = MODELS[name]
    feeds = model.feeds()
    if name == "piper":
        example, shapes = feeds, [(1, "l"), (1,), (3,)]
        other = feeds | {"input": feeds["input"][:, :21], "input_lengths": np.array([21])}
    else:
        example, other = (
            feeds | {"input": np.tile(feeds["input"], (n, 1)), "state": np.ones((2, n, 128), "f")}
            for n in (2, 5)
        )
        shapes = [("b", "l"), (2, "b", 128), ()]
    exported = export(library, aa.to_torch(model.path()), shapes, arrays_of(library, example))
    check(library, model, exported, other)
