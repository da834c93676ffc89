"""The straight-through estimator: lets gradients pass quantisation as if it did not round.

No library differentiates integers, so each quantised value gets a surrogate: floats of equal value,
with the gradient that they would have if nothing were rounded. The model's own nodes still compute
every value. Twins of them compute the surrogates, and a float that is made from quantised values
takes its gradient from its twin.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa import load
from onnx_aa.core.backend import Backend
from onnx_aa.core.context import Context
from onnx_aa.core.libraries import backend_of
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import FLOATS, UNKNOWN, Array, Value, element_type
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.binder import Bound, Call, bind
from onnx_aa.dispatch.operator import Operator
from onnx_aa.load import nodes
from onnx_aa.passes.survey import Survey, survey_types
from onnx_aa.primitives.quantization import centered

_DOMAIN = "onnx_aa.gradients"
_QUANTIZES = re.compile(r"(Dynamic)?Quantize(Linear|MatMul|LSTM)")
_TAKES_QUANTIZED = re.compile(r"Q[A-Z]\w+|\w+Integer\w*|DequantizeLinear|NhwcMaxPool")
_FLOAT = DataType.FLOAT


def quantizes(model: ir.Model) -> bool:
    return any(_QUANTIZES.fullmatch(node.op_type) for node in model.graph.all_nodes())


def with_surrogates(model: ir.Model, kernels: registry.Kernels, limits: Limits) -> ir.Model:
    """A copy of a loaded model that gives the same values under the same names."""
    load.record_versions(model.graph)
    model = load.load(model, {}, kernels, limits)
    surrogates = _Surrogates(survey_types(model, kernels, limits))
    for node in list(nodes.all_nodes(model.graph)):
        surrogates.follow(node)
    load.record_versions(model.graph)
    return model


class _Surrogates:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._surrogates: dict[ir.Value | None, ir.Value] = {}
        self._constants: set[ir.Value] = set()
        self._added: list[ir.Node] = []
        self._numbers = itertools.count()

    def follow(self, node: ir.Node) -> None:
        """Put a node's twin after it, if a gradient may have to pass it."""
        survey, bound = self._survey, self._survey.bound.get(node)
        if bound is None or bound.call.bodies or not bound.call.operator.is_built_in:
            return
        if all(v in self._constants or survey.constant(v) for v in filter(None, node.inputs)):
            self._constants.update(node.outputs)
            return
        has_surrogate = any(value in self._surrogates for value in node.inputs)
        is_quantized = has_surrogate and _TAKES_QUANTIZED.fullmatch(node.op_type)
        self._added = []
        if is_quantized or _QUANTIZES.fullmatch(node.op_type):
            smooth = self._unrounded(node, bound)
        elif node.op_type in ("Cast", "CastLike") and node.inputs[0] in self._surrogates:
            smooth = [self._surrogates[node.inputs[0]]] * (bound.output_type(0) != DataType.BOOL)
        else:
            smooth = self._on_floats(node, bound.call) if has_surrogate else []
        for exact, twin in zip(node.outputs, smooth, strict=False):
            if exact.name and twin is not None:
                self._join(exact, twin)
        assert node.graph is not None
        node.graph.insert_after(node, self._added)

    def _unrounded(self, node: ir.Node, bound: Bound) -> Sequence[ir.Value | None]:
        call = bound.call
        # Its scale and zero point are computed from floats alone.
        count = 1 if node.op_type == "DynamicQuantizeLinear" else len(bound.output_types)
        attributes = [
            *node.attributes.values(),
            ir.AttrStrings("twin_of", [node.op_type, node.domain]),
            ir.AttrInt64("twin_opset", call.operator.opset),
            ir.AttrInt64s(
                "twin_inputs", [int(element_type(t or UNKNOWN)) for t in call.input_types]
            ),
            ir.AttrInt64s(
                "twin_outputs", [int(element_type(t)) for t in bound.output_types[:count]]
            ),
        ]
        inputs = [
            self._surrogates.get(value, value) for value in node.inputs[: len(call.input_types)]
        ]
        return self._add(node, _DOMAIN, "Unrounded", inputs, attributes, count, version=1)

    def _on_floats(self, node: ir.Node, call: Call) -> Sequence[ir.Value | None]:
        """An operator such as Reshape, MaxPool or Add, which takes floats as well."""
        signature = call.operator.signature
        result = signature.output(0)
        alike = [
            i
            for i, v in enumerate(node.inputs)
            if v and signature.input(i).variable == result.variable
        ]
        carries = result.variable and any(node.inputs[index] in self._surrogates for index in alike)
        if not carries or _FLOAT not in (result.allowed or ()):
            return []
        inputs = [
            self._surrogates.get(value) or self._as_float(value)
            if value and index in alike
            else value
            for index, value in enumerate(node.inputs)
        ]
        attributes, count = list(node.attributes.values()), len(node.outputs)
        twins = self._add(node, node.domain, node.op_type, inputs, attributes, count, node.version)
        return [
            y if signature.output(i).variable == result.variable else None
            for i, y in enumerate(twins)
        ]

    def _join(self, exact: ir.Value, smooth: ir.Value) -> None:
        type_, maker = self._survey.type_of(exact), exact.producer()
        assert maker is not None
        inputs = [None if type_ in FLOATS else self._as_float(exact), smooth]
        (joined,) = self._add(maker, _DOMAIN, "StraightThrough", inputs, [], 1, version=1)
        if type_ not in FLOATS:
            self._surrogates[exact] = joined
            return
        exact.replace_all_uses_with(joined, replace_graph_outputs=True)
        self._added[-1].replace_input_with(0, exact)
        joined.name, exact.name = exact.name, joined.name
        joined.type, joined.shape, self._survey.types[joined] = exact.type, exact.shape, type_

    def _as_float(self, value: ir.Value) -> ir.Value:
        to, opset = ir.AttrInt64("to", int(_FLOAT)), registry.KNOWN_OPSETS[""]
        return self._add(None, "", "Cast", [value], [to], 1, opset)[0]

    def _add(
        self,
        beside: ir.Node | None,
        domain: str,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Sequence[ir.Attr],
        count: int,
        version: int | None,
    ) -> Sequence[ir.Value]:
        outputs = [ir.Value(name=f"surrogate {next(self._numbers)}") for _ in range(count)]
        name = None if beside is None else nodes.node_name(beside)
        node = ir.Node(
            domain, op_type, inputs, attributes, outputs=outputs, version=version, name=name
        )
        self._added.append(node)
        return outputs


