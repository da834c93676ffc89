"""What the examples share: the digit classifier that comes with onnx_aa, and a new task for it."""

from importlib.resources import files
from pathlib import Path

import numpy as np

import onnx_aa as aa

MODEL = Path(str(files("onnx_aa") / "data" / "digits.onnx"))
_DATA = np.load(MODEL.with_suffix(".npz"))
IMAGES, LABELS = _DATA["images"], _DATA["labels"]

# The model has never seen a digit in a mirror.
_MIRRORED = IMAGES[..., ::-1].copy()
TRAINING = _MIRRORED[:150], LABELS[:150]
HELD_OUT = _MIRRORED[150:], LABELS[150:]


def report(tuned: Path) -> None:
    """Print how the original model and a saved one do on the held-out mirrored digits."""
    images, labels = HELD_OUT
    for name, model in {"before": MODEL, "after": tuned}.items():
        probabilities = aa.Session(model)({"images": images})["probabilities"]
        print(f"Accuracy {name}: {np.mean(probabilities.argmax(1) == labels):.0%}")
