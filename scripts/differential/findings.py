"""Disagreements in which the specification's text is on our side.

Each names its operators, the condition that brings it about, and who differs. Our own backends are
never on the list.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import helper

from onnx_aa.research.operator_check import BODY, INFERENCE, inputs_of
from scripts.differential.outside import saturates

RUNTIME, REFERENCE = "onnxruntime", "onnx.reference"
UNANSWERED = {
    # onnxruntime has these for GPUs alone.
    *(f"com.microsoft.{name}" for name in ("BiasAdd", "BiasSplitGelu", "NhwcConv")),
    *(f"com.microsoft.{name}" for name in ("GroupNorm", "SkipGroupNorm")),
    "com.microsoft.SparseAttention",  # It needs the past and the present bound to one buffer.
    # Its recipe has no encoder, which onnxruntime demands. tests/kernels/search/ compares the two.
    "com.microsoft.WhisperBeamSearch",
}
"""Operators of which no outside engine can run a case here."""


class Facts:
    """What a condition may ask about a disagreement."""

    def __init__(self, problem):
        model = problem.case.model
        (node,) = model.graph.node
        self.op_type, self.text = node.op_type, problem.difference
        self.opset = next(i.version for i in model.opset_import if i.domain == node.domain)
        self.feeds = inputs_of(problem.case)
        self.result = problem.case.outputs[0]
        self.x = next(iter(self.feeds.values()), None)
        self.dtype = self.x.dtype.name if isinstance(self.x, np.ndarray) else None
        self.get = {a.name: helper.get_attribute_value(a) for a in node.attribute}.get
        self.is_padded = any(self.get("pads", [])) or self.is_same
        self.is_dilated = max(self.get("dilations", [1])) > 1

    @property
    def passes_2_53(self):
        return self.dtype in ("int64", "uint64") and np.any(abs(self.x.astype(float)) >= 2**53)

    @property
    def is_same(self):
        return self.get("auto_pad", b"").startswith(b"SAME")

    @property
    def is_type_alone(self):
        """The shape is right, and the element type is not."""
        match = re.search(r"is (\w+)(\[.*\]), not (\w+)\2$", self.text)
        return bool(match) and match[1] != match[3]


@dataclass(frozen=True)
class Finding:
    witness: str
    operators: str
    reason: str
    when: Callable[[Facts], object]

    def __str__(self):
        return f"{self.witness}, {self.operators}: {self.reason}"


FINDINGS = []


def finding(witnesses, operators, reason, when):
    for witness in [witnesses] if isinstance(witnesses, str) else witnesses:
        FINDINGS.append(Finding(witness, operators, reason, when))


def explanation(problem):
    facts = Facts(problem)
    for known in FINDINGS:
        is_about = known.witness == problem.witness and facts.op_type in known.operators.split()
        if is_about and known.when(facts):
            return known
    return None


# ONNX's own definitions.
finding(BODY, "AffineGrid", "squeezes a batch of 1 away", lambda f: f.x.shape[:2] == (1, 2))
finding(
    [BODY, RUNTIME], "Bernoulli", "gives 1 with probability 1 - p", lambda f: "differs" in f.text
)
finding(BODY, "Celu", "gives a scalar rank 1", lambda f: f.opset < 28 and not f.x.ndim)
finding(BODY, "CenterCropPad", "takes no int32 shape", lambda f: f.feeds["shape"].dtype == "int32")
finding(
    BODY, "Range", "Sub of its opset lacks int16", lambda f: f.opset < 27 and f.dtype == "int16"
)
finding(
    BODY,
    "Clip SoftmaxCrossEntropyLoss",
    "calls operators whose version lacks bfloat16",
    lambda f: f.dtype == "bfloat16" and "does not take" in f.text,
)
finding(
    BODY,
    "LayerNormalization",
    "its Reshape reads a size of 0 as a copy",
    lambda f: not f.x.size and "Reshape" in f.text,
)
finding(
    [BODY, INFERENCE],
    "MeanVarianceNormalization",
    "its constants are float32 for every type",
    lambda f: f.opset < 29 and f.dtype != "float32" and "raises" in f.text,
)
finding(
    INFERENCE,
    "MeanVarianceNormalization",
    "the default of axes is not filled in",
    lambda f: f.get("axes") is None and "op_type:Constant" in f.text,
)
finding(INFERENCE, "Pad", "takes no int32 axes", lambda f: "axes. Expected:int64" in f.text)
finding(
    INFERENCE,
    "Squeeze",
    "needs sorted axes",
    lambda f: f.opset < 11 and f.get("axes", []) != sorted(f.get("axes", [])),
)

finding(
    BODY,
    "LayerNormalization",
    "flattens Scale, which then no longer broadcasts",
    lambda f: f.feeds["Scale"].shape != f.x.shape[f.get("axis", -1) :],
)

# onnxruntime.
finding(
    RUNTIME,
    "Attention",
    "aligns the causal mask with the last key, and not with the end of the past",
    lambda f: (
        f.get("is_causal") and "past_key" in f.feeds and f.x.shape[-2] != f.feeds["K"].shape[-2]
    ),
)
finding(
    RUNTIME,
    "Cast CastLike",
    "rounds a double to float16 twice, through float",
    lambda f: f.dtype == "float64" and f.result.dtype == np.float16,
)
finding(
    RUNTIME,
    "MaxPool GlobalMaxPool",
    "starts from the lowest finite number",
    lambda f: "not -inf" in f.text,
)
finding(
    RUNTIME,
    "ReduceSum ReduceL1 ReduceProd",
    "takes 64-bit integers through double",
    lambda f: f.passes_2_53,
)
finding(
    RUNTIME,
    "MatMulInteger QLinearMatMul QLinearConv QGemm MatMulIntegerToFloat DynamicQuantizeMatMul",
    "saturates sums of two products at int16, on x86 without VNNI",
    lambda f: saturates(f.feeds),
)
finding(
    RUNTIME,
    "AveragePool LpPool MaxPool NhwcMaxPool",
    "SAME padding ignores dilations",
    lambda f: f.is_same and f.is_dilated,
)
finding(RUNTIME, "Col2Im", "misplaces blocks in 3-D", lambda f: f.feeds["image_shape"].size == 3)
finding(
    RUNTIME,
    "Gather",
    "copies only the first string of each slice",
    lambda f: f.dtype == "object" and f.x.ndim > 1,
)
finding(
    RUNTIME,
    "MatMulInteger QLinearMatMul",
    "leaves an empty sum unwritten",
    lambda f: not f.x.shape[-1],
)
finding(RUNTIME, "MatMulBnb4", "ignores transB on the CPU", lambda f: f.get("transB") == 0)
finding(
    RUNTIME,
    "QMoE",
    "is 1% off without zero points for 4-bit rows, and right when given the default ones",
    lambda f: (
        f.get("expert_weight_bits", 4) == 4
        and not f.get("block_size")
        and not {"fc1_zero_points", "fc2_zero_points"} <= f.feeds.keys()
    ),
)
finding(RUNTIME, "NonZero", "takes a scalar for a vector", lambda f: not f.x.ndim)
finding(
    RUNTIME,
    "SplitToSequence",
    "drops the axis of empty parts for any scalar split",
    lambda f: not f.x.size and f.get("keepdims") == 0,
)

# onnx.reference, where it gives an old version the meaning of a newer one.
finding(
    REFERENCE,
    "Softmax LogSoftmax Hardmax",
    "does not flatten before opset 13",
    lambda f: f.opset < 13 and f.get("axis", 1) % f.x.ndim < f.x.ndim - 1,
)
finding(
    REFERENCE,
    "AveragePool",
    "counts the padding before opset 7",
    lambda f: f.opset < 7 and f.is_padded,
)
finding(
    REFERENCE, "BatchNormalization", "always trains at opsets 7 to 13", lambda f: 7 <= f.opset < 14
)
finding(
    REFERENCE,
    "BatchNormalization",
    "the running statistics take the type of X",
    lambda f: f.get("training_mode") and f.is_type_alone,
)
finding(REFERENCE, "RoiAlign", "shifts by half a pixel before opset 16", lambda f: f.opset < 16)
finding(REFERENCE, "Scan", "has no batch axis at opset 8", lambda f: f.opset == 8)

# onnx.reference, elsewhere.
finding(REFERENCE, "Gemm Resize", "takes 64-bit integers through double", lambda f: f.passes_2_53)
finding(REFERENCE, "RNN GRU LSTM", "ignores sequence_lens", lambda f: "sequence_lens" in f.feeds)
finding(
    REFERENCE,
    "Add Sub Mul Div Pow Equal Greater Less And Or Xor",
    "ignores axis before opset 7",
    lambda f: f.get("axis") is not None,
)
finding(
    REFERENCE,
    "PRelu",
    "multiplies a zero by the slope, which may be infinite",
    lambda f: ": nan, not" in f.text and np.any(f.x == 0),
)
finding(
    REFERENCE,
    "QuantizeLinear",
    "overflows int32 before it saturates",
    lambda f: np.any(abs(f.x.astype(float)) > 2**31),
)
finding(
    REFERENCE,
    "StringSplit",
    "keeps trailing spaces after the last split",
    lambda f: f.get("maxsplit") and " , not" in f.text,
)
finding(
    REFERENCE,
    "Attention",
    "applies softcap to the raw scores of mode 0",
    lambda f: f.get("softcap") and not f.get("qk_matmul_output_mode") and "output 3" in f.text,
)
finding(
    REFERENCE,
    "ConvTranspose",
    "adds the first group's bias to all",
    lambda f: f.get("group", 1) > 1 and "B" in f.feeds,
)
finding(REFERENCE, "GRU LSTM", "ignores activations", lambda f: f.get("activations"))
finding(REFERENCE, "LSTM", "ignores input_forget", lambda f: f.get("input_forget"))
finding(REFERENCE, "RNN GRU", "ignores clip", lambda f: f.get("clip"))
finding(
    REFERENCE,
    "Loop",
    "stacks scan outputs as rows, whatever their rank",
    lambda f: f.feeds["a"].ndim != 1 and "output 1 is" in f.text,
)
finding(REFERENCE, "MaxPool", "misplaces padding", lambda f: f.is_padded)
finding(
    REFERENCE,
    "MaxPool",
    "without strides or dilations, its indices leave out the batch and the channel",
    lambda f: "output 1" in f.text and max(f.get("strides", [1])) == 1 and not f.is_dilated,
)
finding(REFERENCE, "OneHot", "does not cast float indices to integers", lambda f: np.any(f.x % 1))
finding(
    REFERENCE,
    "Optional",
    "wraps its result in a list",
    lambda f: "is a sequence of 1" in f.text or (isinstance(f.x, list) and len(f.x) == 1),
)
finding(
    REFERENCE,
    "QLinearConv",
    "gives a dilated 3-D kernel another size",
    lambda f: f.is_dilated and f.x.ndim == 5 and "output 0 is" in f.text,
)
finding(REFERENCE, "Resize", "drops imaginary parts", lambda f: f.x.dtype.kind == "c")
finding(
    REFERENCE,
    "SequenceInsert",
    "wraps the position after the end around to 0",
    lambda f: f.feeds.get("position") == len(f.x),
)
finding(
    REFERENCE, "DictVectorizer", "gives a vector of doubles", lambda f: "is double[3]" in f.text
)
finding(
    REFERENCE,
    "ReduceSumSquare",
    "widens 32-bit integers",
    lambda f: "int32" in f.dtype and f.is_type_alone,
)
finding(
    REFERENCE,
    "FeatureVectorizer LinearClassifier LinearRegressor Normalizer Scaler "
    "SVMClassifier SVMRegressor TreeEnsembleRegressor",
    "the result's type follows the input, where the schema says float",
    lambda f: f.dtype != "float32" and f.is_type_alone,
)
finding(REFERENCE, "TreeEnsemble", "it ignores post_transform", lambda f: f.get("post_transform"))
finding(
    RUNTIME,
    "TreeEnsemble",
    "it numbers post_transform otherwise than the text, and ignores it for one target",
    lambda f: f.get("post_transform"),
)
finding(
    RUNTIME,
    "TreeEnsemble",
    "a fraction counts as a member of a set that has its whole part",
    lambda f: f.get("membership_values") is not None and np.any(f.x % 1),
)
finding(
    REFERENCE,
    "Adagrad Adam Momentum",
    "the result's type does not follow the tensors'",
    lambda f: f.is_type_alone,
)
