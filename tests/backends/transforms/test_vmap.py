"""Every operator under `vmap`, against one NumPy call for each item of the batch."""

import numpy as np
import pytest

from onnx_aa.dispatch import registry
from onnx_aa.dispatch.parameters import Role
from onnx_aa.kernels._kernel import KERNELS
from scripts import operators_page
from tests.backends.transforms.calls import ON_NUMPY, calls_by_operator, each, jitter, leaves
from tests.backends.transforms.libraries import at_once, vmap
from tests.support import assert_matches


def is_batchable(call):
    is_repeatable = not call.operator.kernel.random or "seed" in call.keywords
    return call.tensors and call.is_traceable and is_repeatable


CALLS = {key: list(filter(is_batchable, calls)) for key, calls in calls_by_operator().items()}


def check(runner, call, batched):
    """The inputs at these positions have a batch axis. The others are shared."""
    random = np.random.default_rng(0)
    items = [
        {
            index: each(lambda x: jitter(np.asarray(x), random), call.inputs[index])
            for index in batched
        }
        for _ in range(2)
    ]
    results = [call.with_inputs(item).run(ON_NUMPY) for item in items]

    def stacked(index):
        first, second = (leaves(item[index]) for item in items)
        arrays = [runner.array(np.stack(pair)) for pair in zip(first, second, strict=True)]
        return arrays if isinstance(call.inputs[index], list) else arrays[0]

    function = at_once(runner, vmap(runner, lambda item: call.with_inputs(item).run(runner)))
    actual = function({index: stacked(index) for index in batched})
    expected = [np.stack(pair) for pair in zip(*results, strict=True)]
    assert_matches(actual, expected, rtol=1e-4, atol=1e-4)


def chosen(start, stop, marks=()):
    calls = [call for calls in CALLS.values() for call in calls[start:stop]]
    return [pytest.param(call, id=call.name, marks=marks) for call in calls]


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize("call", chosen(0, 1)[::2] + chosen(0, 1, pytest.mark.full_on_jax)[1::2])
def test_call_is_batched(library, call):
    check(library, call, call.tensors)


@pytest.mark.only("torch")
@pytest.mark.parametrize("call", chosen(0, 1) + chosen(1, None, pytest.mark.full))
def test_each_input_is_batched_alone(backend, call):
    for index in call.tensors:
        check(backend, call, [index])


def test_every_other_operator_is_listed_as_untraceable():
    def has_tensor_inputs(domain, op_type):
        operator = registry.resolve(op_type, domain, registry.newest_opset(domain))
        return any(p.role in (Role.DEVICE, Role.ANYWHERE) for p in operator.input_parameters)

    known = {key for key in KERNELS if key[0] in registry.KNOWN_OPSETS}
    missing = {key[1] for key in known if not CALLS.get(key) and has_tensor_inputs(*key)}
    listed = {op_type for op_type, _ in operators_page.untraceable()}
    assert missing - listed == {
        "CategoryMapper",  # It has strings on one side, which the page rules out as a whole.
        "Gradient",  # It exists only within a graph.
    }
    assert listed - missing == {"RoiAlign"}  # It traces with a fixed sampling_ratio.
