"""Run a model on .npy or .npz files, or on seeded random inputs."""

from __future__ import annotations

import sys
import zipfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from onnx_aa.api.session import Session
from onnx_aa.api.training.save import refuse_data_file
from onnx_aa.cli._inputs import add_inputs, feeds_from
from onnx_aa.cli._options import add_backend, add_model
from onnx_aa.cli._text import print_table
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.files import replacing
from onnx_aa.core.transfer import to_numpy, type_of
from onnx_aa.core.value_types import NUMPY_DTYPES, WIDER, HostArray, Value, element_type
from onnx_aa.load import naming_file

_SHOWN = 6


def add_arguments(parser: ArgumentParser) -> None:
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


def main(arguments: Namespace) -> int:
    if arguments.output and arguments.output.suffix not in (".npy", ".npz"):
        raise InvalidArgumentError(
            f'the output file "{arguments.output}" must end in .npy or .npz.'
        )
    if arguments.output:
        with naming_file(arguments.model):
            refuse_data_file(arguments.output, arguments.model)
    session = Session(arguments.model, arguments.backend, arguments.device)
    feeds = feeds_from(arguments, session.get_inputs())
    if feeds and not arguments.inputs:
        print(f"Inputs are random, with seed {arguments.seed}.", file=sys.stderr)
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
    items = _storable(x.reshape(-1)[:_SHOWN]).tolist()
    texts = [f"{item:.5g}" if isinstance(item, float) else repr(item) for item in items]
    return " ".join(texts) + " ..." * (x.size > _SHOWN)


def _storable(x: HostArray) -> HostArray:
    """.npy cannot name bfloat16, float8 or int4, and would pickle an array of objects."""
    if x.dtype == object:
        return x.astype(str)
    if x.dtype.isbuiltin != 2:
        return x
    wide = WIDER.get(element_type(type_of(x)))
    return x.astype(np.float32 if wide is None else NUMPY_DTYPES[wide])


def write_arrays(path: Path, arrays: Mapping[str, HostArray]) -> None:
    if path.suffix == ".npy" and len(arrays) != 1:
        raise InvalidArgumentError(
            f"there are {len(arrays)} results, and an .npy file holds one. Write an .npz file, or "
            "choose one with --value."
        )
    with replacing(path) as scratch:
        if path.suffix == ".npy":
            np.save(scratch, _storable(*arrays.values()))
            return
        # `np.savez` takes names as keywords, and so cannot write an output called "file".
        with zipfile.ZipFile(scratch, "w") as archive:
            for name, x in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _storable(x))
