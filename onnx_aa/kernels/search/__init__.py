"""onnxruntime's operators that generate text by running a decoder in a loop."""
