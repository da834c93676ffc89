"""Valid eager calls of every operator, from the node cases and from examples."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np
import onnx

from onnx_aa.core import transfer
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.parameters import Role
from onnx_aa.kernels._kernel import KERNELS
from tests.backends.transforms.examples import MORE_EXAMPLES
from tests.node_cases import data_sets, node_cases
from tests.schema_examples import EXAMPLES
from tests.support import Runner

ON_NUMPY = Runner("numpy").__enter__()
"""Gives the expected values. The node cases hold NumPy's results to ONNX's."""
_PLAIN = {"float32", "float64", "bool", "int8", "uint8", "int16", "int32", "int64"}
"""The dtypes that torch and JAX both compute in, less the halves, whose rounding is coarse."""
_MOST_ELEMENTS = 5000


@dataclass(frozen=True)
class Call:
    name: str
    domain: str
    op_type: str
    opset: int
    inputs: tuple = field(repr=False)
    keywords: dict = field(repr=False)
    gives_floats: bool = True

    @cached_property
    def operator(self):
        return registry.resolve(self.op_type, self.domain, self.opset)

    @property
    def tensors(self):
        """The positions of the arrays, or lists of them, that are no host parameters."""
        return [i for i, x in enumerate(self.inputs) if leaves(x) and not self._is_parameter(i)]

    @property
    def is_traceable(self):
        kernel = self.operator.kernel
        reads_values = kernel.data_dependent and not kernel.traceable_if(self.keywords)
        return self.operator.has_bodies or not (reads_values or kernel.host_only)

    @property
    def floats(self):
        return [i for i in self.tensors if has_floats(self.inputs[i])]

    def with_inputs(self, replacements):
        return replace(self, inputs=tuple(replacements.get(*x) for x in enumerate(self.inputs)))

    def run(self, runner):
        """The outputs as a flat list of the runner's arrays. Host parameters stay on the host."""
        inputs = [
            x.tolist() if isinstance(x, np.ndarray) and self._is_parameter(i) else x
            for i, x in enumerate(self.inputs)
        ]
        options = {"domain": self.domain, "opset": self.opset, **self.keywords}
        return leaves(runner.call(self.op_type, *inputs, **options))

    def _is_parameter(self, index):
        return self.operator.role(index) in (Role.HOST, Role.CONDITION)


def leaves(value):
    """The arrays in nested lists."""
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value] if hasattr(value, "shape") else []


def has_floats(value):
    return any(x.dtype.kind == "f" for x in leaves(value))


def each(function, value):
    """Apply a function to an array, or to each one of a sequence."""
    return [function(x) for x in value] if isinstance(value, list) else function(value)


def jitter(x, random):
    """Floats near x, without its ties and off its kinks, but within the same domain."""
    if x.dtype.kind != "f":
        return x
    shrink, shift = random.uniform(0.2, 1, (2, *x.shape))
    return np.asarray(x * (1 - 0.1 * shrink) + 0.03 * shift, dtype=x.dtype)


@cache
def calls_by_operator():
    """By domain and name, those with the most inputs and attributes first."""
    found = defaultdict(list)
    for call in [*_from_examples(), *_from_cases()]:
        arrays = leaves(call.inputs)
        is_plain = all(x.dtype.name in _PLAIN and 0 < x.size <= _MOST_ELEMENTS for x in arrays)
        if is_plain and all(np.abs(x, dtype=float).max() < 1e4 for x in arrays):
            found[call.domain, call.op_type].append(call)
    return {key: sorted(found[key], key=_richness, reverse=True) for key in sorted(found)}


def _richness(call):
    return call.name in MORE_EXAMPLES, len(call.tensors), len(call.keywords)


def _from_examples():
    domains = {op_type: domain for domain, op_type in sorted(KERNELS, reverse=True)}
    for (op_type, version), (inputs, keywords, expected) in EXAMPLES.items():
        name, floats = f"{op_type}-{version}", has_floats(expected)
        yield Call(name, domains[op_type], op_type, version, inputs, keywords, floats)
    for name, (domain, op_type, inputs, keywords) in MORE_EXAMPLES.items():
        keywords = dict(keywords)
        opset = keywords.pop("opset", None) or registry.newest_opset(domain, op_type)
        yield Call(name, domain, op_type, opset, inputs, keywords)


def _from_cases():
    for name, case in node_cases().items():
        node, *others = case.model.graph.node
        if others or "_expanded" in name:
            continue
        feeds, expected = next(data_sets(case))
        if not all(y.dtype.name in _PLAIN for y in leaves(expected)):
            continue
        inputs = tuple(feeds.get(value) for value in node.input)
        keywords = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        opset = next(o.version for o in case.model.opset_import if o.domain == node.domain)
        keywords["outputs"] = len(node.output)
        if not any(transfer.is_sequence(x) and not leaves(x) for x in inputs):
            yield Call(
                name, node.domain, node.op_type, opset, inputs, keywords, has_floats(expected)
            )
