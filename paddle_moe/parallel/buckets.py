"""Gradients as flat buckets, and back."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import prod

import paddle
from paddle import Tensor

from paddle_moe import _paddle


def in_buckets(
    parameters: Iterable[tuple[Tensor, str]], most_elements: int
) -> Iterator[tuple[str, list[Tensor]]]:
    """Each parameter comes with its gradient's dtype, which is empty if no rank has a gradient."""
    filling: dict[str, list[Tensor]] = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)
    for parameter, dtype in parameters:
        size = prod(parameter.shape)
        if not dtype or size == 0:
            continue
        if filling[dtype] and sizes[dtype] + size > most_elements:
            yield dtype, filling.pop(dtype)
            sizes[dtype] = 0
        filling[dtype].append(parameter)
        sizes[dtype] += size
    yield from filling.items()


def flat_gradient(parameter: Tensor | None, shape: list[int], dtype: str) -> Tensor:
    """Half types are summed in float32: the sum may overflow where the mean does not."""
    wide = "float64" if dtype == "float64" else "float32"
    gradient = None if parameter is None else _paddle.gradient_of(parameter)
    if gradient is None:
        return paddle.zeros([prod(shape)], wide)
    return gradient.reshape([-1]).astype(wide)


def store(parameter: Tensor, flat: Tensor, dtype: str) -> None:
    gradient = _paddle.gradient_of(parameter)
    if gradient is None:
        _paddle.set_gradient(parameter, flat.reshape(parameter.shape).astype(dtype).clone())
    else:
        paddle.assign(flat.reshape(gradient.shape).astype(gradient.dtype), gradient)


def pack(bucket: list[Tensor], dtype: str) -> Tensor:
    return paddle.concat([flat_gradient(each, each.shape, dtype) for each in bucket])


def unpack(flat: Tensor, bucket: list[Tensor]) -> list[Tensor]:
    return paddle.split(flat, [prod(each.shape) for each in bucket])
