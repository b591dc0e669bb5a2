"""Turns hidden states into logits, and into the loss of the next tokens."""

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe.comm import collectives
from paddle_moe.models.output import GPT2Output
from paddle_moe.moe.mlp import normal
from paddle_moe.sharding.bounds import require_in_vocabulary
from paddle_moe.sharding.engine import layout_of
from paddle_moe.sharding.layers import IGNORED_LABEL, VocabParallelCrossEntropy, VocabParallelHead


class LMHead(nn.Layer):
    def __init__(self, embedding: Tensor, tied: bool, deviation: float, bias: bool = False) -> None:
        super().__init__()
        shape, dtype = embedding.shape, embedding.dtype
        self.weight = embedding if tied else self.create_parameter(shape, normal(deviation), dtype)
        if bias:
            self.bias = self.create_parameter(shape[:1], dtype=dtype, is_bias=True)

    def forward(self, x: Tensor) -> Tensor:
        logits = paddle.matmul(x, self.weight, transpose_y=True)
        return logits + self.bias if hasattr(self, "bias") else logits


def predict(
    model: nn.Layer, output: GPT2Output, labels: Tensor | None, return_logits: bool
) -> GPT2Output:
    """Adds what the model's `lm_head` gives to the output."""
    head = model.lm_head
    logits = head(output.last_hidden_state)
    if labels is not None:
        with without_auto_cast():
            output.loss = _loss(model, logits, labels.astype("int64"))
    if return_logits:
        output.logits = head.gather(logits) if isinstance(head, VocabParallelHead) else logits
    return output


def _loss(model: nn.Layer, logits: Tensor, labels: Tensor) -> Tensor:
    head, vocab_size, layout = model.lm_head, model.config.vocab_size, layout_of(model)
    # Shifting the labels, and not the logits, saves a copy of those.
    ignored = paddle.full_like(labels, IGNORED_LABEL)
    targets = paddle.concat([labels, ignored], axis=1)[:, 1 : labels.shape[1] + 1]
    counted = targets != IGNORED_LABEL
    if isinstance(head, VocabParallelHead):
        losses = VocabParallelCrossEntropy(vocab_size, head.layout)(logits, targets)
    else:
        require_in_vocabulary("The labels", targets * counted.astype("int64"), vocab_size)
        wide = logits if logits.dtype == paddle.float64 else logits.astype("float32")
        losses = functional.cross_entropy(
            wide, targets, ignore_index=IGNORED_LABEL, reduction="none"
        )
    count = counted.astype(losses.dtype).sum()
    if layout is not None and paddle.is_grad_enabled():
        count = collectives.all_reduce(count.reshape([1]), layout.dp_group).sum() / layout.dp
    return losses.sum() / paddle.where(count > 0, count, paddle.ones_like(count))
