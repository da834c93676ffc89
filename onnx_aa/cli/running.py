"""The subcommands that run a model, or say where it can run."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from timeit import repeat

import numpy as np

from onnx_aa.api.session import Session
from onnx_aa.api.training.save import refuse_data_file
from onnx_aa.cli.arguments import (
    add_backend,
    add_inputs,
    add_model,
    announced_feeds,
    command,
    storable,
    write_arrays,
)
from onnx_aa.core.errors import DeviceInitError, Error, InvalidArgumentError
from onnx_aa.core.libraries import available_backends, get_backend, libraries
from onnx_aa.core.output import plain, print_table
from onnx_aa.core.transfer import to_numpy
from onnx_aa.core.value_types import NUMPY_DTYPES, HostArray, Value
from onnx_aa.load import naming_file
from onnx_aa.runtime.lower import placements
from onnx_aa.runtime.program import Options, Program

_DIGITS_SHOWN = 8
_SHADES = " .:*#"
_TOLERANCE = 1e-4


@command("demo")
def demo_command(arguments: Namespace) -> int:
    """Read handwritten digits with a small trained model, on every installed backend."""
    data = files("onnx_aa") / "data"
    model = (data / "digits.onnx").read_bytes()
    with (data / "digits.npz").open("rb") as file, np.load(file) as digits:
        images, labels = digits["images"], digits["labels"]
    print(f"A convolutional network reads {len(images)} handwritten digits. The first ones:\n")
    _print_digits(images[:_DIGITS_SHOWN, 0])

    results = {name: _classify(model, name, images) for name in available_backends()}
    differences = {name: np.abs(y - results["numpy"][0]).max() for name, (y, _) in results.items()}
    rows = []
    for name, (probabilities, seconds) in results.items():
        predictions = probabilities.argmax(axis=1)
        shown = " ".join(map(str, predictions[:_DIGITS_SHOWN]))
        right = f"{np.sum(predictions == labels)} of {len(labels)}"
        rows.append([name, shown, right, f"{differences[name]:.1e}", f"{seconds * 1e3:.1f} ms"])
    print_table(["backend", "predictions", "right", "difference from numpy", "time"], rows)

    if len(results) == 1:
        print("\nInstall torch or JAX to see the same kernels run there too.")
        return 0
    agree = all(difference <= _TOLERANCE for difference in differences.values())
    print(f"\nThe backends {'agree' if agree else 'do not agree'} to within {_TOLERANCE}.")
    return 0 if agree else 1


def _classify(model: bytes, backend: str, images: HostArray) -> tuple[HostArray, float]:
    """The probabilities, and the best time of a few runs after the first."""
    session = Session(model, backend)

    def run() -> HostArray:
        return np.asarray(to_numpy(session({"images": images})["probabilities"]))

    return run(), min(repeat(run, number=1, repeat=5))


def _print_digits(images: HostArray) -> None:
    shades = np.rint(images / images.max() * (len(_SHADES) - 1)).astype(int)
    for rows in shades.transpose(1, 0, 2):
        print("  ".join("".join(_SHADES[shade] for shade in row) for row in rows).rstrip())
    print()


_SHOWN = 6


def _run_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_inputs(parser)
    add_backend(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="an .npz file, or .npy for one result"
    )
    parser.add_argument(
        "--value",
        action="append",
        metavar="NAME",
        help="compute this value, which need not be an output; may be repeated",
    )


@command("run", _run_arguments)
def run_command(arguments: Namespace) -> int:
    """Run a model on .npy or .npz files, or on seeded random inputs."""
    if arguments.output and arguments.output.suffix not in (".npy", ".npz"):
        raise InvalidArgumentError(
            f'the output file "{arguments.output}" must end in .npy or .npz.'
        )
    if arguments.output:
        with naming_file(arguments.model):
            refuse_data_file(arguments.output, arguments.model)
    session = Session(arguments.model, arguments.backend, arguments.device)
    feeds = announced_feeds(arguments, session.get_inputs())
    names = arguments.value or [info.name for info in session.get_outputs()]
    results = zip(names, to_numpy(session.run(names, feeds)), strict=True)
    arrays = dict(item for name, value in results for item in _arrays(name, value))
    print_table(
        ["output", "type", "shape", "first values"],
        ([name, x.dtype, list(x.shape), _first_values(x)] for name, x in arrays.items()),
    )
    if arguments.output:
        write_arrays(arguments.output, arrays)
    return 0


def _arrays(name: str, value: Value) -> Iterator[tuple[str, HostArray]]:
    """A value as named arrays. An empty optional has none."""
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        yield f"{name}.keys", np.array(list(value[0]))  # The rows of a ZipMap share their keys.
        yield f"{name}.values", np.array([list(row.values()) for row in value])
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _arrays(f"{name}.{index}", item)
    elif isinstance(value, Mapping):
        yield from _arrays(name, [value])
    elif value is not None:
        yield name, value


def _first_values(x: HostArray) -> str:
    items = storable(x.reshape(-1)[:_SHOWN]).tolist()
    texts = [f"{item:.5g}" if isinstance(item, float) else repr(item) for item in items]
    return " ".join(texts) + " ..." * (x.size > _SHOWN)


def _check_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_backend(parser)
    parser.add_argument("--nodes", action="store_true", help="list every node, not a summary")


@command("check", _check_arguments)
def check_command(arguments: Namespace) -> int:
    """List everything that a backend lacks for a model, and where each node runs.

    The exit status is 1 if the model cannot run there.
    """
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


def _backends_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help='try these, such as "torch:cuda"')


@command("backends", _backends_arguments)
def backends_command(arguments: Namespace) -> int:
    """List the backends, and say why any of them does not start."""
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
