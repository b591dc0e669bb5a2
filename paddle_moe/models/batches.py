"""A batch of ids, with its mask and positions."""

import paddle
from paddle import Tensor

from paddle_moe import _checks


def require_batch(name: str, tensor: Tensor, like: Tensor, integers: bool = True) -> None:
    _checks.instance(name, tensor, Tensor, "a paddle.Tensor")
    _checks.has_storage(name, tensor)
    if tensor.ndim != 2 or 0 in tensor.shape or tensor.shape != like.shape:
        raise ValueError(
            f"{name} has the shape {list(tensor.shape)}. It must be [batch, length], not empty, "
            "and the same for ids, mask, positions and labels."
        )
    if integers and tensor.dtype not in (paddle.int32, paddle.int64):
        raise TypeError(f"{name} has dtype {tensor.dtype}. Use int64 or int32.")


def require_positions(position_ids: Tensor, input_ids: Tensor) -> None:
    """Refuses positions that do not fit the ids. One row may serve every sequence."""
    is_shared = isinstance(position_ids, Tensor) and position_ids.shape[:1] == [1]
    require_batch("position_ids", position_ids, like=input_ids[:1] if is_shared else input_ids)


def visible_tokens(input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """1 where a row's token may see a column's, and else 0."""
    visible = paddle.tril(paddle.ones([input_ids.shape[1]] * 2, "float32"))
    if attention_mask is None:
        return visible
    require_batch("attention_mask", attention_mask, like=input_ids, integers=False)
    return visible * attention_mask.astype("bool").astype("float32").unsqueeze([1, 2])
