"""The subcommands that study a model or an operator: compare, diff, shrink and the like."""

from __future__ import annotations

import os
import pkgutil
import shlex
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import onnx

from onnx_aa.api.session import Session
from onnx_aa.cli.arguments import INPUTS, MODEL, command, feeds_from, option, write_arrays
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.libraries import available_backends, get_backend, libraries
from onnx_aa.core.output import plain, print_table, replacing
from onnx_aa.research.comparison import compare
from onnx_aa.research.comparison.engines import OUTSIDE
from onnx_aa.research.comparison.shrinking import shrink
from onnx_aa.research.diff import diff
from onnx_aa.research.equivalence import equivalent
from onnx_aa.research.explain import explain, find_operator
from onnx_aa.research.generation.cases import cases
from onnx_aa.research.precision import MAX_TRIALS, find_precision
from onnx_aa.research.report import BaseReport, Report
from onnx_aa.research.test_data import write_case
from onnx_aa.research.watch import Feeds

R = TypeVar("R", bound=BaseReport)


_FORMATS = [
    option(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write the report as JSON; without FILE, to stdout in place of the tables",
    ),
    option("--html", metavar="FILE", help="write the report as one HTML page"),
]


def write_report(arguments: Namespace, make: Callable[[], R]) -> R:
    """Print a report, and write the formats that the options of `_FORMATS` ask for."""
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


@command(
    "compare",
    MODEL,
    *INPUTS,
    option(
        "--on",
        nargs="+",
        action="extend",
        metavar="ENGINE",
        help="backends (torch, torch:cuda), onnxruntime, reference, or your own as MODULE (an "
        "onnx.backend) or MODULE:FUNCTION; the first is the baseline (default: numpy, and "
        "onnxruntime unless there is a --float-dtype)",
    ),
    option(
        "--float-dtype",
        action="append",
        default=[],
        choices=["float64", "float32", "float16", "bfloat16"],
        help="also run the first backend with all floats in this type; may be repeated",
    ),
    *_FORMATS,
    option(
        "--save",
        type=Path,
        metavar="FOLDER",
        help="save the first divergence as a model with inputs, in ONNX's test-data layout",
    ),
)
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
    return compare(arguments.model, feeds_from(arguments), engines)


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


@command(
    "diff",
    MODEL,
    option("other", type=Path, metavar="OTHER", help="its quantised or other form"),
    *INPUTS,
    *_FORMATS,
)
def diff_command(arguments: Namespace) -> int:
    """Run two models side by side, and rank the layers of the second by their own error."""
    feeds = feeds_from(arguments)
    write_report(arguments, lambda: diff(arguments.model, arguments.other, feeds))
    return 0


@command(
    "equivalent",
    MODEL,
    option("other", type=Path, metavar="OTHER", help="its optimised, converted or other form"),
    option(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="sample inputs, as for `run`, which show what ids, masks and sizes are valid",
    ),
    option("--seed", type=int, default=0, help="another seed tries other inputs"),
    option("--save", type=Path, metavar="FILE", help="write a counterexample as an .npz file"),
)
def equivalent_command(arguments: Namespace) -> int:
    """Test whether two models compute the same, on inputs that are made to tell them apart.

    The exit status is 1 if they differ by more than rounding, and 2 after an error. 0 means that
    no such input was found: this is a test, and no proof.
    """
    sample = feeds_from(arguments) if arguments.inputs else None
    print(verdict := equivalent(arguments.model, arguments.other, sample, arguments.seed))
    if arguments.save and verdict.counterexample is not None:
        write_arrays(arguments.save, verdict.counterexample)
    return 0 if verdict else _DIVERGED


@command(
    "precision",
    MODEL,
    *INPUTS,
    option(
        "--float-dtype",
        default="float16",
        choices=["float16", "bfloat16"],
        help="the type of the other nodes (default: float16)",
    ),
    option(
        "--rtol", type=float, default=1e-2, help="of each output, in the L2 norm (default: 0.01)"
    ),
    option(
        "--max-trials", type=int, default=MAX_TRIALS, help="of the search (default: %(default)s)"
    ),
    *_FORMATS,
    option("--save", type=Path, metavar="FILE", help="write the mixed model"),
)
def precision_command(arguments: Namespace) -> int:
    """Find the nodes that must stay in float32 for a half-precision model to meet a tolerance."""
    feeds = feeds_from(arguments)
    search = partial(find_precision, rtol=arguments.rtol, max_trials=arguments.max_trials)
    plan = write_report(arguments, lambda: search(arguments.model, feeds, arguments.float_dtype))
    if arguments.save:
        plan.save(arguments.save)
    return 0


