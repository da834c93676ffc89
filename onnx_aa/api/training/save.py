"""`aa.save`: trained weights, back in the model that they came from.

It works on the proto, so that all else stays as the user gave it.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from array_api_compat import is_jax_array, is_torch_array
from onnx import AttributeProto, TensorProto
from onnx_ir import DataType

from onnx_aa import load
from onnx_aa.api.training.layers import misread_key
from onnx_aa.api.training.layers.origins import Origin, Writer
from onnx_aa.api.training.layers.sites import is_copy
from onnx_aa.api.training.split import Holder, holders_by_key, split_weights
from onnx_aa.core import transfer
from onnx_aa.core.errors import Error, InvalidArgumentError, located
from onnx_aa.core.libraries import library_of
from onnx_aa.core.output import replacing
from onnx_aa.core.value_types import FLOATS, HostArray
from onnx_aa.dispatch.operator import did_you_mean
from onnx_aa.load import ModelSource
from onnx_aa.load.external import ExternalData
from onnx_aa.load.weights import Payloads
from onnx_aa.passes.float_ranges import convert_or_refuse
from onnx_aa.passes.float_uses import Read, Use

T = TypeVar("T")

_MAX_INLINE = 2**31 - 2**27
"""protobuf holds 2 GB, and the graph needs some of that."""
_SMALL = 1024
"""Shape inference reads tensors of fewer bytes than this, so they stay in the model's file."""
_ALIGNMENT = 64
_DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data")


class _Content(NamedTuple):
    tensor: TensorProto
    data: HostArray
    """Its bytes."""
    is_external: bool


def save(model: ModelSource, params: Any, path: str | os.PathLike[str]) -> None:
    """Write `model` to `path`, with `params` in place of its weights and in their types.

    Args:
        model: What was given to `to_function` or `to_torch`. It is not changed.
        params: Some or all of its weights by name, from any library, or the Module of `to_torch`.
        path: The file to write, which may be the model's own. No other file is changed or removed.
            Weights that were external go to `<path>.data` if that name is free, and those of a
            model past 2 GB to the first such name that is.
    """
    path = Path(path)
    origins, tensors = [], {}
    if is_module := hasattr(params, "stored_form"):
        params, origins, tensors = params.stored_form()
    elif hasattr(params, "state_dict"):
        params = params.state_dict()
    if has_layers := getattr(params, "_metadata", {}).get("", {}).get("has_layers"):
        raise InvalidArgumentError(
            "the state_dict of a module with layers has torch's names and layouts, not the "
            "model's. Give the module itself."
        )
    if not isinstance(params, Mapping):
        raise InvalidArgumentError(
            f"`params` is a {type(params).__name__}. Give a dict of arrays by name or a Module, as "
            'in `aa.save(model, params, "tuned.onnx")`.'
        )
    with load.naming_file(model):
        proto, payloads, external = load.parse(model)
        holders = holders_by_key(proto)
        _refuse_data_file(path, proto, external)
        if not is_module and has_layers is None:
            _refuse_layers_dict(model, params, holders)
        weights = transfer.to_numpy(params) if origins else params
        writer = Writer(proto, weights, lambda key: _read(holders.get(key), payloads, external))
        writer.place([Origin(*origin) for origin in origins], transfer.to_numpy(tensors))
        holders.update(writer.added)
        reads = _reads_by_name(proto)
        for key, weight in writer.weights.items():
            if key not in holders:
                raise InvalidArgumentError(
                    f'the model has no weight "{key}".{did_you_mean(str(key), list(holders))} '
                    "Give only those that `to_function` or `to_torch` took from it."
                )
            # A key may have its scope in front.
            use = Use(reads=reads.get(key) or reads.get(key.rpartition("/")[2], ()))
            _put(holders[key], key, weight, use, payloads)
        writer.remove_unread()
        contents = list(_contents(proto, payloads, external))
    if sum(content.data.size for content in contents) > _MAX_INLINE:
        contents = [c._replace(is_external=c.data.size >= _SMALL) for c in contents]
    elif os.path.lexists(next(_data_paths(path))):
        # Nothing tells who else reads that file, so it stays, and further ones would pile up.
        contents = [content._replace(is_external=False) for content in contents]
    _write(proto, contents, path)


