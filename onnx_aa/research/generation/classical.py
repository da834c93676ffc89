"""Recipes for text, ai.onnx.ml, sequences, optionals and control flow."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_ir import DataType

from onnx_aa.core.value_types import FLOATS, NUMPY_DTYPES
from onnx_aa.kernels._kernel import MICROSOFT, ML
from onnx_aa.research.generation.draw import Draw, has_nan, recipe, sequence

_STRING, _INT64, _FLOAT = DataType.STRING, DataType.INT64, DataType.FLOAT
_SUFFIXES = {_STRING: "strings", _INT64: "int64s", _FLOAT: "floats"}
_BRANCHES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")


def _vocabulary(type_: DataType) -> list[Any]:
    return ["cat", "a", "é"] if type_ == _STRING else [4, 0, -2]


@recipe("RegexFullMatch StringNormalizer StringSplit", exact=True)
def text(d: Draw) -> None:
    words = ["a b", "Cat", "cat", "a,b,,c", " two  words ", "a1"]
    shape = [d.integer(1, 4)] if d.has("stopwords") else d.shape(0, 2)
    d.set(X=d.rng.choice(words, shape), pattern=d.pick(r"[a-z]+", r"(?i)cat|a\d", r".*\s.*"))
    d.maybe(delimiter=d.pick(",", " "), maxsplit=d.integer(1, 2), stopwords=["cat"])
    d.maybe(case_change_action=d.pick("LOWER", "UPPER", "NONE"), is_case_sensitive=d.integer(0, 1))
    d.set(locale="C")


@recipe("TfIdfVectorizer")
def tf_idf(d: Draw) -> None:
    tokens = d.rng.randint(0, 3, [*d.shape(0, 1, empty=False), d.integer(1, 7)])
    pool = [0, 2, 0, 1, 2, 2]
    if d.type(0) == _STRING:
        d.set(X=tokens.astype(str), pool_strings=list(map(str, pool)))
    else:
        d.set(X=tokens, pool_int64s=pool)
    shortest, longest = sorted(d.integers(2, 1, 2))
    d.set(min_gram_length=shortest, max_gram_length=longest, max_skip_count=d.integer(0, 2))
    d.set(ngram_counts=[0, 2], ngram_indexes=[0, 1, 2, 3], mode=d.pick("TF", "IDF", "TFIDF"))
    d.maybe(weights=d.floats(4))


@recipe("Binarizer Normalizer Scaler Imputer", domain=ML)
def features(d: Draw) -> None:
    x = d.tensor(0, d.shape(2, 2, empty=False), 0 if d.has("norm") else -2, 2)
    count = d.pick(1, x.shape[1])
    d.maybe(threshold=d.pick(0.5, 1.0), norm=d.pick("MAX", "L1", "L2"))
    d.set(offset=d.floats(count), scale=d.floats(count))
    if d.type(0).is_integer():
        d.set(imputed_value_int64s=d.integers(count, 5, 9), replaced_value_int64=1)
    else:
        d.set(imputed_value_floats=d.floats(count), replaced_value_float=0.5)
        x[0, 0] = 0.5


@recipe("ArrayFeatureExtractor", domain=ML, exact=True)
def array_feature_extractor(d: Draw) -> None:
    x = d.tensor(0, d.shape(2, 3, empty=False))
    d.tensor(1, [d.integer(1, 3)], 0, x.shape[-1] - 1)


@recipe("FeatureVectorizer", domain=ML)
def feature_vectorizer(d: Draw) -> None:
    rows, widths = d.integer(1, 3), d.shape(1, 3, empty=False)
    for index, width in enumerate(widths):
        d.tensor(index, [rows, width])
    d.set(inputdimensions=widths)


@recipe("CategoryMapper LabelEncoder", domain=ML, exact=True)
def label_encoder(d: Draw) -> None:
    is_general = d.has("keys_strings")
    source = d.type(0, _SUFFIXES)
    target = d.output_type(_SUFFIXES if is_general else {_STRING, _INT64} - {source})
    d.tensor(0, d.shape(1, 2))
    d.set(cats_strings=_vocabulary(_STRING), cats_int64s=_vocabulary(_INT64))
    d.set(classes_strings=_vocabulary(_STRING))
    d.set(**{f"keys_{_SUFFIXES[source]}": _vocabulary(source)})
    d.set(**{f"values_{_SUFFIXES[target]}": _vocabulary(target)[::-1]})
    default = {f"default_{_SUFFIXES[target][:-1]}": "other" if target == _STRING else 7}
    d.set(**default)
    x = d.inputs[0]
    d.mark("whether -0 matches 0", source == _FLOAT and np.any(np.signbit(x) & (x == 0)))


@recipe("OneHotEncoder", domain=ML, exact=True)
def one_hot_encoder(d: Draw) -> None:
    kind = _STRING if d.type(0) == _STRING else _INT64
    d.set(X=d.values(kind, d.shape(1, 2)), **{f"cats_{_SUFFIXES[kind]}": _vocabulary(kind)})


def _map(d: Draw, key: DataType, value: DataType, items: dict[Any, Any]) -> None:
    d.inputs[0] = items
    d.declared[0] = helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))


@recipe("DictVectorizer", domain=ML, exact=True)
def dict_vectorizer(d: Draw) -> None:
    key = d.pick(_STRING, _INT64)
    keys = d.sample(_vocabulary(key), d.integer(1, 3))
    value = d.type(0, [_FLOAT, DataType.DOUBLE])
    _map(d, key, value, dict(zip(keys, d.floats(len(keys)), strict=True)))
    d.set(**{f"{key.name.lower()}_vocabulary": _vocabulary(key)})


@recipe("CastMap", domain=ML, exact=True)
def cast_map(d: Draw) -> None:
    keys = d.sample(range(5), d.integer(1, 4))
    _map(d, _INT64, _FLOAT, {key: float(d.integer(-5, 5)) for key in keys})
    d.maybe(cast_to=d.pick("TO_FLOAT", "TO_INT64", "TO_STRING"))
    d.maybe(map_form=d.pick("DENSE", "SPARSE"))
    d.set(max_map=5)
    d.mark("how a number is written", d.get("cast_to") == "TO_STRING")


def _labels(d: Draw) -> None:
    """Three classes, since the text does not say how two share one score."""
    if d.chance():
        d.set(classlabels_strings=_vocabulary(_STRING))
    else:
        d.set(classlabels_ints=_vocabulary(_INT64), classlabels_int64s=_vocabulary(_INT64))


@recipe("ZipMap", domain=ML, exact=True)
def zip_map(d: Draw) -> None:
    d.tensor(0, [d.integer(1, 3), 3])
    _labels(d)


def _samples(d: Draw) -> int:
    d.precision = _FLOAT
    x = d.tensor(0, [d.size(1), min(d.size(1), 19)], -2, 2)
    d.plant(x, [0, 1], 0.3)  # Trees split at these.
    return int(x.shape[1])


@recipe("LinearClassifier LinearRegressor", domain=ML)
def linear(d: Draw) -> None:
    d.set(coefficients=d.floats(3 * _samples(d)), intercepts=d.floats(3), targets=3)
    d.maybe(post_transform=d.pick(*_TRANSFORMS, "PROBIT"))
    if d.get("post_transform") == "PROBIT":  # It takes probabilities.
        small = np.divide(d.get("coefficients"), 200).tolist()
        d.set(coefficients=small, intercepts=d.floats(3, 0.25, 0.75))
        d.precision = DataType.FLOAT16  # Runtimes approximate its inverse of erf.
    _labels(d)


@recipe("SVMClassifier SVMRegressor", domain=ML)
def svm(d: Draw) -> None:
    is_classifier = d.op_type == "SVMClassifier"
    d.set(support_vectors=d.floats(4 * _samples(d)), n_supports=4, vectors_per_class=[1, 2, 1])
    d.set(coefficients=d.floats(8 if is_classifier else 4), rho=d.floats(3 if is_classifier else 1))
    d.set(kernel_type=d.pick("LINEAR", "POLY", "RBF", "SIGMOID"), kernel_params=[0.5, 0.25, 2.0])
    _labels(d)


@recipe("TreeEnsembleClassifier TreeEnsembleRegressor", domain=ML)
def stumps(d: Draw) -> None:
    features, count = _samples(d), d.size(1, 6) % 32 + 1
    if d.type(0) in FLOATS and d.chance():
        d.set(nodes_missing_value_tracks_true=d.integers(3 * count, 0, 1))
        d.plant(d.inputs[0], [np.nan], 0.1)
    trees = np.arange(count)
    modes = [[f"BRANCH_{d.pick(*_BRANCHES)}", "LEAF", "LEAF"] for _ in trees]
    d.set(nodes_treeids=trees.repeat(3).tolist(), nodes_nodeids=[0, 1, 2] * count)
    d.set(nodes_modes=np.ravel(modes).tolist(), nodes_values=d.integers(3 * count, -1, 1))
    d.set(nodes_featureids=d.integers(3 * count, 0, features - 1))
    d.set(nodes_truenodeids=[1, 0, 0] * count, nodes_falsenodeids=[2, 0, 0] * count)
    votes = {
        "treeids": trees.repeat(6).tolist(),
        "nodeids": [1, 1, 1, 2, 2, 2] * count,
        "ids": [0, 1, 2] * 2 * count,
        "weights": d.floats(6 * count, 0, 1),
    }
    d.set(**{f"{kind}_{name}": v for kind in ("class", "target") for name, v in votes.items()})
    d.maybe(base_values=d.floats(3), post_transform=d.pick(*_TRANSFORMS))
    d.maybe(aggregate_function=d.pick("SUM", "AVERAGE", "MIN", "MAX"))
    d.set(n_targets=3)
    is_unequal = "BRANCH_NEQ" in np.ravel(modes)
    d.mark("NaN at a test for inequality", is_unequal and has_nan(d.inputs[0]))
    _labels(d)


@recipe("TreeEnsemble", domain=ML)
def tree_ensemble(d: Draw) -> None:
    features, count = _samples(d), d.integer(1, 6)
    dtype, leaves = NUMPY_DTYPES[d.type(0)], list(range(2 * count))
    d.set(tree_roots=leaves[:count], nodes_featureids=d.integers(count, 0, features - 1))
    modes = d.sample(range(7), count)
    d.set(nodes_modes=numpy_helper.from_array(np.array(modes, np.uint8)))
    if 6 in modes:  # A test for membership of a set, which NaN ends.
        d.set(membership_values=numpy_helper.from_array(np.array([1, -1, np.nan], dtype)))
    d.set(nodes_splits=numpy_helper.from_array(np.array(d.integers(count, -1, 1), dtype)))
    d.set(nodes_trueleafs=[1] * count, nodes_truenodeids=leaves[::2])
    d.set(nodes_falseleafs=[1] * count, nodes_falsenodeids=leaves[1::2])
    d.set(leaf_weights=numpy_helper.from_array(d.values(d.type(0), [2 * count])))
    d.maybe(aggregate_function=d.integer(0, 3), post_transform=d.pick(0, 0, 1, 2, 3))
    targets = min(2, count) if d.get("post_transform") else 1
    d.set(leaf_targetids=np.repeat(np.arange(count) % targets, 2).tolist(), n_targets=targets)


@recipe("Tokenizer", domain=MICROSOFT, exact=True)
def tokenizer(d: Draw) -> None:
    shape = d.shape(1, 2)
    first, second = d.values(_STRING, shape), d.values(_STRING, shape)
    d.set(X=first + d.pick(" ", ", ", "") + second, mark=d.integer(0, 1), pad_value="#")
    if d.chance():
        d.set(separators=d.pick([""], [" "], [", ", "o"], [",|, ", "本"], [" +"]))
    else:
        d.set(tokenexp=d.pick(".", "[a-zA-Z0-9_]+", r"\b\w\w+\b", "c|cat|[^ ]", r"\pL+"))
    is_by_letter = d.get("tokenexp") == "." or d.get("separators") == [""]
    d.set(mincharnum=1 if is_by_letter else d.integer(1, 3))


@recipe("MurmurHash3", domain=MICROSOFT, exact=True)
def murmur_hash(d: Draw) -> None:
    d.tensor(0, d.shape(), special=True)
    d.maybe(seed=d.pick(7, -1, 2**31 + 5), positive=d.integer(0, 1))


@recipe("SequenceAt SequenceErase SequenceInsert SequenceLength", exact=True)
def at_a_position(d: Draw) -> None:
    inserts = d.op_type == "SequenceInsert"
    count = d.integer(0 if inserts or not d.has("position") else 1, 3)
    sequence(d, 0, [d.shape(0, 2) for _ in range(count)])
    d.maybe(position=d.integer(-count, count - 1 + inserts) if d.has("position") else None)
    if inserts:
        d.inputs[1] = d.values(d.type(0), d.shape(0, 2))


@recipe("SequenceConstruct SequenceEmpty", exact=True)
def construct(d: Draw) -> None:
    d.maybe(dtype=d.output_type())
    for index in range(d.integer(1, 3) if d.signature.inputs else 0):
        d.tensor(index, d.shape(0, 2))


@recipe("ConcatFromSequence", exact=True)
def concat_from_sequence(d: Draw) -> None:
    shape = d.shape(1, 3)
    d.flags("new_axis")
    d.set(axis=d.axis(len(shape) + d.get("new_axis")))
    sequence(d, 0, [shape] * d.integer(1, 3))


@recipe("SplitToSequence", exact=True)
def split_to_sequence(d: Draw) -> None:
    shape, sizes = d.shape(1, 3), d.shape(1, 3, empty=False)
    d.maybe(axis=d.axis(len(shape)), split=d.pick(sizes, sizes[0]), keepdims=d.integer(0, 1))
    shape[d.get("axis")] = sum(sizes)
    d.tensor(0, shape)
    is_one = np.array_equal(d.get("split"), 1)
    d.mark("a split of 1 without keepdims", is_one and not d.get("keepdims"))


@recipe("Identity Optional OptionalGetElement OptionalHasElement", exact=True)
def wrappers(d: Draw) -> None:
    assert d.operator.schema is not None
    type_ = d.type(0)
    tensor = f"tensor({type_.name.lower()})"
    forms = [tensor, f"seq({tensor})", f"optional({tensor})", f"optional(seq({tensor}))"]
    form = d.pick(*(form for form in forms if form in d.operator.schema.inputs[0].types))
    if "seq" in form:
        sequence(d, 0, [d.shape(0, 2) for _ in range(d.integer(1, 3))])
    else:
        d.declared[0] = helper.make_tensor_type_proto(type_, d.tensor(0, d.shape()).shape)
    if "optional" in form:
        d.declared[0] = helper.make_optional_type_proto(d.declared[0])
        if d.op_type != "OptionalGetElement" and d.chance(0.3):
            d.inputs[0] = None


def _step(type_: DataType, first: str, second: str, result: str) -> onnx.NodeProto:
    """A node in which order matters, or one that any type can pass through."""
    if type_ in FLOATS - {DataType.BFLOAT16}:
        return helper.make_node("Sub", [first, second], [result])
    return _copy(second, result)


def _copy(source: str, result: str) -> onnx.NodeProto:
    return helper.make_node("Identity", [source], [result])


def _declare(type_: DataType, shape: list[int] | None, names: str) -> list[onnx.ValueInfoProto]:
    return [helper.make_tensor_value_info(name, type_, shape) for name in names.split()]


@recipe("If")
def if_(d: Draw) -> None:
    type_, shape = d.output_type(), d.shape(0, 2)
    d.tensor("cond", d.pick([], [1]))
    d.captured = {name: d.values(type_, shape) for name in "ab"}
    for branch, first, second in (("then_branch", "a", "b"), ("else_branch", "b", "a")):
        nodes = [_step(type_, first, second, branch)]
        d.set(**{branch: helper.make_graph(nodes, branch, [], _declare(type_, shape, branch))})


@recipe("Loop")
def loop(d: Draw) -> None:
    shape, trips = d.shape(0, 2), d.integer(0, 4)
    type_ = d.type(2)
    d.tensor(2, shape)
    d.captured = {"a": d.values(type_, shape)}
    d.set(M=trips, cond=d.chance(0.9))
    d.outputs = 2
    nodes = [_copy("going", "again"), _step(type_, "a", "state", "next"), _copy("next", "item")]
    inputs = [*_declare(DataType.INT64, [], "trip"), *_declare(DataType.BOOL, [], "going")]
    inputs += _declare(type_, shape, "state")
    outputs = [*_declare(DataType.BOOL, [], "again"), *_declare(type_, shape, "next item")]
    d.set(body=helper.make_graph(nodes, "body", inputs, outputs))
    d.mark("scan outputs after zero trips", not trips or not d.get("cond"))


@recipe("Scan")
def scan(d: Draw) -> None:
    first = int(d.version == 8)
    type_, shape, batch = d.type(first), d.shape(0, 2, empty=False), [2] * first
    axis = 0 if first else d.integer(0, len(shape))
    d.tensor(first, batch + shape)
    d.tensor(first + 1, [*batch, *shape[:axis], d.integer(1, 4), *shape[axis:]])
    nodes = [_step(type_, "state", "item", "next"), _copy("next", "result")]
    inputs, outputs = _declare(type_, shape, "state item"), _declare(type_, shape, "next result")
    d.set(body=helper.make_graph(nodes, "body", inputs, outputs), num_scan_inputs=1)
    d.set(scan_input_axes=[d.either_end(axis, len(shape) + 1)])
    d.maybe(scan_output_axes=[d.axis(len(shape) + 1)], directions=[1])
    d.maybe(scan_input_directions=[1], scan_output_directions=[1])
    d.outputs = 2


@recipe("SequenceMap")
def sequence_map(d: Draw) -> None:
    type_, shape = d.type(0), d.shape(0, 2)
    sequence(d, 0, [shape] * d.integer(1, 3))
    d.inputs[1] = d.values(type_, shape)
    nodes = [_step(type_, "other", "item", "result")]
    inputs, outputs = _declare(type_, shape, "item other"), _declare(type_, shape, "result")
    d.set(body=helper.make_graph(nodes, "body", inputs, outputs))
