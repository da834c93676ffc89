"""`aa.ReferenceEvaluator`, beside the evaluator whose place it takes."""

import numpy as np
import onnx
import onnx.reference
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.model_container import make_large_model, make_large_tensor_proto
from onnx.parser import parse_function, parse_graph, parse_node
from onnx.reference.op_run import OpRun, OpRunExpand

import onnx_aa as aa
from benchmarks import reference as benchmark
from tests.backends.transforms.libraries import grad
from tests.support import assert_matches, parse

X = np.float32([[1, -2], [3, 4]])
NEWEST = onnx.defs.onnx_opset_version()
MODEL = parse("""g (float[N,2] x) => (float[N,2] y) <float[2] w = {2, 3}> {
  p = Mul(x, w)
  y = Relu(p)
}""")
Y = np.float32([[2, 0], [6, 12]])
LEAKY = parse_function("""<domain: "my", opset_import: ["" : 21]>
Leaky <slope, gain: float = 2.0> (x) => (y) {
  t = LeakyRelu <alpha: float = @slope> (x)
  g = Constant <value_float: float = @gain> ()
  y = Mul(t, g)
}""")


def both(*arguments, **options):
    return [
        new(*arguments, **options)
        for new in (aa.ReferenceEvaluator, onnx.reference.ReferenceEvaluator)
    ]


def test_each_form_of_a_model(library, tmp_path):
    onnx.save(MODEL, path := tmp_path / "m.onnx")
    raw, outside = onnx.load(path), tmp_path / "outside.onnx"
    raw.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.float32([2, 3]), "w"))
    onnx.save(raw, outside, save_as_external_data=True, size_threshold=0)
    model = ir.from_proto(MODEL)
    sources = [MODEL, str(path), path, MODEL.SerializeToString(), model, model.graph]
    for source in (*sources, str(outside), ir.load(outside)):
        (y,) = aa.ReferenceEvaluator(source).run(None, {"x": library.array(X)})
        assert type(y) is type(library.array(X))
        assert_matches(y, Y)


def test_a_container_of_large_weights():
    graph = onnx.GraphProto.FromString(MODEL.graph.SerializeToString())
    graph.initializer[0].CopyFrom(make_large_tensor_proto("#w", "w", TensorProto.FLOAT, (2,)))
    container = make_large_model(
        graph, {"#w": np.float32([2, 3])}, opset_imports=MODEL.opset_import
    )
    assert_matches(aa.ReferenceEvaluator(container).run(None, {"x": X}), [Y])


@pytest.mark.parametrize(
    "arguments", [(MODEL,), (MODEL.graph, {"": 21}), (LEAKY,), (parse_node("y = Abs(x)"),)]
)
def test_properties(arguments):
    names = "input_names output_names input_types output_types has_linked_attribute"
    ours, theirs = both(*arguments)
    # Once a test has registered a draft, onnx's newest opset is the draft's for good.
    assert ours.opsets == {d: min(v, NEWEST) for d, v in theirs.opsets.items()}
    for name in names.split():
        assert getattr(ours, name) == getattr(theirs, name)
    assert str(ours) == str(theirs)


def test_intermediate_values_and_what_is_printed(capsys):
    found = []
    for evaluator in both(MODEL, verbose=4):
        found.append((evaluator.run(None, {"x": X}, intermediate=True), capsys.readouterr().out))
        assert_matches(evaluator.run(["p", "x", "w"], {"x": X})[0], X * np.float32([2, 3]))
        assert evaluator.get_result_types("y") == MODEL.graph.output[0].type
        capsys.readouterr()
    (ours, printed), (theirs, expected) = found
    assert printed == expected
    assert ours.keys() == theirs.keys()
    assert_matches([ours[name] for name in theirs], list(theirs.values()))


def test_feeds_may_differ_from_their_declarations_replace_weights_or_be_unused():
    feeds = {"x": np.float64([1, -1, 2]), "w": np.float64([5]), "unused": X}
    evaluator = aa.ReferenceEvaluator(MODEL)
    assert_matches(evaluator.run(None, feeds), [np.float64([5, 0, 10])])
    assert_matches(evaluator.run(None, {"x": X}), [Y])


