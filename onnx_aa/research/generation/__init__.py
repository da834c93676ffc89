"""Generated test cases. `cases` follows the `schedule`, and the recipes use the tools of `draw`."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__, f"{__name__}."):
    import_module(_module.name)
