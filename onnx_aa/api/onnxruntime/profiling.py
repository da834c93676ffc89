"""Profiles in onnxruntime's format, which is Chrome's with names that its readers look for."""

from __future__ import annotations

import json
import os
from datetime import datetime
from itertools import count

from onnx_aa.core.files import replacing
from onnx_aa.runtime.plan import Span, Timeline

MOST_SPANS = 1_000_000
"""As in onnxruntime, later ones are dropped."""


def write_profile(timeline: Timeline, prefix: str, provider: str) -> str:
    def event(span: Span) -> dict[str, object]:
        start, duration = round(1e6 * (span.start - timeline.start)), round(1e6 * span.seconds)
        common = {"ph": "X", "pid": os.getpid(), "tid": span.thread, "ts": start, "dur": duration}
        if span.step is None:
            return {"cat": "Session", "name": "model_run", "args": {}, **common}
        name = (span.step.node and span.step.node.name) or span.operator
        details = {"op_name": span.operator, "provider": provider}
        return {"cat": "Node", "name": f"{name}_kernel_time", "args": details, **common}

    stem = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S}"
    paths = (f"{stem}{f'_{number}' if number else ''}.json" for number in count())
    path = next(path for path in paths if not os.path.lexists(path))
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(list(map(event, timeline.spans))), encoding="utf-8")
    return path