def _refuse_layers_dict(
    model: ModelSource, params: Mapping[str, Any], keys: Collection[str]
) -> None:
    """Raise if a plain dict may have come from `layers=True`, and means something else there."""
    arrays = [x for key, x in params.items() if str(key).endswith(".weight") and library_of(x)]
    matrices = [x.shape for x in arrays if x.ndim == 2 and not is_jax_array(x)]
    is_torchs = any(map(is_torch_array, arrays))
    lacks_copy = is_torchs and any(is_copy(key) and key not in params for key in keys)
    if not any(lacks_copy or rows == columns for rows, columns in matrices):
        return
    try:
        split = split_weights(model, None, None, {}, with_statistics=True)
        key = misread_key(split, params, is_torchs)
    except Error:  # It needs the user's kernels, say.
        return
    if key is not None:
        raise InvalidArgumentError(
            f'the weight "{key}" may be that of a module with layers, which holds it transposed or '
            "tied to another. Load the dict into the module that it is for, with "
            "`load_state_dict`, and give the module itself."
        )


def refuse_data_file(path: Path, model: ModelSource) -> None:
    """Raise if writing to `path` would replace some of a model's weights."""
    if path.exists():
        proto, _, external = load.parse(model)
        _refuse_data_file(path, proto, external)


def _refuse_data_file(path: Path, proto: onnx.ModelProto, external: ExternalData) -> None:
    entries = (entry for tensor in _parts(proto, TensorProto) for entry in tensor.external_data)
    names = {entry.value for entry in entries if entry.key == "location"}
    if os.path.realpath(path) in (os.path.realpath(Path(external.folder or "", n)) for n in names):
        raise InvalidArgumentError(
            f'"{path}" holds external data of the model, which would be lost. Choose another file.'
        )


def _read(holder: Holder | None, payloads: Payloads, external: ExternalData) -> HostArray | None:
    """Return the value of a dense tensor."""
    tensor = holder.t if isinstance(holder, AttributeProto) else holder
    if not isinstance(tensor, TensorProto) or not tensor.data_type:
        return None
    for content in _contents(tensor, payloads, external):
        return content.data.view(DataType(tensor.data_type).numpy()).reshape(tensor.dims)
    return onnx.numpy_helper.to_array(tensor)


def _put(holder: Holder, key: str, weight: Any, use: Use, payloads: Payloads) -> None:
    if isinstance(holder, AttributeProto) and holder.floats:
        shape = (len(holder.floats),)
        holder.floats[:] = _checked(key, weight, use, DataType.FLOAT, shape).tolist()
        return
    tensor = _dense(holder)
    array = _checked(key, weight, use, DataType(tensor.data_type), tuple(tensor.dims))
    for field in _DATA_FIELDS:
        tensor.ClearField(field)
    bits = np.ascontiguousarray(array).reshape(-1).view(f"u{array.itemsize}")
    tensor.raw_data = token = os.urandom(16)
    payloads[token] = bits.astype(bits.dtype.newbyteorder("<"), copy=False).view(np.uint8)


def _dense(holder: Holder) -> TensorProto:
    """Where to put a weight. Training fills a sparse one, so that gives way to a dense one."""
    if isinstance(holder, TensorProto):
        return holder
    if isinstance(holder, tuple):
        graph, name = holder
        index = [tensor.values.name for tensor in graph.sparse_initializer].index(name)
        sparse = graph.sparse_initializer.pop(index)
        return graph.initializer.add(name=name, data_type=sparse.values.data_type, dims=sparse.dims)  # type: ignore[no-any-return]
    if holder.HasField("sparse_tensor"):
        sparse = holder.sparse_tensor
        holder.t.CopyFrom(TensorProto(data_type=sparse.values.data_type, dims=sparse.dims))
        holder.ClearField("sparse_tensor")
        holder.name, holder.type = holder.name.removeprefix("sparse_"), AttributeProto.TENSOR
    return holder.t


