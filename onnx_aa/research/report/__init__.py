"""What a comparison found, as records. `forms` writes them as text, JSON and HTML."""

from onnx_aa.research.report.forms import BaseReport, Report
from onnx_aa.research.report.records import (
    VERDICTS,
    Amplifier,
    Case,
    Divergence,
    DivergenceKind,
    FarApart,
    NodeResult,
    OutputResult,
    Result,
    Verdict,
    save_case,
)

__all__ = [
    "VERDICTS",
    "Amplifier",
    "BaseReport",
    "Case",
    "Divergence",
    "DivergenceKind",
    "FarApart",
    "NodeResult",
    "OutputResult",
    "Report",
    "Result",
    "Verdict",
    "save_case",
]
