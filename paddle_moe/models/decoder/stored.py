"""The map between the tensors of transformers' files and the decoder's.

In the files, a matrix is `[out, in]`, gate and up are apart, and every expert has its own.
Granite's files stack the experts instead, with gate above up.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor, nn

from paddle_moe.layout.shard import Box, Shard
from paddle_moe.layout.spec import spec_of
from paddle_moe.models.decoder.families import Family
from paddle_moe.sharding import hollow

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_Axis = TypeVar("_Axis")
_VALUES_AT_A_TIME = 1 << 20
_ROWS_A_STRIP = 64


class Stored(NamedTuple):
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
            first, *rest = _swapped(there) if self.is_transposed else there
            yield (slice(first.start + rows.start, first.stop + rows.start), *rest), here

    def as_in_file(self, block: NDArray[Any]) -> NDArray[Any]:
        """A view of a block of the local tensor."""
        block = block[0] if block.ndim > len(self.shape) else block
        block = block[None] if block.ndim < len(self.shape) else block
        return block.swapaxes(-1, -2) if self.is_transposed else block


def _swapped(axes: tuple[_Axis, ...]) -> tuple[_Axis, ...]:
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


def part_held(tensor: Tensor) -> Shard:
    return spec_of(tensor).shard or Shard.everything(tensor.shape)


def stored_tensors(model: nn.Layer) -> list[Stored]:
    """The tensors that this rank holds a part of, or is a tp rank for.

    A tied head has none, unless it is on another stage than the embedding, and stands for that.
    """
    config, found = model.config, list[Stored]()
    for name, tensor in model.state_dict().items():
        if name != HEAD or not config.tie_word_embeddings:
            found += _stored_as(name, tensor, config.family)
        elif spec_of(tensor).later_copy:
            found += _stored_as("embed_tokens.weight", tensor, config.family)
    return found


@contextmanager
def filling(tensor: Tensor, family: Family) -> Iterator[NDArray[Any]]:
    """Yields an array for a hollow tensor's values, with zeros in the vocabulary's padding."""
    is_wide = family.has_float32_router and spec_of(tensor).gate and tensor.element_size() < 4
    with hollow.filling(tensor, "float32" if is_wide else None) as local:
        if local.shape != part_held(tensor).shape:
            local[...] = 0
        yield local


def _stored_as(name: str, tensor: Tensor, family: Family) -> Iterator[Stored]:
    shard = part_held(tensor)
    whole = tuple(slice(0, size) for size in shard.whole_shape)

    def stored(key: str, box: Box = whole) -> Stored:
        shape = tuple(axis.stop - axis.start for axis in box[-2:])
        is_transposed = len(shape) == 2 and key not in (EMBEDDING, HEAD)
        return Stored(key, shape[::-1] if is_transposed else shape, tensor, box, is_transposed)

    def halves(gate: str, up: str, box: Box) -> Iterator[Stored]:
        width = box[-1].stop // 2
        yield stored(gate, (*box[:-1], slice(0, width)))
        yield stored(up, (*box[:-1], slice(width, 2 * width)))

    key = name if name.startswith("lm_head.") else f"model.{name}"
    layer, _, inside = key.partition(".mlp.")
    moe = f"{layer}.{family.moe_name}"
    if inside == "router.weight":
        yield stored(f"{moe}.{family.router_name}.weight")
    elif inside == "correction.bias":
        bias = stored(f"{moe}.moe_statics.e_score_correction_bias")
        yield bias._replace(shape=(1, *bias.shape))
    elif family.stack_names and inside in ("experts.w1", "experts.w2"):
        key = f"{moe}.{family.stack_names[inside.endswith('2')]}.weight"
        yield Stored(key, _swapped(shard.whole_shape), tensor, whole, True)
    elif re.fullmatch(r"experts\.w[12]", inside):
        for expert in (index for span in shard.ranges[0] for index in range(*span)):
            gate, up, down = (f"{moe}.experts.{expert}.{n}.weight" for n in family.expert_names)
            box = (slice(expert, expert + 1), *whole[1:])
            yield from halves(gate, up, box) if inside.endswith("1") else [stored(down, box)]
    elif "up_proj." in inside:
        yield from halves(key.replace("up_proj", "gate_proj"), key, whole)
    else:
        yield stored(key)
