"""Multiplies stacks of fp16 matrices whose product is symmetric, for Muon's Newton-Schulz steps.

The kernel computes one triangle and mirrors it, and adds the polynomial's other terms before it
rounds. Importing this module imports Triton.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
import triton
import triton.language as tl
from paddle import Tensor

from paddle_moe._paddle.runtime import current_device
from paddle_moe._paddle.tensors import device_of, place_of, uninitialised
from paddle_moe.kernels import launch

TOLERANCE = 2e-3  # of the comparison with float64
_ROWS = 128  # of a tile


class Tiling(NamedTuple):
    """Says how the kernel divides a product. These were timed on an H100."""

    columns: int
    depth: int
    stages: int
    warps: int
    per_processor: int


SMALL, MIDDLE, LARGE = Tiling(128, 32, 4, 4, 2), Tiling(128, 64, 4, 8, 1), Tiling(256, 64, 3, 8, 1)


@triton.jit
def _finish(
    total: tl.tensor, addend: tl.tensor_descriptor, result: tl.tensor_descriptor,
    index: tl.tensor, row: tl.tensor, column: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, diagonal: tl.tensor, M: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one square tile and its mirror. Those above the diagonal are the mirrors of others."""
    total *= alpha
    if addend is not None:
        total += beta * addend.load([index, row, column]).reshape(M, M).to(tl.float32)
    is_diagonal = (row + tl.arange(0, M))[:, None] == (column + tl.arange(0, M))[None, :]
    tile = tl.where(is_diagonal, total + diagonal, total).to(result.dtype)
    if column <= row:
        result.store([index, row, column], tile.reshape(1, M, M))
    if column < row:
        result.store([index, column, row], tile.T.reshape(1, M, M))


@triton.jit
def _symmetric(
    left: tl.tensor_descriptor, right: tl.tensor_descriptor,
    addend: tl.tensor_descriptor, result: tl.tensor_descriptor,
    count: tl.tensor, side: tl.tensor, depth: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, diagonal: tl.tensor,
    TALL: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    blocks, parts = tl.cdiv(side, N), N // M
    each = blocks * (blocks + 1) // 2 * parts
    for work in range(tl.program_id(0), count * each, tl.num_programs(0)):
        index, block = work // each, work % each // parts
        down = ((tl.sqrt(8.0 * block + 1.5) - 1) / 2).to(tl.int32)  # its row in the triangle
        row, column = down * N + work % parts * M, (block - down * (down + 1) // 2) * N
        total = tl.zeros([M, N], tl.float32)
        for at in range(0, depth, K):
            if TALL:
                a = left.load([index, at, row]).reshape(K, M).T
                b = right.load([index, at, column]).reshape(K, N)
            else:
                a = left.load([index, row, at]).reshape(M, K)
                b = right.load([index, column, at]).reshape(N, K).T
            total = tl.dot(a, b, total)
        if N == M:
            _finish(total, addend, result, index, row, column, alpha, beta, diagonal, M)
        else:
            first, second = total.reshape(M, 2, M).permute(0, 2, 1).split()
            _finish(first, addend, result, index, row, column, alpha, beta, diagonal, M)
            _finish(second, addend, result, index, row, column + M, alpha, beta, diagonal, M)


def covers(stack: Tensor) -> bool:
    """Whether `product` takes this stack and its Gram matrices."""
    is_aligned = not any(2 * size % launch.ALIGNMENT for size in stack.shape[1:])
    return stack.ndim == 3 and stack.dtype == paddle.float16 and is_aligned


def product(
    left: Tensor, right: Tensor, alpha: float = 1, beta: float = 0, diagonal: float = 0
) -> Tensor:
    """Returns `alpha left rightᵀ + beta left + diagonal I`, which must be symmetric.

    Tall matrices count as their transposes, so the result has the shorter side.

    Raises:
        ValueError: The stacks differ, the kernel does not cover them, or `beta` comes with
            matrices that are not square.
        RuntimeError: On its first use, the kernel has got a small case wrong.
    """
    is_alike = left.shape == right.shape and left.dtype == right.dtype
    if not is_alike or not covers(left) or (beta and left.shape[1] != left.shape[2]):
        raise ValueError(
            f"The symmetric product got {left.shape} of {left.dtype}, {right.shape} of "
            f"{right.dtype} and beta={beta}. It takes two float16 stacks of one shape, whose sides "
            "divide by 8, and are equal unless beta is 0."
        )
    side = min(left.shape[1:])
    tiling = SMALL if side <= 1024 else MIDDLE if side <= 2048 else LARGE
    check(tiling)
    return _launched(tiling, left, right, alpha, beta, diagonal)


def check(tiling: Tiling = SMALL) -> None:
    """Compares the kernel with float64, once for each device, and raises a RuntimeError if off."""
    launch.check_once(
        f"Muon's symmetric products with {tiling}", partial(comparison, tiling), TOLERANCE
    )


def comparison(tiling: Tiling) -> Iterator[tuple[Tensor, Any]]:
    wide = np.random.default_rng(0).integers(-4, 5, (1, _ROWS + 8, _ROWS + 16)) / 8
    gram, square = wide @ wide.swapaxes(1, 2), wide[..., :-8] + wide[..., :-8].swapaxes(1, 2)
    polynomial = 2 * square @ square - 3 * square + 5 * np.eye(_ROWS + 8)
    cases = (wide, (1, 0, 0), gram), (wide.swapaxes(1, 2), (1, 0, 0), gram)
    for array, terms, expected in (*cases, (square, (2, -3, 5), polynomial)):
        halves = np.ascontiguousarray(array, np.float16)
        stack = paddle.to_tensor(halves, place=place_of(current_device()))
        yield _launched(tiling, stack, stack, *terms), expected


def _launched(
    tiling: Tiling, left: Tensor, right: Tensor, alpha: float, beta: float, diagonal: float
) -> Tensor:
    count, rows, columns = left.shape
    side, depth, is_tall = min(rows, columns), max(rows, columns), rows > columns
    result = uninitialised([count, side, side], left.dtype, device_of(left))
    factors = [
        launch.descriptor(each, *((tiling.depth, size) if is_tall else (size, tiling.depth)))
        for each, size in ((left, _ROWS), (right, tiling.columns))
    ]
    launch.run(
        _symmetric,
        (launch.processors() * tiling.per_processor,),
        *factors,
        launch.descriptor(left, _ROWS, _ROWS) if beta else None,
        launch.descriptor(result, _ROWS, _ROWS),
        *(count, side, depth, float(alpha), float(beta), float(diagonal)),
        *(is_tall, _ROWS, tiling.columns, tiling.depth),
        num_stages=tiling.stages,
        num_warps=tiling.warps,
    )
    return result
