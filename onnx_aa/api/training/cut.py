"""Cuts a loaded model down to the part between any of its values."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import to_ir_type
from onnx_aa.dispatch.operator import did_you_mean
from onnx_aa.load import nodes
from onnx_aa.passes.survey import Survey

Names = str | Sequence[str] | None


def cut(graph: ir.Graph, inputs: Names, outputs: Names, survey: Survey) -> None:
    """Change a graph in place. `survey` knows its types."""
    made = (value for node in graph for value in node.outputs)
    values = {v.name: v for v in [*graph.inputs, *graph.initializers.values(), *made] if v.name}
    if outputs is not None:
        graph.outputs[:] = _find(values, outputs, "outputs")
    given = [value for value in graph.inputs if not value.is_initializer()]
    if inputs is not None:
        chosen = [_as_input(graph, value, survey) for value in _find(values, inputs, "inputs")]
        graph.inputs[:] = chosen
    remove_unused(graph)
    missing = [v.name for v in given if not v.is_graph_input() and is_used(v)]
    if missing:
        raise InvalidArgumentError(
            f"inputs={inputs!r} are not enough: the outputs also depend on {missing}. Add those to "
            "`inputs`, or choose other `outputs`."
        )


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def remove_unused(graph: ir.Graph) -> None:
    for node in reversed(list(graph)):
        is_needed = any(map(is_used, node.outputs))
        for body in nodes.subgraphs(node).values():
            if not is_needed:
                body.outputs.clear()
            remove_unused(body)
        if not is_needed:
            graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not is_used(value) and not value.is_graph_input():
            del graph.initializers[name]


def _find(values: dict[str, ir.Value], names: str | Sequence[str], option: str) -> list[ir.Value]:
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in values:
            raise InvalidArgumentError(
                f'{option}= names "{name}", which is no value of the main graph.'
                f"{did_you_mean(str(name), list(values))} Name an input, weight or node output."
            )
    if len(set(names)) < len(names) or (option == "outputs" and not names):
        raise InvalidArgumentError(f"{option}={names!r}: name each value that you want, once.")
    return [values[name] for name in names]


def _as_input(graph: ir.Graph, value: ir.Value, survey: Survey) -> ir.Value:
    if value.producer() is None and not value.is_initializer():
        return value
    type_ = value.const_value.dtype if value.const_value else survey.types.get(value)
    # No shape: what exporters note about inner values is often only true of their example.
    fed = ir.Value(name=value.name, type=to_ir_type(type_))
    value.replace_all_uses_with(fed, replace_graph_outputs=True)
    value.name = f"{value.name} before the cut"
    return fed
