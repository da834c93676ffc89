"""`aa.map_batches`: a model over Dask arrays."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import isnan
from operator import getitem
from threading import Lock
from typing import Any
from uuid import uuid4

import numpy as np
import onnx_ir as ir
from array_api_compat import is_dask_array

from onnx_aa.api import stored
from onnx_aa.api.dask.row_mixing import find_mixing
from onnx_aa.api.session import Session, with_declared_types
from onnx_aa.core.errors import Error, InvalidArgumentError, located
from onnx_aa.core.limits import Limits
from onnx_aa.core.memory import LruCache
from onnx_aa.core.transfer import to_numpy
from onnx_aa.core.value_types import HostArray, Value, element_type, parse_type
from onnx_aa.dispatch.operator import qualified_name
from onnx_aa.kernels._kernel import KERNELS
from onnx_aa.load import ModelSource, read
from onnx_aa.runtime.feeds import ValueInfo
from onnx_aa.runtime.program import Options, Program

_recent = LruCache[Session](2)
"""The latest sessions of this process, so that a model that is sent again is not loaded again."""
_loading = Lock()


class PackedModel:
    """A model with its weights, wherever they were stored, and what goes with every run."""

    def __init__(
        self, model: ir.Model, options: Mapping[str, Any], feeds: Mapping[str, Value]
    ) -> None:
        self.token = uuid4().hex
        self.feeds = to_numpy(feeds)
        self._model = stored.to_plain(model, {"limits": options.get("limits")})
        self._options = {**options, "weights": to_numpy(options.get("weights") or {})}
        self._session: Session | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None}

    def session(self) -> Session:
        with _loading:
            if self._session is None:
                if (session := _recent.find(self.token)) is None:
                    session = Session(stored.from_plain(self._model)[0], **self._options)
                self._session = _recent.put(self.token, with_declared_types(session))
            return self._session


_DEVICE_OPTIONS = ("backend", "device", "providers", "compile")
"""They bear on the workers alone, whose libraries and devices this process may lack."""
_TRIAL_ROWS = (2, 3)


@dataclass(frozen=True)
class _Layout:
    """An output. Its shape has None on the batch axis."""

    name: str
    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]

    def shape_for(self, rows: int) -> tuple[int, ...]:
        return tuple(rows if size is None else size for size in self.shape)


def map_batches(
    model: ModelSource,
    feeds: Mapping[str, Value],
    outputs: Sequence[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Run a model lazily over Dask arrays, and return a Dask array for each output, by name.

    Args:
        model: What `Session` takes. Workers need no access to its files.
        feeds: By name. Axis 0 of a Dask array is its batch axis, and each chunk of rows is one
            run. Any other value is given whole to every run.
        outputs: The names of the values to compute. None stands for the model's outputs.
        options: Those of `Session`, such as `backend="torch"`, for the session of each worker.
    """
    inspect.signature(Session).bind(model, **options)
    if isinstance(outputs, str):
        raise InvalidArgumentError(f'outputs="{outputs}" is no list. Give `outputs=["{outputs}"]`.')
    batched = _batched(feeds)
    whole = {name: feed for name, feed in feeds.items() if name not in batched}
    loaded = read(model, options.get("limits") or Limits())
    local = {name: value for name, value in options.items() if name not in _DEVICE_OPTIONS}
    layouts = _layouts(Session(loaded, **local), batched, whole, outputs)
    if any(array.npartitions > 1 for array in batched.values()):
        _refuse_mixing(_as_written(loaded, **local), batched, whole, [y.name for y in layouts])
    return _lazy_outputs(PackedModel(loaded, options, whole), batched, layouts)


