"""Measure the worst error of each backend and of onnxruntime, and write docs/accuracy.md."""

import argparse
import platform
from contextlib import suppress
from copy import deepcopy
from importlib.metadata import version
from pathlib import Path

import numpy as np

import onnx_aa as aa
from onnx_aa.research.generation import hard
from scripts.differential.outside import on_onnxruntime
from scripts.markdown import table

PAGE = Path(__file__).parent.parent / "docs" / "accuracy.md"
ENGINES = ["numpy", "torch", "jax", "onnxruntime"]
FAMILIES = {
    "Unary operators": hard.UNARY,
    "Reductions": hard.REDUCTIONS,
    "Normalisations": hard.NORMALIZATIONS,
}
FLUSHED = 2.0**-116
INTRODUCTION = """\
# Accuracy

The worst error in float32, in units in the last place (ULPs), over {count} [hard
cases](testing.md#hard-cases) of each operator's newest version. They hold tiny and huge values,
large common offsets and long axes, so ordinary data fares better. The error is the distance from
the oracle, which computes in float64 and rounds once: 0 is the nearest float, and about 1e7 means
that no digit is right.

- **†** marks an operator whose definition cancels. A result below 1 is measured in ULPs of 1.
- **∞** means that some result was infinite or NaN where the oracle's was not, or the reverse. The
  figure beside it is for the other results.
- **-** means that the engine refused the operator.
- Results below 1e-35 are left out, because libraries flush subnormal numbers to zero.

`python -m scripts.accuracy_page` writes this page. The figures depend on the processor and the
libraries: these are from {processor}, with {versions}."""


def worst_error(actual, expected, cancels):
    """The largest error in ULPs among finite results, and whether the others agree."""
    is_finite = np.isfinite(actual) & np.isfinite(expected)
    others_agree = np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True)
    actual, expected = actual[is_finite].astype(float), expected[is_finite].astype(float)
    counts = np.maximum(abs(actual), abs(expected)) >= FLUSHED
    _, exponents = np.frexp(np.maximum(abs(expected), 1 if cancels else FLUSHED))
    errors = abs(actual - expected) / np.ldexp(1.0, exponents - 24)
    return float(errors[counts].max(initial=0)), others_agree


def run(engine, case):
    if engine != "onnxruntime":
        return aa.to_numpy(aa.Session(case.model, engine).run(None, case.feeds))[0]
    with suppress(Exception):  # Its errors share no narrower class.
        return on_onnxruntime(deepcopy(case.model), dict(case.feeds))[0]
    return None


def cell(engine, cases):
    results = [run(engine, case) for case in cases]
    if any(y is None for y in results):
        return "-"
    found = [
        worst_error(y, case.outputs[0], cancels(case))
        for y, case in zip(results, cases, strict=True)
    ]
    worst = max(error for error, _ in found)
    text = f"{worst:.0f}" if worst < 1e4 else f"{worst:.0e}".replace("e+0", "e").replace("e+", "e")
    return text if all(agrees for _, agrees in found) else f"∞, {text}"


def cancels(case):
    return case.atol > FLUSHED


def row(op, engines, count):
    cases = [c for c in aa.testing.cases(op, dtypes=["float32"], count=2 * count) if c.hard]
    name = f"{op} †" if any(map(cancels, cases)) else op
    return [name, *(cell(engine, cases) for engine in engines)]


def processor():
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(x for x in lines if x.startswith("model name")).partition(":")[2].strip()
    return platform.processor() or platform.machine()


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m scripts.accuracy_page", description=__doc__)
    parser.add_argument("--count", type=int, default=12, help="cases for each operator")
    count = parser.parse_args(argv).count
    versions = ", ".join(f"{name} {version(name)}" for name in ENGINES)
    parts = [INTRODUCTION.format(count=count, processor=processor(), versions=versions)]
    for title, names in FAMILIES.items():
        rows = [row(op, ENGINES, count) for op in sorted(names.split())]
        parts += [f"## {title}", table(["operator", *ENGINES], rows)]
    PAGE.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
