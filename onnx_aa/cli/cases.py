"""Write generated test cases in ONNX's test-data layout.

Each case gets a folder with model.onnx, test_data_set_0 and its tolerances in data.json.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from onnx_aa.cli._text import plain, print_table
from onnx_aa.research.generation.cases import cases


def add_arguments(parser: ArgumentParser) -> None:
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


def main(arguments: Namespace) -> int:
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
