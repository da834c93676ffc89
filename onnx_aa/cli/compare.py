"""Run a model on several engines, and name the first node at which they diverge.

The exit status is 0 if they agree, 1 if they diverge, and 2 after an error, or if they agree as far
as they ran but one could not run everything.
"""

from __future__ import annotations

import os
import pkgutil
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from onnx_aa.api.session import Session
from onnx_aa.cli._inputs import add_inputs
from onnx_aa.cli._options import add_model
from onnx_aa.cli._reports import add_forms, feeds_for, write_report
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.libraries import libraries
from onnx_aa.research.comparison import compare
from onnx_aa.research.comparison.engines import OUTSIDE
from onnx_aa.research.report import Report

_DIVERGED, _INCOMPLETE = 1, 2


def add_arguments(parser: ArgumentParser) -> None:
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


def main(arguments: Namespace) -> int:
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
