"""Calls, with results worked out from the specification, for versions that no node case fits."""

import numpy as np

f, i = np.float32, np.int64
ROW = f([[1, 2, 3, 4]])
SQUARE = ROW.reshape(1, 1, 2, 2)
BLOCK = np.zeros((1, 2, 2), dtype=f)
PAIR = [f([1]), f([2])]
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.5, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}
EXAMPLES = {}


def example(op_type, versions, expected, /, *inputs, **keywords):
    EXAMPLES.update({(op_type, version): (inputs, keywords, expected) for version in versions})


def leaves(prefix, ids):
    fields = {"treeids": [0, 0], "nodeids": [1, 2], "ids": ids, "weights": [3.0, 4.0]}
    return {f"{prefix}_{name}": value for name, value in fields.items()}


statistics = (f([2]), f([1]), f([1]), f([4]))
for version, more in ((1, {"consumed_inputs": [0]}), (6, {})):
    options = {"is_test": 1, "epsilon": 0.0, **more}
    example("BatchNormalization", [version], SQUARE, SQUARE, *statistics, **options)
example("Cast", [1], np.int32([[1, 2, 3, 4]]), ROW, to="INT32")
example("DepthToSpace", [1], SQUARE, ROW.reshape(1, 4, 1, 1), blocksize=2)
example("Dropout", [1, 6], ROW, ROW, is_test=1)
example("Gemm", [1, 6], f([[31]]), ROW, ROW, f([1]), transB=1, broadcast=1)
example("GlobalLpPool", [1], f([[[[10]]]]), SQUARE, p=1.0)
example("GridSample", [16], f([[[[2.5]]]]), SQUARE, f([[[[0, 0]]]]), mode="bilinear")
example(
    "GroupNormalization",
    [18],
    f([[[-1], [3], [-3], [3]]]),
    ROW[..., None],
    f([2, 3]),
    f([1, 0]),
    num_groups=2,
    epsilon=0.0,
)
example("HammingWindow", [17], f([4 / 46, 1]), 2)
example("Hardmax", [1, 11], f([[[1, 0], [0, 0]]]), BLOCK)
example("LogSoftmax", [1, 11], BLOCK + np.log(f(0.25)), BLOCK)
example("Softmax", [1, 11], BLOCK + 0.25, BLOCK)
example("Loop", [1], ROW * 4, 2, True, ROW, body=lambda trip, going, x: (going, x + x))
example("LpPool", [1], f([[[[10]]]]), SQUARE, kernel_shape=[2, 2], p=1.0)
example("MaxRoiPool", [1, 22], f([[[[4]]]]), SQUARE, f([[0, 0, 0, 1, 1]]), pooled_shape=[1, 1])
example("OneHot", [9], f([[0, 5], [5, 0]]), i([1, 0]), i([2]), f([0, 5]))
example("Optional", [15, 28], ROW, ROW)
example("Pad", [1], f([[9, 1, 2, 3, 4]]), ROW, paddings=[0, 1, 0, 0], value=9.0)
example("Resize", [10], f([[1, 1.5, 2, 2]]), ROW[:, :2], f([1, 2]), mode="linear")
example("Resize", [11], f([[1, 1.25, 1.75, 2]]), ROW[:, :2], f([]), f([1, 2]), mode="linear")
example("RoiAlign", [10], f([[[[2.5]]]]), SQUARE, f([[0, 0, 1, 1]]), i([0]), sampling_ratio=1)
example("Tile", [1], np.tile(ROW, (2, 1)), ROW, f([2]), f([0]))
example("TopK", [1], (f([[4, 3]]), i([[3, 2]])), ROW, k=2)
example("Upsample", [1], SQUARE.repeat(2, 3), SQUARE, height_scale=1.0, width_scale=2.0)

# Distributions with a single outcome.
example("Bernoulli", [15, 22], f([0, 1]), f([0, 1]))
example("Multinomial", [7, 22], np.int32([[1, 1]]), f([[-np.inf, 0]]), sample_size=2)
example("RandomNormal", [1, 22], f([3, 3]), shape=[2], mean=3.0, scale=0.0)
example("RandomNormalLike", [1, 22], BLOCK + 3, BLOCK, mean=3.0, scale=0.0)
example("RandomUniform", [1, 22], f([3, 3]), shape=[2], low=3.0, high=3.0)
example("RandomUniformLike", [1, 22], BLOCK + 3, BLOCK, low=3.0, high=3.0)

example("ConcatFromSequence", [11], f([1, 2]), PAIR, axis=0)
example("SequenceAt", [11], PAIR[1], PAIR, -1)
example("SequenceConstruct", [11], PAIR, *PAIR)
example("SequenceEmpty", [11], [])
example("SequenceErase", [11], PAIR[1:], PAIR, 0)
example("SequenceLength", [11], i(2), PAIR)

example("CastMap", [1], f([[5, 7]]), {2: 7.0, 1: 5.0})
example(
    "CategoryMapper", [1], i([4, -1]), np.array(["a", "b"]), cats_strings=["a"], cats_int64s=[4]
)
example("DictVectorizer", [1], f([[0, 7]]), {"b": 7.0}, string_vocabulary=["a", "b"])
example("FeatureVectorizer", [1], np.hstack([ROW, ROW]), ROW, ROW, inputdimensions=[4, 4])
example("Imputer", [1], f([[1, 9, 3, 4]]), ROW, imputed_value_floats=[9], replaced_value_float=2)
example("LabelEncoder", [1], i([1, -1]), np.array(["b", "c"]), classes_strings=["a", "b"])
example(
    "LinearClassifier",
    [1],
    (i([8]), f([[1, 2]])),
    ROW[:, :2],
    coefficients=[1, 0, 0, 1],
    intercepts=[0, 0],
    classlabels_ints=[7, 8],
)
example("LinearRegressor", [1], f([[11]]), ROW, coefficients=[1] * 4, intercepts=[1])
example("Normalizer", [1], ROW / 10, ROW, norm="L1")
example("OneHotEncoder", [1], f([[0, 1]]), i([8]), cats_int64s=[7, 8])
example(
    "SVMClassifier",
    [1],
    (i([9]), f([[1, 2, 3]])),
    ROW[:, :2],
    coefficients=[1, 0, 0, 1, 1, 1],
    rho=[0],
    classlabels_ints=[7, 8, 9],
)
example("SVMRegressor", [1], f([[11]]), ROW, coefficients=[1] * 4, rho=[1])
example("Scaler", [1], (ROW - 1) * 2, ROW, offset=[1], scale=[2])
example(
    "TreeEnsembleClassifier",
    [1, 3, 5],
    (i([7, 9]), f([[3, 0, 0], [0, 0, 4]])),
    f([[0], [1]]),
    classlabels_int64s=[7, 8, 9],
    **STUMP,
    **leaves("class", [0, 2]),
)
example(
    "TreeEnsembleRegressor",
    [1, 3, 5],
    f([[3], [4]]),
    f([[0], [1]]),
    n_targets=1,
    **STUMP,
    **leaves("target", [0, 0]),
)
example("ZipMap", [1], [{7: 1.0, 8: 2.0}], ROW[:, :2], classlabels_int64s=[7, 8])
