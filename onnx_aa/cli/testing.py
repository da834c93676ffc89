"""The subcommands for those who test a runtime: shrink, cases and explain."""

from __future__ import annotations

import os
import shlex
import subprocess
from argparse import ArgumentParser, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from onnx_aa.cli.arguments import add_inputs, add_model, command, feeds_for, write_arrays
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.libraries import available_backends, get_backend
from onnx_aa.core.output import plain, print_table
from onnx_aa.research.comparison.engines import Feeds
from onnx_aa.research.comparison.shrinking import shrink
from onnx_aa.research.explain import explain, find_operator
from onnx_aa.research.generation.cases import cases
from onnx_aa.research.report import save_case


def _shrink_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_inputs(parser)
    parser.add_argument(
        "--check",
        required=True,
        metavar="COMMAND",
        help="it gets the paths of a model and an .npz file, as {model} and {inputs} or else at "
        "its end, and shows the fault by the same nonzero exit status as for the whole model",
    )
    parser.add_argument(
        "--save",
        type=Path,
        default=Path("shrunk"),
        metavar="FOLDER",
        help="where the result goes, in ONNX's test-data layout (default: shrunk)",
    )


@command("shrink", _shrink_arguments)
def shrink_command(arguments: Namespace) -> int:
    """Cut a model and its inputs down to the smallest that a command still fails on."""
    feeds = feeds_for(arguments.model, arguments)
    with TemporaryDirectory() as scratch:
        model, feeds = shrink(arguments.model, feeds, _Check(arguments.check, Path(scratch)))
    folder = save_case(arguments.save, model, feeds)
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


def _cases_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("operators", nargs="+", metavar="OP", help="such as Conv or domain.Op")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("cases"), help="the folder (default: cases)"
    )
    parser.add_argument("--opset", type=int, help="by default, that of the newest version")
    parser.add_argument("--dtypes", nargs="+", metavar="DTYPE", help="such as float32 int64")
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other cases")
    parser.add_argument("--count", type=int, default=20, help="for each operator (default: 20)")
    parser.add_argument(
        "--choices",
        action="store_true",
        help="include the cases whose answer the specification leaves open",
    )
    parser.add_argument(
        "--no-hard",
        dest="hard",
        action="store_false",
        help="leave out the cases with extreme values, long axes and tolerances in ULPs",
    )


@command("cases", _cases_arguments)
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


def _explain_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "operator", metavar="OPERATOR", help="such as Softmax, ml.Scaler or com.microsoft.Gelu"
    )
    parser.add_argument("--opset", type=int, help="of the operator's domain (default: the newest)")
    parser.add_argument(
        "--on", nargs="+", metavar="BACKEND", help="the backends to describe (default: all)"
    )


@command("explain", _explain_arguments)
def explain_command(arguments: Namespace) -> int:
    """Print an operator's signature, versions, support by backend, our choices and its source."""
    find_operator(arguments.operator)  # A typing error need not wait for the libraries to load.
    backends = [get_backend(name) for name in arguments.on or available_backends()]
    print(explain(arguments.operator, arguments.opset, backends))
    return 0
