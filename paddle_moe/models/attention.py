"""Causal attention within each document, by the fastest kernel that there is."""

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_moe._paddle.operators import HAS_ATTENTION, flashmask
from paddle_moe._paddle.tensors import cast, widened
from paddle_moe.models.batches import Batch


def attend(
    query: Tensor, key: Tensor, value: Tensor, batch: Batch, scale: float, dropout: nn.Layer
) -> Tensor:
    """Takes `[batch, length, heads, head_dim]`, and gives the heads side by side."""
    if scale != (usual := query.shape[-1] ** -0.5):
        query = query * (scale / usual)
    rate, mixed = float(dropout.p if dropout.training else 0), None
    # A kernel's dropout would draw the same masks on tp ranks that are seeded alike.
    if batch.ends is not None and (not rate or isinstance(dropout, nn.Dropout)):
        mixed = flashmask(query, key, value, batch.ends, rate)
    if mixed is None:
        bias = None if batch.ends is None else cast(batch.bias(), query.dtype)
        if HAS_ATTENTION and not rate:
            fused = functional.scaled_dot_product_attention
            mixed = fused(query, key, value, bias, is_causal=bias is None)
        else:
            mixed = _by_plain_operators(query, key, value, bias, dropout)
    mixed = mixed.reshape([*query.shape[:2], -1])
    if batch.sees_any is None:
        return mixed
    return mixed * batch.sees_any.astype(mixed.dtype).unsqueeze(2)


def _by_plain_operators(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: nn.Layer
) -> Tensor:
    batch, length, heads, size = query.shape
    query, key, value = (each.transpose([0, 2, 1, 3]) for each in (query, key, value))
    grouped = [batch, key.shape[1], -1]  # the queries that share a key head, as its rows
    scores = paddle.matmul(query.reshape([*grouped, size]) * size**-0.5, key, transpose_y=True)
    if bias is None:
        bias = paddle.triu(paddle.full([length, length], float("-inf"), scores.dtype), 1)
    scores = widened(scores.reshape([batch, heads, length, length]) + bias)
    weights = dropout(cast(functional.softmax(scores), value.dtype))
    mixed = paddle.matmul(weights.reshape([*grouped, length]), value)
    return mixed.reshape([batch, heads, length, size]).transpose([0, 2, 1, 3])
