"""Turns the nodes of a rewritten graph into lines of Python."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_origin

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.api.source import fused, sizes
from onnx_aa.api.source.copying import Copier
from onnx_aa.api.source.functions import Line, Module, free_variables, needed, variables
from onnx_aa.api.source.text import identifier, literal, tuple_of, unique
from onnx_aa.core import transfer
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import FLOATS, HostArray, element_type
from onnx_aa.dispatch.binder import Bound
from onnx_aa.dispatch.parameters import Parameter, Role, parameters_of
from onnx_aa.kernels._kernel import FUSED
from onnx_aa.load import nodes
from onnx_aa.passes.float_uses import MOVES
from onnx_aa.passes.rewrites.graph import Node
from onnx_aa.passes.sizes import Sizes
from onnx_aa.passes.survey import Part, Subgraph, Survey
from onnx_aa.runtime.size_arithmetic import Size, has_rule, to_size

_TYPES = {t for t in DataType if t.is_integer() and t.bitwidth >= 8}
_TYPES |= {DataType.BOOL, *FLOATS} - {DataType.BFLOAT16}
_MOST_INLINE, _LONGEST_SIZE, _LONGEST_NAME = 8, 48, 24
_SELF_EVIDENT = ("shape", "perm")
_MODULES = "pkg.torch.onnx.name_scopes"
_WINDOWED = ("Conv", "MaxPool", "AveragePool")
_IMPLIED: dict[str, set[Any]] = {
    "auto_pad": set("NOTSET"),
    "dilations": {1},
    "strides": {1},
    "pads": {0},
}


class Writer:
    def __init__(
        self, survey: Survey, part: Part, ranks: dict[str | None, int], copier: Copier
    ) -> None:
        self.module = Module()
        self.lines: list[Line] = []
        self.constants: dict[str, HostArray] = {}
        """The tensors that are no parameters, and too large to be written out."""
        self.arrays: dict[ir.Value, str] = {}
        self.on_device: set[str] = set()
        """The expressions that are sure to be the library's arrays. Others may be NumPy's."""
        self.analysis = Sizes(survey, part)
        self._survey, self._ranks, self._copier = survey, ranks, copier
        self._sizes: dict[ir.Value, Size] = {}
        self._shapes: dict[Size, str] = {}
        """A shorter way to write the sizes that are an array's whole shape."""

    def write(self, part: Part) -> None:
        for node in part.nodes:
            try:
                self._node(node)
            except NotImplementedError as error:
                raise InvalidArgumentError(
                    f"{nodes.describe(node, part.opsets)}: it cannot be written as source, because "
                    f"{error}. Choose `outputs` before it, or use `aa.to_function`."
                ) from None

    def placed(self, value: ir.Value) -> str:
        text = self._array(value)
        return text if text in self.on_device else f"ctx.to_device({text})"

    def _node(self, node: ir.Node) -> None:
        if (bound := self._survey.bound.get(node)) is None:
            raise NotImplementedError("the types of its inputs are not declared")
        call, operator = bound.call, bound.call.operator
        if reason := operator.kernel.host_only or _unwritable(bound):
            raise NotImplementedError(reason)
        for value in filter(None, node.inputs):
            if value.const_value is not None:
                self._ranks[value.name] = len(value.const_value.shape)
        if (fusion := nodes.fusion_of(node)) and not fused.holds(node, self._ranks):
            graph, given = fusion.spell_out(), list(filter(None, node.inputs))
            types = dict(zip(graph.inputs, map(self._survey.type_of, given), strict=True))
            self._inline(self._survey.bind(graph, types, graph.outputs), given, node.outputs)
        elif operator.from_function_body:
            body = call.bodies["body"].part
            self._inline(body, node.inputs[: len(call.input_types)], node.outputs)
        elif node.op_type == "Identity":
            self._alias(node.outputs[0], node.inputs[0])
        elif (size := self._size_of(node, bound)) is not None:
            self._sizes[node.outputs[0]] = size
        elif node.op_type == "If":
            self._if(node, call.bodies)
        else:
            given = list(filter(None, node.inputs))
            is_size = node in self.analysis.arithmetic
            is_size = is_size and self.on_device.isdisjoint(map(self._array, given))
            text = (not is_size and self._formula(node, bound)) or self._call(node, bound, is_size)
            self._assign(node, call.num_outputs or 1, text, not (is_size or call.bodies))

    def _assign(self, node: ir.Node, count: int, text: str, on_device: bool) -> None:
        targets = [self.module.variable(self._hint(node, y, text)) for y in node.outputs[:count]]
        self.arrays.update(zip(node.outputs, targets, strict=False))
        self.on_device.update(targets if on_device else ())
        self.lines.append(Line(targets, text))
        if (rank := self._rank(node)) is not None:
            self._ranks[node.outputs[0].name] = rank

    def _rank(self, node: ir.Node) -> int | None:
        """ONNX's inference loses a rank at a Reshape of an early opset, and all that follow."""
        if node.op_type == "Reshape" and (shape := node.inputs[-1]) is not node.inputs[0]:
            size = shape and self._size(shape)
            return len(size) if isinstance(size, tuple) and not sizes.is_open(size) else None
        if node.op_type == "Transpose":
            return len(node.attributes.get_ints("perm", ())) or None
        ranks: list[Any] = [self._ranks.get(value.name) for value in node.inputs if value]
        broadcasts = self._survey.calls[node].operator.kernel.broadcasts
        return max(ranks) if broadcasts and None not in ranks else None

    def _hint(self, node: ir.Node, value: ir.Value, text: str) -> str:
        """A value is called after its layer, what it rearranges, its own name, or its operator."""
        name, keys = value.name or "", [self.module.keys[x] for x in variables(text, "π")]
        scopes = [part for key in keys for part in key.split(".")[:-1]]
        if keys and not scopes:  # torch's two exporters each have a way to name a module.
            noted = (node.operation.source if isinstance(node, Node) else node).metadata_props.get(
                _MODULES, ""
            )
            scopes = (node.name or "").split("/")[:-1] or re.findall(r"(\w+)',", noted)
        rearranged = variables(text)[:1] if node.op_type in MOVES and len(node.outputs) == 1 else []
        is_made_up = re.search(r"/|::|^(val|tmp|[a-z])?_?\d+$", name)
        hints = [
            name if value.is_graph_output() and not is_made_up else "",
            *scopes[::-1],
            *(self.module.hints[x] for x in rearranged if self.arrays.get(node.inputs[0]) == x),  # type: ignore[arg-type]
            ""
            if is_made_up or node.op_type == "Attention"
            else re.sub(r"(_\d+)+$|_\d+_.*", "", name),
            node.op_type.replace("MatMul", "Matmul").replace("If", "Chosen"),
        ]
        return next((x for x in map(identifier, hints) if 0 < len(x) <= _LONGEST_NAME), "y")

    def _alias(self, value: ir.Value, other: ir.Value | None) -> None:
        if other in self._sizes:
            self._sizes[value] = self._sizes[other]
        elif other is not None:
            self.arrays[value] = self._array(other)

    def _inline(
        self, part: Part, inputs: Sequence[ir.Value | None], outputs: Sequence[ir.Value]
    ) -> None:
        for value, given in zip(part.inputs, inputs, strict=False):
            self._alias(value, given)
        self.write(part)
        for value, result in zip(outputs, part.outputs, strict=False):
            self._alias(value, result)

    def _size(self, value: ir.Value) -> Size:
        """None unless it is one."""
        tensor = self._survey.constant(value)
        if tensor is None or tensor.dtype in FLOATS:
            return self._sizes.get(value)
        size = to_size(self._survey.constants.on_host(tensor))
        return None if isinstance(size, np.ndarray) else size

    def _size_of(self, node: ir.Node, bound: Bound) -> Size:
        if not has_rule(bound):
            return None
        given = node.inputs[: len(bound.call.input_types)]
        if bound.call.operator.reads_shape_only and (data := given[0]) is not None:
            own, rank = self._sizes.get(data), self._ranks.get(data.name)
            if isinstance(own, tuple):
                length = sizes.length_of(own)
                return length if node.op_type == "Size" else (length,)[slice(*_span(node))]
            if node.op_type == "Size":
                return f"ops.{self._copier.standalone('size_of')}({self._array(data)})"
            array = self._array(data)
            self._shapes[sizes.shape_of(array, rank)] = f"{array}.shape"
            return sizes.shape_of(array, rank, *_span(node))
        inputs = [value and self._size(value) for value in given]
        if any(size is None and value for size, value in zip(inputs, given, strict=True)):
            return None
        size = sizes.computed(bound, inputs)
        return tuple(map(self._short, size)) if isinstance(size, tuple) else self._short(size)

    def _short(self, size: Size) -> Size:
        if not isinstance(size, str) or len(size) <= _LONGEST_SIZE or size[0] == "*":
            return size
        self.lines.append(Line([name := self.module.variable("size")], size))
        return name

    def _array(self, value: ir.Value) -> str:
        if value in self._sizes:
            size, dtype = self._sizes[value], element_type(self._survey.type_of(value)).numpy()
            return _numpy(sizes.written(size), dtype, isinstance(size, tuple))
        if value not in self.arrays:
            assert value.const_value is not None
            array = self._survey.constants.on_host(value.const_value)
            self.arrays[value] = self._constant(array, value.name or "constant")
        return self.arrays[value]

    def _constant(self, array: HostArray, name: str) -> str:
        if transfer.type_of(array) not in _TYPES:
            raise NotImplementedError(f"it has a constant of the type {array.dtype}")
        if 0 < array.size <= _MOST_INLINE:
            return _numpy(_numbers(array), array.dtype, array.ndim > 0)
        key = unique(name, {*self.module.keys.values(), "__metadata__"})
        self.constants[key] = array
        return self.module.weight(key)

    def _literal(self, value: Any, name: str) -> str:
        if isinstance(value, np.ndarray):
            return self._constant(value, name)
        if isinstance(value, DataType):
            return f"ops.{self._copier.standalone('DataType')}.{value.name}"
        if isinstance(value, tuple) and len(value) > 64 and isinstance(value[0], str):
            words, codes = np.unique(np.array(value, object), return_inverse=True)
            return self._tuple(f"np.take({literal(list(words))}, {self._constant(codes, name)})")
        if isinstance(value, tuple) and len(value) > 64:
            return self._tuple(self._constant(np.array(value), name))
        return _numbers(np.float32(value)) if name in ("epsilon", "momentum") else literal(value)

    def _tuple(self, array: str) -> str:
        return f"ops.{self._copier.standalone('as_tuple')}({array})"

    def _host_argument(self, value: ir.Value, parameter: Parameter) -> str:
        kind, size = get_origin(parameter.kind) or parameter.kind, self._sizes.get(value)
        if size is not None and kind is tuple:
            size = size if isinstance(size, tuple) else (size,)
            return (size and self._shapes.get(size)) or sizes.written(size)
        if size is not None and parameter.takes_size and not sizes.is_open(size):
            return str(size[0] if isinstance(size, tuple) else size)
        array = self._array(value)
        if kind is np.ndarray:
            return f"ctx.to_host({array})"
        if kind is tuple:
            return self._tuple(array)
        return (
            f"{kind.__name__}({array}.item())" if kind in (int, float, bool) else f"{array}.item()"
        )

    def _formula(self, node: ir.Node, bound: Bound) -> str | None:
        """A definition that is a single expression of its inputs, written out."""
        kernel, types = bound.call.operator.kernel, bound.call.input_types
        given = list(filter(None, node.inputs))
        if node.op_type == "Cast":
            source, to = element_type(types[0] or DataType.BOOL), element_type(bound.output_type(0))
            if source not in FLOATS or to in (DataType.FLOAT, DataType.DOUBLE, DataType.BOOL):
                dtype = f"xp.{to.numpy().name}"
                dtype = dtype if to.bitwidth < 64 else f"ctx.dtype({self._literal(to, '')})"
                return f"xp.astype({self.placed(given[0])}, {dtype})"
        if node.op_type == "Slice" and len(given) == len(node.inputs) > 2:
            index = sizes.index_of(*map(self._size, given[1:]))
            return index and self.placed(given[0]) + f"[{index}]" * bool(index.strip(":,. "))
        expression = _single_expression(kernel.function, len(given))
        if expression is None or (DataType.FLOAT16 in types and not kernel.halves):
            return None
        texts = list(map(self.placed, given))
        if len(set(texts)) < len(texts) and re.search("[<>]", expression):
            return None  # A linter takes `x < x` for a slip.
        for i, value in enumerate(given if len(given) == 2 and "xp" not in expression else ()):
            tensor, is_yoda = self._survey.constant(value), i == 0 and re.search("[<>]", expression)
            if tensor and not tensor.shape and not is_yoda and given[1 - i].const_value is None:
                number = tensor.numpy()
                if tensor.dtype in FLOATS or (tensor.dtype.is_integer() and 0 <= number < 2**31):
                    texts[i] = _numbers(number)
        return expression.format(*texts)

    def _call(self, node: ir.Node, bound: Bound, is_size: bool) -> str:
        call, operator = bound.call, bound.call.operator
        function: Any = (
            node.domain == FUSED and fused.FORMS.get(node.op_type)
        ) or operator.kernel.function
        parameters = parameters_of(function).by_name
        texts, first = self._arguments(node, bound, parameters)
        arguments, is_positional = list[str](), True
        for name, declared in list(inspect.signature(function).parameters.items())[1:]:
            if declared.kind is declared.VAR_POSITIONAL:
                arguments += filter(None, [texts.pop(name, "[]")[1:-1]])
            elif declared.kind is not declared.VAR_KEYWORD:
                parameter = parameters[name]
                is_positional &= declared.kind < declared.KEYWORD_ONLY
                is_positional &= parameter.role is Role.DEVICE or (
                    name in _SELF_EVIDENT and len(texts) == 1
                )
                is_positional &= name in texts and name not in _unmoved(parameters)
                if name in texts or parameter.required:
                    arguments.append(f"{name}=" * (not is_positional) + texts.pop(name, "None"))
        arguments += (f"{name}={text}" for name, text in texts.items())
        count = call.num_outputs or 1
        types = [element_type(bound.output_type(i)) for i in range(count)]
        if call.omitted_outputs.intersection(range(count)) or set(types) != {first}:
            named = [None if i in call.omitted_outputs else t for i, t in enumerate(types)]
            arguments.append(f"outputs=[{', '.join(self._literal(t, '') for t in named)}]")
        elif count > 1:
            arguments.append(f"outputs={count}")
        options = ["halves=True"] * operator.kernel.halves
        options += [f"unmoved={literal(names)}" for names in [_unmoved(parameters)] if names]
        wanted = (operator.kernel.definition or function).__name__
        name = self._copier.name(function, re.sub(r"_\d+$", "", wanted), options)
        context = "ctx"
        if is_size:
            self._copier.run_on_host(function)
            unknown = [x for v in node.inputs if v and (x := self._array(v)) in self.module.hints]
            context = f"ops.{self._copier.standalone('on_host')}({', '.join(['ctx', *unknown])})"
        return f"ops.{name}({', '.join([context, *arguments])})"

    def _arguments(
        self, node: ir.Node, bound: Bound, parameters: Mapping[str, Parameter]
    ) -> tuple[dict[str, str], DataType | None]:
        """The text for each parameter that needs one, and the type of the first array."""
        call, operator = bound.call, bound.call.operator
        values: dict[str, Any] = {}
        for name, value in operator.check_attributes({**call.attributes, **call.bodies}).items():
            parameter = operator.attribute_parameter(name)
            is_implied = (
                node.op_type in _WINDOWED and name in _IMPLIED and set(value) <= _IMPLIED[name]
            )
            if is_implied or (node.op_type, name) == ("Conv", "kernel_shape"):
                continue
            if parameter is None:
                values |= {name: value} if operator.parameters.takes_any_attribute else {}
                continue
            if parameter.wants_array and not isinstance(value, np.ndarray):
                value = transfer.from_python(value)
            if parameter.name in parameters or name in _IMPLIED:
                values[parameter.name] = parameter.from_host(value)
        formals = zip(operator.input_parameters, operator.signature.inputs, strict=True)
        texts = {p.name: "[]" for p, formal in formals if p and p.required and formal.variadic}
        first = None
        for index, type_ in enumerate(call.input_types):
            parameter, value = operator.input_parameter(index), node.inputs[index]
            if parameter is None:
                continue
            if operator.signature.input(index).variadic or parameter.variadic:
                items = ("None" if v is None else self._array(v) for v in node.inputs[index:])
                if texts.get(parameter.name, "[]") == "[]":
                    texts[parameter.name] = f"[{', '.join(items)}]"
            elif index in call.constants:
                values[parameter.name] = parameter.from_host(call.constants[index])
            elif value is not None and parameter.role is Role.HOST:
                texts[parameter.name] = self._host_argument(value, parameter)
            elif value is not None:
                texts[parameter.name] = self._array(value)
            if index == 0 and isinstance(type_, DataType) and parameter.role is Role.DEVICE:
                first = type_
        if node.op_type == "Reshape" and all(values.get("shape", [0])):
            values.pop("allowzero", None)
        for name, value in values.items():
            default = parameters[name].default if name in parameters else None
            if isinstance(value, Subgraph):
                texts[name] = self._body(value)
            elif name not in texts and (isinstance(value, np.ndarray) or value != default):
                texts[name] = self._literal(value, name)
        return texts, first

    def _body(self, subgraph: Subgraph) -> str:
        assert subgraph.part is not None
        own = subgraph.part.inputs[: len(subgraph.part.inputs) - len(subgraph.captures)]
        for value in own:
            self.arrays[value] = self.module.variable(identifier(value.name or "") or "x")
        lines, results = self._subgraph(subgraph.part)
        name, captured = self._function(
            "body", [self.arrays[v] for v in own], lines, tuple_of(results)
        )
        shapes = f"{literal(subgraph.input_shapes[:2])}, {literal(subgraph.output_shapes)}"
        return f"ops.{self._copier.standalone('Body')}(partial({name}, {captured}), {shapes})"

    def _if(self, node: ir.Node, branches: Mapping[str, Subgraph]) -> None:
        parts = {name: branches[name].part for name in ("then_branch", "else_branch")}
        condition: Any = node.inputs[0]
        size = None if sizes.is_open(self._size(condition)) else self._size(condition)
        size = size[0] if isinstance(size, tuple) else size
        if isinstance(size, bool):
            self._inline(parts["then_branch" if size else "else_branch"], (), node.outputs)  # type: ignore[arg-type]
            return
        texts, on_device, is_single = [], True, len(node.outputs) == 1
        for hint, part in parts.items():
            lines, results = self._subgraph(part)  # type: ignore[arg-type]
            on_device &= self.on_device.issuperset(results)
            result = results[0] if is_single and size else tuple_of(results)
            if size and (not lines or (len(lines) == 1 and lines[0].targets == [result])):
                texts.append(f"{lines[0].value}" if lines else result)
            else:
                name, captured = self._function(hint, [], lines, result)
                texts.append(f"{name}({captured})" if size else f"partial({name}, {captured})")
        if size:
            texts = [f"({x})" if " if " in x else x for x in (texts[0], size, texts[1])]
            text = "{} if {} else {}".format(*texts)
        else:
            name = self._copier.name(self._survey.calls[node].operator.kernel.function)
            text = (
                f"ops.{name}(ctx, {self._array(condition)}, {', '.join(texts)})" + "[0]" * is_single
            )
        self._assign(node, len(node.outputs), text, on_device)

    def _subgraph(self, part: Part) -> tuple[list[Line], list[str]]:
        outer, self.lines = self.lines, []
        self.write(part)
        results = list(map(self._array, part.outputs))
        lines, self.lines = self.lines, outer
        return needed(lines, " ".join(results)), results

    def _function(
        self, hint: str, inputs: Sequence[str], lines: Sequence[Line], result: str
    ) -> tuple[str, str]:
        """The name of a subgraph's function, and the arguments that come before its inputs."""
        text = " ".join([*(line.value for line in lines), result])
        captured = ["ctx", *["params"] * ("π" in text or ", params" in text)]
        captured += [x for x in free_variables(lines, result) if x not in inputs]
        return self.module.define(hint, [*captured, *inputs], lines, result), ", ".join(captured)