def _straight_through(ctx: Context, exact: Array, smooth: Array) -> Array:
    return backend_of(exact).straight_through(exact, ctx.xp.astype(smooth, exact.dtype, copy=False))


def _unrounded(
    ctx: Context,
    *inputs: Array,
    twin_of: tuple[str, ...],
    twin_opset: int,
    twin_inputs: tuple[int, ...],
    twin_outputs: tuple[int, ...],
    **attributes: Any,
) -> Value:
    """A quantised operator's own kernel, on floats that it never rounds."""

    def bind_twin() -> Bound:
        op_type, domain = twin_of
        operator, backend = registry.resolve(op_type, domain, twin_opset), backend_of(inputs[0])
        types = [DataType(type_) or None for type_ in twin_inputs]
        # A float8 result is not rounded either.
        results = [t if t.is_integer() else _FLOAT for t in map(DataType, twin_outputs)]
        inner = Context(_without_rounding(backend, ctx), ctx.limits, types, results, len(results))
        checked = operator.check_attributes(attributes)
        taken = {name: x for name, x in checked.items() if operator.attribute_parameter(name)}
        return bind(
            Call(_giving_floats(operator, inner), types, taken, len(results)), backend, ctx.limits
        )

    return tuple(ctx.once("twin", bind_twin).run(*inputs))


def _giving_floats(operator: Operator, inner: Context) -> Operator:
    """The operator with results of float32, whose kernel sees `inner`."""
    original: Callable[..., Value] = operator.kernel.function

    @wraps(original)
    def function(ctx: Context, *inputs: Array, **named: Any) -> Value:
        return original(inner, *inputs, **named)

    formals = operator.signature.inputs
    inputs = ", ".join(
        f"{formal.name}{'...' if formal.variadic else '?'}: any" for formal in formals
    )
    signature = f"{inputs} -> results...: float"
    kernel = replace(operator.kernel, function=function, signature=signature, output_types=None)
    return replace(operator, schema=None, kernel=kernel)


def _without_rounding(backend: Backend, usual: Context) -> Backend:
    # The library's own versions of the quantised primitives expect integers.
    overrides = {name: f for name, f in backend.overrides.items() if "quant" not in name}
    overrides.update(
        quantize=_saturate,
        dynamic_quantize=partial(_to_steps, usual),
        quantized_matmul=_centered_matmul,
    )
    return replace(backend, overrides=overrides)


def _saturate(ctx: Context, x: Array, zero_point: Array | None, *, to: DataType) -> Array:
    """Only what rounding would leave out of range loses its gradient."""
    x = x if zero_point is None else x + ctx.xp.astype(zero_point, x.dtype)
    return ctx.xp.clip(x, float(to.min) - 0.5, float(to.max) + 0.5)


def _to_steps(usual: Context, ctx: Context, x: Array) -> tuple[Array, Array, Array]:
    _, scale, zero_point = usual.primitives.dynamic_quantize(x)
    return ctx.xp.divide(x, scale) + ctx.xp.astype(zero_point, x.dtype), scale, zero_point


def _centered_matmul(
    ctx: Context, a: Array, b: Array, a_zero_point: Array | None, b_zero_point: Array | None
) -> Array:
    pairs = ((a, a_zero_point), (b, b_zero_point))
    return ctx.primitives.matmul(*(centered(ctx, *pair, ctx.xp.float32) for pair in pairs))


_register = partial(registry.register_kernel, domain=_DOMAIN, data_dependent=False)
_register("Unrounded", _unrounded, signature="inputs...: any -> results...: float")
_register("StraightThrough", _straight_through, signature="exact: T, smooth: any -> Y: T")
