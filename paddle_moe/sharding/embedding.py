"""Looks up token ids with gradients summed in fp32, and checks their range without a GPU wait."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_moe import ops
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe._paddle.tensors import HALF_TYPES, device_of
from paddle_moe.comm.deferred_read import DeferredReads
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.shard import Shard

ErrorText = Callable[[int], str]
_waiting: dict[str, DeferredReads[tuple[ops.Download, int, ErrorText]]] = {}
_pauses: list[None] = []


# Paddle names parameters after their layer's class, and an optimizer's saved state goes by that.
class Embedding(nn.Embedding):
    """Keeps its table in bf16 or fp16 under mixed precision, but sums its gradient in fp32."""

    def forward(self, ids: Tensor) -> Tensor:
        return look_up(ids, self.weight)

    def set_vocab_size(self, vocab_size: int) -> None:
        """Records the size of a new table, which checkpoints compare."""
        self._num_embeddings = self._size[0] = vocab_size


def look_up(ids: Tensor, table: Tensor) -> Tensor:
    """The table's rows for the ids.

    Paddle's backward adds up the tokens of a row in the table's type, and bfloat16 stops growing
    at 256. So all tokens of an id pass, in float32, through one of them. That one brings the row
    their whole sum, and the others zeros.
    """
    with without_auto_cast():  # which would cast the whole table to float32
        rows = functional.embedding(ids, table)
        if rows.dtype not in HALF_TYPES or rows.stop_gradient or 0 in ids.shape:
            return rows
        flat, nowhere = ids.flatten(), paddle.zeros(table.shape[:1], "int64")
        token_of_id = paddle.scatter(nowhere, flat, paddle.arange(flat.shape[0]))
        wide = rows.astype("float32").reshape([-1, table.shape[1]])
        shared = functional.embedding(paddle.gather(token_of_id, flat), wide)
        return shared.astype(rows.dtype).reshape(rows.shape)


def vocabulary_shard(
    shape: Sequence[int], axis: int, layout: Layout
) -> tuple[Shard, tuple[int, ...]]:
    """This rank's tokens of a table, and the shape that it pads them to."""
    start, rows = own_tokens(shape[axis], layout)
    real = (min(start, shape[axis]), min(start + rows, shape[axis]))
    return Shard.everything(shape).cut(axis, [real]), (*shape[:axis], rows, *shape[axis + 1 :])


def own_tokens(vocab_size: int, layout: Layout) -> tuple[int, int]:
    """This rank's first token, and its number of rows, which is the same on all."""
    rows = -(-vocab_size // layout.tp)
    return layout.tp_rank * rows, rows


@contextmanager
def checked_already() -> Iterator[None]:
    """A context with no checks, for a caller that has made them on all ranks together."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


def require_below(name: str, ids: Tensor, bound: int, error_text: ErrorText) -> None:
    """Raises for ids out of range. On a GPU with gradients on, it may raise some calls late."""
    if _pauses:
        return
    key = name if paddle.is_grad_enabled() else ""
    at_once, waiting = not key or key not in _waiting, _waiting.setdefault(key, DeferredReads())
    ends = paddle.stack([ids.min(), ids.max()]).astype("float64")
    check = ops.Download(ends), bound, error_text
    for download, bound, error_text in waiting.put(check, device_of(ids), at_once):
        low, high = map(int, download.values())
        if low < 0 or high >= bound:
            waiting.clear()
            raise ValueError(f"{name} hold {error_text(low if low < 0 else high)}")


def require_in_vocabulary(name: str, ids: Tensor, vocab_size: int) -> None:
    """Raises for an id outside the vocabulary, which would silently count as zeros."""
    remedy = "Use the model's own tokenizer."
    require_below(
        name,
        ids,
        vocab_size,
        lambda bad: f"{bad}, outside the vocabulary of {vocab_size}. {remedy}",
    )
