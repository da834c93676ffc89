"""Generated test cases. `draw` is the toolbox, `cases` the driver, and the rest are recipes."""

from onnx_aa.research.generation import (
    attention,
    classical,
    conversion,
    early,
    elementwise,
    experts,
    indexing,
    layers,
    quantized,
    reductions,
    resampling,
    shapes,
    structures,
    windows,
)

__all__ = [
    "attention",
    "classical",
    "conversion",
    "early",
    "elementwise",
    "experts",
    "indexing",
    "layers",
    "quantized",
    "reductions",
    "resampling",
    "shapes",
    "structures",
    "windows",
]