def _batched(feeds: Mapping[str, Value]) -> dict[str, Any]:
    """The Dask arrays among the feeds, with whole rows in each chunk."""
    items = feeds.items() if isinstance(feeds, Mapping) else ()
    arrays = {name: feed for name, feed in items if is_dask_array(feed)}
    if not arrays:
        raise InvalidArgumentError(
            "`map_batches` takes a dict of feeds by name, with at least one Dask array. Make one "
            "with `dask.array.from_array`, or use `aa.Session`."
        )
    for name, array in arrays.items():
        if array.ndim == 0 or any(map(isnan, array.shape[1:])):
            raise InvalidArgumentError(
                f'feed "{name}" has the shape {list(array.shape)}. A Dask array needs a batch '
                "axis, and known sizes on its other axes: call its `compute_chunk_sizes`, or "
                "`compute` a scalar."
            )
    rows = {name: array.shape[0] for name, array in arrays.items()}
    if len(rows) > 1 and (len(set(rows.values())) > 1 or any(map(isnan, rows.values()))):
        raise InvalidArgumentError(
            f"the feeds have these numbers of rows: {rows}. Give Dask arrays of the same, known "
            "length, and what is the same for all rows as a NumPy array."
        )
    return {name: x.rechunk(dict.fromkeys(range(1, x.ndim), -1)) for name, x in arrays.items()}


def _layouts(
    session: Session,
    batched: Mapping[str, Any],
    whole: Mapping[str, Value],
    outputs: Sequence[str] | None,
) -> list[_Layout]:
    """From the model's declarations where they tell, and otherwise from two small runs."""
    sizes = _named_sizes(session, batched)
    trials = [
        {**whole, **{name: _zero_rows(x, rows) for name, x in batched.items()}}
        for rows in _TRIAL_ROWS
    ]
    session.run(list(batched), trials[0])  # Asking for the inputs checks them, and runs no node.
    declared = {info.name: _declared_layout(info, sizes) for info in session.get_outputs()}
    names = list(outputs or declared)
    if unknown := [name for name in names if declared.get(name) is None]:
        with located(f"a run on rows of zeros, to find the batch axis of {unknown}"):
            results = [session.run(unknown, trial) for trial in trials]
        declared.update(zip(unknown, map(_observed_layout, unknown, *results), strict=True))
    return [layout for name in names if (layout := declared[name])]


def _as_written(
    model: ModelSource, weights: Any = None, kernels: Any = None, **options: Any
) -> Program:
    """A user's kernel for a built-in operator is taken to keep rows apart where that does."""
    built_in = {name for key in KERNELS for name in (key[1], qualified_name(*key))}
    kernels = {name: kernel for name, kernel in (kernels or {}).items() if name not in built_in}
    return Program(model, weights, Options(**{**options, "optimize": False}, kernels=kernels))


def _refuse_mixing(
    program: Program, batched: Mapping[str, Any], whole: Mapping[str, Value], outputs: Sequence[str]
) -> None:
    def search(row: Callable[[Any], HostArray]) -> str | None:
        return find_mixing(program, {name: row(x) for name, x in batched.items()}, whole, outputs)

    try:
        mixing = search(lambda array: _zero_rows(array, 1))
    except Error:  # The model takes no zeros, or no empty strings.
        mixing = search(_first_row)
    if mixing:
        raise InvalidArgumentError(
            f"{mixing}, so the results would depend on the chunks. Run all rows together, with "
            "`aa.Session` or as one chunk. If each chunk is meant to be a batch of its own, run a "
            "session in Dask's `map_blocks`."
        )


def _first_row(array: Any) -> HostArray:
    chunks = (to_numpy(block.compute()) for block in array.blocks)
    return next((chunk[:1] for chunk in chunks if len(chunk)), _zero_rows(array, 1))


def _zero_rows(array: Any, rows: int) -> HostArray:
    zero = np.array("" if array.dtype.kind in "OUST" else 0).astype(array.dtype)
    return np.broadcast_to(zero, (rows, *array.shape[1:]))


def _named_sizes(session: Session, batched: Mapping[str, Any]) -> dict[str, int | None]:
    """The sizes that the feeds give to the model's named dimensions. None is the batch."""
    sizes: dict[str, int | None] = {}
    for info in session.get_inputs():
        if info.name not in batched or not info.shape:
            continue
        if isinstance(info.shape[0], int):
            raise InvalidArgumentError(
                f'input "{info.name}" has the shape {info.shape}, whose first axis is fixed and '
                "so is no batch axis. Export the model with a dynamic batch size or, if this "
                "input is the same for all rows, give it as a NumPy array."
            )
        actual = (None, *batched[info.name].shape[1:])
        sizes |= {d: n for d, n in zip(info.shape, actual, strict=False) if isinstance(d, str)}
    return sizes