def _checked(key: str, weight: Any, use: Use, type_: DataType, shape: tuple[int, ...]) -> HostArray:
    with located(f'weight "{key}"'):
        if library_of(weight) is None:
            weight = transfer.from_python(weight, DataType.DOUBLE)
        given = transfer.type_of(array := transfer.to_numpy(weight))
    if type_ not in FLOATS or given not in FLOATS:
        raise InvalidArgumentError(
            f'the weight "{key}" is {type_.name.lower()} in the model, and is given as '
            f"{array.dtype}. Only floats are saved: convert it, or leave it out."
        )
    if array.shape != shape:
        raise InvalidArgumentError(
            f'the weight "{key}" has the shape {list(array.shape)}, but {list(shape)} in the '
            "model. Give it in that shape."
        )
    with located(f'weight "{key}"'):
        remedy = "The model stores it in that type: rescale it, or save into a wider model."
        return convert_or_refuse(array, type_, use, remedy)


def _parts(message: Any, kind: type[T]) -> Iterator[T]:
    """The messages of one kind, at any depth."""
    if isinstance(message, kind):
        yield message
    if isinstance(message, TensorProto):  # Listing its fields would copy its data.
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for item in [value] if hasattr(value, "ListFields") else value:
                yield from _parts(item, kind)


def _reads_by_name(proto: onnx.ModelProto) -> dict[str, list[Read]]:
    reads: dict[str, list[Read]] = {}
    for node in _parts(proto, onnx.NodeProto):
        for index, name in enumerate(node.input):
            reads.setdefault(name, []).append((node.op_type, index))
    return reads


def _contents(
    proto: onnx.ModelProto | TensorProto, payloads: Payloads, external: ExternalData
) -> Iterator[_Content]:
    for tensor in _parts(proto, TensorProto):
        is_external = tensor.data_location == TensorProto.EXTERNAL
        if raw := tensor.raw_data:
            data = payloads[raw] if raw in payloads else np.frombuffer(raw, np.uint8)
            yield _Content(tensor, data, is_external)
        elif is_external:
            stored = ir.serde.deserialize_tensor(tensor)
            assert isinstance(stored, ir.ExternalTensor)
            yield _Content(tensor, external.bytes_of(stored, stored.nbytes), True)


def _data_paths(path: Path) -> Iterator[Path]:
    return (path.with_name(path.name + (f".{n}.data" if n > 1 else ".data")) for n in count(1))


def _claim_data_path(path: Path) -> Path:
    """Make an empty file, which another save at the same moment cannot take too."""
    paths = _data_paths(path)
    while True:
        with suppress(FileExistsError):
            (data_path := next(paths)).touch(exist_ok=False)
            return data_path


def _write(proto: onnx.ModelProto, contents: list[_Content], path: Path) -> None:
    """The data goes to a file that is not there yet, so replacing the model decides everything."""
    for tensor, data, is_external in contents:
        tensor.ClearField("external_data")
        tensor.ClearField("raw_data")
        if not is_external:
            tensor.ClearField("data_location")
            tensor.raw_data = data.tobytes()
    with replacing(path) as scratch, ExitStack() as undo:
        if outside := [content for content in contents if content.is_external]:
            data_path = _claim_data_path(path)
            undo.callback(data_path.unlink)
            _write_data(outside, data_path)
        onnx.save_model(proto, scratch)
        undo.pop_all()


def _write_data(contents: list[_Content], path: Path) -> None:
    with path.open("wb") as file:
        for tensor, data, _ in contents:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            place = {"location": path.name, "offset": file.tell(), "length": data.size}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            tensor.data_location = TensorProto.EXTERNAL
            file.write(data.data)
