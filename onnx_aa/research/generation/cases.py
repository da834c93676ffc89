"""Turns what a recipe draws into a one-node model with its feeds and expected outputs."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import chain, combinations, islice
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_ir import DataType

from onnx_aa.api.session import Session
from onnx_aa.api.stored import type_proto
from onnx_aa.core.errors import Error, InvalidArgumentError
from onnx_aa.core.output import replacing
from onnx_aa.core.transfer import type_of
from onnx_aa.core.value_types import FLOATS, HALVES, Value, element_type
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.operator import Operator, qualified_name
from onnx_aa.dispatch.signature import to_data_type
from onnx_aa.research.generation.draw import RECIPES, Draw, generic, has_nan, limits, types_of
from onnx_aa.research.generation.hard import HARD_RECIPES
from onnx_aa.research.generation.schedule import Focus, focus_of
from onnx_aa.research.oracle import oracle
from onnx_aa.research.test_data import write_case

_USUAL_OPSET = 21
"""The default domain's, in a model of another domain's operator."""


def one_node_model(draw: Draw, name: str) -> tuple[onnx.ModelProto, dict[str, Value]]:
    """The model, without the types of its outputs, and its feeds."""
    operator, signature = draw.operator, draw.signature
    names = [""] * (max(draw.inputs, default=-1) + 1)
    feeds, inputs, constants = {}, [], []
    for index, value in sorted(draw.inputs.items()):
        formal = signature.input(index)
        names[index] = f"{formal.name}_{index}" if formal.variadic else formal.name
        if index in draw.constants and index not in draw.declared and len(draw.inputs) > 1:
            constants.append(numpy_helper.from_array(value, names[index]))
            continue
        feeds[names[index]] = value
        type_ = draw.declared[index] if index in draw.declared else _type_proto(value)
        inputs.append(helper.make_value_info(names[index], type_))
    feeds.update(draw.captured)
    inputs += [helper.make_value_info(key, _type_proto(x)) for key, x in draw.captured.items()]

    results = [f"output_{index}" * (index >= draw.skipped) for index in range(draw.outputs)]
    node = helper.make_node(operator.op_type, names, results, name, domain=operator.domain)
    for key, value in sorted(draw.attributes.items()):
        declared = signature.attributes.get(key)
        node.attribute.append(_attribute(key, value, declared and declared.type))
    outputs = [helper.make_empty_tensor_value_info(result) for result in results if result]
    opsets = {"": _USUAL_OPSET, operator.domain: operator.opset}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    # The oldest that fits, so that old runtimes load old opsets. ONNX's table lacks some.
    oldest = helper.find_min_ir_version_for(imports, ignore_unknown=True)
    if constants:  # Before version 4, an initializer must be an input too.
        oldest = max(oldest, 4)
    is_draft = opsets[""] > onnx.defs.onnx_opset_version()
    model = helper.make_model(
        helper.make_graph([node], name, inputs, outputs, constants),
        opset_imports=imports,
        ir_version=onnx.IR_VERSION if is_draft else oldest,
        producer_name="onnx_aa",
    )
    return model, feeds


def declare_outputs(model: onnx.ModelProto, outputs: Sequence[Value]) -> None:
    """Tensors are declared as they came out. Only inference can tell an optional from them."""
    inferred = onnx.shape_inference.infer_shapes(model).graph.output
    for declared, guess, value in zip(model.graph.output, inferred, outputs, strict=True):
        is_container = guess.type.WhichOneof("value") not in (None, "tensor_type")
        declared.type.CopyFrom(guess.type if is_container else _type_proto(value))


def inferred_types(model: onnx.ModelProto, feeds: Mapping[str, Value]) -> list[onnx.TypeProto]:
    """What ONNX infers for the outputs when it knows the values of the inputs too."""
    known = deepcopy(model)
    for output in known.graph.output:
        output.ClearField("type")
    for declared in known.graph.input:
        if declared.type.HasField("tensor_type"):
            constant = numpy_helper.from_array(feeds[declared.name], declared.name)
            known.graph.initializer.append(constant)
    inferred = onnx.shape_inference.infer_shapes(known, check_type=True, strict_mode=True)
    return [output.type for output in inferred.graph.output]


def function_body(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """The model with its node replaced by a call of the schema's function body, if there is one."""
    expanded = deepcopy(model)
    (node,) = expanded.graph.node
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    if not onnx.defs.has(node.op_type, opsets[node.domain], node.domain):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain)
    given = {attribute.name for attribute in node.attribute}
    defaults = (a.default_value for name, a in schema.attributes.items() if name not in given)
    node.attribute.extend(default for default in defaults if default.type)

    if schema.has_function:
        body = schema.function_body
    elif schema.has_context_dependent_function:
        declared = {value.name: value.type for value in model.graph.input}
        for tensor in model.graph.initializer:
            declared[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        types = [declared.get(name, onnx.TypeProto()).SerializeToString() for name in node.input]
        newest = max(schema.context_dependent_function_opset_versions)
        body = onnx.FunctionProto.FromString(
            schema.get_context_dependent_function_with_opset_version(
                newest, node.SerializeToString(), types
            )
        )
    else:
        return None
    if not body.node:
        return None
    # A body lists outputs that it computes only on request, and has any subgraph written in.
    del body.output[len(node.output) :]
    for subgraph in [a for a in node.attribute if a.type == a.GRAPH and not schema.has_function]:
        node.attribute.remove(subgraph)
    body.name, body.domain = node.op_type, "function.body"
    node.domain = body.domain
    opsets |= {entry.domain: entry.version for entry in body.opset_import} | {body.domain: 1}
    del expanded.opset_import[:]
    expanded.opset_import.extend(helper.make_opsetid(*entry) for entry in opsets.items())
    expanded.functions.append(body)
    expanded.ir_version = onnx.IR_VERSION
    return expanded


def _type_proto(value: Value) -> onnx.TypeProto:
    return type_proto(type_of(value), None if isinstance(value, list) else np.shape(value))


def _attribute(name: str, value: Any, kind: Any) -> onnx.AttributeProto:
    if kind == onnx.AttributeProto.FLOAT:
        value = float(value)
    elif kind == onnx.AttributeProto.FLOATS:
        value = [float(item) for item in value]
    elif isinstance(value, np.ndarray):
        value = numpy_helper.from_array(value)
    return helper.make_attribute(name, value)


TOLERANCES = {
    DataType.BFLOAT16: 5e-2,
    DataType.FLOAT16: 1e-2,
    DataType.FLOAT: 1e-4,
    DataType.COMPLEX64: 1e-4,
    DataType.DOUBLE: 1e-6,
}
"""Relative, by the coarsest type of a case. Attributes are float32, which bounds that of double."""
_ULPS, _ULPS_OF_HALVES = 16, 2
"""For hard cases. Halves are computed in float32, so little but their last rounding counts."""
_FLUSHED = 1024
"""Libraries flush subnormal numbers to zero, even those that a factor would bring back."""
_DRAWS_PER_FOCUS, _CANDIDATES = 40, 16


@dataclass(frozen=True, eq=False)
class Case:
    """A one-node model, its feeds, and the outputs to expect within `rtol` and `atol`."""

    name: str
    model: onnx.ModelProto = field(repr=False)
    feeds: dict[str, Value] = field(repr=False)
    outputs: list[Value] = field(repr=False)
    rtol: float
    atol: float
    choice: str | None
    """What the specification leaves open in this case, if anything."""
    hard: bool = False
    """Whether it has extreme values or long axes, and a tolerance of a few ULPs."""

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the case into `folder`, in ONNX's test-data layout, with the rest in data.json."""
        path = write_case(folder, self.model, self.feeds, self.outputs)
        data = {"rtol": self.rtol, "atol": self.atol, "choice": self.choice}
        with replacing(path / "data.json") as file:
            file.write_text(json.dumps(data))
        return path


def cases(
    op: str,
    opset: int | None = None,
    dtypes: Iterable[Any] | None = None,
    seed: int = 0,
    *,
    count: int = 20,
    choices: bool = False,
    hard: bool = True,
) -> Iterator[Case]:
    """Generate test cases for an operator. The same arguments give the same cases.

    Args:
        op: An operator, as `Op` or `domain.Op`.
        opset: The opset of the models. By default, that of the operator's newest version.
        dtypes: Element types. Each input that can have one of them does.
        seed: Another seed gives other cases.
        count: How many to generate.
        choices: Include the cases whose answer the specification leaves open.
        hard: Make every second case a hard one, if the operator has such cases.
    """
    operator = find_operator(op, opset)
    check_series(seed, count)
    wanted = _wanted_types(operator, dtypes)
    floats = _hard_types(operator, wanted) if hard else set()
    plain = _generate(operator, wanted, seed, count, choices)
    if not floats:
        return plain
    pairs = zip(plain, hard_cases(operator, floats, seed, count), strict=False)
    return islice(chain.from_iterable(pairs), count)


def check_series(seed: int, count: int) -> None:
    for name, value in {"seed": seed, "count": count}.items():
        if not isinstance(value, int) or not 0 <= value < 2**32:
            raise InvalidArgumentError(f"{name} is {value!r}. Give an integer from 0 to 2**32 - 1.")


def find_operator(op: str, opset: int | None) -> Operator:
    domain, _, op_type = op.rpartition(".")
    if not domain:
        homes = (d for d in registry.KNOWN_OPSETS if op_type in registry.operator_names(d))
        domain = next(homes, "")
    domain = registry.canonical_domain(domain)
    if opset is None:
        opset = registry.newest_opset(domain, op_type)
        while onnx.defs.has(op_type, opset, domain):
            schema = onnx.defs.get_schema(op_type, opset, domain)
            opset = schema.since_version - schema.deprecated
            if not schema.deprecated:
                break
    return registry.resolve(op_type, domain, opset)


def case_from(operator: Operator, arguments: Mapping[str, Any], name: str) -> Case:
    """The case for the user's own inputs and attributes, by name."""
    draw = Draw(operator, np.random.RandomState(0), ())
    inputs = [formal.name for formal in operator.signature.inputs]
    for key, value in arguments.items():
        if key in inputs:
            is_variadic = operator.signature.inputs[inputs.index(key)].variadic
            arrays = map(np.asarray, value if is_variadic else [value])
            draw.inputs.update(enumerate(arrays, inputs.index(key)))
        else:
            draw.attributes[key] = value
    return _finish(draw, name)


def _wanted_types(operator: Operator, dtypes: Iterable[Any] | None) -> set[DataType]:
    if dtypes is None:
        return set()
    is_single = isinstance(dtypes, str | type | np.dtype | int)
    wanted = {to_data_type(dtype) for dtype in ([dtypes] if is_single else dtypes)}
    signature = operator.signature
    allowed = set().union(*map(types_of, signature.inputs + signature.outputs))
    if not wanted & allowed:
        asked, known = (", ".join(sorted(t.name.lower() for t in s)) for s in (wanted, allowed))
        raise InvalidArgumentError(f"{operator} takes none of [{asked}]. Choose from: {known}.")
    return wanted


def _hard_types(operator: Operator, wanted: set[DataType]) -> set[DataType]:
    """The types that its hard cases may have. The recipes know ONNX's own schemas alone."""
    if operator.domain or not operator.schema or operator.op_type not in HARD_RECIPES:
        return set()
    return types_of(operator.signature.inputs[0]).intersection(FLOATS, wanted or FLOATS)


def hard_cases(operator: Operator, dtypes: set[DataType], seed: int, count: int) -> Iterator[Case]:
    op = operator.op_type
    for index in range(count):
        rng = np.random.RandomState([seed, crc32(op.encode()), operator.opset, index, 1])
        draw = Draw(operator, rng, dtypes)
        draw.ulps, draw.slack = _ULPS, 0
        HARD_RECIPES[op](draw)
        yield _finish(draw, f"test_{op}_opset{operator.opset}_seed{seed}_hard{index}")


def _generate(
    operator: Operator, dtypes: set[DataType], seed: int, count: int, choices: bool
) -> Iterator[Case]:
    op = qualified_name(operator.domain, operator.op_type)
    seen: Counter[object] = Counter()
    for index in range(count):
        # RandomState, because NumPy keeps its streams the same from release to release.
        rng = np.random.RandomState([seed, crc32(op.encode()), operator.opset, index])
        name = f"test_{op.replace('.', '_')}_opset{operator.opset}_seed{seed}_{index}"
        focus, refusal = focus_of(index, seed + operator.opset), None
        # A focus gives way where the specification decides no case that has it.
        eased = [focus, replace(focus, types=()), *[Focus()] * 4]
        groups = (_draws(operator, rng, dtypes, one, choices) for one in eased)
        ranked = (_by_novelty(islice(g, min(2 + 3 * index, _CANDIDATES)), seen) for g in groups)
        for draw, traits in chain.from_iterable(ranked):
            try:
                case = _finish(draw, name)
            except Error as error:
                if op in RECIPES or _is_valid(draw, error):
                    error.locate(name)
                    raise
                refusal = error
                continue
            seen.update(traits)
            yield case
            break
        else:
            if not index:
                raise _no_cases(operator, refusal) from refusal


def _draws(
    operator: Operator,
    rng: np.random.RandomState,
    dtypes: set[DataType],
    focus: Focus,
    choices: bool,
) -> Iterator[Draw]:
    recipe = RECIPES.get(qualified_name(operator.domain, operator.op_type), generic)
    every = focus.non_finite
    for _ in range(_DRAWS_PER_FOCUS):
        draw = Draw(operator, rng, dtypes, focus)
        with np.errstate(all="ignore"):
            recipe(draw)
        if choices or not draw.choice:
            yield draw
        if draw.choice:  # Many operators leave NaN open, and some the infinities too.
            focus = replace(focus, non_finite=focus.non_finite[1:] if focus.non_finite else every)


def _by_novelty(draws: Iterable[Draw], seen: Counter[object]) -> list[tuple[Draw, list[Any]]]:
    """The draws with their traits. Those with the most new traits, and pairs of them, lead.

    This is the greedy way to a covering array: it tries each value of an attribute before it
    repeats one, and then each value beside each of another attribute.
    """
    scored = []
    for draw in draws:
        singles = list(_traits(draw).items())
        pairs = list(combinations(singles, 2))
        shapes = [x.shape for x in draw.inputs.values() if isinstance(x, np.ndarray)]
        has_sizes = any(size in shape for size in draw.focus.sizes for shape in shapes)
        modes = sum(not seen[trait] for trait in singles if isinstance(trait[1], str))
        novelty = sum(len(singles) / 4 ** seen[trait] for trait in singles)
        novelty += sum(1 / 4 ** seen[pair] for pair in pairs)
        scored.append(((modes, has_sizes, novelty), draw, [*singles, *pairs]))
    return [entry[1:] for entry in sorted(scored, key=lambda entry: entry[0], reverse=True)]


def _traits(draw: Draw) -> dict[object, object]:
    """What a kernel may branch on. An argument that is left out has the trait None."""
    traits: dict[object, object] = {"outputs": draw.outputs, "choice": (draw.choice,)}
    for name in draw.signature.attributes:
        value = draw.attributes.get(name, draw.signature.attributes[name].default)
        if isinstance(value, list) and value and isinstance(value[0], int):
            value = min(value) < 0, min(max(value), 3), len(set(value)) > 1
        elif not isinstance(value, str | int | None):
            value = name in draw.attributes, isinstance(value, float) and value > 0
        traits[name] = value
    for index in range(max(len(draw.signature.inputs), len(draw.inputs))):
        x = draw.inputs.get(index)
        traits[index] = None
        if isinstance(x, np.ndarray):
            traits[index] = x.dtype
            traits[index, "rank"] = x.ndim, x.shape[-1:] == (1,)
            is_float = x.dtype.kind == "f"
            traits[index, "finite"] = is_float and (has_nan(x), np.isinf(x).any())
    return {**traits, **{("recipe", name): value for name, value in draw.traits.items()}}


def _no_cases(operator: Operator, refusal: Error | None) -> InvalidArgumentError:
    if refusal is None:
        return InvalidArgumentError(
            f"every case of {operator} with these types rests on our choice. Ask for other types, "
            "or include such cases with `choices`."
        )
    return InvalidArgumentError(
        f"{operator} took none of the arguments that were guessed from its schema. Give "
        f"`check_operator` some `examples`. The last refusal was: {refusal}"
    )


def _is_valid(draw: Draw, error: Error) -> bool:
    """Whether a kernel broke on guessed arguments that its function body takes."""
    model, feeds = one_node_model(draw, "guess")
    is_deliberate = isinstance(error, InvalidArgumentError) and error.__cause__ is None
    body = None if is_deliberate else function_body(model)
    try:
        return bool(body and Session(body, "numpy", optimize=False, native=False).run(None, feeds))
    except Error:
        return False


def _finish(draw: Draw, name: str) -> Case:
    model, feeds = one_node_model(draw, name)
    outputs = oracle(model, feeds)
    declare_outputs(model, outputs)
    values = [*draw.inputs.values(), *draw.captured.values(), *outputs]
    types = {draw.precision, *(element_type(type_of(x)) for x in values)}
    rtol, floor = (0.0, 0.0) if draw.is_exact else _tolerance(types, draw.ulps)
    is_hard = draw.ulps is not None
    return Case(name, model, feeds, outputs, rtol, rtol * draw.slack + floor, draw.choice, is_hard)


def _tolerance(types: set[DataType], ulps: int | None) -> tuple[float, float]:
    """The relative tolerance, and the least absolute one."""
    if ulps is None:
        return max(TOLERANCES.get(type_, 0.0) for type_ in types), 0.0
    rtol = floor = 0.0
    for type_ in types.intersection(FLOATS):
        eps, tiny, _ = limits(type_)
        rtol = max(rtol, eps * (_ULPS_OF_HALVES if type_ in HALVES else ulps))
        floor = max(floor, tiny * (2 * eps if type_ == DataType.FLOAT16 else _FLUSHED))
    return rtol, floor
