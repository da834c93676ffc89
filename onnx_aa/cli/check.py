"""List everything that a backend lacks for a model, and where each node runs.

The exit status is 1 if the model cannot run there.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections import Counter

from onnx_aa.cli._options import add_backend, add_model
from onnx_aa.cli._text import plain, print_table
from onnx_aa.core.errors import Error
from onnx_aa.core.libraries import get_backend
from onnx_aa.runtime.lower import placements
from onnx_aa.runtime.program import Options, Program


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_backend(parser)
    parser.add_argument("--nodes", action="store_true", help="list every node, not a summary")


def main(arguments: Namespace) -> int:
    backend = get_backend(arguments.backend, arguments.device)
    problems: list[Error] = []
    found = placements(Program(arguments.model, None, Options()).survey(backend, problems))

    counts = Counter((place.backend, place.reason) for place in found)
    print_table(["nodes", "run on", "why"], ([n, *key] for key, n in counts.most_common()))
    if listed := [place for place in found if arguments.nodes or place.is_fallback]:
        print()
        rows = ([place.node, place.op_type, place.backend, place.reason] for place in listed)
        print_table(["node", "operator", "runs on", "why"], rows)

    print()
    if problems:
        print(f"The model cannot run on {backend}:")
        for problem in problems:
            print(f"- {plain(problem)}")
        return 1
    fallbacks = sum(place.is_fallback for place in found)
    ending = f", but {fallbacks} of its nodes fall back to NumPy" if fallbacks else ""
    print(f"The model runs on {backend}{ending}.")
    return 0
