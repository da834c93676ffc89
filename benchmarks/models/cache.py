"""Where models are kept: one folder each, which is either complete or absent."""

import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """Return the model file of `name`, first calling `build(file)` if the cache lacks it.

    `build` may write further files, such as external weights, beside the one it is given.
    """
    root = Path(os.environ.get("ONNX_AA_CACHE") or "~/.cache/onnx_aa").expanduser()
    file = root / name / "model.onnx"
    if file.exists():
        return file
    root.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{name}.", dir=root) as scratch:
        staged = Path(scratch, name)
        staged.mkdir()
        build(staged / file.name)
        try:
            staged.rename(file.parent)
        except OSError as error:
            if not file.exists():  # Otherwise another process finished the same model first.
                error.add_note(f"Delete {file.parent}, which has no {file.name}, and try again.")
                raise
    return file
