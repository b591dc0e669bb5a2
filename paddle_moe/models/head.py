"""Turns hidden states into logits, and into the loss of the next tokens."""

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe._paddle.tensors import widened
from paddle_moe.moe.mlp import normal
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


def whole_logits(head: nn.Layer, logits: Tensor) -> Tensor:
    return head.gather(logits) if isinstance(head, VocabParallelHead) else logits


@without_auto_cast()
def summed_loss(head: nn.Layer, logits: Tensor, targets: Tensor) -> Tensor:
    """The sum over the counted tokens. The caller has checked that they are in the vocabulary."""
    if isinstance(head, VocabParallelHead):
        return VocabParallelCrossEntropy(head.vocab_size, head.layout)(logits, targets).sum()
    options = {"ignore_index": IGNORED_LABEL, "reduction": "none"}
    return functional.cross_entropy(widened(logits), targets, **options).sum()
