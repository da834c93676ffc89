"""The subcommands that print a report, and write it as JSON or HTML."""

from __future__ import annotations

import os
import pkgutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

from onnx_aa.api.session import Session
from onnx_aa.cli.arguments import add_inputs, add_model, command, feeds_for
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.libraries import libraries
from onnx_aa.core.output import replacing
from onnx_aa.research.comparison import compare
from onnx_aa.research.comparison.engines import OUTSIDE
from onnx_aa.research.diff import diff
from onnx_aa.research.precision import MAX_TRIALS, find_precision
from onnx_aa.research.report import BaseReport, Report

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


_DIVERGED, _INCOMPLETE = 1, 2


def _compare_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_inputs(parser)
    parser.add_argument(
        "--on",
        nargs="+",
        action="extend",
        metavar="ENGINE",
        help="backends (torch, torch:cuda), onnxruntime, reference, or your own as MODULE (an "
        "onnx.backend) or MODULE:FUNCTION; the first is the baseline (default: numpy, and "
        "onnxruntime unless there is a --float-dtype)",
    )
    parser.add_argument(
        "--float-dtype",
        action="append",
        default=[],
        choices=["float64", "float32", "float16", "bfloat16"],
        help="also run the first backend with all floats in this type; may be repeated",
    )
    add_forms(parser)
    parser.add_argument(
        "--save",
        type=Path,
        metavar="FOLDER",
        help="save the first divergence as a model with inputs, in ONNX's test-data layout",
    )


@command("compare", _compare_arguments)
def compare_command(arguments: Namespace) -> int:
    """Run a model on several engines, and name the first node at which they diverge.

    The exit status is 0 if they agree, 1 if they diverge, and 2 after an error, or if they agree
    as far as they ran but one could not run everything.
    """
    report = write_report(arguments, lambda: _compare(arguments))
    if arguments.save and report.first_divergence:
        folder = report.first_divergence.save(arguments.save)
        print(f'Saved a reproduction in "{folder}".', file=sys.stderr)
    return _DIVERGED if report.divergences else _INCOMPLETE if report.failures else 0


def _compare(arguments: Namespace) -> Report:
    names = arguments.on or ["numpy", *([] if arguments.float_dtype else ["onnxruntime"])]
    engines = list(map(_engine, names))
    backend = next(filter(_is_backend, names), "numpy")
    engines += [Session(arguments.model, backend, float_dtype=t) for t in arguments.float_dtype]
    return compare(arguments.model, feeds_for(arguments.model, arguments), engines)


def _is_backend(name: str) -> bool:
    return name.partition(":")[0] in libraries()


def _engine(name: str) -> Any:
    if name in OUTSIDE or _is_backend(name):
        return name
    if os.getcwd() not in sys.path:  # As under `python -m`, but behind what is installed.
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise InvalidArgumentError(
            f'the engine "{name}" is none of {", ".join([*sorted(libraries()), *OUTSIDE])}, and '
            f"importing it failed: {error}. Give your own as MODULE or MODULE:FUNCTION, and input "
            "files before --on."
        ) from error


def _diff_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("other", type=Path, metavar="OTHER", help="its quantised or other form")
    add_inputs(parser)
    add_forms(parser)


@command("diff", _diff_arguments)
def diff_command(arguments: Namespace) -> int:
    """Run two models side by side, and rank the layers of the second by their own error."""
    feeds = feeds_for(arguments.model, arguments)
    write_report(arguments, lambda: diff(arguments.model, arguments.other, feeds))
    return 0


def _precision_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_inputs(parser)
    parser.add_argument(
        "--float-dtype",
        default="float16",
        choices=["float16", "bfloat16"],
        help="the type of the other nodes (default: float16)",
    )
    parser.add_argument(
        "--rtol", type=float, default=1e-2, help="of each output, in the L2 norm (default: 0.01)"
    )
    parser.add_argument(
        "--max-trials", type=int, default=MAX_TRIALS, help="of the search (default: %(default)s)"
    )
    add_forms(parser)
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the mixed model")


@command("precision", _precision_arguments)
def precision_command(arguments: Namespace) -> int:
    """Find the nodes that must stay in float32 for a half-precision model to meet a tolerance."""
    feeds = feeds_for(arguments.model, arguments)
    options = {"rtol": arguments.rtol, "max_trials": arguments.max_trials}
    plan = write_report(
        arguments, lambda: find_precision(arguments.model, feeds, arguments.float_dtype, **options)
    )
    if arguments.save:
        plan.save(arguments.save)
    return 0
