"""Tensors as pieces in safetensors files. A piece is a block of the whole, unsharded tensor."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from paddle_moe.checkpoint import manifest
from paddle_moe.checkpoint.data_file import DataFile
from paddle_moe.files import tensor_files
from paddle_moe.layout.shard import Box, Shard


def checksum(array: NDArray[Any]) -> int:
    return crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def blocks(shard: Shard, by_expert: bool) -> Iterator[tuple[list[int], Box]]:
    """The pieces' starts in the whole tensor, and their places in the local one.

    Each expert is a block of its own, so that a loading rank reads only the ones that it needs.
    """
    for there, here in shard.boxes():
        start = [axis.start for axis in there]
        if not by_expert:
            yield start, here
            continue
        for index, row in enumerate(range(here[0].start, here[0].stop)):
            yield [start[0] + index, *start[1:]], (slice(row, row + 1), *here[1:])


class Reader:
    """Gives any part of a saved tensor, checked against its checksums. Threads may share it."""

    def __init__(self, folder: Path, content: manifest.Manifest, files: ExitStack) -> None:
        tensor_files.optional("ml_dtypes")
        self.path, self.tensors = folder / manifest.NAME, content["tensors"]
        self._folder, self._sizes, self._stack = folder, content["files"], files
        self._opened: dict[str, DataFile] = {}
        self._lock = threading.Lock()

    def check_files(self, share: slice) -> None:
        """Checks the files' sizes, and that the manifest lists all that this rank's share holds."""
        for name, size in self._sizes.items():
            file = self._folder / name
            if not file.is_file():
                raise FileNotFoundError(f"{file} is missing. Copy the whole checkpoint folder.")
            if file.stat().st_size != size:
                raise ValueError(
                    f"{file} has {file.stat().st_size} bytes, not {size}: it is truncated, or from "
                    "another checkpoint. Copy it again."
                )
        listed = {piece["name"] for entry in self.tensors.values() for piece in entry["pieces"]}
        for name in sorted(self._sizes)[share]:
            if unlisted := self._open(name).header.keys() - listed:
                raise manifest.damaged(self.path, f"it lacks '{min(unlisted)}', which {name} holds")

    def whole(self, key: str) -> NDArray[Any]:
        if key not in self.tensors:
            raise manifest.damaged(self.path, f"it lacks '{key}'")
        shape = self.tensors[key]["shape"]
        return self.read(key, Shard.everything(shape), shape)

    def require_fit(self, key: str, shard: Shard, dtype: str | None) -> None:
        entry = self.tensors[key]
        if tuple(entry["shape"]) != shard.whole_shape:
            raise ValueError(
                f"'{key}' has the shape {entry['shape']} in {self.path}, "
                f"but {list(shard.whole_shape)} in the model."
            )
        if dtype not in (None, entry["dtype"]):
            raise ValueError(
                f"'{key.removeprefix('model/')}' is {entry['dtype']} in {self.path}, but {dtype} "
                "in the model. Load into a model of that type, and cast it afterwards."
            )

    def read(self, key: str, shard: Shard, local_shape: list[int]) -> NDArray[Any]:
        """A new array. What lies past the shard is zero."""
        entry, local, filled = self.tensors[key], None, 0
        for piece in entry["pieces"]:
            block = None
            spans = zip(piece["start"], piece["shape"], strict=True)
            for source, target in shard.overlaps(tuple(slice(a, a + n) for a, n in spans)):
                block = self._block(piece, entry["dtype"]) if block is None else block
                filled += block[source].size
                if list(block.shape) == list(block[source].shape) == list(local_shape):
                    return block
                local = np.zeros(local_shape, block.dtype) if local is None else local
                local[target] = block[source]
        if filled != prod(shard.shape):
            raise manifest.damaged(self.path, f"it does not list all of '{key}'")
        return np.zeros(local_shape, entry["dtype"]) if local is None else local

    def _open(self, name: str) -> DataFile:
        with self._lock:
            if name not in self._opened:
                path = self._folder / name
                self._opened[name] = DataFile(path, self._stack.enter_context(path.open("rb")))
            return self._opened[name]

    def _block(self, piece: dict[str, Any], dtype: str) -> NDArray[Any]:
        if (block := self._open(piece["file"]).read(piece, dtype)) is None:
            raise ValueError(
                f"{self._folder / piece['file']} does not hold the '{piece['name']}' that "
                f"{manifest.NAME} lists: one is damaged, or from another checkpoint. Copy it again."
            )
        return block
