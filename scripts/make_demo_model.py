"""Train the demo's digit classifier, and write it and its held-out digits to onnx_aa/data.

Needs torch and scikit-learn. The digits are scikit-learn's copy of the test set of "Optical
Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from the UCI Machine
Learning Repository.
"""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

DATA = Path(__file__).resolve().parents[1] / "onnx_aa" / "data"
HELD_OUT = 200
EPOCHS = 20
DESCRIPTION = (
    "Classifies 8 x 8 images of handwritten digits, with pixels from 0 (blank) to 1 (ink). "
    'Trained on "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), '
    "UCI Machine Learning Repository, as distributed with scikit-learn."
)


def train(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for block, (before, after) in enumerate([(1, 16), (16, 32)], start=1):
        layers[f"conv{block}"] = nn.Conv2d(before, after, 3, padding=1, bias=False)
        layers[f"norm{block}"] = nn.BatchNorm2d(after)
        layers[f"relu{block}"] = nn.ReLU()
        layers[f"pool{block}"] = nn.MaxPool2d(2)
    layers["flatten"] = nn.Flatten()
    layers["classifier"] = nn.Linear(32 * 2 * 2, 10)
    network = nn.Sequential(layers)

    optimizer = torch.optim.AdamW(network.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.split(torch.randperm(len(images)), 64):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(network(images[batch]), labels[batch])
            torch.autograd.backward(loss)
            optimizer.step()
        schedule.step()
    return network.eval()


def to_onnx(network: nn.Module) -> onnx.ModelProto:
    """Build the graph directly: exporters fold BatchNormalization away and rename the weights."""
    weights = {
        name: tensor.numpy()
        for name, tensor in network.state_dict().items()
        if tensor.is_floating_point()
    }
    nodes: list[onnx.NodeProto] = []

    def add(op_type: str, name: str, output: str = "", **attributes: Any) -> None:
        # torch lists a layer's weights in the order in which its ONNX operator takes them.
        own = [weight for weight in weights if weight.startswith(f"{name}.")]
        source = nodes[-1].output[0] if nodes else "images"
        nodes.append(
            helper.make_node(op_type, [source, *own], [output or name], name, **attributes)
        )

    for block in (1, 2):
        add("Conv", f"conv{block}", kernel_shape=[3, 3], pads=[1, 1, 1, 1])
        add("BatchNormalization", f"norm{block}")
        add("Relu", f"relu{block}")
        add("MaxPool", f"pool{block}", kernel_shape=[2, 2], strides=[2, 2])
    add("Flatten", "flatten", "features")
    add("Gemm", "classifier", "logits", transB=1)
    add("Softmax", "softmax", "probabilities")

    graph = helper.make_graph(
        nodes,
        "digits",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 1, 8, 8])],
        [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", 10])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model_gen_version(
        graph,
        opset_imports=[helper.make_opsetid("", 17)],
        producer_name="onnx_aa",
        doc_string=DESCRIPTION,
    )


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The order of sums, and so the weights, depend on the thread count.
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    labels = digits.target.astype(np.int64)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, labels, test_size=HELD_OUT, stratify=labels, random_state=0
    )
    network = train(torch.from_numpy(train_images), torch.from_numpy(train_labels))
    model = to_onnx(network)
    onnx.checker.check_model(model, full_check=True)

    DATA.mkdir(exist_ok=True)
    onnx.save(model, DATA / "digits.onnx")
    np.savez_compressed(DATA / "digits.npz", images=test_images, labels=test_labels)
    predicted = network(torch.from_numpy(test_images)).argmax(dim=1).numpy()
    print(f"{np.sum(predicted == test_labels)} of {HELD_OUT} held-out digits are right.")


if __name__ == "__main__":
    main()
