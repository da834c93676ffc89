"""Turns two engines' results into the records of a report."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

from onnx_aa.core.value_types import Value
from onnx_aa.load.nodes import node_name
from onnx_aa.research.comparison.distance import largest_difference, relative_error
from onnx_aa.research.comparison.excerpt import Excerpt
from onnx_aa.research.comparison.judge import Side
from onnx_aa.research.report import VERDICTS, Case, Divergence, DivergenceKind, Verdict

_LONGEST_MESSAGE = 600


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=VERDICTS.index, default="same")


def error_between(a: Sequence[Value], b: Sequence[Value]) -> float:
    """The largest relative error among a node's outputs."""
    return max(map(relative_error, a, b), default=0.0)


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:_LONGEST_MESSAGE]


def describe_difference(name: str | None, index: int, one: Side, other: Side) -> str:
    at, a, b = largest_difference(one.outputs[index], other.outputs[index])
    return f'"{name}"{at} is {a:.200} on {one.engine.name} and {b:.200} on {other.engine.name}'


def _case(excerpt: Excerpt, outputs: Sequence[Value]) -> Case:
    part = excerpt.faithful()
    return part.model, part.feeds(excerpt.inputs), outputs


def divergence(
    kind: DivergenceKind,
    excerpt: Excerpt,
    one: Side,
    other: Side,
    index: int,
    truth: Sequence[Value] | None,
) -> Divergence:
    """The record for the last node of an excerpt, where two sides differ in one output."""
    node, sides = excerpt.nodes[-1], (other, one)
    errors = {s.engine.name: relative_error(s.outputs[index], truth[index]) for s in sides if truth}
    is_decided = len(set(errors.values())) > 1
    nearer = min(sides, key=lambda side: errors[side.engine.name]) if is_decided else None
    # A side with another float type does not give the types that the saved model declares.
    is_fit = nearer is not None and nearer.engine.float_dtype is None
    expected = nearer.outputs if nearer and is_fit else list(excerpt.outputs.values())
    return Divergence(
        kind=kind,
        node=node_name(node),
        op_type=node.op_type,
        engine=one.engine.name,
        baseline=other.engine.name,
        error=relative_error(one.outputs[index], other.outputs[index]),
        detail=describe_difference(list(excerpt.outputs)[index].name, index, one, other),
        float64_errors=errors,
        nearer=nearer.engine.name if nearer else None,
        _case=partial(_case, excerpt, expected),
    )


def failure(kind: DivergenceKind, excerpt: Excerpt, engine: str, message: str) -> Divergence:
    """The record for an engine that raised on an excerpt."""
    node = excerpt.nodes[-1] if excerpt.nodes else None
    return Divergence(
        kind=kind,
        node=node_name(node) if node else "",
        op_type=node.op_type if node else "",
        engine=engine,
        detail=message,
        _case=partial(_case, excerpt, list(excerpt.outputs.values())),
    )
