"""Finds the files that hold a model's weights, and takes copies that nobody else can change.

No file outside the model's folder is opened. A map of the file itself would follow each later
write, and end the process with SIGBUS if the file became shorter. A check before each run could not
rule that out during one.
"""

from __future__ import annotations

import errno
import mmap
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO

import numpy as np
import onnx_ir as ir

from onnx_aa.core.errors import InvalidModelError
from onnx_aa.core.memory import mapped_files
from onnx_aa.core.value_types import HostArray, read_only

_LFS_POINTER = b"version https://git-lfs"
_STORE_MARKER = ".huggingface-shared-blobs"
_IN_MEMORY = 2**26
"""So many bytes of a model's data files are copied to memory, and the others to a disk."""
_SPARE_BYTES = 2**28
"""What a copy leaves free on its disk."""
_PIECE = 2**22
_ALIGNMENT = 64
"""JAX shares the memory of an array that is aligned to this."""


class ExternalData:
    """The data files of one model, each as it was when the model first asked for it."""

    def __init__(self, folder: Path | None, model: Path | None = None) -> None:
        self.folder = folder
        self._model = model
        self._files: dict[tuple[Path, str], HostArray] = {}
        self._memory_left = _IN_MEMORY

    @classmethod
    def of_file(cls, path: Path | None) -> ExternalData:
        return cls(None) if path is None else cls(path.absolute().parent, path)

    @classmethod
    def of_ir_model(cls, model: ir.Model) -> ExternalData:
        """onnx_ir leaves `base_dir` empty for the working folder, and inside functions."""
        tensors = (value.const_value for value in model.graph.initializers.values())
        folders = (tensor.base_dir for tensor in tensors if isinstance(tensor, ir.ExternalTensor))
        return cls(Path(next(folders, "")))

    def bytes_of(self, tensor: ir.ExternalTensor, size: int) -> HostArray:
        """A read-only view of the file's copy."""
        location, offset = os.fspath(tensor.location), tensor.offset or 0
        folder = Path(tensor.base_dir) if tensor.base_dir else self.folder
        if folder is None:
            raise InvalidModelError(
                f'it is stored in the external file "{location}", and a model that is given as '
                "bytes or a proto has no folder to find that in. Give the model's path, or load "
                "the data into the proto with `onnx.load`."
            )
        if (folder, location) not in self._files:
            try:
                self._files[folder, location] = self._copy(self._find(folder, location))
            except (OSError, RuntimeError) as error:  # A loop of links may be either.
                raise InvalidModelError(
                    f'its external data file "{location}" cannot be read: {error}.'
                ) from error
        file = self._files[folder, location]
        if offset < 0 or offset + size > file.size:
            raise InvalidModelError(
                f'its external data file "{location}" is too short: it has {file.size:,} bytes, '
                f"and the weight takes {size:,} from byte {offset:,} on. Download or export the "
                "file again."
            )
        return file[offset : offset + size]

    def _copy(self, path: Path) -> HostArray:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InvalidModelError(
                    f'its external data file "{path.name}" is a Git LFS pointer, not the data '
                    "itself. Fetch that with `git lfs pull`."
                )
            size = os.fstat(file.fileno()).st_size
            in_memory = size <= self._memory_left
            self._memory_left -= size if in_memory else 0
            return _snapshot(file, path.parent, in_memory)

    def _find(self, folder: Path, location: str) -> Path:
        def outside(how: str) -> InvalidModelError:
            return InvalidModelError(
                f'its external data "{location}" lies outside the model\'s folder, by {how}, and '
                "is not read. Keep the data beside the model, and refer to it by its name."
            )

        if Path(location).anchor:
            raise outside("an absolute path")
        if Path(os.path.normpath(location)).parts[:1] == (os.pardir,):
            raise outside('".."')
        path = (folder / location).resolve()
        if not path.is_relative_to(folder.resolve()) and not self._is_cached_with_model(path):
            raise outside("a link")
        if not path.is_file():
            problem = "is no regular file" if path.exists() else "is missing"
            raise InvalidModelError(
                f'its external data file "{location}" {problem}. Put that file, which was saved '
                f"with the model, in {folder}."
            )
        return path

    def _is_cached_with_model(self, path: Path) -> bool:
        """Whether the model is a link into the blob folder that has `path`, as in a cache."""
        if self._model is None or not self._model.is_symlink():
            return False
        blobs = (self._model.parent / self._model.readlink()).parent.resolve()
        # Hugging Face keeps a repository's large blobs in a marked store for the whole cache.
        store = blobs.parent.parent / "blobs"
        is_in_store = path.is_relative_to(store) and (store / _STORE_MARKER).is_file()
        return is_in_store or path.parent in (blobs, self._model.resolve().parent)


