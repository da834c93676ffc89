"""Checks a backend's gradient of a model against the slope of the definitions in float64."""

from __future__ import annotations

import re
from contextlib import suppress

import numpy as np

from onnx_aa.api.session import Session
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import Error
from onnx_aa.core.libraries import host
from onnx_aa.core.transfer import to_numpy
from onnx_aa.core.value_types import Array, Value
from onnx_aa.dispatch.parameters import Role
from onnx_aa.load import nodes
from onnx_aa.research.generation.cases import Case
from onnx_aa.research.watch import program_of

_STEPS, _TOLERANCE = np.array([-1e-5, -1e-7, 0, 1e-7, 1e-5]), 1e-3
"""The slopes between them differ at a kink, and where an operator rounds to float32."""
_QUANTIZING = re.compile("Quantize|QLinear")


def gradient_errors(case: Case, backend: Backend) -> list[str] | None:
    """How the gradient by each float32 feed is wrong, along one random direction.

    None if the case has no slope to compare with: at a kink, or through quantisation, whose
    gradient is by design not its slope.
    """
    exact = Session(case.model, host().definitions, optimize=False, float_dtype="float64")
    session, xp = Session(case.model, backend, fallback="allow"), backend.xp
    model, rng = program_of(exact).model, np.random.default_rng(0)
    on_host = {
        value.name
        for node in nodes.all_nodes(model.graph)
        for index, value in enumerate(node.inputs)
        if value and nodes.operator_of(node, model.opset_imports, {}).role(index) is Role.HOST
    }
    feeds = {name: x for name, x in case.feeds.items() if _is_float32(x) and name not in on_host}
    weights = {i: rng.normal(size=y.shape) for i, y in enumerate(case.outputs) if _is_float32(y)}
    places = session.placement()
    if not (feeds and weights) or any(
        p.is_fallback or _QUANTIZING.search(p.op_type) for p in places
    ):
        return None

    def exact_loss(changed: dict[str, Value]) -> float:
        with suppress(Error, ValueError):  # The step may change a size, or leave what is valid.
            outputs = exact.run(None, case.feeds | changed)
            return sum(float(np.vdot(outputs[i], weight)) for i, weight in weights.items())
        return np.nan

    directions = {name: rng.normal(size=x.shape) for name, x in feeds.items()}
    slopes: dict[str, float] = {}
    for name, x in feeds.items():
        losses = [exact_loss({name: x + step * directions[name]}) for step in _STEPS]
        pieces = np.diff(losses) / np.diff(_STEPS)
        is_lost = np.spacing(abs(losses[2])) > _STEPS[3] * _TOLERANCE  # Beside a huge output.
        if is_lost or not np.allclose(
            pieces, slopes.setdefault(name, pieces[1]), _TOLERANCE / 4, _TOLERANCE / 4
        ):
            return None

    def upload(x: Value) -> Array:
        return xp.asarray(np.asarray(x, np.float32), device=backend.device)

    def loss(*arrays: Array) -> Array:
        outputs = session.run(None, case.feeds | dict(zip(feeds, arrays, strict=True)))
        return sum(xp.sum(outputs[i] * upload(weight)) for i, weight in weights.items())

    assert backend.gradient is not None
    errors = []
    for name, gradient in zip(
        feeds, backend.gradient(loss, [*map(upload, feeds.values())]), strict=True
    ):
        terms = to_numpy(gradient) * directions[name]
        if not abs(terms.sum() - slopes[name]) <= _TOLERANCE * (1 + np.linalg.norm(terms.ravel())):
            errors.append(f'the slope by "{name}" is {terms.sum():.6g}, not {slopes[name]:.6g}')
    return errors


def _is_float32(x: Value) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == np.float32
