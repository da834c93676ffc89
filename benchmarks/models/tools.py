"""onnxruntime's tools. Each reads the model `source`, and writes `file`."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.models.inputs import Feeds
from benchmarks.models.sources import fuse_transformer


def save_optimized(source: Path, file: Path, level: str = "ORT_ENABLE_EXTENDED") -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(file)
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def convert_to_float16(source: Path, file: Path) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), file)


def quantize_dynamic(source: Path, file: Path, **options: Any) -> None:
    import onnx
    from onnxruntime import quantization

    # ONNX cannot infer the types that follow one of onnxruntime's own operators.
    extra_options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(source, file, extra_options=extra_options, **options)


def fuse_and_quantize(source: Path, file: Path, **options: Any) -> None:
    with TemporaryDirectory() as scratch:
        fuse_transformer(source, fused := Path(scratch, "fused.onnx"))
        quantize_dynamic(fused, file, **options)


def quantize_static(
    source: Path, file: Path, *, samples: Iterable[Feeds], form: str, **options: Any
) -> None:
    """Per channel, with uint8 activations. `form` is "QDQ" or "QOperator"."""
    from onnxruntime import quantization

    remaining = iter(samples)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Feeds | None:
            return next(remaining, None)

    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8, **options}
    quantization.quantize_static(source, file, Reader(), quantization.QuantFormat[form], **options)


def quantize_bnb4(source: Path, file: Path, quant_type: int = 1) -> None:
    """`quant_type` is 0 for FP4, and 1 for NF4."""
    import onnx
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantizer = MatMulBnb4Quantizer(onnx.load(source), quant_type, block_size=64)
    quantizer.process()
    quantizer.model.save_model_to_file(str(file))


def quantize_n_bits(source: Path, file: Path, **options: Any) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(str(source), **options)
    quantizer.process()
    quantizer.model.save_model_to_file(str(file))


def build_language_model(source: Path | str, file: Path, *, precision: str, **options: Any) -> None:
    """The genai builder, for the CPU. `source` is a folder, or a repository on Hugging Face."""
    from onnxruntime_genai.models import builder

    name, folder = (None, str(source)) if isinstance(source, Path) else (source, "")
    with TemporaryDirectory() as scratch:
        arguments = (name, folder, str(file.parent), precision, "cpu", scratch)
        wanted = [f"filename={file.name}", "hf_token=false"]
        wanted += [f"{key}={value}" for key, value in options.items()]
        builder.create_model(*arguments, **builder.parse_extra_options(*arguments, wanted))
