"""Find the nodes that must stay in float32 for a half-precision model to meet a tolerance."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from onnx_aa.cli._inputs import add_inputs
from onnx_aa.cli._options import add_model
from onnx_aa.cli._reports import add_forms, feeds_for, write_report
from onnx_aa.research.precision import MAX_TRIALS, find_precision


def add_arguments(parser: ArgumentParser) -> None:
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


def main(arguments: Namespace) -> int:
    feeds = feeds_for(arguments.model, arguments)
    options = {"rtol": arguments.rtol, "max_trials": arguments.max_trials}
    plan = write_report(
        arguments, lambda: find_precision(arguments.model, feeds, arguments.float_dtype, **options)
    )
    if arguments.save:
        plan.save(arguments.save)
    return 0
