"""Reads and writes safetensors files as NumPy arrays, and the JSON files that go with them.

The library only checks the header of a file that we read. Its arrays get no huge pages, which makes
its reads twice as slow, and its mapping of the file counts as resident memory.
"""

import importlib
import json
import os
import weakref
from collections.abc import Callable, Iterable
from math import prod
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe._paddle.tensors import dtype_name, host_bytes, to_numpy

_Item = TypeVar("_Item")
_BYTES_A_READ = 1 << 20  # which are still in the cache for their checksum
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"}
_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_DTYPES |= {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
}


def optional(name: str) -> ModuleType:
    """Imports a dependency of the `models` extra, or says how to install it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f'This needs {error.name}. In the source folder, run: pip install ".[models]"'
        ) from error


def dtype_of(tensor: Tensor) -> np.dtype[Any]:
    optional("ml_dtypes")  # teaches NumPy bfloat16
    return np.dtype(dtype_name(tensor))


def to_array(tensor: Tensor) -> NDArray[Any]:
    return to_numpy(tensor).view(dtype_of(tensor))


def view(tensor: Tensor) -> NDArray[Any]:
    """An array as `to_array` gives, but of the tensor's own memory where that can be."""
    memory = host_bytes(tensor)
    if memory is None:
        return to_array(tensor)
    return memory.view(dtype_of(tensor)).reshape(tuple(tensor.shape))


def for_paddle(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(np.uint16) if array.dtype.name == "bfloat16" else array


def assign(tensor: Tensor, array: NDArray[Any]) -> None:
    array = array.astype(dtype_of(tensor), copy=False)
    if host_bytes(tensor) is None:
        tensor.set_value(for_paddle(array))
    else:
        np.copyto(view(tensor), array)


def write(path: Path, arrays: dict[str, NDArray[Any]], **metadata: str) -> None:
    """The file is on the disk when this returns."""
    library = optional("safetensors.numpy")
    packed = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    path.touch()
    mode = path.stat().st_mode  # as the umask has it, where safetensors takes 0600
    try:
        library.save_file(packed, path, metadata={"format": "pt"} | metadata)  # for transformers
    except optional("safetensors").SafetensorError as error:
        path.unlink()
        raise OSError(f"Could not write {path}: {error}") from error
    path.chmod(mode)
    flush(path)


def into_files(
    items: Iterable[_Item], size_of: Callable[[_Item], int], limit: int
) -> list[list[_Item]]:
    """Groups the items in order into files of up to `limit` bytes. A larger item is alone."""
    files: list[list[_Item]] = []
    size = 0
    for each in items:
        size += size_of(each)
        if not files or size > limit:
            files, size = [*files, []], size_of(each)
        files[-1].append(each)
    return files


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_content(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(
            f"{path} is a Git LFS pointer, and not the file itself. Run 'git lfs pull' in its "
            "folder, or load the model by its name on the hub."
        )


def read_json(path: Path) -> dict[str, Any]:
    require_content(path, text := path.read_bytes())
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, where a JSON object belongs.")
    return content


def write_json(path: Path, content: dict[str, Any], compact: bool = False) -> None:
    text = json.dumps(content, indent=None if compact else 1, ensure_ascii=False) + "\n"
    write_bytes(path, text.encode(errors="backslashreplace"))  # for lone surrogates


def write_bytes(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    flush(path)


class TensorHeader(NamedTuple):
    """Gives the dtype, the shape and the byte offset of a tensor in a safetensors file."""

    dtype: str
    shape: tuple[int, ...]
    offset: int


class TensorFile:
    """Reads a safetensors file, from any thread, even after the file has been replaced."""

    def __init__(self, path: Path) -> None:
        optional("ml_dtypes")
        library, self.path = optional("safetensors"), path
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing. Copy or download it again.")
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        require_content(path, start := os.pread(self._descriptor, 64, 0))
        try:
            with library.safe_open(f"/proc/self/fd/{self._descriptor}", framework="np"):
                size = int.from_bytes(start[:8], "little")
        except library.SafetensorError as error:
            raise ValueError(f"{path} is damaged ({error}). Copy or download it again.") from error
        header = json.loads(os.pread(self._descriptor, size, 8))
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self.entries = {
            key: TensorHeader(
                _DTYPES.get(each["dtype"], each["dtype"]),
                tuple(each["shape"]),
                8 + size + each["data_offsets"][0],
            )
            for key, each in header.items()
        }

    def rows(self, key: str, rows: slice) -> NDArray[Any]:
        dtype, (_, *rest), offset = self.entries[key]
        start = offset + rows.start * prod(rest) * np.dtype(dtype).itemsize
        return self._read(TensorHeader(dtype, (rows.stop - rows.start, *rest), start), False)[0]

    def checked(self, key: str, like: tuple[str, tuple[int, ...]] | None, crc: int) -> Any:
        """A whole tensor. None unless it has that checksum, and any given dtype and shape."""
        if (entry := self.entries.get(key)) is None or like not in (None, entry[:2]):
            return None
        array, found = self._read(entry, True)
        return array if found == crc else None

    def _read(self, entry: TensorHeader, checks: bool) -> tuple[NDArray[Any], int]:
        data, checksum = np.empty(prod(entry.shape) * np.dtype(entry.dtype).itemsize, np.uint8), 0
        for at in range(0, data.size, _BYTES_A_READ):
            part = data[at : at + _BYTES_A_READ].data
            if os.preadv(self._descriptor, [part], entry.offset + at) != len(part):
                raise OSError(f"{self.path} has been cut short while it was read. Try again.")
            checksum = crc32(part, checksum) if checks else 0
        return data.view(entry.dtype).reshape(entry.shape), checksum
