"""Orthogonalises a stack of matrices of norm 1 by the Newton-Schulz iteration.

Every small matrix in it is a polynomial in X Xᵀ, so they commute, and their products are symmetric.
A tall matrix is taken as its transpose, and is never copied.

A matrix that is over 1.5 times as long as wide is iterated on its Gram matrix, except in bf16. In
fp16 on a Hopper GPU, a Triton kernel computes one triangle of each symmetric product. Without
Triton, on other GPUs, and for a side that does not divide by 8, Paddle's matmuls take the same
steps.

The tests keep an fp16 update within 2% of float64's for singular values k^-1.5, and within 7% for a
gradient of rank 4.
"""

import functools
from collections.abc import Callable

import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.runtime import HOST
from paddle_moe._paddle.tensors import HALF_TYPES, device_of, uninitialised, widened
from paddle_moe.kernels import launch
from paddle_moe.optimizer.muon.rule import Coefficients

# Rounding gives the Gram matrix negative eigenvalues, which grow with each step taken on it alone.
_FIRST_ON_GRAM, _LATER_ON_GRAM = 2, 3
# In fp16, a third step on a Gram matrix of up to this side would leave an update 1 to 4% off.
_SMALL_SIDE = 512

_Product = Callable[..., Tensor]  # with the arguments of `_symmetric_product`


def orthogonalised(stack: Tensor, coefficients: Coefficients) -> Tensor:
    short, long = sorted(stack.shape[1:])
    is_tall, product = stack.shape[1] > short, _product_for(stack)
    # Below that ratio it would be more work, and in bf16 it diverges.
    is_on_gram = 2 * long > 3 * short and stack.dtype != paddle.bfloat16
    count = _FIRST_ON_GRAM if is_on_gram else 1
    later = _LATER_ON_GRAM if is_on_gram else 1
    if stack.dtype == paddle.float16 and short <= _SMALL_SIDE:
        later = count
    while coefficients:
        factor = _factor(product(stack, stack), coefficients[:count], product)
        stack = _matmul(stack, factor, False, True) if is_tall else _matmul(factor, stack)
        coefficients, count = coefficients[count:], later
    return stack


def _factor(gram: Tensor, coefficients: Coefficients, product: _Product) -> Tensor:
    """What these steps multiply X by. Wherever it can, `a I` stays out of a rounded matrix."""
    a, b, c = coefficients[0]
    if len(coefficients) == 1:
        return product(gram, gram, c, b, a)
    rest = product(gram, gram, c, b)
    gram = product(product(gram, rest, 1, a), rest, 1, a)
    return product(_factor(gram, coefficients[1:], product), rest, 1, a)


def _product_for(stack: Tensor) -> _Product:
    if stack.dtype == paddle.float16 and launch.is_available(stack):
        from paddle_moe.kernels import symmetric

        if symmetric.covers(stack):
            return symmetric.product
    return _symmetric_product


def _symmetric_product(
    left: Tensor, right: Tensor, alpha: float = 1, beta: float = 0, diagonal: float = 0
) -> Tensor:
    """Returns `alpha left rightᵀ + beta left + diagonal I`, by Paddle's matmul."""
    is_tall = left.shape[1] > left.shape[2]
    total = _matmul(left, right, is_tall, not is_tall)
    if alpha != 1:
        ops.copy_scale_add(total, total, alpha)
    if beta:
        ops.copy_scale_add(left, total, beta, adds=True)
    if diagonal:
        _diagonals(*total.shape[:2]).copy(total, total, diagonal)
    return total


@functools.lru_cache(256)
def _diagonals(count: int, side: int) -> ops.Pieces:
    lines = [(index * side * side, 1, side + 1) for index in range(count)]
    return ops.Pieces([(0, 0, side, *each, *each) for each in lines], [])


def _matmul(left: Tensor, right: Tensor, *transposes: bool) -> Tensor:
    if left.dtype in HALF_TYPES and device_of(left) == HOST:  # where Paddle has no such matmul
        wide = paddle.matmul(widened(left), widened(right), *transposes)
        rounded = uninitialised(wide.shape, left.dtype, HOST)
        ops.copy_scale_add(wide, rounded)  # Paddle 2.6's cast to bf16 would round towards zero
        return rounded
    return paddle.matmul(left, right, *transposes)
