"""Cut a model and its inputs down to the smallest that a command still fails on."""

from __future__ import annotations

import os
import shlex
import subprocess
from argparse import ArgumentParser, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from onnx_aa.cli._inputs import add_inputs
from onnx_aa.cli._options import add_model
from onnx_aa.cli._reports import feeds_for
from onnx_aa.cli.run import write_arrays
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.text import plain
from onnx_aa.research.comparison.engines import Feeds
from onnx_aa.research.comparison.shrinking import shrink
from onnx_aa.research.report import save_case


def add_arguments(parser: ArgumentParser) -> None:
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


def main(arguments: Namespace) -> int:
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
