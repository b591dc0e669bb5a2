"""Stores tensors as pieces in safetensors files. A piece is a block of the unsharded tensor."""

import threading
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from paddle_moe.checkpoint import manifest
from paddle_moe.files import tensor_files
from paddle_moe.files.tensor_files import TensorFile
from paddle_moe.layout.shard import Box, Shard

Table = NDArray[np.int64]  # a row a piece: its start, its shape, its checksum and its file's number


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


class PieceReader:
    """Reads any shard of a saved tensor, and verifies its checksums. Threads may share it."""

    def __init__(self, folder: Path, content: manifest.Manifest) -> None:
        self.path, self.tensors = folder / manifest.NAME, content["tensors"]
        self._folder, self._sizes, self._names = folder, content["files"], sorted(content["files"])
        self._tables = content["pieces"] if content["version"] > 2 else None
        self._opened: dict[str, TensorFile] = {}
        self._lock = threading.Lock()

    def check_files(self, share: slice) -> None:
        """Checks this rank's share of the files: their sizes, and that nothing in them is lost."""
        listed = {e["name"] for entry in self.tensors.values() for e in entry.get("pieces", ())}
        for name in self._names[share]:
            file = self._open(name)
            if self._tables is None and (unlisted := file.entries.keys() - listed):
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
        for row in self.pieces_for(key, shard):
            block, ndim = None, len(entry["shape"])
            spans = zip(row[:ndim], row[ndim:-2], strict=True)
            for source, target in shard.overlaps(tuple(slice(a, a + n) for a, n in spans)):
                block = self._block(key, row) if block is None else block
                filled += block[source].size
                if list(block.shape) == list(block[source].shape) == list(local_shape):
                    return block
                local = np.zeros(local_shape, block.dtype) if local is None else local
                local[target] = block[source]
        if filled != prod(shard.shape):
            raise manifest.damaged(self.path, f"it does not list all of '{key}'")
        return np.zeros(local_shape, entry["dtype"]) if local is None else local

    def pieces_for(self, key: str, shard: Shard) -> list[list[int]]:
        """The rows of the tensor's table whose pieces have some of the shard."""
        entry, ndim = self.tensors[key], len(shard.ranges)
        if self._tables is None:
            table = np.array(entry["rows"], np.int64).reshape(-1, 2 * ndim + 2)
        elif (table := self._open(self._tables).checked(key, None, entry["crc32"])) is None:
            raise self._altered(self._tables, key)
        for axis, ranges in enumerate(shard.ranges):
            starts, sizes = table[:, axis], table[:, ndim + axis]
            is_needed = np.zeros(len(table), bool)
            for start, stop in ranges:
                is_needed |= (starts < stop) & (starts + sizes > start)
            table = table[is_needed]
        return table.tolist()

    def _open(self, name: str) -> TensorFile:
        with self._lock:
            if name not in self._opened:
                if not (path := self._folder / name).is_file():
                    raise FileNotFoundError(f"{path} is missing. Copy the whole checkpoint folder.")
                if (size := path.stat().st_size) != self._sizes[name]:
                    with path.open("rb") as file:
                        tensor_files.require_content(path, file.read(64))
                    raise ValueError(
                        f"{path} has {size} bytes, not {self._sizes[name]}: it is truncated, or "
                        "from another checkpoint. Copy it again."
                    )
                self._opened[name] = TensorFile(path)
            return self._opened[name]

    def _block(self, key: str, row: list[int]) -> NDArray[Any]:
        entry, (*place, crc, file) = self.tensors[key], row
        start, shape = place[: len(place) // 2], tuple(place[len(place) // 2 :])
        name = manifest.piece_name(entry.get("stored_as", key), start)
        if (
            block := self._open(self._names[file]).checked(name, (entry["dtype"], shape), crc)
        ) is None:
            raise self._altered(self._names[file], name)
        return block

    def _altered(self, file: str, name: str) -> ValueError:
        return ValueError(
            f"{self._folder / file} does not hold the '{name}' that {manifest.NAME} lists: one is "
            "damaged, or from another checkpoint. Copy it again."
        )
