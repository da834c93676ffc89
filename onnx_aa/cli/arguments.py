"""What the subcommands share: their registry, options, and feeds from files or a seed."""

from __future__ import annotations

import sys
import zipfile
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from operator import methodcaller
from pathlib import Path

import numpy as np
from onnx_ir import DataType

from onnx_aa.api.session import Session
from onnx_aa.core.errors import InvalidArgumentError, LimitError
from onnx_aa.core.limits import Limits
from onnx_aa.core.output import replacing
from onnx_aa.core.transfer import type_of
from onnx_aa.core.value_types import NUMPY_DTYPES, WIDER, HostArray, element_type, parse_type
from onnx_aa.load import read
from onnx_aa.research.watch import program_of
from onnx_aa.runtime.feeds import ValueInfo

Main = Callable[[Namespace], int]
Option = Callable[[ArgumentParser], object]

COMMANDS: dict[str, tuple[Main, Sequence[Option]]] = {}

option = partial(methodcaller, "add_argument")
"""Takes the arguments of `ArgumentParser.add_argument`, and gives an `Option`."""


def command(name: str, *options: Option) -> Callable[[Main], Main]:
    """Register a function as a subcommand. Its docstring is the help."""
    return lambda main: COMMANDS.setdefault(name, (main, options))[0]


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name:
        raise ArgumentTypeError(f"{text!r} is not like batch=8")
    return name, _whole(size)


MODEL = option("model", type=Path, metavar="MODEL", help="an ONNX file")


BACKEND = [
    option("--backend", default="numpy", help="numpy (the default), torch, jax, ..."),
    option("--device", help='the device of that backend, such as "cuda"'),
]


INPUTS = [
    option(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="an .npz file of inputs by name, NAME=FILE.npy, or .npy files in the model's order; "
        "without any, inputs are random",
    ),
    option("--seed", type=_whole, default=0, help="of random inputs (default: 0)"),
    option(
        "--dim",
        type=_dimension,
        action="append",
        default=[],
        metavar="NAME=SIZE",
        help="the size of a named dimension of random inputs (default: 1); may be repeated",
    ),
]


def feeds_from(arguments: Namespace, session: Session | None = None) -> dict[str, HostArray]:
    """Return the feeds that `INPUTS` stand for. Without a session, the model need not run."""
    graph = (program_of(session).model if session else read(arguments.model, Limits())).graph
    inputs = [ValueInfo.of(value) for value in graph.inputs if not value.is_initializer()]
    if arguments.inputs:
        return _read_all(arguments.inputs, inputs)
    sizes = dict(arguments.dim)
    named = {size for info in inputs for size in info.shape or () if isinstance(size, str)}
    for name in sizes.keys() - named:
        raise InvalidArgumentError(
            f'no input has a dimension named "{name}". Those with a name are: '
            f"{', '.join(sorted(named)) or 'none'}."
        )
    generator = np.random.default_rng(arguments.seed)
    if feeds := {info.name: _draw(generator, info, sizes) for info in inputs}:
        print(f"Inputs are random, with seed {arguments.seed}.", file=sys.stderr)
    return feeds


def _element_type(info: ValueInfo) -> DataType | None:
    type_ = None if info.type is None else parse_type(info.type)
    return type_ if isinstance(type_, DataType) else None


def _draw(generator: np.random.Generator, info: ValueInfo, sizes: Mapping[str, int]) -> HostArray:
    type_ = _element_type(info)
    if type_ is None or info.shape is None:
        raise InvalidArgumentError(
            f'cannot make up the input "{info.name}": the model does not declare it as a tensor '
            "with a type and a shape. Give the inputs in .npy or .npz files."
        )
    shape = [d if isinstance(d, int) and d >= 0 else sizes.get(str(d), 1) for d in info.shape]
    if prod(shape) * np.dtype(float).itemsize > Limits().max_tensor_bytes:
        raise LimitError(f'a random "{info.name}" of shape {shape} is past the size limit.')
    if type_.is_floating_point():
        return generator.standard_normal(shape).astype(type_.numpy())
    # 0 and 1 are valid as token ids, masks and indices alike.
    bits = generator.integers(0, 2, shape)
    return bits.astype(str if type_ == DataType.STRING else type_.numpy())


def _read_all(specs: Sequence[str], inputs: Sequence[ValueInfo]) -> dict[str, HostArray]:
    declared = {info.name: _element_type(info) for info in inputs}
    arrays = [item for spec in specs for item in _read(spec)]
    unnamed = iter([name for name in declared if name not in dict(arrays)])
    feeds = {}
    for name, array in arrays:
        if name is None or (name not in declared and name.startswith("arr_")):
            name = next(unnamed, None)  # `np.savez` calls its positional arguments arr_0, arr_1.
        if name is None or name in feeds:
            raise InvalidArgumentError(
                f"the files hold {len(arrays)} arrays, and they do not go one to an input. Give "
                f"one for each of: {', '.join(declared) or 'none'}."
            )
        feeds[name] = _restore_type(array, declared.get(name))
    return feeds


def _read(spec: str) -> list[tuple[str | None, HostArray]]:
    is_named = "=" in spec and not Path(spec).exists()
    name, path = spec.split("=", 1) if is_named else ("", spec)
    try:
        content = np.load(path, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return [(name or None, content)]
        with content:
            return [(name or key, array) for key, array in content.items()]
    except OSError as error:
        raise InvalidArgumentError(f'cannot read "{path}": {error.strerror or error}.') from error
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise InvalidArgumentError(
            f'"{path}" is no whole .npy or .npz file of numbers or strings; pickled objects are '
            "never loaded. Write it with `np.save` or `np.savez`, strings as `astype(str)`."
        ) from error


def _restore_type(array: HostArray, type_: DataType | None) -> HostArray:
    """.npy has no bfloat16, float8 or int4: they come as wider numbers, or as raw bytes."""
    if type_ is None or type_.numpy().isbuiltin != 2:
        return array
    if array.dtype.kind == "V" and array.itemsize == type_.numpy().itemsize:
        return array.view(type_.numpy())
    if array.dtype.kind == "f" and type_.is_floating_point():
        return array.astype(type_.numpy())
    is_whole = array.dtype.kind in "iu" and type_.is_integer()
    fits = is_whole and np.all((array >= type_.min) & (array <= type_.max))
    return array.astype(type_.numpy()) if fits else array


def storable(x: HostArray) -> HostArray:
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
            np.save(scratch, storable(*arrays.values()))
            return
        # `np.savez` takes names as keywords, and so cannot write an output called "file".
        with zipfile.ZipFile(scratch, "w") as archive:
            for name, x in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, storable(x))
