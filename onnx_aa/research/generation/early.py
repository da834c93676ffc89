"""Recipes for the operators of ONNX's first opsets that never became standard."""

from __future__ import annotations

from onnx_aa.research.generation.draw import Draw, recipe


@recipe("Affine Scale ScaledTanh ParametricSoftplus")
def scaling(d: Draw) -> None:
    d.tensor(0, d.shape())
    d.maybe(alpha=d.pick(0.5, -2.0), beta=d.pick(1.5, -0.25), scale=0.25)


@recipe("ImageScaler")
def image_scaler(d: Draw) -> None:
    x = d.tensor(0, d.shape(4, 4, empty=False))
    d.set(bias=d.floats(x.shape[1]))
    d.maybe(scale=0.25)


@recipe("Crop", exact=True)
def crop(d: Draw) -> None:
    d.tensor(0, [*d.shape(2, 2), *d.integers(2, 4, 6)], special=True)
    d.maybe(border=d.integers(4, 0, 2), scale=d.integers(2, 1, 2))
