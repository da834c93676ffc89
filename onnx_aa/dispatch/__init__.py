"""From an operator's name and arguments to a call of its kernel."""

import onnx_aa.dispatch.guards
import onnx_aa.tuned  # noqa: F401  (Importing these registers what they declare.)
