"""Time real models on each engine, as a multiple of onnxruntime's time."""

from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import onnx_aa as aa
from benchmarks import engines
from benchmarks.engines import BASELINE
from benchmarks.models import MODELS, OTHERS, VARIANTS, Model, relative_error
from benchmarks.tables import print_header, print_row
from onnx_aa.research.profile import ROUNDS, interleave

KNOWN = MODELS | VARIANTS | OTHERS
FIRST_FOUR = ["minilm", "resnet50", "distilgpt2", "whisper_encoder"]
GROUPS = {
    "first four": FIRST_FOUR,
    "first four and piper": [*FIRST_FOUR, "piper"],
    "other models": list(OTHERS),
}

Ratios = dict[str, dict[str, float]]
"""By model, then engine."""


def measure(
    model: Model, names: Sequence[str], device: str | None, rounds: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Each engine's seconds and error. A wrong result stops the benchmark."""
    runs = {}
    for name in [BASELINE, *names]:
        engine = engines.start(name, model.path(), device)
        runs[name] = partial(engine.run, {k: engine.upload(x) for k, x in model.feeds().items()})
    expected, errors = runs[BASELINE](), {}
    for name in names:
        error = errors[name] = max(map(relative_error, aa.to_numpy(runs[name]()), expected))
        # Optimising changes onnxruntime's own rounding, which quantisation turns into whole steps.
        if error > (engines.BFLOAT16_BOUND if name in engines.IN_BFLOAT16 else 3 * model.bound):
            raise SystemExit(f"{model.name} on {name} is off by {error:.1e}.")
    return interleave(runs, rounds), errors


def draw(ratios: Ratios, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "onnx_aa"})
    figure, axes = plt.subplots(figsize=(8, 0.4 * len(ratios) + 1.4), layout="constrained")
    for name, marker in zip(next(iter(ratios.values())), "os^Dvx", strict=False):
        times = [row[name] for row in ratios.values()]
        axes.scatter(times, list(ratios), marker=marker, label=name)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("time as a multiple of onnxruntime's (less is faster)")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def print_means(ratios: Mapping[str, Mapping[str, float]], names: Sequence[str]) -> None:
    for title, group in GROUPS.items():
        if ratios.keys() >= set(group):
            means = (geometric_mean(ratios[model][name] for model in group) for name in names)
            print_row([f"**geometric mean, {title}**", "", *(f"**{m:.2f}**" for m in means)])


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=KNOWN, default=[*MODELS, *OTHERS])
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--chart", type=Path, help="draw the table into this SVG file")
    engines.add_engine_options(parser, engines.INTERPRETED + engines.COMPILED)
    arguments = parser.parse_args()

    print_header(["model", f"{BASELINE} (ms)", *arguments.on])
    ratios: Ratios = {}
    for model in arguments.models:
        seconds, errors = measure(KNOWN[model], arguments.on, arguments.device, arguments.rounds)
        row = ratios[model] = {name: seconds[name] / seconds[BASELINE] for name in arguments.on}
        notes = {n: f" (error {errors[n]:.0e})" for n in row if n in engines.IN_BFLOAT16}
        cells = (f"{ratio:.2f}{notes.get(name, '')}" for name, ratio in row.items())
        print_row([model, f"{seconds[BASELINE] * 1e3:.3g}", *cells])
    print_means(ratios, arguments.on)
    if arguments.chart:
        draw(ratios, arguments.chart)


if __name__ == "__main__":
    main()
