"""Keeps compiled code in the user's cache folder, so that a later process need not compile it.

An entry is a pickle, and holds no weight of the model: it names them by their place in the plan.
Its key covers all that a trace can depend on. Where that cannot be told, nothing is kept.
"""

from __future__ import annotations

import io
import os
import pickle
import platform
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import mkstemp
from typing import Any

import onnx_ir as ir

from onnx_aa.core.backend import Backend, Recipe
from onnx_aa.core.errors import InvalidArgumentError

SIZE_VARIABLE, _MEGABYTES = "ONNX_AA_COMPILE_CACHE_MB", 1024
_PACKAGES = ("onnx_aa", "onnx_aa_backends")
_LIBRARIES = ("numpy", "ml_dtypes", "onnx", "onnx_ir", "array_api_compat")
_IMPORTED = time.time()
_CHECKSUM = sha256().digest_size


def size_limit() -> int:
    """In bytes. 0 turns the cache off."""
    text = os.environ.get(SIZE_VARIABLE) or str(_MEGABYTES)
    if not text.isdecimal():
        raise InvalidArgumentError(
            f'{SIZE_VARIABLE} is "{text}". Give a whole number of megabytes, or 0 for no cache.'
        )
    return int(text) * 2**20


def model_digest(model: ir.Model) -> str:
    """The same for two loaded models only if their nodes, types and weights are."""
    digest = sha256(repr(model.opset_imports).encode())

    def add(*items: Any) -> None:
        for item in items:
            if isinstance(item, ir.TensorProtocol):
                is_text = item.dtype == ir.DataType.STRING
                add(item.dtype, item.shape, item.numpy().tolist() if is_text else item.tobytes())
            else:
                data = item if isinstance(item, bytes) else repr(item).encode()
                digest.update(len(data).to_bytes(8))
                digest.update(data)

    for graph in model.graphs():
        add(len(graph), *map(len, (graph.inputs, graph.initializers, graph.outputs)))
        for value in (*graph.inputs, *graph.initializers.values(), *graph.outputs):
            add(value.name, value.type, value.shape, dict(value.meta), value.const_value)
        for node in graph:
            add(node.domain, node.op_type, node.version, len(node.attributes))
            add([x and x.name for x in node.inputs], [(y.name, y.type) for y in node.outputs])
            for name, attribute in node.attributes.items():
                is_graph = attribute.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
                is_tensors = attribute.type == ir.AttributeType.TENSORS
                add(name, attribute.type)
                add(*() if is_graph else attribute.value if is_tensors else [attribute.value])
    return digest.hexdigest()


@cache
def _installation() -> object:
    """Our source, the versions and the processor. None if a file has changed since its import."""
    folders = [folder for name in _PACKAGES for folder in sys.modules[name].__path__]
    files = [file for folder in folders for file in sorted(Path(folder).rglob("*.py"))]
    source = sha256(repr([(file.name, file.read_bytes()) for file in files]).encode())
    if not files or max(file.stat().st_ctime for file in files) > _IMPORTED:
        return None
    processor: object = platform.node()
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
        kinds = ("model", "flags", "Features", "CPU ", "isa")
        processor = sorted({line for line in lines if line.startswith(kinds)}) or processor
    versions = [sys.version, *(sys.modules[name].__version__ for name in _LIBRARIES)]
    return source.hexdigest(), versions, platform.machine(), platform.libc_ver(), processor


def _is_private(status: os.stat_result) -> bool:
    """An entry runs as code, so no other user may have written it."""
    return hasattr(os, "getuid") and status.st_uid == os.getuid() and not status.st_mode & 0o077


def _folder() -> Path:
    given = Path(os.environ.get("XDG_CACHE_HOME", ""))
    folder = (given if given.is_absolute() else Path.home() / ".cache") / "onnx_aa" / "compiled"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not _is_private(folder.stat()):
        raise PermissionError(folder)
    return folder


class CodeCache:
    """The entries of one phase. Whatever goes wrong with one, it is as if there were none."""

    def __init__(self, backend: Backend, name: object, weights: Callable[[], list[Any]]) -> None:
        """`name` tells the phase from that of any other model or options. None keeps nothing."""
        self._backend, self._name, self._weights = backend, name, weights

    def load(self, key: object) -> Iterator[Any]:
        """What has been stored under a key, in any variant."""
        with suppress(OSError, RuntimeError):  # There may be no home folder.
            prefix = self._prefix(key)
            for path in sorted(_folder().glob(f"{prefix}-*")) if prefix else ():
                if (found := self._read(path)) is not None:
                    yield found

    def store(self, key: object, variant: object, item: Any, recipes: Mapping[int, Recipe]) -> None:
        with suppress(Exception):  # The disk may be full, or the code call back into Python.
            if not (prefix := self._prefix(key)):
                return
            path, buffer = _folder() / f"{prefix}-{_hash(variant)[:16]}", io.BytesIO()
            _Pickler(buffer, [self._backend, *self._weights()], recipes).dump(item)
            data = buffer.getvalue()
            if len(data) < size_limit():
                handle, scratch = mkstemp(dir=path.parent)
                with open(handle, "wb") as file:
                    file.write(_checksum(path, data) + data)
                os.replace(scratch, path)
                _trim(path.parent)

    def _read(self, path: Path) -> Any:
        with suppress(Exception), path.open("rb") as file:
            checksum, data = file.read(_CHECKSUM), file.read()
            if _is_private(os.fstat(file.fileno())) and checksum == _checksum(path, data):
                os.utime(path)
                with self._backend.untraced():
                    return _Unpickler(io.BytesIO(data), [self._backend, *self._weights()]).load()
        return None

    def _prefix(self, key: object) -> str | None:
        backend, compiler = self._backend, self._backend.compiler
        if not (self._name and compiler and compiler.settings and _installation()):
            return None
        functions = [compiler.settings, *backend.overrides.values()]
        modules = {getattr(f, "func", f).__module__ for f in functions}
        if any(module.partition(".")[0] not in _PACKAGES for module in modules):
            return None
        forms = (
            str(backend),
            sorted(backend.overrides),
            backend.is_tuned,
            sorted(backend.storage.items()),
        )
        whole = (_installation(), compiler.settings(), forms, self._name, key)
        # An object that shows only its address may be another in the next process.
        return None if re.search(r"<[^<>]* at 0x\w+>", repr(whole)) else _hash(whole)


def _hash(key: object) -> str:
    return sha256(repr(key).encode()).hexdigest()


def _checksum(path: Path, data: bytes) -> bytes:
    return sha256(path.name.encode() + data).digest()


def _trim(folder: Path) -> None:
    """Delete the entries that were used longest ago, down to the limit."""
    entries, room = [(path.stat(), path) for path in folder.iterdir()], size_limit()
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if (room := room - status.st_size) < 0:
            path.unlink(missing_ok=True)


class _Pickler(pickle.Pickler):
    def __init__(self, file: Any, shared: Sequence[Any], recipes: Mapping[int, Recipe]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._places, self._recipes = {id(x): place for place, x in enumerate(shared)}, recipes

    def persistent_id(self, item: Any) -> int | None:
        return self._places.get(id(item))

    def reducer_override(self, item: Any) -> Any:
        recipe = self._recipes.get(id(item))
        return NotImplemented if recipe is None else (recipe.function, recipe.arguments)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, shared: Sequence[Any]) -> None:
        super().__init__(file)
        self._shared = shared

    def persistent_load(self, place: int) -> Any:
        return self._shared[place]
