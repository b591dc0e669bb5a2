"""Chooses the experts that each token goes to, and their weights."""

from dataclasses import dataclass

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_moe._paddle.operators import smallest
from paddle_moe._paddle.tensors import MayKeepFloat32, cast, widened
from paddle_moe.comm import collectives
from paddle_moe.layout.layout import Layout

SCORES = {"softmax": functional.softmax, "sigmoid": functional.sigmoid}
LEAST_SUM = 1e-12  # of scores that are divided by it. Sigmoids, and what a bias picks, may all be 0


# Paddle names parameters after their layer's class, and an optimizer's saved state goes by that.
class Linear(MayKeepFloat32, nn.Linear):
    """Computes the router's logits in fp32 at least, since bf16 would make close ones equal."""

    def forward(self, tokens: Tensor) -> Tensor:
        return functional.linear(widened(tokens), widened(self.weight), self.bias)


@dataclass
class Routing:
    """Holds the router's decision for a batch of tokens."""

    logits: Tensor  # [tokens, experts]
    probabilities: Tensor  # likewise, adding up to 1
    chosen: Tensor  # [tokens, top_k]
    weights: Tensor  # of the chosen


@dataclass(frozen=True)
class Scoring:
    """Turns the router's logits into the top-k experts and their mixing weights."""

    scores: str = "softmax"
    renormalize: bool = True

    def route(
        self, logits: Tensor, top_k: int, bias: Tensor | None, layout: Layout | None
    ) -> Routing:
        """The bias has a say in the choice, and none in the weights."""
        scores = SCORES[self.scores](logits)
        deciding = scores.detach()
        deciding = deciding if bias is None else deciding + cast(bias, scores.dtype)
        chosen = smallest(-deciding, top_k)
        if layout is not None:
            # If a last bit sent one rank's token elsewhere, their messages would differ in size.
            chosen = collectives.broadcast(chosen, layout.tp_group)
        best = paddle.take_along_axis(scores, chosen, 1)
        probabilities = scores if self.scores == "softmax" else _shares(scores)
        return Routing(logits, probabilities, chosen, _shares(best) if self.renormalize else best)


def _shares(scores: Tensor) -> Tensor:
    return scores / scores.sum(1, keepdim=True).clip(min=LEAST_SUM)
