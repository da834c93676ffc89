"""Finds and copies the files that hold a model's weights, and opens none outside its folder."""

from __future__ import annotations

import os
from pathlib import Path

import onnx_ir as ir

from onnx_aa.core.errors import InvalidModelError
from onnx_aa.core.value_types import HostArray
from onnx_aa.load.snapshots import snapshot

_LFS_POINTER = b"version https://git-lfs"
_STORE_MARKER = ".huggingface-shared-blobs"
_IN_MEMORY = 2**26
"""So many bytes of a model's data files are copied to memory, and the others to a disk."""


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
            return snapshot(file, path.parent, in_memory)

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