@command(
    "shrink",
    MODEL,
    *INPUTS,
    option(
        "--check",
        required=True,
        metavar="COMMAND",
        help="it gets the paths of a model and an .npz file, as {model} and {inputs} or else at "
        "its end, and shows the fault by the same nonzero exit status as for the whole model",
    ),
    option(
        "--save",
        type=Path,
        default=Path("shrunk"),
        metavar="FOLDER",
        help="where the result goes, in ONNX's test-data layout (default: shrunk)",
    ),
)
def shrink_command(arguments: Namespace) -> int:
    """Cut a model and its inputs down to the smallest that a command still fails on."""
    feeds = feeds_from(arguments)
    with TemporaryDirectory() as scratch:
        model, feeds = shrink(arguments.model, feeds, _Check(arguments.check, Path(scratch)))
    folder = write_case(arguments.save, model, feeds)
    write_arrays(folder / "test_data_set_0" / "inputs.npz", feeds)
    operators = ", ".join(node.op_type for node in model.graph.node[:10])
    print(plain(f'Saved {len(model.graph.node):,} nodes ({operators}) in "{folder}".'))
    return 0


def _split(command: str) -> list[str]:
    """The words of a command. On Windows a backslash is part of a path, and escapes nothing."""
    words = shlex.shlex(command, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if os.sep == "\\":
        words.escape = ""
    return list(words)


class _Check:
    def __init__(self, command: str, folder: Path) -> None:
        self._model, self._inputs = folder / "model.onnx", folder / "inputs.npz"
        try:
            words = _split(command)
        except ValueError as error:
            raise InvalidArgumentError(f"--check is no command: {error}.") from error
        if "{model}" not in command:
            words += ["{model}", "{inputs}"]
        self._words = [
            word.replace("{model}", str(self._model)).replace("{inputs}", str(self._inputs))
            for word in words
        ]
        self._status: int | None = None

    def __call__(self, model: onnx.ModelProto, feeds: Feeds) -> bool:
        self._model.write_bytes(model.SerializeToString())
        if not all(hasattr(feed, "dtype") for feed in feeds.values()):
            return False  # An .npz file holds no sequence.
        write_arrays(self._inputs, feeds)
        try:
            run = subprocess.run(
                self._words, stdin=subprocess.DEVNULL, capture_output=True, check=False
            )
        except OSError as error:
            raise InvalidArgumentError(
                f'cannot start "{self._words[0]}": {error.strerror or error}. Give --check a '
                "program and its arguments, in one pair of quotes."
            ) from error
        self._status = self._status or run.returncode
        return run.returncode == self._status != 0


@command(
    "cases",
    option("operators", nargs="+", metavar="OP", help="such as Conv or domain.Op"),
    option("-o", "--output", type=Path, default=Path("cases"), help="the folder (default: cases)"),
    option("--opset", type=int, help="by default, that of the newest version"),
    option("--dtypes", nargs="+", metavar="DTYPE", help="such as float32 int64"),
    option("--seed", type=int, default=0, help="another seed gives other cases"),
    option("--count", type=int, default=20, help="for each operator (default: 20)"),
    option(
        "--choices",
        action="store_true",
        help="include the cases whose answer the specification leaves open",
    ),
    option(
        "--no-hard",
        dest="hard",
        action="store_false",
        help="leave out the cases with extreme values, long axes and tolerances in ULPs",
    ),
)
def cases_command(arguments: Namespace) -> int:
    """Write generated test cases in ONNX's test-data layout.

    Each case gets a folder with model.onnx, test_data_set_0 and its tolerances in data.json.
    """
    names = ("opset", "dtypes", "seed", "count", "choices", "hard")
    options = {name: getattr(arguments, name) for name in names}
    # All are asked for first, so that a wrong name is refused before anything is written.
    streams = {op: cases(op, **options) for op in arguments.operators}
    rows = []
    for op, stream in streams.items():
        written = list(stream)
        for case in written:
            case.save(arguments.output / case.name)
        rows.append([op, len(written), sum(case.choice is not None for case in written)])
    print_table(["operator", "cases", "resting on our choice"], rows)
    print(f"\nWritten to {plain(arguments.output)}.")
    return 0


@command(
    "explain",
    option("operator", metavar="OPERATOR", help="such as Softmax, ml.Scaler or com.microsoft.Gelu"),
    option("--opset", type=int, help="of the operator's domain (default: the newest)"),
    option("--on", nargs="+", metavar="BACKEND", help="the backends to describe (default: all)"),
)
def explain_command(arguments: Namespace) -> int:
    """Print an operator's signature, versions, support by backend, our choices and its source."""
    find_operator(arguments.operator)  # A typing error need not wait for the libraries to load.
    backends = [get_backend(name) for name in arguments.on or available_backends()]
    print(explain(arguments.operator, arguments.opset, backends))
    return 0
