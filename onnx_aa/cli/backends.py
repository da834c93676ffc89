"""List the backends, and say why any of them does not start."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from onnx_aa.cli._text import print_table
from onnx_aa.core.errors import DeviceInitError
from onnx_aa.core.libraries import get_backend, libraries
from onnx_aa.core.value_types import NUMPY_DTYPES


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help='try these, such as "torch:cuda"')


def main(arguments: Namespace) -> int:
    names = arguments.names or sorted(libraries())
    print_table(["backend", "starts", "notes"], map(_describe, names))
    return 0


def _describe(name: str) -> list[str]:
    try:
        backend = get_backend(name)
    except DeviceInitError as error:
        return [name, "no", str(error)]
    device = "its default device" if backend.device is None else backend.device
    types = f"{len(backend.storage)} of {len(NUMPY_DTYPES)} element types"
    narrowed = " (64-bit ones narrowed)" if backend.narrowed else ""
    return [
        name,
        "yes",
        f"on {device}; {types}{narrowed}; {len(backend.overrides)} native primitives",
    ]
