"""Stacked experts: all in one process, or a share on each rank. Rows are as in dispatch.py."""

import operator

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_moe import _checks
from paddle_moe.moe import dispatch
from paddle_moe.moe.activations import ACTIVATIONS
from paddle_moe.moe.dispatch import Integers
from paddle_moe.parallel import reductions
from paddle_moe.parallel.layout import Layout
from paddle_moe.sharding import autograd
from paddle_moe.sharding.shards import Shard, cut_parameter, fused_ranges


class Experts(nn.Layer):
    """`w1` is `[experts, hidden, intermediate]`, or `[gate | up]` if gated, and `w2` goes back."""

    def __init__(
        self, count: int, hidden: int, inner: int, gated: bool, activation: str, bias: bool
    ) -> None:
        super().__init__()
        self.count, self.gated, self.activation = count, gated, activation
        wide, start = inner * (2 if gated else 1), nn.initializer.Normal(0.0, 0.02)
        self.w1 = self.create_parameter([count, hidden, wide], default_initializer=start)
        self.b1 = self.create_parameter([count, wide], is_bias=True) if bias else None
        self.w2 = self.create_parameter([count, inner, hidden], default_initializer=start)
        self.b2 = self.create_parameter([count, hidden], is_bias=True) if bias else None
        for parameter in self.parameters():
            parameter.is_expert, parameter.is_stacked, parameter.group_name = True, True, "expert"
            parameter.no_sync = False  # until it is sharded, every rank has all experts

    def forward(self, tokens: Tensor, weights: Tensor, chosen: Integers) -> Tensor:
        """For each token, the weighted sum of what its chosen experts make of it."""
        order = np.argsort(chosen, axis=None, kind="stable")
        counts = np.bincount(chosen.ravel(), minlength=self.count)
        results = self._run_sorted(dispatch.pick(tokens, order // chosen.shape[1]), counts)
        spare = np.full(chosen.shape[1] - 1, len(order))
        results = dispatch.pick(results, np.append(np.argsort(order), spare))
        return (results.reshape([*weights.shape, -1]) * weights.unsqueeze(-1)).sum(1)

    def _run_sorted(self, rows: Tensor, counts: Integers) -> Tensor:
        return self._add_bias(self._project(rows, counts), counts)

    def _project(self, rows: Tensor, counts: Integers) -> Tensor:
        inner = _by_expert(rows, counts, self.w1, self.b1)
        if self.gated:
            gate, up = paddle.split(inner, 2, axis=-1)
            inner = ACTIVATIONS[self.activation](gate) * up
        else:
            inner = ACTIVATIONS[self.activation](inner)
        return _by_expert(inner, counts, self.w2, None)

    def _add_bias(self, rows: Tensor, counts: Integers) -> Tensor:
        return rows if self.b2 is None else _by_expert(rows, counts, None, self.b2)


def _by_expert(
    rows: Tensor, counts: Integers, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Each expert's block of rows, times its weight, plus its bias.

    The gradient of a bias that is added to a block is a sum in float32. If it were looked up for
    each row, a GPU would add it up atomically in its own type, and bfloat16 stops growing at 256.
    """
    sizes = np.append(counts[:-1], counts[-1] + 1)  # the spare row
    busy = np.flatnonzero(sizes)
    blocks = paddle.split(rows, sizes[busy].tolist())
    for stacked, combine in ((weight, paddle.matmul), (bias, operator.add)):
        if stacked is not None:
            own = paddle.unbind(stacked)
            blocks = [
                combine(block, own[expert]) for expert, block in zip(busy, blocks, strict=True)
            ]
    return paddle.concat(blocks)


class ParallelExperts(Experts):
    """This rank's experts, cut along the intermediate dimension as `shard_mlp_1_param` cuts."""

    def __init__(self, experts: Experts, layout: Layout) -> None:
        nn.Layer.__init__(self)
        self.count, self.gated, self.activation = experts.count, experts.gated, experts.activation
        if self.count % layout.ep:
            raise ValueError(
                f"ep={layout.ep} does not divide num_experts={self.count}. "
                f"Use ep={_checks.divisors(self.count)}."
            )
        self.layout = layout
        each = self.count // layout.ep
        own = [(layout.ep_rank * each, (layout.ep_rank + 1) * each)]
        parts = 2 if self.gated else 1
        for name, axis, fused in (
            ("w1", 2, parts),
            ("b1", 1, parts),
            ("w2", 1, 1),
            ("b2", None, 1),
        ):
            local = whole = getattr(experts, name)
            if whole is not None:
                shard = Shard.everything(whole.shape).cut(0, own)
                if axis is not None:
                    cut = (layout.expert_tp, layout.expert_tp_rank, None)
                    shard = shard.cut(axis, fused_ranges(whole.shape[axis], fused, *cut))
                local = cut_parameter(whole, shard, split=axis is not None and layout.expert_tp > 1)
                local.no_sync = layout.ep > 1
            setattr(self, name, local)
        # If so, the ranks that share an expert also share their tokens, and need not exchange them.
        self._aligned = layout.expert_tp_group.ranks == layout.tp_group.ranks

    def expect_sync(self, *, in_forward: bool) -> None:
        for parameter in self.parameters():
            reductions.expect_sync(parameter, self.layout, in_forward=in_forward)

    def forward(self, tokens: Tensor, weights: Tensor, chosen: Integers) -> Tensor:
        self.expect_sync(in_forward=True)
        group = self.layout.tp_group
        if self._aligned or group.nranks == 1:
            return super().forward(tokens, weights, chosen)
        # The tp ranks have the same tokens. Each sends a share, so that an expert sees each once.
        shares = np.array_split(chosen, group.nranks)
        sizes = np.array([len(share) for share in shares])
        own = dispatch.split_rows(paddle.concat([tokens, weights], axis=1), sizes, group)
        tokens, weights = paddle.split(own, [tokens.shape[1], weights.shape[1]], axis=1)
        return dispatch.join_rows(
            super().forward(tokens, weights, shares[group.rank]), sizes, group
        )

    def _run_sorted(self, rows: Tensor, counts: Integers) -> Tensor:
        ep, inner = self.layout.ep_group, self.layout.expert_tp_group
        sent = dispatch.gather_counts(counts, ep).reshape(
            ep.nranks, ep.nranks, -1
        )  # from, to, local expert
        rows = dispatch.exchange(rows, sent.sum(2), ep)
        arrived = sent[None, :, ep.rank]
        pooled = not self._aligned and inner.nranks > 1
        if pooled:
            arrived = dispatch.gather_counts(arrived[0], inner)
            rows = dispatch.join_rows(rows, arrived.sum((1, 2)), inner)

        experts = np.broadcast_to(np.arange(arrived.shape[2]), arrived.shape)
        order = np.argsort(np.repeat(experts.ravel(), arrived.ravel()), kind="stable")
        counts = arrived.sum((0, 1))
        partial = self._project(autograd.enter(dispatch.pick(rows, order), inner), counts)
        rows = dispatch.pick(
            self._add_bias(autograd.add_up(partial, inner), counts), np.argsort(order)
        )

        if pooled:
            rows = dispatch.split_rows(rows, arrived.sum((1, 2)), inner)
        return dispatch.exchange(rows, sent.sum(2).T, ep)
