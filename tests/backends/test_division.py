"""A quotient is correctly rounded, so one that is whole stays whole when it is floored or cast."""

import numpy as np
import pytest

import onnx_aa as aa
from tests.api.source.packages import namespace, written
from tests.passes.rewrites.graphs import build
from tests.support import assert_matches, require_compiler

WHOLE = np.arange(1, 65, dtype=np.float32)
ROWS = np.repeat(WHOLE[:, None], 41, axis=1)
FEEDS = {"x": WHOLE * 41, "fed": np.array(41, np.float32), "rows": ROWS, "cube": ROWS[None]}
FEEDS["squares"] = FEEDS["x"] ** 2
CONSTANTS = {
    "width": np.float32(41),
    "widths": np.full(64, 41, np.float32),
    "stored": WHOLE * 41,
    "seven": np.float32(7),
    "last": np.int64([-1]),
}
CASES = {
    "by_constant": ("{} = Div(x, width)", WHOLE),
    "by_constants": ("{} = Div(x, widths)", WHOLE),
    "by_feed": ("{} = Div(x, fed)", WHOLE),
    "of_constant": ("{} = Div(stored, fed)", WHOLE),
    "of_broadcast": ("s = Shape(x)  e = Expand(fed, s)  {} = Div(e, width)", WHOLE**0),
    "twice": ("a = Div(rows, seven)  {} = Div(a, fed)", ROWS / 7 / 41),
    "by_quotient": ("b = Div(seven, x)  {} = Div(fed, b)", 41 / (7 / FEEDS["x"])),
    "by_root": ("r = Sqrt(squares)  {} = Div(x, r)", WHOLE**0),
    "reciprocal": ("q = Sqrt(squares)  {} = Reciprocal(q)", 1 / FEEDS["x"]),
    "mod": ("{} = Mod<fmod = 1>(x, width)", WHOLE * 0),
    "reduce_mean": ("{} = ReduceMean<keepdims = 0>(rows, last)", WHOLE),
    "mean": ("{} = Mean(" + ", ".join(["x"] * 41) + ")", WHOLE * 41),
    "pool": ("{} = AveragePool<kernel_shape = [41]>(cube)", WHOLE[None, :, None]),
    "global_pool": ("{} = GlobalAveragePool(cube)", WHOLE[None, :, None]),
    "unit_norm": ("{} = LpNormalization<p = 1>(rows)", ROWS / (ROWS * 41)),
    "normalizer": ('{} = ai.onnx.ml.Normalizer<norm = "MAX">(rows)', ROWS**0),
}


def model_of():
    nodes = "\n".join(text.format(name) for name, (text, _) in CASES.items())
    return build(nodes, FEEDS, CONSTANTS, outputs=tuple(CASES))


def check(results):
    for (name, (_, expected)), y in zip(CASES.items(), aa.to_numpy(results), strict=True):
        np.testing.assert_array_equal(y, expected, name, strict=True)


def test_interpreted(backend):
    check(backend.session(model_of()).run(None, FEEDS))


@pytest.mark.only("torch")
@pytest.mark.full
def test_compiled_by_inductor(library):
    require_compiler(library)
    check(library.session(model_of(), compile=True).run(None, FEEDS))


@pytest.mark.only("jax")
def test_compiled_by_xla(library):
    check(library.session(model_of(), compile=True).run(None, FEEDS))


@pytest.mark.only("jax")
@pytest.mark.x32
def test_under_the_users_transforms(library):
    import jax

    session = library.session(model_of())

    def run(feeds):
        return session.run(None, feeds)

    check(jax.jit(run)(FEEDS))
    check(jax.export.export(jax.jit(run))(FEEDS).call(FEEDS))
    batch = {**FEEDS, "fed": np.float32([3, 41])}
    axes = {name: 0 if name == "fed" else None for name in FEEDS}
    check([y[1] for y in jax.jit(jax.vmap(run, (axes,)))(batch)])


@pytest.mark.only("jax")
@pytest.mark.x32
@pytest.mark.parametrize("form", [None, "jax"])
def test_in_written_source(library, form, tmp_path):
    import jax

    package, xp = written(model_of(), tmp_path, form), namespace("jax")
    arguments = package.load(xp), *map(xp.asarray, FEEDS.values())
    check(list(package.forward(*arguments)))
    check(list(jax.jit(package.forward)(*arguments)))


@pytest.mark.only("torch", "jax")
def test_special_values(library):
    values = np.float32([0, -0.0, 3, -3, np.inf, -np.inf, np.nan])
    with np.errstate(all="ignore"):
        expected = values[:, None] / values
    y = library.run("Div", values[:, None], values)
    assert_matches(y, expected, rtol=0, atol=0)
    assert (np.signbit(y) == np.signbit(expected))[expected == 0].all()


@pytest.mark.only("jax")
@pytest.mark.x32
def test_xla_divides_in_float64_for_cuda(library):
    import jax

    exported = jax.export.export(jax.jit(aa.ops.Div), platforms=["cuda"])(WHOLE, WHOLE)
    (line,) = [line for line in exported.mlir_module().splitlines() if "stablehlo.divide" in line]
    assert "64xf64" in line


@pytest.mark.only("torch")
def test_graph_that_torch_records_for_cuda_divides_in_float64(library):
    import torch
    from onnx_aa_backends.torch.namespace import xp
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    with FakeTensorMode():
        graph = make_fx(lambda x: xp.divide(x, 41))(torch.empty(3, device="cuda")).graph
    (division,) = [node for node in graph.nodes if node.target is torch.ops.aten.div.Tensor]
    assert [x.meta["val"].dtype for x in division.args] == [torch.float64] * 2
