"""Small float models with all the layers that onnxruntime's tools rewrite."""

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support import parse

_CONVNET = """
convnet (float[2, 8, 12, 12] x) => (float[2, 10] y) {
    c = Conv<pads = [1, 1, 1, 1]>(x, w_8_8_3_3, b_8)
    r = Relu(c)
    m = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
    d = Conv(m, w_8_8_1_1)
    leaky = LeakyRelu<alpha = 0.2>(d)
    sum = Add(leaky, m)
    gate = Sigmoid(d)
    gated = Mul(sum, gate)
    chosen = Where(mask, gated, sum)
    both = Concat<axis = 1>(chosen, leaky)
    a = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(both)
    g = GlobalAveragePool(a)
    rows = Flatten(g)
    h = Gemm<transB = 1>(rows, w_32_16, b_32)
    t = Tanh(h)
    logits = MatMul(t, w_32_10)
    y = Softmax(logits)
}
"""
_RECURRENT = """
recurrent (float[5, 2, 8] x) => (float[5, 2, 2, 16] y) {
    y = LSTM<hidden_size = 16, direction = "bidirectional">(x, w_2_64_8, w_2_64_16, b_2_128)
}
"""


def _from_text(text, file):
    """Weights are named for their shapes. Returns feeds."""
    random, model = np.random.default_rng(0), parse(text, opset=17)
    for name in dict.fromkeys(name for node in model.graph.node for name in node.input):
        if name.startswith(("w_", "b_")):
            weight = random.normal(0, 0.25, list(map(int, name.split("_")[1:])))
            model.graph.initializer.append(numpy_helper.from_array(weight.astype("f"), name))
        elif name == "mask":
            model.graph.initializer.append(numpy_helper.from_array(np.eye(6) == 0, name))
    onnx.save(model, file)
    shape = [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim]
    return {"x": random.normal(size=shape).astype(np.float32)}


def convnet(file):
    return _from_text(_CONVNET, file)


def recurrent(file):
    return _from_text(_RECURRENT, file)


def encoder(file, opset=11):
    """One layer of BERT, in the nodes and at the opset that the published exports have."""
    import torch
    from torch import nn

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places, self.types = (nn.Embedding(n, 32) for n in (50, 16, 2))
            self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))
            self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)
            self.norms = nn.ModuleList(nn.LayerNorm(32) for _ in range(3))
            self.register_buffer("positions", torch.arange(16)[None])

        def forward(self, input_ids, attention_mask, token_type_ids):
            def heads(x):
                return x.view(*x.size()[:-1], 2, 16).permute(0, 2, 1, 3)

            mask = (1.0 - attention_mask[:, None, None, :].to(torch.float32)) * -10000.0
            x = self.words(input_ids) + self.types(token_type_ids)
            x = self.norms[0](x + self.places(self.positions[:, : input_ids.size(1)]))
            scores = heads(self.q(x)) @ heads(self.k(x)).transpose(-1, -2) / 4.0 + mask
            y = (scores.softmax(-1) @ heads(self.v(x))).permute(0, 2, 1, 3)
            x = self.norms[1](self.out(y.reshape(*y.size()[:-2], 32)) + x)
            return self.norms[2](self.down(nn.functional.gelu(self.up(x))) + x)

    torch.manual_seed(0)
    module = Encoder().eval()
    for parameter in module.norms.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ids = np.random.default_rng(0).integers(50, size=(2, 6))
    mask = (np.arange(6) < [[6], [4]]).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    torch.onnx.export(
        module,
        tuple(map(torch.from_numpy, feeds.values())),
        file,
        input_names=list(feeds),
        dynamic_axes={name: {0: "batch", 1: "length"} for name in feeds},
        dynamo=False,
        opset_version=opset,
    )
    return feeds


def newer_encoder(file):
    """The N-bit quantiser raises a model's opset to 21, without converting its nodes."""
    return encoder(file, opset=18)
