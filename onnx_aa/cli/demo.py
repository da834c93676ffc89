"""Read handwritten digits with a small trained model, on every installed backend."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from importlib.resources import files
from timeit import repeat

import numpy as np

from onnx_aa.api.session import Session
from onnx_aa.cli._text import print_table
from onnx_aa.core.libraries import available_backends
from onnx_aa.core.transfer import to_numpy
from onnx_aa.core.value_types import HostArray

_SHOWN = 8
_SHADES = " .:*#"
_TOLERANCE = 1e-4


def add_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def main(arguments: Namespace) -> int:
    data = files("onnx_aa") / "data"
    model = (data / "digits.onnx").read_bytes()
    with (data / "digits.npz").open("rb") as file, np.load(file) as digits:
        images, labels = digits["images"], digits["labels"]
    print(f"A convolutional network reads {len(images)} handwritten digits. The first ones:\n")
    _draw(images[:_SHOWN, 0])

    results = {name: _classify(model, name, images) for name in available_backends()}
    differences = {name: np.abs(y - results["numpy"][0]).max() for name, (y, _) in results.items()}
    rows = []
    for name, (probabilities, seconds) in results.items():
        predictions = probabilities.argmax(axis=1)
        shown = " ".join(map(str, predictions[:_SHOWN]))
        right = f"{np.sum(predictions == labels)} of {len(labels)}"
        rows.append([name, shown, right, f"{differences[name]:.1e}", f"{seconds * 1e3:.1f} ms"])
    print_table(["backend", "predictions", "right", "difference from numpy", "time"], rows)

    if len(results) == 1:
        print("\nInstall torch or JAX to see the same kernels run there too.")
        return 0
    agree = all(difference <= _TOLERANCE for difference in differences.values())
    print(f"\nThe backends {'agree' if agree else 'do not agree'} to within {_TOLERANCE}.")
    return 0 if agree else 1


def _classify(model: bytes, backend: str, images: HostArray) -> tuple[HostArray, float]:
    """The probabilities, and the best time of a few runs after the first."""
    session = Session(model, backend)

    def run() -> HostArray:
        return np.asarray(to_numpy(session({"images": images})["probabilities"]))

    return run(), min(repeat(run, number=1, repeat=5))


def _draw(images: HostArray) -> None:
    shades = np.rint(images / images.max() * (len(_SHADES) - 1)).astype(int)
    for rows in shades.transpose(1, 0, 2):
        print("  ".join("".join(_SHADES[shade] for shade in row) for row in rows).rstrip())
    print()
