"""Time a training step of `aa.to_torch`'s modules, as a multiple of the original torch module's.

A step is a forward pass, a backward pass and an update by SGD. The originals are in eval mode, in
which they were exported, so that all compute the same.
"""

from argparse import ArgumentParser
from collections.abc import Callable, Mapping

import torch

import onnx_aa as aa
from benchmarks.models import MODELS, relative_error, sources
from benchmarks.tables import print_header, print_row
from onnx_aa.research.profile import ROUNDS, interleave

ORIGINALS = {"minilm": sources.minilm_module, "resnet50": sources.resnet50_module}


def training_step(
    module: torch.nn.Module, feeds: Mapping[str, torch.Tensor]
) -> Callable[[], torch.Tensor]:
    """The step returns the module's output. Its rate is 0, so that every step is the same."""
    optimiser = torch.optim.SGD(module.parameters(), lr=0.0)

    def step() -> torch.Tensor:
        y = module(**feeds)[0]
        optimiser.zero_grad()
        y.square().mean().backward()
        optimiser.step()
        return y.detach()

    return step


def steps(name: str, device: str) -> dict[str, Callable[[], torch.Tensor]]:
    model = MODELS[name]
    modules = {
        "original": ORIGINALS[name]().model,
        "default": aa.to_torch(model.path()),
        "layers": aa.to_torch(model.path(), layers=True),
    }
    feeds = {key: torch.from_numpy(x).to(device) for key, x in model.feeds().items()}
    return {kind: training_step(module.to(device), feeds) for kind, module in modules.items()}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=ORIGINALS, default=list(ORIGINALS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    print_header(["model", "original (ms)", "to_torch", "to_torch(layers=True)"])
    for name in arguments.models:
        # Reading the result makes the host wait for the device.
        runs = {
            k: lambda step=step: step().cpu() for k, step in steps(name, arguments.device).items()
        }
        expected, *others = (run() for run in runs.values())
        if (error := max(relative_error(y, expected) for y in others)) > 1e-2:
            raise SystemExit(f"{name} is off by {error:.1e}.")
        original, *ours = interleave(runs, arguments.rounds).values()
        print_row([name, f"{original * 1e3:.1f}", *(f"{time / original:.2f}" for time in ours)])


if __name__ == "__main__":
    main()
