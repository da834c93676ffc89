"""Time streams of changing inputs on one thread, as a multiple of onnxruntime's time."""

import os
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import onnx

import onnx_aa as aa
from benchmarks import engines
from benchmarks.engines import BASELINE, Engine
from benchmarks.models import MODELS, OTHERS, Model, inputs, relative_error
from benchmarks.models.inputs import Feeds
from benchmarks.models.zoo import ZOO, Tiny
from benchmarks.tables import print_header, print_row
from onnx_aa.research.profile import interleave


def sentences(count: int, batch: int) -> list[Feeds]:
    """Of 5 to 60 tokens, padded to the longest of each batch."""
    generator, words, calls = np.random.default_rng(0), inputs.bert_text()["input_ids"][0], []
    for _ in range(count):
        lengths = generator.integers(5, 61, batch)
        mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        ids = generator.choice(words, mask.shape) * mask
        calls.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
    return calls


def speech() -> list[Feeds]:
    feeds = inputs.phonemes()
    return [
        feeds | {"input": np.resize(feeds["input"], (1, n)), "input_lengths": np.array([n])}
        for n in (60, 20, 100, 40, 120, 80)
    ]


def chunks() -> list[Feeds]:
    feeds, sound = inputs.speech_chunk(), 0.1 * inputs.waveform()["input_values"]
    return [feeds | {"input": sound[:, 100 * i : 100 * i + 576].copy()} for i in range(300)]


def rows() -> list[Feeds]:
    return [{"X": row[None]} for row in MODELS["forest"].feeds()["X"][:300]]


def pictures() -> list[Feeds]:
    ((name, whole),) = inputs.picture().items()
    sizes = [(224, 224), (128, 160), (192, 128), (96, 96), (160, 224), (128, 128)]
    return [{name: whole[..., :height, :width].copy()} for height, width in sizes]


STREAMS: dict[str, tuple[str, Callable[[], list[Feeds]]]] = {
    "queries": ("minilm", partial(sentences, 60, 1)),
    "batches": ("minilm", partial(sentences, 8, 8)),
    "speech": ("piper", speech),
    "queries_int8": ("minilm_int8", partial(sentences, 60, 1)),
    "voice_activity": ("silero", chunks),
    "single_rows": ("forest", rows),
}
SMALL_NETWORKS = ("mobilenet_v1", "mobilenet_v2", "efficientnet_b0")
"""Each is also a stream, of pictures in six sizes."""


def _for_any_size(original: Model, file: Path) -> None:
    model = onnx.load(original.path())
    height, width = model.graph.input[0].type.tensor_type.shape.dim[2:]
    height.dim_param, width.dim_param = "height", "width"
    del model.graph.value_info[:]
    onnx.save(model, file)


def _find(stream: str) -> tuple[Model | Tiny, Callable[[], list[Feeds]]]:
    """A tiny model's stream has three batch sizes."""
    if stream in SMALL_NETWORKS:
        build = partial(_for_any_size, OTHERS[stream])
        return Model(f"{stream}_any_size", build, inputs.picture), pictures
    if stream in ZOO:
        return ZOO[stream], lambda: list(map(ZOO[stream].feeds, (2, 3, 4)))
    return MODELS[STREAMS[stream][0]], STREAMS[stream][1]


def passes(stream: str, names: Sequence[str], device: str | None) -> dict[str, Callable[[], list]]:
    """For each engine, a function that makes all the stream's calls."""

    def run_all(engine: Engine, calls: Sequence[Feeds]) -> list:
        return [engine.run(feeds) for feeds in calls]

    model, make = _find(stream)
    runs = {}
    for name in names:
        engine = engines.start(name, model.path(), device)
        calls = [{key: engine.upload(x) for key, x in feeds.items()} for feeds in make()]
        runs[name] = partial(run_all, engine, calls)
    return runs


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.streams", description=__doc__)
    choices = [*STREAMS, *SMALL_NETWORKS]
    parser.add_argument("--streams", nargs="+", choices=choices, default=list(STREAMS))
    parser.add_argument("--rounds", type=int, default=5)
    engines.add_engine_options(parser, ["numpy", "torch"])
    parser.add_argument("--zoo", action="store_true", help="time the zoo of tiny models instead")
    arguments = parser.parse_args()
    engines.THREADS = 1
    if hasattr(os, "sched_setaffinity"):  # JAX has no other setting.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    print_header(["stream", f"{BASELINE} (ms a call)", *arguments.on])
    best = []
    for stream in ZOO if arguments.zoo else arguments.streams:
        runs = passes(stream, [BASELINE, *arguments.on], arguments.device)
        expected = runs[BASELINE]()
        for name in arguments.on:
            pairs = zip(aa.to_numpy(runs[name]()), expected, strict=True)
            error = max(max(map(relative_error, *pair)) for pair in pairs)
            if error > 3 * _find(stream)[0].bound:
                raise SystemExit(f"{stream} on {name} is off by {error:.1e}.")
        seconds = interleave(runs, arguments.rounds)
        ratios = (f"{seconds[name] / seconds[BASELINE]:.2f}" for name in arguments.on)
        print_row([stream, f"{seconds[BASELINE] / len(expected) * 1e3:.3g}", *ratios])
        best.append(min(seconds[name] for name in arguments.on) / seconds[BASELINE])
    means = f"median {median(best):.2f}, geometric mean {geometric_mean(best):.2f}"
    print(f"\nBest engine: {means}, worst {max(best):.2f}")


if __name__ == "__main__":
    main()
