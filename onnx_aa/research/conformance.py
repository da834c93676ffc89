"""`aa.testing.assert_conforms`: checks an engine against the portable kernels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx_aa.core.text import plain
from onnx_aa.core.value_types import Value
from onnx_aa.load import ModelSource
from onnx_aa.research.comparison import compare
from onnx_aa.research.oracle import oracle


def assert_conforms(
    engine: Any, model: ModelSource, feeds: Mapping[str, Value] | None = None
) -> None:
    """Check any engine of `aa.compare` against the portable kernels, computed in float64.

    Raises:
        AssertionError: It names the first node that the engine gets wrong or cannot run.
    """
    __tracebackhide__ = True
    report = compare(model, feeds, [oracle, engine], progress=False)
    if report.first_divergence is not None:
        raise AssertionError(f"{plain(report.first_divergence)}\n\n{report}")
