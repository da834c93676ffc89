"""The operators, by family, written against the array API standard alone."""

from importlib import import_module
from pkgutil import walk_packages

import onnx_aa.primitives  # noqa: F401  (Kernels reach the primitives by name.)

for _module in walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)