def _declared_layout(info: ValueInfo, sizes: Mapping[str, int | None]) -> _Layout | None:
    if info.shape is None or not (info.type or "").startswith("tensor"):
        return None
    if not all(isinstance(dim, int) or dim in sizes for dim in info.shape):
        return None
    shape = tuple(sizes[dim] if isinstance(dim, str) else dim for dim in info.shape)
    dtype = element_type(parse_type(str(info.type))).numpy()
    return _Layout(info.name, shape, dtype) if shape.count(None) == 1 else None


def _observed_layout(name: str, first: Value, second: Value) -> _Layout:
    remedy = "Leave it out with `outputs=[...]`, or run the model whole with `aa.Session`."
    if not isinstance(first, np.ndarray):
        raise InvalidArgumentError(
            f'output "{name}" is a {type(first).__name__}, which has no batch axis. {remedy}'
        )
    pairs = zip(first.shape, second.shape, strict=False)
    shape = tuple(None if pair == _TRIAL_ROWS else pair[0] for pair in pairs)
    layout = _Layout(name, shape, first.dtype)
    if shape.count(None) != 1 or layout.shape_for(_TRIAL_ROWS[1]) != second.shape:
        raise InvalidArgumentError(
            f'output "{name}" has no batch axis: its shape is {list(first.shape)} for '
            f"{_TRIAL_ROWS[0]} rows and {list(second.shape)} for {_TRIAL_ROWS[1]}, so the results "
            f"of chunks cannot be joined. {remedy}"
        )
    return layout


def _lazy_outputs(
    packed: PackedModel, batched: Mapping[str, Any], layouts: Sequence[_Layout]
) -> dict[str, Any]:
    import dask.array

    dask_: Any = dask  # Its functions are not annotated.
    # Under a key of its own, the model goes to each worker once, and not with every task.
    model = dask_.delayed(packed, name=f"model-{packed.token}", traverse=False)
    arguments = [model, None]
    for name, array in batched.items():
        arguments += [array, ("rows", *(f"{name} {axis}" for axis in range(1, array.ndim)))]
    runs = dask_.array.blockwise(
        partial(_run_chunk, list(batched), layouts),
        ("rows",),
        *arguments,
        name=f"map_batches-{packed.token}",
        concatenate=True,
        meta=np.empty(0, object),
    )
    arrays = {}
    for position, layout in enumerate(layouts):
        axes = ["rows" if size is None else f"axis {i}" for i, size in enumerate(layout.shape)]
        others = dict(zip(axes, layout.shape, strict=True))
        del others["rows"]
        meta = np.empty((0,) * len(axes), layout.dtype)
        arrays[layout.name] = dask_.array.blockwise(
            getitem, tuple(axes), runs, ("rows",), position, None, new_axes=others, meta=meta
        )
    return arrays


def _run_chunk(
    inputs: Sequence[str], layouts: Sequence[_Layout], packed: PackedModel, *chunks: Any
) -> tuple[HostArray, ...]:
    rows = chunks[0].shape[0]
    if rows == 0:
        return tuple(np.empty(layout.shape_for(0), layout.dtype) for layout in layouts)
    feeds = {**packed.feeds, **dict(zip(inputs, chunks, strict=True))}
    results = packed.session().run([layout.name for layout in layouts], feeds)
    for layout, result in zip(layouts, results, strict=True):
        if tuple(result.shape) != layout.shape_for(rows):
            raise InvalidArgumentError(
                f'output "{layout.name}" has the shape {list(result.shape)} for {rows} rows, and '
                f"not {list(layout.shape_for(rows))}, so it has no batch axis or its shape depends "
                "on the data. Leave it out with `outputs=[...]`, or use `aa.Session`."
            )
    return tuple(to_numpy(results))
