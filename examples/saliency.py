"""Draw which pixels speak for and against a classifier's answer. This needs torch and Pillow."""

import argparse
from pathlib import Path

import digits
import numpy as np
import torch
from PIL import Image, ImageDraw

import onnx_aa as aa

CELL, GAP, CAPTION = 80, 8, 24
FOR, AGAINST, INK = (202, 0, 32), (5, 113, 176), (0, 0, 0)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path, help="the PNG file to write")
arguments = parser.parse_args()

fn, params = aa.to_function(digits.MODEL, backend="torch", outputs=["logits"])


def best_score(image):
    (logits,) = fn(params, image[None])
    return logits.max()


images = digits.IMAGES[np.unique(digits.LABELS, return_index=True)[1]]  # One of each digit.
gradients = torch.vmap(torch.func.grad(best_score))(torch.from_numpy(images)).numpy()


def tile(strength, colour):
    """White where `strength` is 0, and `colour` where it is 1."""
    pixels = 255 - strength[..., None] * (255 - np.asarray(colour))
    return Image.fromarray(pixels.astype(np.uint8)).resize((CELL, CELL), Image.Resampling.NEAREST)


row = CAPTION + CELL
picture = Image.new("RGB", (len(images) * (CELL + GAP) + GAP, 2 * row + GAP), "gainsboro")
draw = ImageDraw.Draw(picture)
draw.text((GAP, 4), "Input", INK, font_size=14)
caption = "Gradient of the winning logit: more ink raises it (red) or lowers it (blue)"
draw.text((GAP, row + 4), caption, INK, font_size=14)
for index, (image, gradient) in enumerate(zip(images[:, 0], gradients[:, 0], strict=True)):
    left = GAP + index * (CELL + GAP)
    colours = np.where(gradient[..., None] > 0, FOR, AGAINST)
    picture.paste(tile(image, INK), (left, CAPTION))
    picture.paste(tile(abs(gradient) / abs(gradient).max(), colours), (left, row + CAPTION))
picture.save(arguments.output)
