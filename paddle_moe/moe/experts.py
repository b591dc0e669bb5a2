"""Runs stacked experts, in one process or under expert parallelism."""

import operator

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_moe import ops
from paddle_moe._paddle.operators import along_rows
from paddle_moe._paddle.runtime import HOST, is_auto_casting, without_auto_cast
from paddle_moe._paddle.tensors import cast, device_of, widened
from paddle_moe.comm import autograd, collectives, process_groups
from paddle_moe.comm.collectives import padded
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.spec import declare
from paddle_moe.moe import dispatch
from paddle_moe.moe.dispatch import Integers, TokenPermutation, count_per_expert
from paddle_moe.moe.mlp import activate
from paddle_moe.reduce import grad_hooks
from paddle_moe.sharding.shards import declare_parts, split_experts


class Experts(nn.Layer):
    """Runs a stack of MLPs. `w1` is `[experts, hidden, inner]`, with `[gate | up]` if gated."""

    def __init__(
        self,
        count: int,
        hidden: int,
        inner: int,
        gated: bool,
        activation: str,
        bias: bool,
        deviation: float = 0.02,
    ) -> None:
        super().__init__()
        self.count, self.gated, self.activation = count, gated, activation
        wide, start = inner * (2 if gated else 1), nn.initializer.Normal(0.0, deviation)
        self.w1 = self.create_parameter([count, hidden, wide], default_initializer=start)
        self.b1 = self.create_parameter([count, wide], is_bias=True) if bias else None
        self.w2 = self.create_parameter([count, inner, hidden], default_initializer=start)
        self.b2 = self.create_parameter([count, hidden], is_bias=True) if bias else None
        for parameter in self.parameters():
            parameter.is_expert, parameter.is_stacked, parameter.group_name = True, True, "expert"
            declare(parameter, bias=parameter.ndim == 2)
            parameter.no_sync = False  # until it is sharded, every rank has all experts
        declare_parts(self.w1, 2 if gated else 1)

    def forward(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """The weighted sum, for each token, of what its chosen experts make of it."""
        return self._run(
            tokens, weights, chosen, ops.download_counts(count_per_expert(chosen, self.count))
        )

    def _run(self, rows: Tensor, weights: Tensor, chosen: Tensor, counts: Integers) -> Tensor:
        mixed = self._project(rows, weights, chosen, counts)
        if self.b2 is None:
            return mixed
        # By a matmul, whose gradient is a sum in float32. A look-up's is added atomically on a GPU,
        # in the bias's own type, and bfloat16 stops growing at 256.
        places = chosen + paddle.arange(rows.shape[0]).unsqueeze(1) * len(counts)
        with without_auto_cast():
            flat = widened(weights).flatten()
            shares = paddle.scatter_nd(places.reshape([-1, 1]), flat, [rows.shape[0] * len(counts)])
            biases = paddle.matmul(shares.reshape([-1, len(counts)]), widened(self.b2))
        return mixed + cast(biases, mixed.dtype)

    def _project(self, rows: Tensor, weights: Tensor, chosen: Tensor, counts: Integers) -> Tensor:
        is_swiglu = self.gated and self.activation == "silu" and self.b1 is None
        is_float32 = rows.dtype == self.w1.dtype == self.w2.dtype == paddle.float32
        is_float32 = is_float32 and not is_auto_casting()
        if is_swiglu and is_float32 and device_of(rows) == HOST:
            return ops.swiglu_experts(rows, weights, chosen, self.w1, self.w2)
        permutation = TokenPermutation(chosen)
        wide = _by_expert(permutation.spread(rows), counts, self.w1, self.b1)
        inner = activate(wide, self.activation, self.gated)
        return permutation.mix(_by_expert(inner, counts, self.w2, None), weights)


def _by_expert(rows: Tensor, counts: Integers, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each expert's block of rows, times its weight, plus its bias."""
    busy = np.flatnonzero(counts)
    blocks = paddle.split(rows, counts[busy].tolist())
    for stacked, combine in ((weight, paddle.matmul), (bias, operator.add)):
        if stacked is not None:
            own = paddle.unbind(stacked)
            blocks = [
                combine(block, own[expert]) for expert, block in zip(busy, blocks, strict=True)
            ]
    return paddle.concat(blocks)


class ParallelExperts(Experts):
    """Runs this rank's experts, whose intermediate dimension is sharded over `expert_tp`."""

    def __init__(self, experts: Experts, layout: Layout) -> None:
        nn.Layer.__init__(self)
        self.count, self.gated, self.activation = experts.count, experts.gated, experts.activation
        self.layout, parts = layout, 2 if self.gated else 1
        cuts = {"w1": (2, parts), "b1": (1, parts), "w2": (1, 1), "b2": (None, 1)}
        for name, (axis, fused) in cuts.items():
            whole = getattr(experts, name)
            local = None if whole is None else split_experts(whole, layout, axis=axis, parts=fused)
            setattr(self, name, local)
        # If so, the ranks that share an expert also share their tokens, and need not exchange them.
        self._aligned = layout.expert_tp_group.ranks == layout.tp_group.ranks

    def expect_reduction(self, *, is_due: bool) -> None:
        for parameter in self.parameters():
            grad_hooks.expect_reduction(parameter, self.layout, is_due=is_due)

    def forward(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        self.expect_reduction(is_due=paddle.is_grad_enabled())
        group = self.layout.tp_group
        if self._aligned and self.layout.ep == 1:
            return super().forward(tokens, weights, chosen)
        if self._aligned or group.nranks == 1:
            return self._run_elsewhere(tokens, weights, chosen)
        # The tp ranks have the same tokens. Each sends a share, so that an expert sees each once.
        count, widths = tokens.shape[0], [tokens.shape[1], weights.shape[1]]
        sizes = np.full(group.nranks, -(-count // group.nranks))
        both = padded(paddle.concat([tokens, weights], axis=1), int(sizes.sum()))
        tokens, weights = paddle.split(dispatch.split_rows(both, sizes, group), widths, axis=1)
        chosen = dispatch.own_rows(padded(chosen, int(sizes.sum())), sizes, group)
        mixed = self._run_elsewhere(tokens, weights, chosen)
        return dispatch.join_rows(mixed, sizes, group)[:count]

    def _run_elsewhere(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        ep, local = self.layout.ep_group, self.count // self.layout.ep
        # Ranks that shard the same experts, and have different tokens, pool those.
        pool = process_groups.alone() if self._aligned else self.layout.expert_tp_group
        # With a filler for each rank, no message is empty, and all ranks take part in backward.
        fillers = paddle.arange(0, self.count, local)
        counts = count_per_expert(paddle.concat([chosen.flatten(), fillers]), self.count)
        for group in (ep, pool):
            counts = paddle.stack(collectives.all_gather(counts, group))
        counts = counts.reshape([pool.nranks, ep.nranks, ep.nranks, local])  # pool, from, to
        known = ops.download_counts(counts)  # the layer's one wait for the device
        sent, arrived = known[pool.rank].sum(2), known[:, :, ep.rank]
        pooled = arrived.sum((1, 2))

        outward = TokenPermutation(chosen, fillers)
        rows = dispatch.exchange(outward.spread(tokens), sent, ep)
        rows = dispatch.join_rows(rows, pooled, pool)
        ends = along_rows(paddle.cumsum, counts[:, :, ep.rank].reshape([1, -1])).flatten()
        experts = paddle.searchsorted(ends, paddle.arange(rows.shape[0]), right=True) % local
        whole = paddle.ones([rows.shape[0], 1], rows.dtype)
        rows = self._run(rows, whole, experts.unsqueeze(1), arrived.sum((0, 1)))
        rows = dispatch.exchange(dispatch.split_rows(rows, pooled, pool), sent.T, ep)
        return outward.mix(rows, weights)

    def _project(self, rows: Tensor, weights: Tensor, chosen: Tensor, counts: Integers) -> Tensor:
        group = self.layout.expert_tp_group
        rows, weights = autograd.enter(rows, group), autograd.enter(weights, group)
        return autograd.add_up(super()._project(rows, weights, chosen, counts), group)
