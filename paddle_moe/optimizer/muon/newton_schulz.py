"""Orthogonalises a stack of matrices of norm 1 by the Newton-Schulz iteration."""

import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.runtime import HOST
from paddle_moe._paddle.tensors import HALF_TYPES, device_of, widened
from paddle_moe.optimizer.muon.rule import Coefficients

# Rounding gives the Gram matrix negative eigenvalues, which grow with each step taken on it alone.
_FIRST_ON_GRAM, _LATER_ON_GRAM = 2, 3


def orthogonalised(stack: Tensor, coefficients: Coefficients) -> Tensor:
    short, long = sorted(stack.shape[1:])
    # Below that ratio it would be more work, and 16 bits are too few for it.
    is_on_gram = 2 * long > 3 * short and stack.dtype not in HALF_TYPES
    count = _FIRST_ON_GRAM if is_on_gram else 1
    while coefficients:
        diagonal, rest = _factor(_gram(stack), coefficients[:count])
        stack = _plus(_applied(rest, stack), diagonal, stack)
        coefficients, count = coefficients[count:], _LATER_ON_GRAM if is_on_gram else 1
    return stack


def _factor(gram: Tensor, coefficients: Coefficients) -> tuple[float, Tensor]:
    """What these steps multiply X by, given X Xᵀ, as a multiple of the identity and the rest."""
    (a, b, c), *later = coefficients
    own = _product(gram, gram)
    ops.copy_scale_add(own, own, c)
    own = _plus(own, b, gram)
    if not later:
        return a, own
    half_stepped = _plus(_product(own, gram), a, gram)
    diagonal, rest = _factor(_plus(_product(half_stepped, own), a, half_stepped), tuple(later))
    return a * diagonal, _plus(_plus(_product(rest, own), a, rest), diagonal, own)


def _plus(total: Tensor, factor: float, term: Tensor) -> Tensor:
    """Adds `factor * term` to `total` in place, and returns it."""
    ops.copy_scale_add(term, total, factor, adds=True)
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
