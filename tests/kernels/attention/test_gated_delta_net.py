"""GatedDeltaNet, against onnxruntime."""

import numpy as np
import pytest

import onnx_aa as aa
from tests.kernels.floats import assert_microsoft_agrees, int32, normal

pytestmark = pytest.mark.full_on_jax

Q, K = normal(2, 6, 2, 4) / 2
V, STATE = normal(6, 4, 3), normal(2, 4, 3, 4)
DECAY, BETA = -np.abs(normal(6, 4)), np.abs(normal(6, 4, seed=1)) / 2


def agrees(backend, *inputs, **attributes):
    assert_microsoft_agrees(backend, "GatedDeltaNet", *inputs, outputs=2, **attributes)


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
def test_each_rule(backend, rule):
    gates = DECAY if "gated" in rule else None, BETA if "delta" in rule else None
    agrees(backend, Q, K, V, None, *gates, STATE, update_rule=rule, scale=0.25)


@pytest.mark.parametrize("bounds", [(0, 2, 6), (0, 0, 6)])
@pytest.mark.parametrize("state", [STATE, None], ids=["state", "no state"])
def test_items_of_different_lengths(backend, bounds, state):
    agrees(backend, Q, K, V, int32(*bounds), DECAY, BETA, state)


def test_a_batch_axis_and_packed_inputs(backend):
    q, k, v, decay, beta = (x.reshape(2, 3, *x.shape[1:]) for x in (Q, K, V, DECAY, BETA))
    agrees(backend, q, k, v, None, decay, beta)
    packed = np.concatenate([x.reshape(6, -1) for x in (Q, K, V)], axis=1)
    agrees(backend, packed, None, None, None, DECAY, BETA, STATE)
    agrees(backend, packed.reshape(2, 3, -1), None, None, None, decay, beta, STATE)


@pytest.mark.parametrize("activation", ["qwen", "sigmoid"])
@pytest.mark.parametrize(("decay", "bias"), [((), (4,)), ((4,), (4,)), ((4,), (16,))])
def test_gates_and_norms(backend, activation, decay, bias):
    inputs = (Q, K * np.float32([1e-6, 1])[:, None], V, None, normal(6, 4, *decay), normal(6, 4))
    options = {"gate_activation": activation, "beta_activation": "sigmoid", "qk_l2_norm": 1}
    agrees(backend, *inputs, STATE, normal(4), normal(*bias, seed=1), **options)


@pytest.mark.parametrize(
    ("bounds", "state", "attributes", "message"),
    [
        (int32(0, 4, 3, 6), None, {}, "Give bounds that rise"),
        (int32(0, 7), None, {}, "Give bounds that rise"),
        (None, None, {}, "whose batch divides it"),
        (int32(0, 6), STATE, {}, r"Give it the shape \[1, heads"),
        (None, STATE, {"gate_activation": "kda"}, 'Give "a_log" and "dt_bias"'),
        (None, STATE, {"state_update_capacity": 2}, '"state_update_capacity" is not supported'),
    ],
)
def test_refusals(bounds, state, attributes, message):
    inputs = (Q, K, V, bounds, DECAY, BETA, state)
    with pytest.raises(aa.InvalidArgumentError, match=message):
        aa.dispatch("GatedDeltaNet", *inputs, domain="com.microsoft", **attributes)
