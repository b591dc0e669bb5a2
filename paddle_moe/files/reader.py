"""Reads safetensors files into NumPy's own memory.

The library checks the header. Its arrays get no huge pages, which makes its reads twice as slow,
and its mapping of the file counts as resident memory.
"""

import json
import os
import weakref
from math import prod
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from paddle_moe.files import tensor_files

_BYTES_A_READ = 1 << 20  # which are still in the cache for their checksum
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"}
_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_DTYPES |= {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
}


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    offset: int


class TensorFile:
    """An open file, which reads the same after it has been replaced. Threads may share it."""

    def __init__(self, path: Path) -> None:
        tensor_files.optional("ml_dtypes")
        library, self.path = tensor_files.optional("safetensors"), path
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing. Copy or download it again.")
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        tensor_files.require_content(path, start := os.pread(self._descriptor, 64, 0))
        try:
            with library.safe_open(f"/proc/self/fd/{self._descriptor}", framework="np"):
                size = int.from_bytes(start[:8], "little")
        except library.SafetensorError as error:
            raise ValueError(f"{path} is damaged ({error}). Copy or download it again.") from error
        header = json.loads(os.pread(self._descriptor, size, 8))
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self.entries = {
            key: Entry(
                _DTYPES.get(each["dtype"], each["dtype"]),
                tuple(each["shape"]),
                8 + size + each["data_offsets"][0],
            )
            for key, each in header.items()
        }

    def rows(self, key: str, rows: slice) -> NDArray[Any]:
        dtype, (_, *rest), offset = self.entries[key]
        start = offset + rows.start * prod(rest) * np.dtype(dtype).itemsize
        return self._read(Entry(dtype, (rows.stop - rows.start, *rest), start), False)[0]

    def checked(self, key: str, like: tuple[str, tuple[int, ...]] | None, crc: int) -> Any:
        """A whole tensor. None unless it has that checksum, and any given dtype and shape."""
        if (entry := self.entries.get(key)) is None or like not in (None, entry[:2]):
            return None
        array, found = self._read(entry, True)
        return array if found == crc else None

    def _read(self, entry: Entry, checks: bool) -> tuple[NDArray[Any], int]:
        data, checksum = np.empty(prod(entry.shape) * np.dtype(entry.dtype).itemsize, np.uint8), 0
        for at in range(0, data.size, _BYTES_A_READ):
            part = data[at : at + _BYTES_A_READ].data
            if os.preadv(self._descriptor, [part], entry.offset + at) != len(part):
                raise OSError(f"{self.path} has been cut short while it was read. Try again.")
            checksum = crc32(part, checksum) if checks else 0
        return data.view(entry.dtype).reshape(entry.shape), checksum
