"""Writes files so that a failure leaves the old one whole."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from onnx_aa.core.errors import InvalidArgumentError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path of the same name, which takes the place of `path` if all goes well."""
    target = Path(path).absolute()
    try:
        with TemporaryDirectory(prefix=".onnx_aa.", dir=target.parent) as folder:
            scratch = Path(folder, target.name)
            yield scratch
            if target.is_file():
                shutil.copymode(target, scratch)
            scratch.replace(target)
    except OSError as error:
        raise InvalidArgumentError(
            f'cannot write "{path}": {error.strerror or error}. Choose a file in a folder that '
            "exists, is writable and has room."
        ) from error
