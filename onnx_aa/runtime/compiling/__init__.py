"""`compile=True`: hands the static parts of a plan to the library's compiler.

`phases` orders the steps, `recording` runs one phase under the compiler's trace, `versions`
keeps what has been compiled, by signature, and `stages` runs it.
"""

from onnx_aa.runtime.compiling.stages import Compilation, require_compiler

__all__ = ["Compilation", "require_compiler"]
