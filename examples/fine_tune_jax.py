"""Fine-tune an ONNX model with `jax.grad`, and save it as ONNX."""

import argparse
from pathlib import Path

import digits
import jax
import jax.numpy as jnp

import onnx_aa as aa

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path, help="the ONNX file to write")
arguments = parser.parse_args()

# The loss wants logits, so the model is cut before its Softmax.
fn, params = aa.to_function(digits.MODEL, backend="jax", outputs=["logits"])


def loss(params, images, labels):
    (logits,) = fn(params, images)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


@jax.jit
def step(params, images, labels):
    gradients = jax.grad(loss)(params, images, labels)
    return jax.tree.map(lambda weight, gradient: weight - 0.05 * gradient, params, gradients)


for _ in range(100):
    params = step(params, *digits.TRAINING)

aa.save(digits.MODEL, params, arguments.output)
digits.report(arguments.output)
