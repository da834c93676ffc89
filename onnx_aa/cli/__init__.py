"""The `onnx-aa` command."""

from __future__ import annotations

import argparse
import io
import sys
import warnings
from collections.abc import Sequence

from onnx_aa import __version__
from onnx_aa.cli import research, running  # noqa: F401  (They register commands.)
from onnx_aa.cli.arguments import COMMANDS
from onnx_aa.core.errors import Error
from onnx_aa.core.output import plain

FAILED = 2
"""The exit status after an error. 1 is left to a command's own finding, such as a divergence."""
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="onnx-aa", description="Run ONNX models in NumPy, torch or JAX."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (run, options) in sorted(COMMANDS.items()):
        summary = str(run.__doc__).partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=run.__doc__)
        for add_to in options:
            add_to(command)
        command.set_defaults(command=run)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name need not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where, **more: _complain("warning", message)
            return int(arguments.command(arguments))
    except Error as error:
        _complain("error", error)
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED


def _complain(kind: str, message: object) -> None:
    lines = map(plain, str(message).split("\n"))
    print(f"onnx-aa: {kind}:", "\n  ".join(lines), file=sys.stderr)
