"""torch's own maximum and minimum keep NaN, so they need no second pass."""

from onnx_aa.primitives.extremes import extreme, plain_extreme
from onnx_aa_backends._overrides import override

override(extreme)(plain_extreme)
