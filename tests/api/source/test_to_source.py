"""A written package computes what its model does, reads well, and needs nothing of ours."""

import ast
import re
import sys
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

import onnx_aa as aa
from onnx_aa.api.source import fused, standalone
from onnx_aa.api.source.copying import Copier
from onnx_aa.cli import main
from onnx_aa.kernels._kernel import FUSED, KERNELS
from tests.api.source.packages import complaints_of_ruff, namespace, run, run_alone, written
from tests.node_cases import (
    assert_case_matches,
    data_sets,
    node_cases,
    operator_of,
    sampled_cases,
    why_unmatchable,
)
from tests.oracles import run_onnxruntime
from tests.project.test_manual import README, blocks
from tests.support import assert_matches, parse

DIGITS = files("onnx_aa") / "data" / "digits.onnx"
RULES = ["--isolated", "--line-length=100", "--extend-select=B,C4,E,F,I,PIE,RET,RUF,SIM,UP,W"]
NEVER_COPIED = {"Constant", "Gradient", "Shape", "Size"}
WIDE_UNSIGNED = {np.dtype(name) for name in ("uint16", "uint32", "uint64")}


@pytest.fixture(params=["array API", "own"])
def form(request, library):
    if request.param == "own" and library.name not in ("torch", "jax"):
        pytest.skip("only torch and JAX have a form of their own")
    return library.name if request.param == "own" else None


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def with_weights(model, **shapes):
    for seed, (name, shape) in enumerate(shapes.items()):
        model.graph.initializer.append(numpy_helper.from_array(random(*shape, seed=seed) / 2, name))
    return model


def check(model, package, library, *inputs):
    feeds = dict(zip((value.name for value in model.graph.input), inputs, strict=True))
    assert_matches(run(package, library.name, *inputs), run_onnxruntime(model, feeds), 1e-4, 1e-5)


def text_of(package):
    return Path(package.__file__).read_text(encoding="utf-8")


def stacked_layers(count, returns_each=False):
    """Residual layers of attention, with the sizes worked out as exporters do."""
    lines = [
        f"""q{i} = MatMul(h{i}, wq{i})
        size{i} = Shape<end = 2>(q{i})
        shape{i} = Concat<axis = 0>(size{i}, heads)
        split{i} = Reshape(q{i}, shape{i})
        rows{i} = Transpose<perm = [0, 2, 1, 3]>(split{i})
        columns{i} = Transpose<perm = [0, 2, 3, 1]>(split{i})
        scores{i} = MatMul(rows{i}, columns{i})
        masked{i} = Add(scores{i}, mask)
        shares{i} = Softmax(masked{i})
        mixed{i} = MatMul(shares{i}, rows{i})
        back{i} = Transpose<perm = [0, 2, 1, 3]>(mixed{i})
        whole{i} = Shape(h{i})
        joined{i} = Reshape(back{i}, whole{i})
        out{i} = MatMul(joined{i}, wo{i})
        h{i + 1} = Add(out{i}, h{i})"""
        for i in range(count)
    ]
    outputs = ", ".join([f"h{count}", *(f"rows{i}" for i in range(count) if returns_each)])
    model = parse(f"""g (float[B, L, 6] x, float[B, 1, 1, L] mask) => ({outputs})
        <int64[2] heads = {{2, 3}}> {{ h0 = Tanh(x) {" ".join(lines)} }}""")
    return with_weights(model, **{f"w{k}{i}": (6, 6) for i in range(count) for k in "qo"})


@pytest.mark.parametrize("returns_each", [False, True])
@pytest.mark.full_on_jax
def test_layers_that_repeat_are_one_function_for_any_size(library, form, tmp_path, returns_each):
    model = stacked_layers(3, returns_each)
    package = written(model, tmp_path, form)
    text = text_of(package)
    assert text.count("ops.attend(") == 1
    assert ("for keys in LAYER_KEYS:" in text) is not returns_each
    assert ".shape[1], 2, 3)" in text
    for batch, length in [(2, 5), (1, 3)]:
        check(model, package, library, random(batch, length, 6), random(batch, 1, 1, length))


@pytest.mark.only("numpy", "torch", "jax")
@pytest.mark.full_on_jax
def test_package_runs_without_onnx_and_onnx_aa(library, tmp_path):
    images = np.load(DIGITS.with_suffix(".npz"))["images"]
    forms = [None, *[library.name] * (library.name != "numpy")]
    names = [written(DIGITS, tmp_path, form).__name__ for form in forms]
    calls = [(name, [images[:count]]) for name in names for count in (1, 5)]
    for (_, (x,)), results in zip(calls, run_alone(tmp_path, library.name, calls), strict=True):
        assert_matches(results, run_onnxruntime(DIGITS, {"images": x}), 1e-4, 1e-4)


