"""The `ai.onnx.ml` operators: classical models, and the preparation of their features."""
