"""Time the files that onnxruntime's tools make, as a multiple of onnxruntime's time."""

from argparse import ArgumentParser
from collections.abc import Sequence
from functools import partial
from statistics import geometric_mean

import onnx_aa as aa
from benchmarks import engines
from benchmarks.engines import BASELINE
from benchmarks.models import MODELS, Model, relative_error
from benchmarks.models.tool_files import TOOL_FILES
from benchmarks.tables import print_header, print_row
from onnx_aa.research.profile import interleave

FLOAT_FORMS = {"smollm2": TOOL_FILES["smollm2_fp32"], **MODELS}
FLOAT_ON_NUMPY = "its float form on numpy"


def measure(
    model: Model, names: Sequence[str], device: str | None, rounds: int
) -> dict[str, float]:
    """Seconds for each run. A wrong result stops the benchmark: its time would mean nothing."""
    original = FLOAT_FORMS[model.name.partition("_")[0]]

    def prepare(name: str, model: Model) -> partial:
        engine = engines.start(name, model.path(), device)
        return partial(engine.run, {key: engine.upload(x) for key, x in model.feeds().items()})

    expected = prepare(BASELINE, original)()[0]
    runs = {name: prepare(name, model) for name in [BASELINE, *names]}
    errors = {name: relative_error(aa.to_numpy(run()[0]), expected) for name, run in runs.items()}
    for name in names:
        if errors[name] > 1.5 * errors[BASELINE] + MODELS["minilm"].bound:
            raise SystemExit(
                f"{model.name} on {name} is {errors[name]:.1e} from its float form, and on "
                f"{BASELINE} {errors[BASELINE]:.1e}."
            )
    if "numpy" in names and original is not model:
        runs[FLOAT_ON_NUMPY] = prepare("numpy", original)
        runs[FLOAT_ON_NUMPY]()
    return interleave(runs, rounds)


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.tool_files", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TOOL_FILES, default=list(TOOL_FILES))
    parser.add_argument("--rounds", type=int, default=3)
    engines.add_engine_options(parser, ["numpy", "torch"])
    arguments = parser.parse_args()

    print_header(["file", f"{BASELINE} (ms)", *arguments.on, "best", "numpy over its float form"])
    rows = []
    for model in arguments.models:
        seconds = measure(TOOL_FILES[model], arguments.on, arguments.device, arguments.rounds)
        ratios = [seconds[name] / seconds[BASELINE] for name in arguments.on]
        rows.append([*ratios, min(ratios)])
        float_form = seconds.get(FLOAT_ON_NUMPY)
        cost = f"{seconds['numpy'] / float_form:.2f}" if float_form else ""
        print_row([model, f"{seconds[BASELINE] * 1e3:.3g}", *(f"{r:.2f}" for r in rows[-1]), cost])
    for title, combine in {"geometric mean": geometric_mean, "worst": max}.items():
        cells = (f"**{combine(column):.2f}**" for column in zip(*rows, strict=True))
        print_row([f"**{title}**", "", *cells, ""])


if __name__ == "__main__":
    main()
