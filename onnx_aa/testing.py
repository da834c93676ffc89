"""`aa.testing`: the portable kernels as the oracle of your own test suite."""

from onnx_aa.research.generation.cases import Case, cases
from onnx_aa.research.operator_check import check_operator

__all__ = ["Case", "cases", "check_operator"]
