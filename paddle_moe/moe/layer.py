"""The mixture-of-experts layer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_moe import _checks, _warnings
from paddle_moe.moe.activations import ACTIVATIONS, first_name_of
from paddle_moe.moe.dispatch import Integers, with_spare_row
from paddle_moe.moe.experts import Experts
from paddle_moe.moe.router import Linear, route
from paddle_moe.parallel.layout import Layout
from paddle_moe.sharding import autograd
from paddle_moe.sharding.marked import MarkedLayer


@dataclass
class _LastBatch:
    """Apart from the layer, which would take tensors for buffers and try to copy their graph."""

    aux_loss: Tensor | None = None
    tokens_per_expert: Tensor | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "_LastBatch":
        return _LastBatch()


class MoELayer(MarkedLayer):
    """Sends each token through its `top_k` experts, and mixes their results. No token is dropped.

    The mixing weights are the router's probabilities, scaled to add up to 1. So with `top_k=1` the
    router learns from `aux_loss` alone. Once the layer is sharded, all ranks must call it together.

    >>> layer = MoELayer(8, 32, num_experts=4, top_k=2)
    >>> list(layer(paddle.ones([3, 5, 8])).shape), layer.tokens_per_expert.sum().item()
    ([3, 5, 8], 30)
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int = 2,
        *,
        gated: bool = False,
        activation: str = "gelu_new",
        bias: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.hidden_size = _checks.integer("hidden_size", hidden_size)
        inner = _checks.integer("intermediate_size", intermediate_size)
        self.num_experts = _checks.integer("num_experts", num_experts)
        self.top_k = _checks.integer("top_k", top_k)
        if top_k > num_experts:
            raise ValueError(f"top_k={top_k} is more than num_experts={num_experts}. Lower it.")
        _checks.choice("activation", activation, tuple(ACTIVATIONS))
        gated, bias = _checks.flag("gated", gated), _checks.flag("bias", bias)
        start = paddle.ParamAttr(initializer=nn.initializer.Normal(0.0, 0.02))
        self.router = Linear(self.hidden_size, self.num_experts, start, bias_attr=False)
        self.router.weight.is_gate = True
        self.experts = Experts(self.num_experts, self.hidden_size, inner, gated, activation, bias)
        self.dropout = nn.Dropout(_checks.real("dropout", dropout))
        self.layout: Layout | None = None
        self._last = _LastBatch()

    @property
    def adjustable_settings(self) -> dict[str, Any]:
        """What a checkpoint warns of if it has changed."""
        activation = first_name_of(ACTIVATIONS[self.experts.activation])
        return {"top_k": self.top_k, "activation": activation}

    @property
    def aux_loss(self) -> Tensor | None:
        """The last call's load-balancing loss over the global batch: 1 when the load is even."""
        loss = self._last.aux_loss
        learning = (
            self.training and paddle.is_grad_enabled() and not self.router.weight.stop_gradient
        )
        if learning and loss is not None and loss.stop_gradient:
            _warnings.warn(
                "aux_loss was computed without gradients, so it will not train the router. "
                "Under recompute, pass use_reentrant=False."
            )
        return loss

    @property
    def tokens_per_expert(self) -> Tensor | None:
        """How many tokens of the last global batch went to each expert."""
        return self._last.tokens_per_expert

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Tokens whose `mask` is 0 are left out of `aux_loss` and `tokens_per_expert`."""
        for name, tensor in [("x", x)] if mask is None else [("x", x), ("mask", mask)]:
            _checks.instance(name, tensor, Tensor, "a paddle.Tensor")
            _checks.has_storage(name, tensor)
        if (
            x.ndim == 0
            or x.shape[-1] != self.hidden_size
            or (mask is not None and mask.shape != x.shape[:-1])
        ):
            raise ValueError(
                f"x has the shape {list(x.shape)}. Its last dimension must be {self.hidden_size}, "
                "and a mask must have the others."
            )
        count = int(np.prod(x.shape[:-1]))
        tokens = with_spare_row(x.reshape([count, self.hidden_size]))
        probabilities, ranking, weights = route(self.router, tokens, self.top_k, self.layout)
        real = np.ones(count, bool) if mask is None else mask.numpy().ravel() != 0
        self._record(probabilities, ranking[:-1][real], np.append(real, False))
        mixed = self.experts(tokens, weights.astype(tokens.dtype), ranking[:-1])
        return self.dropout(mixed[:count].reshape(x.shape))

    def _record(self, probabilities: Tensor, chosen: Integers, real: Any) -> None:
        counts = np.bincount(chosen.ravel(), minlength=self.num_experts)
        mass = (probabilities * paddle.to_tensor(real[:, None]).astype(probabilities.dtype)).sum(0)
        sums = paddle.stack([mass.astype("float64"), paddle.to_tensor(counts, "float64")])
        if self.layout is not None:
            # Times dp, because this loss is whole on every rank and their gradients get averaged.
            sums = autograd.add_up(sums, self.layout.dp_group, gradient_scale=self.layout.dp)
        mass, loads = sums[0], sums[1].detach()
        tokens = paddle.clip(loads.sum() / self.top_k, min=1.0)
        loss = self.num_experts * (mass * loads).sum() / (tokens * tokens * self.top_k)
        self._last = _LastBatch(loss.astype(probabilities.dtype), loads.astype("int64"))