@pytest.mark.only("torch", "jax")
def test_gradients_are_those_of_to_function_and_save_takes_the_weights(library, form, tmp_path):
    model, inputs = stacked_layers(2), [*map(library.array, (random(2, 4, 6), random(2, 1, 1, 4)))]
    package, (function, params) = (
        written(model, tmp_path, form),
        aa.to_function(model, library.name),
    )
    loaded = package.load(namespace(library.name))
    assert loaded.keys() == params.keys()

    def gradients(forward):
        lib = sys.modules[library.name]
        grad = lib.func.grad if library.name == "torch" else lambda f: lib.jit(lib.grad(f))
        return aa.to_numpy(grad(lambda own: forward(own, *inputs)[0].sum())(loaded))

    expected = gradients(function)
    for key, gradient in gradients(package.forward).items():
        assert_matches(gradient, expected[key], 1e-3, 1e-3)
    doubled = {key: weight * 2 for key, weight in loaded.items()}
    aa.save(model, doubled, tmp_path / "tuned.onnx")
    results = aa.Session(tmp_path / "tuned.onnx").run(None, {"x": inputs[0], "mask": inputs[1]})
    assert_matches(package.forward(doubled, *inputs), aa.to_numpy(results), 1e-3, 1e-3)


@pytest.mark.only("torch")
@pytest.mark.full
def test_torch_exports_and_compiles_a_package_for_any_size(library, form, tmp_path):
    import torch

    package = written(stacked_layers(2), tmp_path, form)
    forward, free = partial(package.forward, package.load(torch)), torch.export.Dim.DYNAMIC
    module = type("Model", (torch.nn.Module,), {"forward": lambda _, x, mask: forward(x, mask)})()
    example, other = ((torch.rand(b, n, 6), torch.rand(b, 1, 1, n)) for b, n in [(2, 4), (3, 7)])
    shapes = ({0: free, 1: free}, {0: free, 3: free})
    exported = torch.export.export(module, example, dynamic_shapes=shapes).module()
    torch.testing.assert_close(exported(*other), forward(*other))
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*other), forward(*other))


BRANCHING = """g (float[N] x, int64 trips) => (y, z) <float zero = {0}, int64 most = {6}> {
    total = ReduceSum<keepdims = 0>(x)
    is_positive = Greater(total, zero)
    y = If(is_positive) <
        then_branch = a () => (p) { e = Exp(x) p = Mul(e, total) },
        else_branch = b () => (q) { q = Neg(x) }>
    z = Loop(most, is_positive, y) <body = c (int64 i, bool going, old) => (more, new) {
        new = Add(old, x)
        more = Less(i, trips)
    }>
}"""


@pytest.mark.parametrize("sign", [1, -1])
def test_branches_and_loops_are_functions_and_may_be_traced(library, form, tmp_path, sign):
    model, inputs = parse(BRANCHING), [sign * np.float32([1, 2, 0.5]), np.array(2)]
    package = written(model, tmp_path, form)
    assert {"_then_branch", "_else_branch", "_body"} <= vars(package).keys()
    check(model, package, library, *inputs)
    if library.name == "jax":
        expected = run_onnxruntime(model, {"x": inputs[0], "trips": inputs[1]})
        assert_matches(sys.modules["jax"].jit(package.forward)({}, *inputs), expected)


@pytest.mark.only("jax")
def test_jax_traces_a_loop_without_a_bound(library, tmp_path):
    model, inputs = (
        parse(BRANCHING.replace("Loop(most,", 'Loop("",')),
        [random(3) + 9, np.array(40)],
    )
    results = sys.modules["jax"].jit(written(model, tmp_path, "jax").forward)({}, *inputs)
    assert_matches(results, run_onnxruntime(model, {"x": inputs[0], "trips": inputs[1]}))


FUSING = {
    "a residual that enlarges": "p = MatMul(x, w) q = Add(p, b) r = Add(q, other) y = Relu(r)",
    "keys for every batch": "s = MatMul(other, w) p = Softmax(s) y = MatMul(p, w)",
    "a mask that enlarges": "s = MatMul(x, w) m = Add(s, other) p = Softmax(m) y = MatMul(p, w)",
    "an exponent of a higher rank": "y = Pow(b, two)",
    "a norm of an inner axis": """m = ReduceMean(other, one) d = Sub(other, m) s = Mul(d, d)
        v = ReduceMean(s, one) e = Add(v, tiny) r = Sqrt(e) y = Div(d, r)""",
    "sizes below zero": """n = Shape<start = 1>(x) m = Sub(one, n) k = Div(m, minus)
        j = Mod(m, minus) y = Concat<axis = 0>(k, j)""",
}


