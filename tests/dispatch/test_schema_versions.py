"""Every version of every schema binds and runs.

The node cases mostly use the newest opset. Each is carried back to every other version that can
say the same, and must give its expected values there. The rest have an example of their own.
"""

from collections import defaultdict
from functools import cache

import onnx
import pytest
from onnx import helper

from onnx_aa.dispatch import registry
from onnx_aa.kernels._kernel import KERNELS
from tests.node_cases import data_sets, node_cases, why_unmatchable
from tests.schema_examples import EXAMPLES
from tests.support import assert_matches

SCHEMAS = sorted(
    (s for s in onnx.defs.get_all_schemas_with_history() if s.name != "Gradient"),
    key=lambda s: (s.name, s.since_version),
)


@cache
def cases_by_operator():
    found = defaultdict(list)
    for name, case in sorted(node_cases().items()):
        if len(case.model.graph.node) == 1 and "expanded" not in name and not why_unmatchable(name):
            found[case.model.graph.node[0].op_type].append(case)
    return found


def formal(formals, index):
    return formals[min(index, len(formals) - 1)]


def carried_to(schema, case):
    """The case's model and feeds at the schema's version, or None if that cannot say the same."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    (node,) = model.graph.node
    (opset,) = (i for i in model.opset_import if i.domain == schema.domain)
    source = onnx.defs.get_schema(schema.name, opset.version, schema.domain)
    feeds, _ = next(data_sets(case))
    opset.version = schema.since_version

    for index, name in reversed(list(enumerate(node.input))):
        key = formal(source.inputs, index).name
        if key in schema.attributes:  # It was an attribute before it became an input.
            del node.input[index]
            if name:
                is_list = schema.attributes[key].type.name.endswith("S")
                if not is_list and feeds[name].size != 1:
                    return None
                value = feeds[name].ravel().tolist() if is_list else feeds[name].item()
                kind = int(schema.attributes[key].type)
                node.attribute.append(helper.make_attribute(key, value, attr_type=kind))
    for name, attribute in source.attributes.items():
        default = attribute.default_value
        is_given = any(given.name == name for given in node.attribute)
        if name in schema.attributes and default.name and not is_given:
            node.attribute.append(default)  # Defaults changed too.
    if "consumed_inputs" in schema.attributes:
        node.attribute.append(helper.make_attribute("consumed_inputs", [0]))
    try:
        onnx.checker.check_model(model, full_check=not schema.deprecated)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        if "deprecated" not in str(error):
            return None
    return (model, feeds) if types_fit(schema, model) else None


def types_fit(schema, model):
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    declared = {v.name: v.type for v in [*model.graph.input, *model.graph.output]}
    (node,) = model.graph.node
    for formals, names in ((schema.inputs, node.input), (schema.outputs, node.output)):
        for index, name in enumerate(names):
            variable = formal(formals, index).type_str
            if name and spell(declared[name]) not in allowed.get(variable, [variable]):
                return False
    return True


def spell(type_):
    if type_.HasField("tensor_type"):
        return f"tensor({onnx.TensorProto.DataType.Name(type_.tensor_type.elem_type).lower()})"
    if type_.HasField("sequence_type"):
        return f"seq({spell(type_.sequence_type.elem_type)})"
    return f"optional({spell(type_.optional_type.elem_type)})"


def test_walk_covers_the_whole_default_domain():
    default = [schema for schema in SCHEMAS if not schema.domain]
    assert (len({schema.name for schema in default}), len(default)) == (211, 645)


def marked(schema):
    """Binding is the same on every library, so JAX runs the newest kernel at one version."""
    name, version = schema.name, schema.since_version
    newest = onnx.defs.get_schema(name, domain=schema.domain).since_version
    starts = [since for since in KERNELS.get((schema.domain, name), ()) if since > version]
    is_repeated = version < newest and not starts and (name, version) not in EXAMPLES
    return pytest.param(
        schema, id=f"{name}-{version}", marks=[pytest.mark.full_on_jax] * is_repeated
    )


@pytest.mark.parametrize("schema", [*map(marked, SCHEMAS)])
def test_version_binds_and_runs(library, schema):
    key = (schema.name, schema.since_version)
    operator = registry.resolve(schema.name, schema.domain, schema.since_version)
    assert operator.is_built_in
    if key in EXAMPLES:
        inputs, keywords, expected = EXAMPLES[key]
        keywords = {"opset": schema.since_version, "domain": schema.domain, **keywords}
        assert_matches(library.run(schema.name, *inputs, **keywords), expected)
        return
    case, carried = next(
        (case, carried)
        for case in cases_by_operator()[schema.name]
        if (carried := carried_to(schema, case))
    )
    model, feeds = carried
    expected = next(data_sets(case))[1]
    assert_matches(library.run_model(model, feeds), expected, case.rtol, case.atol)
