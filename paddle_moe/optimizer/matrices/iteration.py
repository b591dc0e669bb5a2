"""The Newton-Schulz iteration, on a stack of matrices whose norms are 1."""

import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.runtime import HOST
from paddle_moe._paddle.tensors import HALF_TYPES, device_of, on_device, widened
from paddle_moe.optimizer.rules.muon import Coefficients

# Rounding gives the Gram matrix negative eigenvalues, which grow with each step taken on it alone.
_FIRST_ON_GRAM, _LATER_ON_GRAM = 2, 3


def orthogonalised(stack: Tensor, coefficients: Coefficients) -> Tensor:
    short, long = sorted(stack.shape[1:])
    # Below that ratio it would be more work, and a half type has too few digits for it.
    if 2 * long <= 3 * short or stack.dtype in HALF_TYPES:
        for a, b, c in coefficients:
            product = _applied(_polynomial(_gram(stack), b, c), stack)
            ops.transfer(stack, product, a, adds=True)
            stack = product
        return stack
    identity, count = (
        on_device(paddle.eye(short, dtype=stack.dtype), device_of(stack)),
        _FIRST_ON_GRAM,
    )
    while coefficients:
        stack = _applied(_factor(_gram(stack), coefficients[:count], identity), stack)
        coefficients, count = coefficients[count:], _LATER_ON_GRAM
    return stack


def _factor(gram: Tensor, coefficients: Coefficients, identity: Tensor) -> Tensor:
    """What these steps multiply X by, given X Xᵀ."""
    (a, b, c), *later = coefficients
    step = _polynomial(gram, b, c).add_(identity * a)
    if not later:
        return step
    return _product(_factor(_product(_product(step, gram), step), tuple(later), identity), step)


def _polynomial(gram: Tensor, b: float, c: float) -> Tensor:
    total = _product(gram, gram)
    ops.transfer(total, total, c)
    ops.transfer(gram, total, b, adds=True)
    return total


def _gram(stack: Tensor) -> Tensor:
    """Of the shorter side. A tall matrix is taken as its transpose, and is never copied."""
    is_tall = stack.shape[1] > stack.shape[2]
    return _product(stack, stack, is_tall, not is_tall)


def _applied(factor: Tensor, stack: Tensor) -> Tensor:
    is_tall = stack.shape[1] > stack.shape[2]
    return _product(stack, factor, False, True) if is_tall else _product(factor, stack)


def _product(left: Tensor, right: Tensor, *transposes: bool) -> Tensor:
    if left.dtype in HALF_TYPES and device_of(left) == HOST:  # where Paddle has no such matmul
        return paddle.matmul(widened(left), widened(right), *transposes).astype(left.dtype)
    return paddle.matmul(left, right, *transposes)
