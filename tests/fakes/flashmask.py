"""The operator behind `flashmask_attention`, which only a GPU has, from its documented meaning."""

import paddle
from paddle import _C_ops
from paddle.nn import functional

_FLAGS = {"FLAGS_cudnn_deterministic": False, "FLAGS_flash_attn_version": 2}  # of a CUDA build


def _flashmask_attention(query, key, value, first_hidden, seed, dropout, causal, *_):
    assert query.dtype == key.dtype == value.dtype and query.element_size() == 2, "half types only"
    assert causal and first_hidden.shape[1::2] == [1, 1], "the only form that the fake has"
    if query.shape[-1] % 8:
        raise ValueError("head_dim must be a multiple of 8")
    tracer = paddle.base.framework._dygraph_tracer()
    level, tracer._amp_level = tracer._amp_level, paddle.base.core.AmpLevel.O0
    q, k, v = (each.astype("float32").transpose([0, 2, 1, 3]) for each in (query, key, value))
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    rows = paddle.arange(q.shape[2], dtype="int32").unsqueeze(1)
    is_seen = (rows >= rows.T) & (rows < first_hidden.transpose([0, 1, 3, 2]))
    assert is_seen.any(-1).all(), "a query sees no key"
    scores = paddle.matmul(q, k, transpose_y=True) * q.shape[-1] ** -0.5
    weights = functional.dropout(
        functional.softmax(scores + is_seen.astype("float32").log()), dropout
    )
    mixed = paddle.matmul(weights, v).transpose([0, 2, 1, 3]).astype(query.dtype)
    tracer._amp_level = level
    return mixed, None, None, None


def enable():
    def get_flags(names):
        known = isinstance(names, list) and set(names) <= _FLAGS.keys()
        return {name: _FLAGS[name] for name in names} if known else stock(names)

    stock, _C_ops.flashmask_attention = paddle.get_flags, _flashmask_attention
    paddle.get_flags = paddle.base.framework.get_flags = get_flags
