"""Defines the mixture-of-experts layer, which joins a router to its experts."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_moe import _checks
from paddle_moe._paddle import callers
from paddle_moe._paddle.runtime import is_auto_casting, without_auto_cast
from paddle_moe._paddle.tensors import HALF_TYPES, after_this_backward, cast, widened
from paddle_moe.comm import process_groups
from paddle_moe.comm.collectives import padded
from paddle_moe.layout.layout import Layout
from paddle_moe.moe.balance import (
    Correction,
    RouterStats,
    is_collecting_stats,
    note_stats,
    replicas_of,
    router_stats,
    watch_recomputation,
)
from paddle_moe.moe.experts import Experts
from paddle_moe.moe.mlp import ACTIVATIONS, MLP, GatedMLP, first_name_of, normal
from paddle_moe.moe.router import SCORES, Linear, Scoring
from paddle_moe.sharding.layers import AttributeKeepingLayer


class MoELayer(AttributeKeepingLayer):
    """Implements a dropless mixture-of-experts layer, which mixes each token's `top_k` experts.

    `shard_model` shards it over `ep` and `expert_tp` in any model. All ranks must then call it
    together. Tokens travel by all-to-all on NCCL, and by all-gather on gloo.

    - `aux_loss`, `z_loss` and `tokens_per_expert` describe the last call's global batch, without
      masked tokens. Before `shard_model`, they describe this rank's batch. Under Paddle's
      `recompute`, in either mode, the losses train the router and a token counts once.
    - The router's scores are fp32 at least, whatever the weights are. Of equal scores the first
      wins, and all `tp` ranks follow the first rank's choice.
    - Layouts agree up to rounding. If a token's scores for two experts are within rounding of each
      other, it can go to either, and two runs then drift apart slowly.
    - Routing stays on the device. A call waits for the device at most once, to read the experts'
      token counts, and backward never does.
    - A second backward after `retain_graph=True`, and a gradient of a gradient, work only in an
      unsharded layer. Through our collectives they raise, since Paddle frees what a `PyLayer` holds
      in the first backward.

    On a Hopper GPU with Triton 3.6 to 3.9, bf16 and fp16 experts run in Triton kernels, under
    `auto_cast` too. The hidden size and each rank's intermediate size must divide by 8. Everything
    else runs in Paddle's operators, as does code that `to_static` traces. `python -m paddle_moe`
    says whether the kernels are in use.

    - CI compiles the kernels for sm_90, and runs them in Triton's interpreter in fp16. The layer
      has not yet launched them on a GPU.
    - The first call of each kind of expert compiles the kernels, and raises if a small case differs
      from NumPy's float64 result.
    - They do not need PyTorch. A launch replaces Triton's driver for a moment, so do not launch
      other Triton kernels from another thread meanwhile.

    Args:
        hidden_size: The width of the input and the output.
        intermediate_size: The width inside each expert.
        num_experts: How many experts there are on all ranks together.
        top_k: How many of them each token goes to.
        gated: Whether the experts are gated MLPs, such as SwiGLU.
        activation: Hugging Face's name of the activation, such as "silu".
        bias: Whether the experts have biases.
        dropout: The dropout rate on the output.
        scores: How the router's logits become scores: "softmax" or "sigmoid".
        renormalize: Whether the chosen scores are scaled to add up to 1. With that and `top_k=1`,
            the router learns only from `aux_loss` and `z_loss`.
        correction_bias: Whether a bias is added to the scores when experts are chosen, though not
            when their results are mixed. `update_balance` moves it.
        shared_experts: Every token also goes through one MLP of that many times the width.
        z_loss: Whether to compute the router z-loss too.
        initializer_range: The standard deviation of the initial weights.

    Raises:
        ValueError: An argument is out of range, or `top_k` is more than `num_experts`.

    Examples:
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
        scores: str = "softmax",
        renormalize: bool = True,
        correction_bias: bool = False,
        shared_experts: int = 0,
        z_loss: bool = False,
        initializer_range: float = 0.02,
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
        _checks.choice("scores", scores, tuple(SCORES))
        self.scoring = Scoring(scores, _checks.flag("renormalize", renormalize))
        self.records_z_loss = _checks.flag("z_loss", z_loss)
        shared = _checks.integer("shared_experts", shared_experts, least=0) * inner
        deviation = _checks.fraction("initializer_range", initializer_range)

        self.router = Linear(self.hidden_size, self.num_experts, normal(deviation), bias_attr=False)
        self.router.weight.is_gate = True
        self.experts = Experts(
            self.num_experts, self.hidden_size, inner, gated, activation, bias, deviation
        )
        self.dropout = nn.Dropout(_checks.real("dropout", dropout))
        if _checks.flag("correction_bias", correction_bias):
            self.correction = Correction(self.num_experts)
        if shared:
            kind = GatedMLP if gated else MLP
            self.shared_experts = kind(self.hidden_size, shared, activation, bias, deviation)
        self.layout: Layout | None = None
        self._last = RouterStats()
        self._outer_mask: list[Tensor] = []  # past a wrapper that does not hand one on
        watch_recomputation()

    @property
    def adjustable_settings(self) -> dict[str, Any]:
        """What a checkpoint warns of if it has changed."""
        activation = first_name_of(ACTIVATIONS[self.stack.activation])
        return {"top_k": self.top_k, "activation": activation, **asdict(self.scoring)}

    @property
    def stack(self) -> Experts:
        """The experts, inside any adapter that has been put around them."""
        inside = self.experts.sublayers(include_self=True)
        return next((each for each in inside if isinstance(each, Experts)), self.experts)

    @property
    def aux_loss(self) -> Tensor | None:
        """The last call's load-balancing loss over the global batch, which is 1 for even loads."""
        return self._for_training("aux_loss", self._last.aux_loss)

    @property
    def z_loss(self) -> Tensor | None:
        """With `z_loss=True`, the last call's mean square of the router logits' log-sum-exp."""
        return self._for_training("z_loss", self._last.z_loss)

    @property
    def tokens_per_expert(self) -> Tensor | None:
        """How many tokens of the last global batch went to each expert."""
        return self._last.tokens_per_expert

    @property
    def correction_bias(self) -> Tensor | None:
        """The fp32 buffer that `update_balance` moves, or None without `correction_bias=True`."""
        return self.correction.bias if hasattr(self, "correction") else None

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Runs the layer, and sets `aux_loss`, `z_loss` and `tokens_per_expert`.

        Args:
            x: The tokens, `[..., hidden_size]`.
            mask: Tokens where it is 0 are left out of the router's losses and of all counts.

        Returns:
            A tensor of the shape of `x`.

        Raises:
            ValueError: The shape of `x` or of `mask` does not fit.
        """
        mask = self._outer_mask[-1] if mask is None and self._outer_mask else mask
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
        count = math.prod(x.shape[:-1])
        # A rank without tokens gets one, so that it takes part in every collective. The others
        # keep a copy for backward, so that the caller may add to x in place.
        tokens = x.reshape([count, self.hidden_size])
        tokens = tokens.clone() if count else padded(tokens, 1)
        real = paddle.full([tokens.shape[0], 1], count > 0, "bool")
        if mask is not None and count:
            real = mask.reshape([count, 1]).astype("bool")
        with without_auto_cast():
            logits = widened(self.router(tokens))
            routing = self.scoring.route(logits, self.top_k, self.correction_bias, self.layout)
            stats, zero = router_stats(routing, real, self.records_z_loss, self._pooled_over())
            weights = routing.weights + zero
        if is_auto_casting() and self.stack.w1.dtype in HALF_TYPES:
            tokens = cast(tokens, self.stack.w1.dtype)  # before they travel
        mixed = self.experts(tokens, cast(weights, tokens.dtype), routing.chosen)
        self._record(stats, mixed)
        if hasattr(self, "shared_experts"):
            mixed = mixed + cast(self.shared_experts(tokens), mixed.dtype)
        return self.dropout((mixed if count else mixed[:0]).reshape(x.shape))

    @contextmanager
    def masking(self, mask: Tensor) -> Iterator[None]:
        """A context in which a call without a mask takes this one."""
        self._outer_mask.append(mask)
        try:
            yield
        finally:
            self._outer_mask.pop()

    def update_balance(self, rate: float = 0.001) -> None:
        """Balances the experts' load without an auxiliary loss, by moving the correction bias.

        It raises the bias of experts with less than the mean load, and lowers that of experts with
        more. Every rank must call it, once a step, after the optimizer. The load is that of the
        global batch, over all calls since the last update that were in training mode or have been
        through backward.

        Args:
            rate: How far each expert's bias moves.

        Raises:
            ValueError: The layer has no correction bias, or `rate` is negative or not finite.
        """
        rate = _checks.non_negative("rate", rate)
        if self.correction_bias is None:
            raise ValueError("The layer has no bias to update. Make it with correction_bias=True.")
        group = process_groups.alone()
        if self.layout is None:  # so its counts are only this rank's
            trained = (each for each in self.parameters() if not each.stop_gradient)
            group = replicas_of(next(trained, self.parameters()[0]))
        self.correction.update(rate, group)

    def _pooled_over(self) -> Layout | None:
        """None where ranks may evaluate on their own, since nothing else makes them meet."""
        layout = self.layout
        is_together = self.training or paddle.is_grad_enabled() or is_collecting_stats()
        is_sharded = layout is not None and layout.tp * layout.ep * layout.expert_tp > 1
        return layout if is_together or is_sharded else None

    def _record(self, stats: RouterStats, mixed: Tensor) -> None:
        if is_replay := callers.in_recomputation():
            after_this_backward(partial(setattr, self, "_last", self._last))
        self._last = stats
        note_stats(stats)
        if self.correction_bias is None:
            return
        count = partial(self.correction.count, are_pooled=self.layout is not None)
        loads = stats.tokens_per_expert
        if self.training and not is_replay:
            count(loads)
        elif not self.training and not mixed.stop_gradient:
            mixed.register_hook(lambda _: count(loads))

    def _for_training(self, name: str, loss: Tensor | None) -> Tensor | None:
        is_cut_off = loss is not None and loss.stop_gradient and paddle.is_grad_enabled()
        if (
            is_cut_off
            and self.training
            and not all(e.stop_gradient for e in self.router.parameters())
        ):
            loss = paddle.assign(loss)  # which may be logged, but not trained on
            loss.stop_gradient = False
            loss.register_hook(partial(_raise_in_backward, name))
        return loss


def call_mlp(mlp: nn.Layer, x: Tensor, mask: Tensor | None) -> Tensor:
    """Calls a block's MLP, and gives the mask to any MoE layer that it is or holds."""
    if isinstance(mlp, MoELayer):
        return mlp(x, mask)
    if mask is None:
        return mlp(x)
    with ExitStack() as masks:
        for layer in (each for each in mlp.sublayers() if isinstance(each, MoELayer)):
            masks.enter_context(layer.masking(mask))
        return mlp(x)


def _raise_in_backward(name: str, _: Tensor) -> None:
    raise RuntimeError(
        f"{name} was computed without gradients, so it cannot train the router. Use fleet's "
        "recompute with an input that needs a gradient, or with use_reentrant=False."
    )
