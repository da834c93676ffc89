"""Generated test cases. `draw` is the toolbox, `cases` the driver, and the rest are recipes."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__, f"{__name__}."):
    import_module(_module.name)
