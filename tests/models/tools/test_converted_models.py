"""What onnxruntime's optimisers and quantisers make of small models."""

from functools import cache, partial

import numpy as np
import onnx
import pytest

import onnx_aa as aa
from benchmarks.models import relative_error, sources, tools
from tests.models.tools.small_models import convnet, encoder, newer_encoder, recurrent
from tests.oracles import run_onnxruntime

pytestmark = [
    pytest.mark.libraries,
    pytest.mark.x32,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


# With weights of 7 bits. onnxruntime's products of whole bytes overflow on x86 without VNNI, which
# would loosen every bound.
dynamic = partial(tools.quantize_dynamic, reduce_range=True)
fused_dynamic = partial(tools.fuse_and_quantize, reduce_range=True)


def static(form, **options):
    def convert(source, file):
        samples = [{"x": np.random.default_rng(0).normal(size=(2, 8, 12, 12)).astype("f")}]
        tools.quantize_static(
            source, file, samples=samples, form=form, reduce_range=True, **options
        )

    return convert


def chain(first, second):
    def convert(source, file):
        first(source, file.with_name("first.onnx"))
        second(file.with_name("first.onnx"), file)

    return convert


_QLINEAR = (
    "Conv MatMul Add Mul Sigmoid LeakyRelu Concat Where Softmax AveragePool GlobalAveragePool"
)
_CONTRIB = {"UseQDQContribOps": True}
_WHERE_TOO = {"ForceQuantizeNoInputCheck": True}
_TABLES_TOO = {"op_types_to_quantize": ("MatMul", "Gather"), "block_size": 16}
FORMS = {
    # The model, the tool, and operators that it must write for the test to mean anything.
    "encoder_extended": (encoder, tools.save_optimized, "LayerNormalization BiasGelu"),
    "encoder_fused": (encoder, sources.fuse_transformer, "Attention EmbedLayerNormalization"),
    "encoder_float16": (encoder, tools.convert_to_float16, "Cast"),
    "encoder_fused_float16": (
        encoder,
        chain(sources.fuse_transformer, tools.convert_to_float16),
        "Attention Cast",
    ),
    "encoder_fused_int8": (encoder, fused_dynamic, "QAttention QEmbedLayerNormalization"),
    "encoder_fused_int8_per_channel": (
        encoder,
        partial(fused_dynamic, per_channel=True),
        "QAttention",
    ),
    "encoder_int8_extended": (
        encoder,
        chain(dynamic, tools.save_optimized),
        "DynamicQuantizeMatMul MatMulIntegerToFloat",
    ),
    "encoder_nf4": (encoder, tools.quantize_bnb4, "MatMulBnb4"),
    "encoder_fp4": (encoder, partial(tools.quantize_bnb4, quant_type=0), "MatMulBnb4"),
    "encoder_int4": (
        newer_encoder,
        partial(tools.quantize_n_bits, **_TABLES_TOO),
        "MatMulNBits GatherBlockQuantized",
    ),
    "encoder_int4_symmetric": (
        newer_encoder,
        partial(tools.quantize_n_bits, is_symmetric=True, **_TABLES_TOO),
        "MatMulNBits GatherBlockQuantized",
    ),
    "convnet_extended": (convnet, tools.save_optimized, "FusedConv FusedGemm"),
    "convnet_float16": (convnet, tools.convert_to_float16, "Cast"),
    "convnet_dynamic": (convnet, dynamic, "ConvInteger MatMulInteger"),
    "convnet_qdq": (convnet, static("QDQ"), "QuantizeLinear"),
    "convnet_qdq_contrib": (convnet, static("QDQ", extra_options=_CONTRIB), "QuantizeLinear"),
    "convnet_qdq_extended": (convnet, chain(static("QDQ"), tools.save_optimized), "QLinearAdd"),
    "convnet_qoperator": (
        convnet,
        static("QOperator", extra_options=_WHERE_TOO),
        " ".join(["QGemm", *(f"QLinear{name}" for name in _QLINEAR.split())]),
    ),
    "convnet_qoperator_channels_last": (
        convnet,
        chain(
            static("QOperator", extra_options=_WHERE_TOO),
            partial(tools.save_optimized, level="ORT_ENABLE_ALL"),
        ),
        "QLinearConv Transpose",
    ),
    "recurrent_int8": (recurrent, dynamic, "DynamicQuantizeLSTM"),
    "recurrent_int8_per_channel": (
        recurrent,
        partial(dynamic, per_channel=True),
        "DynamicQuantizeLSTM",
    ),
}
ON_JAX = ("encoder_fused_int8", "convnet_qoperator")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def original(model):
        file = tmp_path_factory.mktemp(model.__name__) / "model.onnx"
        return file, model(file)

    @cache
    def make(form):
        model, convert, operators = FORMS[form]
        (source, feeds), file = original(model), tmp_path_factory.mktemp(form) / "model.onnx"
        convert(source, file)
        graph = onnx.load(file).graph
        assert set(operators.split()) <= {node.op_type for node in graph.node}
        (exact,) = run_onnxruntime(source, feeds)
        return file, feeds, exact, run_onnxruntime(file, feeds)[0]

    return make


@pytest.mark.parametrize(
    "form", [pytest.param(f, marks=[] if f in ON_JAX else pytest.mark.full_on_jax) for f in FORMS]
)
def test_result_is_as_near_to_the_float_model_as_onnxruntimes(library, made, form):
    file, feeds, exact, theirs = made(form)
    if "float16" in form and library.name == "strict":
        pytest.skip("array-api-strict has no float16")
    (ours,) = library.run_model(file, feeds, fallback="error")
    distance = relative_error(theirs, exact)
    assert ours.dtype == theirs.dtype
    assert relative_error(ours, exact) <= 1e-5 + 1.5 * distance
    assert relative_error(ours, theirs) <= 1e-5 + 1.5 * distance


def test_file_for_one_processor_is_refused_with_the_remedy(tmp_path):
    convnet(source := tmp_path / "source.onnx")
    tools.save_optimized(source, file := tmp_path / "model.onnx", "ORT_ENABLE_ALL")
    if all(node.domain != "com.microsoft.nchwc" for node in onnx.load(file).graph.node):
        pytest.skip("onnxruntime has no blocked layout for this processor")
    with pytest.raises(aa.NoKernelError, match="ORT_ENABLE_EXTENDED"):
        aa.Session(file, "numpy")
