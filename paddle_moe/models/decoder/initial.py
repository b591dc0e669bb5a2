"""Draws a new decoder's weights so that each rank makes only its own, and all layouts agree.

A weight is drawn in blocks. Each has a generator of its own, seeded by the weight's name and the
block's place in it, so a rank can skip those of which it holds nothing.
"""

import itertools
from collections.abc import Iterator
from zlib import crc32

import numpy as np
import paddle
from paddle import nn

from paddle_moe.comm import collectives
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.shard import Box
from paddle_moe.layout.spec import spec_of
from paddle_moe.models.files.stored import part_held
from paddle_moe.sharding.hollow import filling

_VALUES_A_BLOCK = 1 << 18


def fill(model: nn.Layer, world: Group) -> None:
    """Every rank must call it. Each draws one number from Paddle, and rank 0's is the seed."""
    seed = collectives.all_gather_json(paddle.randint(2**31 - 1, shape=[1]).item(), world)[0]
    deviation = np.float32(model.config.initializer_range)
    with collectives.patiently(world):
        for name, weight in model.named_parameters():
            spec, shard = spec_of(weight), part_held(weight)
            key = crc32(name.encode())
            with filling(weight) as local:
                if weight.ndim == 1:
                    local[...] = 1 if spec.norm else 0
                    continue
                for number, block in enumerate(_blocks(shard.whole_shape)):
                    if pairs := list(shard.overlaps(block)):
                        random = np.random.default_rng([seed, key, number])
                        values = random.standard_normal(
                            [s.stop - s.start for s in block], np.float32
                        )
                        values *= deviation
                        for inside, here in pairs:
                            local[here] = values[inside]


def _blocks(shape: tuple[int, ...]) -> Iterator[Box]:
    """Runs of a matrix's rows, for each matrix of a stack."""
    *stack, rows, columns = shape
    step = -(-_VALUES_A_BLOCK // columns)
    for *matrix, start in itertools.product(*map(range, stack), range(0, rows, step)):
        own = slice(start, min(start + step, rows)), slice(0, columns)
        yield *(slice(at, at + 1) for at in matrix), *own