@pytest.mark.parametrize("name", FUSING)
@pytest.mark.full_on_jax
def test_what_a_session_decides_while_it_runs_is_right(library, form, tmp_path, name):
    model = parse(f"""g (float[A, B] x, float[C, D, E] other) => (y)
        <float[1, 1] two = {{2}}, int64[1] one = {{1}}, int64[1] minus = {{2}},
        float tiny = {{1e-5}}>
        {{ {FUSING[name]} }}""")
    with_weights(model, w=(4, 4), b=(4,))
    check(model, written(model, tmp_path, form), library, random(3, 4), random(2, 3, 4))


@pytest.mark.full_on_jax
def test_a_query_that_sees_no_key_gives_nan_as_the_nodes_do(library, form, tmp_path):
    model, mask = stacked_layers(1), np.zeros((2, 1, 1, 3), np.float32)
    mask[1] = -np.inf
    (y,) = run(written(model, tmp_path, form), library.name, random(2, 3, 6), mask)
    assert np.isnan(y).reshape(2, -1).mean(1).tolist() == [0, 1]


def test_an_index_out_of_range_is_refused(library, form, tmp_path):
    model = parse("g (float[2, 3] x, int64[1, 2] i) => (y) { y = GatherND(x, i) }")
    with pytest.raises(Exception, match="index 3 is out of range"):
        run(written(model, tmp_path, form), library.name, random(2, 3), np.array([[0, 3]]))


@pytest.mark.only("jax")
@pytest.mark.x32
def test_jax_neither_freezes_draws_nor_wraps_a_constant(library, tmp_path):
    jax = sys.modules["jax"]
    noisy = written(parse("g (float[2] x) => (y) { y = RandomNormalLike(x) }"), tmp_path)
    assert noisy.forward({}, jax.numpy.ones(2))[0].shape == (2,)
    with pytest.raises(Exception, match="would freeze"):
        jax.jit(noisy.forward)({}, random(2))
    wide = parse("g (int64[1] x) => (y) <int64 big = {5000000000}> { y = Min(x, big) }")
    with pytest.raises(TypeError, match="jax_enable_x64"):
        written(wide, tmp_path).forward({}, jax.numpy.ones(1, "int32"))


@pytest.mark.parametrize(
    "text",
    [
        '"]; raise SystemExit #',
        '"""\nraise SystemExit\n"""\\',
        "{0} λ0 π0 \\N{x} \0 \u2028 \U0001f600",
        *(
            "class",
            "ctx",
            "params",
            "np",
            "xp",
            "ops",
            "forward",
            "load",
            "_layer",
            "None",
            "1",
            "l",
        ),
    ],
)
def test_names_and_doc_strings_stay_text(tmp_path, text):
    model = stacked_layers(2)
    names = {
        "x": text,
        "wq0": f"{text}.w",
        "wq1": f"{text}.1.w",
        "q0": f"{text}_1",
        "h2": f"{text} ",
    }
    model.doc_string = model.graph.name = text
    for node in model.graph.node:
        node.name = f"/{text}/{node.output[0]}"
        for values in (node.input, node.output):
            values[:] = [names.get(name, name) for name in values]
    for value in [*model.graph.input, *model.graph.output, *model.graph.initializer]:
        value.name = names.get(value.name, value.name)
    package, inputs = written(model, tmp_path), (random(2, 4, 6), random(2, 1, 1, 4))
    assert f"{text}.w" in package.load(np)
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(text_of(package))))
    expected = run_onnxruntime(stacked_layers(2), dict(zip(("x", "mask"), inputs, strict=True)))
    assert_matches(run(package, "numpy", *inputs), expected, 1e-4, 1e-5)


def test_the_readme_shows_what_is_written(tmp_path):
    (lines,) = blocks(README, "py")
    assert lines in text_of(written(DIGITS, tmp_path))


def test_only_the_operators_that_are_needed_are_copied(tmp_path):
    package = written(parse("g (float[N] x) => (y) { y = Softmax(x) }"), tmp_path)
    assert package.ops.softmax.__doc__ == aa.kernels.nn.softmax.softmax.__doc__
    assert sorted(package.ops.PRIMITIVES) == ["softmax"]


