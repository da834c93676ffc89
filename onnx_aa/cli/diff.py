"""Run two models side by side, and rank the layers of the second by their own error."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from onnx_aa.cli._inputs import add_inputs
from onnx_aa.cli._options import add_model
from onnx_aa.cli._reports import add_forms, feeds_for, write_report
from onnx_aa.research.diff import diff


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("other", type=Path, metavar="OTHER", help="its quantised or other form")
    add_inputs(parser)
    add_forms(parser)


def main(arguments: Namespace) -> int:
    feeds = feeds_for(arguments.model, arguments)
    write_report(arguments, lambda: diff(arguments.model, arguments.other, feeds))
    return 0
