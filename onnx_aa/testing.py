"""`aa.testing`: the portable kernels as the oracle of your own test suite."""

from onnx_aa.research.generation.cases import Case, cases
from onnx_aa.research.generation.graphs import graphs
from onnx_aa.research.operator_check import assert_conforms, check_operator

__all__ = ["Case", "assert_conforms", "cases", "check_operator", "graphs"]
