"""Maps a model's sharded tensors onto the tensors of Hugging Face's files."""

from collections.abc import Callable, Collection, Iterable, Iterator
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor, nn

from paddle_moe.layout.names import live_entries
from paddle_moe.layout.shard import Box, Shard
from paddle_moe.layout.spec import spec_of

HEAD = "lm_head.weight"
_Axis = TypeVar("_Axis")
_VALUES_AT_A_TIME = 1 << 20
_ROWS_A_STRIP = 16  # more evict each other from the cache when the width is a power of two


class StoredTensor(NamedTuple):
    """Says which block of a model's tensor one key of the files holds."""

    key: str
    shape: tuple[int, ...]  # in the file
    tensor: Tensor
    box: Box  # of the unsharded tensor
    is_transposed: bool

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3

    def runs_of_rows(self) -> Iterator[slice]:
        """Small enough to read or send without adding much to the memory."""
        step = -(-_VALUES_AT_A_TIME // prod(self.shape[1:])) if self.box[1:] else self.shape[0]
        return (slice(at, min(at + step, self.shape[0])) for at in range(0, self.shape[0], step))

    def overlaps(self, shard: Shard, rows: slice) -> Iterator[tuple[Box, Box]]:
        """Pairs of the same values in those rows of the file's tensor, and in the local one."""
        box = list(self.box)
        if len(box) > 1:
            axis = 0 if self.is_stack else -1 if self.is_transposed else -2
            box[axis] = slice(box[axis].start + rows.start, box[axis].start + rows.stop)
        for inside, here in shard.overlaps(tuple(box)):
            there = (slice(0, 1), *inside)[-len(self.shape) :]
            first, *rest = swapped(there) if self.is_transposed else there
            yield (slice(first.start + rows.start, first.stop + rows.start), *rest), here

    def as_in_file(self, block: NDArray[Any]) -> NDArray[Any]:
        """A view of a block of the local tensor."""
        block = block[0] if block.ndim > len(self.shape) else block
        block = block[None] if block.ndim < len(self.shape) else block
        return block.swapaxes(-1, -2) if self.is_transposed else block


def swapped(axes: tuple[_Axis, ...]) -> tuple[_Axis, ...]:
    return *axes[:-2], axes[-1], axes[-2]


def copy_block(target: NDArray[Any], source: NDArray[Any]) -> None:
    """Copies and casts. A transposition is several times as fast in strips that fit the cache."""
    if source.ndim == 3:
        for pair in zip(target, source, strict=True):
            copy_block(*pair)
        return
    axis = int(np.argmax(source.strides))
    step = source.shape[axis] if axis == np.argmax(target.strides) else _ROWS_A_STRIP
    for start in range(0, source.shape[axis], step):
        strip = (*[slice(None)] * axis, slice(start, start + step))
        np.copyto(target[strip], source[strip], casting="unsafe")


def local_shard_of(tensor: Tensor) -> Shard:
    return spec_of(tensor).shard or Shard.everything(tensor.shape)


class FileNaming(NamedTuple):
    """Says under which keys a kind of model stores its tensors."""

    architecture: str
    stored_as: Callable[[str, Tensor], Iterable[StoredTensor]]  # takes a name in the model
    embedding_name: str  # in the model
    embedding_key: str  # in the files
    ignored: str  # a pattern for the keys that are not read


def stored_tensors(model: nn.Layer, keys: Collection[str] = ()) -> list[StoredTensor]:
    """The tensors that this rank holds a part of, or is a tp rank for, in files of those keys.

    A tied head has none.
    """
    naming, found = model.naming(keys), list[StoredTensor]()
    for name, tensor in live_entries(model).items():
        if name != HEAD or not model.config.tie_word_embeddings:
            found += naming.stored_as(name, tensor)
    return found
