"""`python -m onnx_aa` is the `onnx-aa` command."""

from onnx_aa.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
