"""Small torch modules with every kind of layer. Importing this loads torch."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.mlp = nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 8, bias=False))
        self.drop = nn.Dropout(0.25)

    def forward(self, x):
        return x + self.drop(self.mlp(self.norm(x)))


class Text(nn.Module):
    """Its head is tied to its embedding, `twice` is called so, and nothing calls `body`."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.body = nn.ModuleDict({"blocks": nn.ModuleList([Block(), Block()])})
        self.twice = nn.Linear(8, 8, bias=False)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        x = self.embed(x)
        for block in self.body["blocks"]:
            x = block(x)
        return self.head(self.twice(self.twice(x).tanh()))

    def example(self):
        return torch.randint(11, (2, 5))


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1, groups=2),
            nn.ReLU(),
            nn.BatchNorm2d(4),
            nn.ConvTranspose2d(4, 4, 3, stride=2, padding=1, output_padding=1),
            nn.GroupNorm(2, 4),
            nn.InstanceNorm2d(4, affine=True),
            nn.AdaptiveMaxPool2d(2),
        )
        self.classifier = nn.Linear(16, 3)

    def forward(self, x):
        return self.classifier(self.features(x).flatten(1))

    def example(self):
        return torch.randn(3, 2, 4, 4)


class Folded(nn.Sequential):
    def __init__(self):
        pairs = [(nn.Conv2d(2, 2, 1, bias=False), nn.BatchNorm2d(2)) for _ in range(2)]
        super().__init__(*pairs[0], *pairs[1])

    def example(self):
        return torch.randn(3, 2, 4, 4)


def export(module, path, dynamo=False, **options):
    """Returns the example that it was exported with."""
    x = module.example()
    torch.onnx.export(
        module, (x,), path, input_names=["x"], dynamo=dynamo, verbose=False, **options
    )
    return x
