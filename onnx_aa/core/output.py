"""Writes files so that a failure leaves the old one whole, and text for a terminal."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from onnx_aa.core.errors import InvalidArgumentError


def plain(text: object) -> str:
    """Spell out control characters, so that a name from a model cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = [list(map(plain, row)) for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(*table_lines(header, rows), sep="\n")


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
