"""Fine-tune an ONNX model with a torch optimiser, and save it as ONNX."""

import argparse
from pathlib import Path

import digits
import torch

import onnx_aa as aa

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path, help="the ONNX file to write")
parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
arguments = parser.parse_args()

# The loss wants logits, so the model is cut before its Softmax.
module = aa.to_torch(digits.MODEL, outputs=["logits"]).to(getattr(torch, arguments.dtype))
images, labels = map(torch.from_numpy, digits.TRAINING)
optimiser = torch.optim.Adam(module.parameters(), lr=0.01)
for _ in range(40):
    (logits,) = module(images)
    loss = torch.nn.functional.cross_entropy(logits.float(), labels)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

# The file gets the whole model, in its original float32.
aa.save(digits.MODEL, module, arguments.output)
digits.report(arguments.output)
