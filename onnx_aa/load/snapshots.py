"""Takes a copy of a data file that nobody else can change.

A map of the file itself would follow each later write, and end the process with SIGBUS if the file
became shorter. A check before each run could not rule that out during one.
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

from onnx_aa.core.memory import mapped_files
from onnx_aa.core.value_types import HostArray, read_only

_SPARE_BYTES = 2**28
"""What a copy leaves free on its disk."""
_PIECE = 2**22
_ALIGNMENT = 64
"""JAX shares the memory of an array that is aligned to this."""


def snapshot(file: BufferedReader, folder: Path, in_memory: bool) -> HostArray:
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


def _in_memory(file: BufferedReader, size: int) -> HostArray:
    spare = np.zeros(size + _ALIGNMENT, np.uint8)
    content = spare[-spare.ctypes.data % _ALIGNMENT :][:size]
    for start, stop in _stretches(file, size):
        for offset in range(start, stop, _PIECE):
            piece = _read(file, offset, stop)
            content[offset : offset + len(piece)] = np.frombuffer(piece, np.uint8)
    return content


def _on_disk(file: BufferedReader, size: int, folder: Path) -> HostArray | None:
    """The file's own folder comes first: it may share blocks, and /tmp is often in memory."""
    stretches = list(_stretches(file, size))
    needed = sum(stop - start for start, stop in stretches) + _SPARE_BYTES
    for place in (folder, None):
        with suppress(OSError):
            if shutil.disk_usage(place or gettempdir()).free >= needed:
                with TemporaryFile(prefix=".onnx_aa.", dir=place) as copy:
                    copy.truncate(size)
                    for start, stop in stretches:
                        _copy(file, copy, start, stop)
                    mapped = mmap.mmap(copy.fileno(), size, access=mmap.ACCESS_READ)
                content = np.frombuffer(mapped, np.uint8)
                mapped_files[mapped] = content.ctypes.data
                return content
    return None


def _stretches(file: BufferedReader, size: int) -> Iterator[tuple[int, int]]:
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
        copy.write(_read(file, offset, stop))
    copy.flush()


def _read(file: BufferedReader, start: int, stop: int) -> bytes:
    """A piece from `start` on. The file's buffer is passed by, as `_stretches` moves behind it."""
    file.raw.seek(start, os.SEEK_SET)
    piece, size = b"", min(stop - start, _PIECE)
    while len(piece) < size:
        if not (more := file.raw.read(size - len(piece))):
            raise _changed()
        piece += more
    return piece
