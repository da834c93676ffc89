"""Prints Markdown tables row by row."""

from collections.abc import Iterable, Sequence


def print_row(cells: Iterable[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(names: Sequence[str]) -> None:
    """Start a Markdown table."""
    print_row(names)
    print_row(["---"] * len(names))
