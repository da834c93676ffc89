"""What a comparison found, as records. `forms` writes them as text, JSON and HTML."""

from onnx_aa.research.report.forms import Report
from onnx_aa.research.report.records import (
    VERDICTS,
    Case,
    Divergence,
    DivergenceKind,
    NodeResult,
    OutputResult,
    Result,
    Verdict,
)

__all__ = [
    "VERDICTS",
    "Case",
    "Divergence",
    "DivergenceKind",
    "NodeResult",
    "OutputResult",
    "Report",
    "Result",
    "Verdict",
]
