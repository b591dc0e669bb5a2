"""Which experts each token goes to, and with what weights."""

from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_moe import _paddle
from paddle_moe.moe.dispatch import Integers
from paddle_moe.parallel import collectives
from paddle_moe.parallel.layout import Layout


# Paddle names parameters after their layer's class, and an optimizer's saved state goes by that.
class Linear(nn.Linear):
    """Scores in float32 at least. bfloat16 would make close ones equal, and the first would win."""

    def forward(self, tokens: Tensor) -> Tensor:
        return functional.linear(_widened(tokens), _widened(self.weight), self.bias)


class Routing(NamedTuple):
    probabilities: Tensor  # [tokens, experts]
    chosen: Integers  # [tokens, top_k]
    weights: Tensor  # of the chosen, which add up to 1


def route(router: nn.Layer, tokens: Tensor, top_k: int, layout: Layout | None) -> Routing:
    with paddle.amp.auto_cast(enable=False):
        probabilities = functional.softmax(_widened(router(tokens)))
        deciding = probabilities.detach()
        if layout is not None and layout.tp > 1:
            # If a last bit sent one rank's token elsewhere, their messages would differ in size.
            deciding = collectives.broadcast(deciding.clone(), layout.tp_group)
        # On the host, which needs the counts anyway. A stable sort breaks ties alike everywhere.
        chosen = np.argsort(-deciding.numpy(), axis=1, kind="stable")[:, :top_k]
        best = paddle.take_along_axis(probabilities, paddle.to_tensor(chosen), 1)
        return Routing(probabilities, chosen, best / best.sum(1, keepdim=True))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.astype("float32") if tensor.dtype in _paddle.HALF_TYPES else tensor