def test_a_subgraph_reads_the_values_around_it_from_its_feeds():
    graph = parse_graph("g () => (float[2] y, float[2] outer) { t = Neg(outer) y = Abs(t) }")
    assert_matches(aa.ReferenceEvaluator(graph, {"": 21}).run(None, {"outer": X}), [abs(X), X])


def test_a_function_takes_new_attributes_at_each_run():
    for source in (LEAKY, ir.from_proto(LEAKY)):
        evaluator = aa.ReferenceEvaluator(source)
        for attributes, low in [({"slope": 0.5}, -2), ({"slope": 2.0}, -8), ({}, -0.04)]:
            (y,) = evaluator.run(None, {"x": X}, attributes=attributes)
            assert_matches(y, np.float32([[2, low], [6, 8]]))


@pytest.mark.parametrize("function", [LEAKY, aa.ReferenceEvaluator(LEAKY)])
def test_a_graph_calls_the_given_functions(function):
    graph = parse_graph("g (x) => (y) { y = my.Leaky <slope = 1.0, gain = 3.0> (x) }")
    evaluator = aa.ReferenceEvaluator(graph, opsets={"": 21, "my": 1}, functions=[function])
    assert_matches(evaluator.run(None, {"x": X}), [3 * X])


@pytest.mark.parametrize(
    ("node", "feeds"),
    [
        ('y = Clip(x, "", high)', {"x": X, "high": np.array(2, "f")}),
        ("y = Clip(x, low, high)", {"x": X, "low": None, "high": np.array(2, "f")}),
        ("a, b = Split <num_outputs = 2> (x)", {"x": X}),
        ('y, "", spread = LayerNormalization(x, x)', {"x": X}),
        ("y = SplitToSequence(x)", {"x": X}),
        ("y = ConcatFromSequence <axis = 0> (xs)", {"xs": [X, X]}),
        ("y = Constant <value = float[2] {1, 2}> ()", {}),
        ("y = Cast <to = 16> (x)", {"x": X}),
        (
            "y = ai.onnx.ml.LabelEncoder <keys_int64s = [1], values_int64s = [5]> (x)",
            {"x": np.int64([1, 2])},
        ),
        ("y = StringConcat(x, x)", {"x": np.array(["a", "bc"], dtype=object)}),
    ],
)
def test_a_single_node(node, feeds):
    node = parse_node(node)
    ours, theirs = (x.run(list(filter(None, node.output)), feeds) for x in both(node))
    assert_matches(ours, theirs)


@pytest.mark.parametrize(("imported", "used"), [("ai.onnx", ""), ("", "ai.onnx"), ("ai.onnx",) * 2])
def test_either_name_of_the_default_domain_has_its_opset(imported, used):
    graph = parse_graph("g (x) => (y) { y = Softmax <axis = 0> (x) }")
    graph.node[0].domain = used
    (y,) = aa.ReferenceEvaluator(graph, {imported: 13}).run(None, {"x": 0 * X})
    assert_matches(y, np.full_like(X, 0.5))


def test_equal_nodes_share_nothing_that_a_caller_can_change():
    node = parse_node("y = Constant <value = float[2] {1, 2}> ()")
    aa.ReferenceEvaluator(node).run(None, {})[0][:] = 7
    assert_matches(aa.ReferenceEvaluator(node).run(None, {}), [np.float32([1, 2])])
    for x in (X, X[0], np.float64(X), np.int8(X)):
        assert_matches(aa.ReferenceEvaluator(parse_node("y = Neg(x)")).run(None, {"x": x}), [-x])


@pytest.mark.parametrize(
    "name", ["Add", "Reshape", "Add, in a model", "Add, a new shape each time"]
)
def test_a_small_node_takes_no_more_calls_than_in_onnx_reference(name):
    ours, theirs = (
        benchmark.count_calls(benchmark.evaluating(evaluator, iter(benchmark.jobs(2)[name])))
        for evaluator in (aa.ReferenceEvaluator, onnx.reference.ReferenceEvaluator)
    )
    assert ours <= theirs


