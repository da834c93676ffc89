"""The options that write a report as JSON or HTML."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import TypeVar

from onnx_aa.cli._inputs import feeds_from
from onnx_aa.core.files import replacing
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import HostArray
from onnx_aa.load import read
from onnx_aa.research.report import BaseReport
from onnx_aa.runtime.feeds import ValueInfo

R = TypeVar("R", bound=BaseReport)


def add_forms(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write the report as JSON; without FILE, to stdout in place of the tables",
    )
    parser.add_argument("--html", metavar="FILE", help="write the report as one HTML page")


def write_report(arguments: Namespace, make: Callable[[], R]) -> R:
    """Print a report, and write the forms that the options of `add_forms` ask for."""
    forms = [(arguments.json, BaseReport.to_json), (arguments.html, BaseReport.to_html)]
    with ExitStack() as stack:
        # A file that cannot be written is refused before the long part.
        files = [(stack.enter_context(replacing(p)), form) for p, form in forms if p and p != "-"]
        with redirect_stdout(sys.stderr):  # What an engine prints is no part of the report.
            report = make()
        print(next((form(report) for path, form in forms if path == "-"), report))
        for scratch, form in files:
            scratch.write_text(form(report), encoding="utf-8")
    return report


def feeds_for(model: Path, arguments: Namespace) -> dict[str, HostArray]:
    """The feeds of a model, which we need not be able to run."""
    inputs = [value for value in read(model, Limits()).graph.inputs if not value.is_initializer()]
    feeds = feeds_from(arguments, list(map(ValueInfo.of, inputs)))
    if feeds and not arguments.inputs:
        print(f"Inputs are random, with seed {arguments.seed}.", file=sys.stderr)
    return feeds
