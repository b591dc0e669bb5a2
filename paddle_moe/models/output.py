"""Turns hidden states into a language model's output: the head, the loss and the result types."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_moe import _checks
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe._paddle.tensors import widened
from paddle_moe.moe.layer import MoELayer
from paddle_moe.moe.mlp import normal
from paddle_moe.sharding.layers import IGNORED_LABEL, VocabParallelCrossEntropy, VocabParallelHead

NO_ROUTER_LOGITS = (
    "output_router_logits=True would not add the routers' loss here. Use model.forward_backward, "
    "which does, or add output.aux_loss times router_aux_loss_coef times top_k yourself."
)


@dataclass(kw_only=True, init=False)
class CausalLMOutput(dict[str, Tensor]):
    """Holds the results of a model's forward pass. `GPT2Output` is another name for this class.

    It is also a dict of the fields that are not None, since `DataParallel` finds tensors only in
    plain containers.

    Attributes:
        last_hidden_state: The hidden states after the final norm, `[batch, length, hidden]`.
        logits: The logits of the whole vocabulary, unless `return_logits` was false.
        loss: The mean cross-entropy, if there were labels. It has no router losses in it.
        tokens: How many of this rank's tokens the loss counts.
        aux_loss: The mean load-balancing loss of the MoE layers, if there are any.
        z_loss: The mean router z-loss of the MoE layers that compute one.
        tokens_per_expert: The experts' loads in the global batch, `[MoE layers, experts]`.
    """

    last_hidden_state: Tensor
    logits: Tensor | None = None
    loss: Tensor | None = None
    tokens: Tensor | None = None
    aux_loss: Tensor | None = None
    tokens_per_expert: Tensor | None = None
    z_loss: Tensor | None = None

    def __init__(self, items: Any = None, /, **fields: Tensor | None) -> None:
        if items is not None:  # as Paddle's functions for nested results rebuild a dict
            _checks.instance("items", items, Iterator | Mapping, "a dict")
        for name, value in dict(items or {}, **fields).items():
            if name not in self.__dataclass_fields__:
                raise TypeError(f"CausalLMOutput has no field '{name}'.")
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self.pop(name, None) if value is None else self.update({name: value})


@dataclass(frozen=True)
class StepResult:
    """Holds the tensors that `forward_backward` and `evaluate` return, the same on every rank.

    Attributes:
        loss: The mean cross-entropy over all labelled tokens, without the routers' losses.
        tokens: The number of those tokens, in all micro-batches of all `dp` ranks.
        aux_loss: The mean load-balancing loss over micro-batches and MoE layers, or None.
        z_loss: The mean router z-loss over the same, or None.
        tokens_per_expert: The experts' loads in all micro-batches, `[MoE layers, experts]`, or
            None.
    """

    loss: Tensor
    tokens: Tensor
    aux_loss: Tensor | None
    z_loss: Tensor | None
    tokens_per_expert: Tensor | None


def moe_layers(blocks: Iterable[nn.Layer]) -> list[MoELayer]:
    """The MoE layers of this pipeline stage, inside any wrappers."""
    inside = (each for block in blocks for each in block.sublayers())
    return [each for each in inside if isinstance(each, MoELayer)]


@without_auto_cast()
def output_of(last_hidden_state: Tensor, sparse: list[MoELayer]) -> CausalLMOutput:
    output = CausalLMOutput(last_hidden_state=last_hidden_state)
    if sparse:
        output.aux_loss = paddle.stack([each.aux_loss for each in sparse]).mean()
        output.tokens_per_expert = paddle.stack([each.tokens_per_expert for each in sparse])
    if z_losses := [each.z_loss for each in sparse if each.records_z_loss]:
        output.z_loss = paddle.stack(z_losses).mean()
    return output


class LMHead(nn.Layer):
    """Projects hidden states onto the vocabulary, by its own weight or the tied embedding."""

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