@pytest.mark.only("torch", "jax")
def test_gradients_pass(library):
    evaluator = aa.ReferenceEvaluator(MODEL)
    slope = grad(library, lambda x: evaluator.run(None, {"x": x})[0].sum())(library.array(X))
    assert_matches(slope, np.float32([[2, 0], [2, 3]]))


class LeakyRelu(OpRun):
    def _run(self, x, alpha=None):
        return (x + x.dtype.type(alpha),)


class Twice(OpRun):
    op_domain = "my"

    def need_context(self):
        return True

    def _run(self, x, body=None, context=None, attributes=None):
        for _ in range(2):
            (x,) = self._run_body({**context, "z": x})
        return (x,)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_new_op_gets_its_attributes_and_its_inputs_own_types(dtype):
    model = parse("g (x) => (y) { t = my.Plain <slope = 0.5> (x) y = Neg(t) }")
    model.opset_import.add(domain="my", version=1)
    model.functions.append(
        parse_function("""<domain: "my", opset_import: ["" : 21]>
        Plain <slope> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }""")
    )
    x = X.astype(dtype)
    assert_matches(
        aa.ReferenceEvaluator(model, new_ops=[LeakyRelu]).run(None, {"x": x}), [-x - 0.5]
    )


def test_a_new_op_runs_its_subgraph():
    model = parse(
        "g (x) => (y) { k = Abs(x) y = my.Twice <body = b (z) => (r) { r = Add(z, k) }> (x) }"
    )
    model.opset_import.add(domain="my", version=1)
    for evaluator in both(model, new_ops=[Twice]):
        assert_matches(evaluator.run(None, {"x": X}), [X + 2 * abs(X)])


@pytest.mark.only("torch", "jax")
def test_a_new_op_falls_back_to_numpy_aloud(library):
    evaluator = aa.ReferenceEvaluator(
        parse_node("y = LeakyRelu <alpha = 1.0> (x)"), new_ops=[LeakyRelu]
    )
    with pytest.warns(aa.FallbackWarning, match="LeakyRelu of `new_ops`"):
        (y,) = evaluator.run(None, {"x": library.array(X)})
    assert type(y) is type(library.array(X))
    assert_matches(y, X + 1)


def test_an_expanded_operator_runs_its_function_body():
    class Relu(OpRunExpand):
        pass

    class Max(OpRun):
        def _run(self, *inputs):
            return (np.minimum(*inputs),)

    for evaluator in both(MODEL, new_ops=[Relu, Max]):
        assert_matches(evaluator.run(None, {"x": X}), [np.float32([[0, -6], [0, 0]])])


def test_annotations_are_checked_on_request(library):
    checker = pytest.importorskip("onnx.reference.shape_annotation_checker")
    model = parse("g (float[N,2] x) => (float[N,2] y) { y = Concat <axis = 0> (x, x) }")
    evaluator, feeds = (
        aa.ReferenceEvaluator(model, check_shape_annotations=True),
        {"x": library.array(X)},
    )
    with pytest.raises(checker.ShapeAnnotationError):
        evaluator.run(None, feeds)
    assert evaluator.run(None, feeds, check_shape_annotations=False)[0].shape == (4, 2)
    assert_matches(aa.ReferenceEvaluator(MODEL).run(None, feeds, check_shape_annotations=True), [Y])


def test_errors_are_ours_and_of_the_types_that_callers_catch():
    with pytest.raises(NotImplementedError, match='Did you mean "Relu"') as raised:
        aa.ReferenceEvaluator(parse_node("y = Rellu(x)"))
    assert isinstance(raised.value, aa.NoKernelError)
    with pytest.raises(ValueError, match="axis 2 is out of range"):
        aa.ReferenceEvaluator(parse_node("y = Concat <axis = 2> (x)")).run(None, {"x": X})
    with pytest.raises(ValueError, match='no attribute "axes"'):
        aa.ReferenceEvaluator(helper.make_node("Squeeze", "x", "y", axes=[0])).run(None, {"x": X})
    with pytest.raises(aa.InvalidModelError, match='"x", which is undefined'):
        aa.ReferenceEvaluator(MODEL).run(None, {})
    with pytest.raises(TypeError, match="a graph has no opsets"):
        aa.ReferenceEvaluator(MODEL.graph)
