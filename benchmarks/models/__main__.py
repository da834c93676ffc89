"""Fetch or export models into the cache."""

import argparse
import time

from benchmarks.models import MODELS, OTHERS, VARIANTS
from benchmarks.models.tool_files import TOOL_FILES


def main() -> None:
    known = MODELS | VARIANTS | OTHERS | TOOL_FILES
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        default=[*MODELS, *VARIANTS],
        metavar="NAME",
        help=f"any of {', '.join(known)} (default: those up to {list(VARIANTS)[-1]})",
    )
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in known]:
        parser.error(f"no model named {', '.join(unknown)}; choose from {', '.join(known)}")
    for name in names:
        start = time.perf_counter()
        path = known[name].path()
        print(f"{name:18}{time.perf_counter() - start:6.1f} s  {path}", flush=True)


if __name__ == "__main__":
    main()
