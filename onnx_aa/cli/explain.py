"""Print an operator's signature, versions, support by backend, our choices and its source."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from onnx_aa.core.libraries import available_backends, get_backend
from onnx_aa.research.explain import explain, find_operator


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "operator", metavar="OPERATOR", help="such as Softmax, ml.Scaler or com.microsoft.Gelu"
    )
    parser.add_argument("--opset", type=int, help="of the operator's domain (default: the newest)")
    parser.add_argument(
        "--on", nargs="+", metavar="BACKEND", help="the backends to describe (default: all)"
    )


def main(arguments: Namespace) -> int:
    find_operator(arguments.operator)  # A typing error need not wait for the libraries to load.
    backends = [get_backend(name) for name in arguments.on or available_backends()]
    print(explain(arguments.operator, arguments.opset, backends))
    return 0
