"""Reads a safetensors file into NumPy's own memory.

The library's arrays get no huge pages, which makes its reads twice as slow, and its mapping of the
file counts as resident memory.
"""

import io
import json
import os
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from paddle_moe.files import tensor_files

_BYTES_A_READ = 1 << 20  # which are still in the cache for their checksum


class DataFile:
    """Threads may share it."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        with tensor_files.opened(path):  # which checks the header
            self.header = _read_header(file)
        self._descriptor, self._start = file.fileno(), file.tell()

    def read(self, piece: dict[str, Any], dtype: str) -> NDArray[Any] | None:
        """A piece's values. None unless the file holds it as the manifest lists it."""
        entry = self.header.get(piece["name"])
        if entry is None or (entry["shape"], entry["dtype"]) != (piece["shape"], _code_of(dtype)):
            return None
        first, end = entry["data_offsets"]
        data, checksum = np.empty(end - first, np.uint8), 0
        for at in range(0, data.size, _BYTES_A_READ):
            part = data[at : at + _BYTES_A_READ].data
            os.preadv(self._descriptor, [part], self._start + first + at)
            checksum = crc32(part, checksum)
        return data.view(dtype).reshape(piece["shape"]) if checksum == piece["crc32"] else None


def _read_header(file: BinaryIO) -> dict[str, Any]:
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return {name: entry for name, entry in header.items() if name != "__metadata__"}


@cache
def _code_of(dtype: str) -> str | None:
    """What safetensors calls it."""
    try:
        content = tensor_files.optional("safetensors.numpy").save({"x": np.empty(1, dtype)})
    except Exception:  # an edited manifest of version 1 may have any text here
        return None
    return _read_header(io.BytesIO(content))["x"]["dtype"]
