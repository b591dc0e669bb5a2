"""Computes causal attention within each document, by flash attention or by plain operators.

Paddle's `scaled_dot_product_attention` is never used. In float32 on a GPU it takes a kernel that
gives NaN for packed and left-padded rows, and that does not launch on sm_100 and sm_120.
"""

from contextlib import nullcontext

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_moe._paddle import generators
from paddle_moe._paddle.operators import flashmask, has_flashmask
from paddle_moe._paddle.tensors import HALF_TYPES, cast, widened
from paddle_moe.models.batches import TokenBatch
from paddle_moe.sharding.layers import ParallelDropout


def attend(
    query: Tensor, key: Tensor, value: Tensor, batch: TokenBatch, scale: float, dropout: nn.Layer
) -> Tensor:
    """Takes `[batch, length, heads, head_dim]`, and gives the heads side by side."""
    if scale != (usual := query.shape[-1] ** -0.5):
        query = query * (scale / usual)
    if value.dtype in HALF_TYPES:  # under auto_cast, a norm of each head leaves float32
        query, key = cast(query, value.dtype), cast(key, value.dtype)
    rate = float(dropout.p if dropout.training else 0)
    if rate < 1 and has_flashmask(query, drops=rate > 0):
        # The kernel would draw the same masks on tensor-parallel ranks that are seeded alike.
        is_sharded = rate > 0 and isinstance(dropout, ParallelDropout)
        with generators.forked(dropout.layout.tp_rank) if is_sharded else nullcontext():
            mixed = flashmask(query, key, value, batch.document_ends(), rate)
    else:
        mixed = _by_plain_operators(query, key, value, batch.bias(), dropout)
    mixed = mixed.reshape([*query.shape[:2], -1])
    if batch.sees_any is None:
        return mixed
    return mixed * batch.sees_any.astype(mixed.dtype).unsqueeze(2)


def _by_plain_operators(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: nn.Layer
) -> Tensor:
    batch, length, heads, size = query.shape
    query, key, value = (each.transpose([0, 2, 1, 3]) for each in (query, key, value))
    grouped = [batch, key.shape[1], -1]  # the queries that share a key head, as its rows
    scores = paddle.matmul(query.reshape([*grouped, size]) * size**-0.5, key, transpose_y=True)
    scores = widened(scores.reshape([batch, heads, length, length]) + cast(bias, scores.dtype))
    weights = dropout(cast(functional.softmax(scores), value.dtype))
    mixed = paddle.matmul(weights.reshape([*grouped, length]), value)
    return mixed.reshape([batch, heads, length, size]).transpose([0, 2, 1, 3])
