"""Probes: the smallest models that ask what an operator means, with our answers and reasons.

Each topic is a TOML file here, and each of its `[[probe]]` tables has the fields of `Probe`.
docs/semantics.md is generated from them, and `onnx-aa explain` prints them.
"""

from __future__ import annotations

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import onnx
import onnx.parser

from onnx_aa.core.value_types import Value

TOPICS = {
    "arithmetic": "Arithmetic and casts",
    "reductions": "Reductions, normalisation and attention",
    "indexing": "Shapes and indexing",
    "windows": "Convolution and pooling",
    "resampling": "Resampling and detection",
    "recurrence": "Loops and recurrent layers",
    "classical": "Classical models and strings",
}
BASES = {
    "text": "The text is explicit, and we follow it.",
    "onnxruntime": "The text is silent or unclear, and we follow onnxruntime.",
    "lenient": "The text is silent or forbids the model, onnxruntime fails, and we run it.",
    "exception": "We depart from the text, or from onnxruntime where the text leaves room.",
}
ERROR = "error"


@dataclass(frozen=True, kw_only=True)
class Probe:
    topic: str
    operators: Sequence[str]
    """The operator that is probed, then others that the answer holds for."""
    question: str
    graph: str
    """ONNX text. The inputs' default values are the feeds."""
    maps: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """The feeds that ONNX text cannot spell."""
    domain: str = ""
    opset: int = 21
    answer: str
    """What every backend must return, as `spell` writes it, or `ERROR`."""
    specification: str
    basis: str
    """A key of `BASES`."""
    why: str = ""
    """Needed where the basis alone does not explain the answer."""
    varies: bool = False
    """Other engines may answer differently on another processor."""

    @property
    def title(self) -> str:
        return f"{self.operators[0]}: {self.question}"

    def model_and_feeds(self) -> tuple[onnx.ModelProto, dict[str, Any]]:
        """The inputs are really fed, so that no engine can fold the model into a constant."""
        opsets = {"": 21, self.domain: self.opset}
        imports = ", ".join(f'"{domain}" : {version}' for domain, version in opsets.items())
        model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {self.graph}")
        feeds = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
        del model.graph.initializer[:]
        return model, {**feeds, **self.maps}


@cache
def probes() -> Sequence[Probe]:
    found = []
    for topic in TOPICS:
        text = (files(__name__) / f"{topic}.toml").read_text(encoding="utf-8")
        found += [Probe(topic=topic, **table) for table in tomllib.loads(text)["probe"]]
    return found


@dataclass(frozen=True, kw_only=True)
class Kink:
    """A point `x` at which a node has no derivative, and our gradient there of its sum."""

    node: str
    """In ONNX text. `c` is the constant 0.5."""
    x: Sequence[Any]
    slopes: Sequence[Any]
    torch: str = ""
    """The call of torch's that has this gradient."""
    why: str = ""
    """The reason, where there is no such call."""


def kinks() -> Sequence[Kink]:
    text = (files(__name__) / "kinks.toml").read_text(encoding="utf-8")
    return [Kink(**row) for row in tomllib.loads(text)["kink"]]


def spell(results: Sequence[Value]) -> str:
    """NumPy results as text that shows shapes and values, floats to four digits."""
    return "; ".join(map(_spell_array, map(np.asarray, results)))


def _spell_array(x: Any) -> str:
    if x.size == 0:
        return f"empty of shape {list(x.shape)}"
    if x.ndim:
        return f"[{', '.join(_spell_array(x[i, ...]) for i in range(len(x)))}]"
    item = x.item()
    return f"{item + 0.0:.4g}" if isinstance(item, float) else repr(item)