def _snapshot(file: BufferedReader, folder: Path, in_memory: bool) -> HostArray:
    """The bytes of a file in `folder`. Raises OSError if it changes meanwhile."""
    before = os.fstat(file.fileno())
    content = None if in_memory else _on_disk(file, before.st_size, folder)
    if content is None:
        content = _in_memory(file, before.st_size)
    after = os.fstat(file.fileno())
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise _changed()
    return read_only(content)


def _changed() -> OSError:
    return OSError("it changed while it was read. Load the model again once it is written")


def aligned_zeros(size: int) -> HostArray:
    """A buffer of this many bytes, at an address that lets any library share it."""
    spare = np.zeros(size + _ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % _ALIGNMENT :][:size]


def _in_memory(file: BufferedReader, size: int) -> HostArray:
    content = aligned_zeros(size)
    for start, stop in _extents(file, size):
        _read_into(content[start:stop].data, file, start)
    return content


def _on_disk(file: BufferedReader, size: int, folder: Path) -> HostArray | None:
    """The file's own folder comes first: it may share blocks, and /tmp is often in memory."""
    extents = list(_extents(file, size))
    needed = sum(stop - start for start, stop in extents) + _SPARE_BYTES
    for place in (folder, None):
        with suppress(OSError):
            if shutil.disk_usage(place or gettempdir()).free >= needed:
                with TemporaryFile(prefix=".onnx_aa.", dir=place) as copy:
                    copy.truncate(size)
                    for start, stop in extents:
                        _copy(file, copy, start, stop)
                    mapped = mmap.mmap(copy.fileno(), size, access=mmap.ACCESS_READ)
                content = np.frombuffer(mapped, np.uint8)
                mapped_files[mapped] = content.ctypes.data
                return content
    return None


def _extents(file: BufferedReader, size: int) -> Iterator[tuple[int, int]]:
    """Where the file has data. Between these it has holes, which read as zeros and take no room."""
    stop = 0
    while stop < size:
        try:
            start = file.raw.seek(stop, os.SEEK_DATA)
            stop = min(file.raw.seek(start, os.SEEK_HOLE), size)
        except (AttributeError, OSError) as error:  # Not every system tells.
            if getattr(error, "errno", None) == errno.ENXIO:  # The rest is a hole.
                return
            start, stop = stop, size
        yield start, stop


def _copy(file: BufferedReader, copy: IO[bytes], start: int, stop: int) -> None:
    with suppress(AttributeError, OSError):  # Only Linux has it, and mostly within a file system.
        ends = file.fileno(), copy.fileno()
        while start < stop and (count := os.copy_file_range(*ends, stop - start, start, start)):
            start += count
    copy.seek(start)
    for offset in range(start, stop, _PIECE):
        _read_into(piece := bytearray(min(stop - offset, _PIECE)), file, offset)
        copy.write(piece)
    copy.flush()


def _read_into(buffer: memoryview | bytearray, file: BufferedReader, start: int) -> None:
    """Fill a buffer from `start` on. The file's own is passed by, as `_extents` moves behind it."""
    file.raw.seek(start, os.SEEK_SET)
    rest = memoryview(buffer)
    while rest:
        if not (count := file.raw.readinto(rest)):
            raise _changed()
        rest = rest[count:]