def _unwritable(bound: Bound) -> str | None:
    call = bound.call
    if not call.operator.is_built_in and not call.operator.from_function_body:
        return "its kernel is not built in"
    if call.bodies and not call.operator.from_function_body and call.operator.domain:
        return "it runs its subgraphs in a way of its own"
    if any(isinstance(x, str) and "fp4" in x for x in call.attributes.values()):
        return "it works on float4"
    for type_ in filter(None, [*call.input_types, *bound.output_types]):
        inner = getattr(type_, "element", type_)
        if inner not in _TYPES:
            return f"it works on {inner.name.lower() if isinstance(inner, DataType) else 'maps'}"
    return None


def _span(node: ir.Node) -> tuple[Any, Any]:
    return node.attributes.get_int("start", 0), node.attributes.get_int("end")


def _unmoved(parameters: Mapping[str, Parameter]) -> tuple[str, ...]:
    """Those that may get a NumPy array, and are to keep it."""
    return tuple(
        name
        for name, parameter in parameters.items()
        if parameter.role in (Role.CONDITION, Role.ANYWHERE)
        or get_origin(parameter.kind) is np.ndarray
    )


def _numbers(array: Any) -> str:
    """In the fewest digits that give the same float32."""
    return literal(
        (array.astype(str).astype(float) if array.dtype == np.float32 else array).tolist()
    )


def _numpy(text: str, dtype: np.dtype[Any], has_axes: bool) -> str:
    return f"np.array({text}, np.{dtype.name})" if has_axes else f"np.{dtype.name}({text})"


def _single_expression(function: Callable[..., Any], count: int) -> str | None:
    """What a definition returns, with {0}, {1}, ... for its inputs, if that is one operation."""
    source = textwrap.dedent(inspect.getsource(function))
    for name, value in inspect.getclosurevars(function).nonlocals.items():
        source = source.replace(
            f"getattr(ctx.xp, {name})", f"ctx.xp.{value}" if isinstance(value, str) else ""
        )
    tree: Any = ast.parse(source).body[0]
    names = [argument.arg for argument in tree.args.args[1:]]
    body = [ast.unparse(node) for node in tree.body if not isinstance(node, ast.Expr)]
    if len(body) != 1 or len(names) != count:
        return None
    text = re.sub(
        r"(?<!\.)\b\w+", lambda m: f"{{{names.index(m[0])}}}" if m[0] in names else m[0], body[0]
    )
    found = re.fullmatch(r"return (?:ctx\.)?([-~]\{0}|\{0} \S+ \{1}|xp\.\w+\([{}\d, ]+\))", text)
    return found and found[1]