@pytest.mark.libraries
def test_every_definition_can_be_copied(tmp_path):
    copier = Copier({})
    for (domain, _), versions in KERNELS.items():
        for kernel in versions.values():
            has_own_bodies = domain and "Body" in kernel.function.__annotations__.values()
            is_replaced = kernel.op_type in (fused.FORMS if domain == FUSED else NEVER_COPIED)
            if not (kernel.host_only or has_own_bodies or is_replaced):
                copier.name(kernel.function, options=[])
    (tmp_path / "all_ops.py").write_text(text := copier.text(), encoding="utf-8")
    assert not complaints_of_ruff(tmp_path, "--isolated", "--select=F")
    assert not re.search(r"(?m)^\s*(from|import) (onnx|ml_dtypes)", text)
    asked = set(re.findall(r"\bctx\.(\w+)", text))
    context = standalone.Context(np.ones(1))
    assert not {name for name in asked if not hasattr(context, name)}
    assert run_alone(tmp_path, "numpy", [], "all_ops") == []


def test_a_folder_with_files_is_refused_and_an_empty_one_is_not(tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "ops.py").write_text("mine")
    for name in ("full", "full/ops.py"):
        with pytest.raises(aa.InvalidArgumentError, match="no empty folder"):
            aa.to_source(DIGITS, tmp_path / name)
    assert [file.read_text() for file in (tmp_path / "full").iterdir()] == ["mine"]
    (tmp_path / "empty").mkdir()
    assert main(["source", str(DIGITS), "-o", str(tmp_path / "empty")]) == 0
    assert (tmp_path / "empty" / "weights.safetensors").exists()


@pytest.mark.parametrize(
    ("node", "problem"),
    [
        ("y = Cast<to = 8>(x)", 'Cast .* node "y": it cannot be written .* string'),
        ("y = Cast<to = 17>(x)", "Cast .* float8e4m3fn"),
        ("y = ai.onnx.ml.ZipMap<classlabels_int64s = [1, 2]>(x)", "ZipMap .* cannot be written"),
    ],
)
def test_what_cannot_be_written_is_refused_by_name_first(tmp_path, node, problem):
    with pytest.raises(aa.InvalidArgumentError, match=problem):
        aa.to_source(parse(f"g (float[1, 2] x) => (y) {{ {node} }}"), tmp_path / "model")
    with pytest.raises(aa.InvalidArgumentError, match='Choose None, "torch" or "jax"'):
        aa.to_source(DIGITS, tmp_path / "model", "numpy")
    assert not any(tmp_path.iterdir())


@pytest.mark.libraries
@pytest.mark.only("numpy", "torch", "jax")
@pytest.mark.full_on_jax
def test_packages_pass_ruff(library, form, tmp_path):
    for model in (DIGITS, stacked_layers(2), stacked_layers(2, True), parse(BRANCHING)):
        written(model, tmp_path, form)
    assert not complaints_of_ruff(tmp_path)
    assert not complaints_of_ruff(tmp_path, *RULES)


def check_node_case(name, library, form, folder):
    """Return whether it could be written."""
    case = node_cases()[name]
    try:
        package = written(case.model, folder, form)
    except aa.InvalidArgumentError as error:
        reasons = ("it works on", "image file", "subgraphs in a way of its own", "class SequenceOf")
        assert any(reason in str(error) for reason in reasons), name
        return False
    for feeds, expected in data_sets(case):
        dtypes = {getattr(x, "dtype", None) for x in [*feeds.values(), *expected]}
        if library.name != "torch" or not dtypes & WIDE_UNSIGNED:  # It has no arithmetic on those.
            assert_case_matches(case, run(package, library.name, *feeds.values()), expected)
    return True


@pytest.mark.only("numpy")
def test_a_node_case_of_each_operator(library, tmp_path):
    """Every definition is copied with all that it needs."""
    plain = sorted((name for name in sampled_cases() if "_expanded" not in name), key=len)
    names = {operator_of(name): name for name in reversed(plain)}.values()
    assert sum(check_node_case(name, library, None, tmp_path) for name in names) > 190


@pytest.mark.full
@pytest.mark.only("numpy", "torch", "jax")
def test_node_cases(library, form, tmp_path):
    names = [name for name in sorted(sampled_cases()) if not why_unmatchable(name, library.name)]
    assert sum(check_node_case(name, library, form, tmp_path) for name in names) > 700


@pytest.mark.only("numpy", "torch", "jax")
@pytest.mark.full_on_jax
@pytest.mark.parametrize("count", [3, pytest.param(150, marks=pytest.mark.full)])
def test_generated_graphs(library, form, tmp_path, count):
    cases = list(aa.testing.graphs(seed=count, count=count))
    for case in cases:
        results = run(written(case.model, tmp_path, form), library.name, *case.feeds.values())
        assert_matches(results, list(case.outputs), case.rtol, case.atol)
