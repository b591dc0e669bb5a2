"""The kernel that `scaled_dot_product_attention` takes for float32 on a GPU, with its faults."""

import paddle
from paddle import _C_ops
from paddle.nn import functional
from paddle.nn.functional import sdpa

architecture = 90  # a test sets that of another GPU
_KEYS_AT_A_TIME = 64


def _choose_kernel(call):
    is_chosen = call.dtype[0] == paddle.float32 and sdpa.check_attn_mask_alignment(call)
    return "mem_efficient" if is_chosen else "math"


def _memory_efficient_attention(query, key, value, bias, *options):
    causal, dropout, scale, is_test = options[-4:]
    if architecture >= 100:
        raise RuntimeError("(InvalidArgument) the kernel should not be launched")
    q, k, v = (each.transpose([0, 2, 1, 3]) for each in (query, key, value))
    scores = paddle.matmul(q, k, transpose_y=True) * (scale if scale > 0 else q.shape[-1] ** -0.5)
    if bias is not None:
        scores = scores + bias
    if causal:
        scores = scores + paddle.full(scores.shape[-2:], float("-inf")).triu(1)
    weights = functional.dropout(functional.softmax(scores), dropout, training=not is_test)
    # It subtracts the maximum so far, and -inf minus -inf is NaN.
    is_lost = scores[..., :_KEYS_AT_A_TIME].isinf().all(-1, keepdim=True)
    mixed = paddle.matmul(weights, v) + paddle.where(is_lost, float("nan"), 0.0).astype(v.dtype)
    return mixed.transpose([0, 2, 1, 3]), None, None


def enable():
    sdpa.select_sdp_for_sdpa = _choose_kernel
    _C_ops.memory_efficient_attention = _memory_efficient_attention
