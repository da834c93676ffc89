"""Printing for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnx_aa.core.text import plain, table_lines

__all__ = ["plain", "print_table"]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(*table_lines(header, rows), sep="\n")
