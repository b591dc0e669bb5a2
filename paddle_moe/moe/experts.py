"""Runs stacked experts, in one process or under expert parallelism.

Triton's kernels cover every activation, gated or not, with or without biases, on every layout, and
with activation recomputation, frozen experts and adapters. The fallback uses Paddle's operators. If
one rank of a sharded layer needs it, all ranks take it. Code that `to_static` traces takes it too,
but what `to_static` leaves in eager mode can take the kernels. The two differ like this:

- The kernels wait for the device only if tokens change rank, once, for the messages' sizes. The
  fallback always waits once.
- The kernels make the same number of launches for any number of experts. The fallback launches
  matmuls for each expert that has tokens.
- For backward, the kernels keep only the experts' input, the routing weights and the first
  projection's result. The fallback keeps every intermediate result.
- The kernels round as often as the fallback or less. On small cases in fp16, their result and
  gradients are within 1e-3 of float64's.
- In an unsharded layer, the kernels have a gradient of a gradient, and raise for a third
  derivative. The fallback has those that Paddle's operators have.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_moe import ops
from paddle_moe._paddle.operators import along_rows, is_under_to_static
from paddle_moe._paddle.runtime import HOST, is_auto_casting, without_auto_cast
from paddle_moe._paddle.tensors import HALF_TYPES, cast, device_of, widened
from paddle_moe.comm import autograd, collectives, process_groups
from paddle_moe.comm.collectives import padded
from paddle_moe.kernels import launch
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.spec import declare
from paddle_moe.moe import dispatch, kernel_autograd
from paddle_moe.moe.dispatch import (
    Integers,
    KernelPermutation,
    TokenPermutation,
    by_expert,
    count_per_expert,
)
from paddle_moe.moe.mlp import ACTIVATIONS, activate, first_name_of
from paddle_moe.reduce import grad_hooks
from paddle_moe.sharding.shards import declare_parts, split_experts

_IN_KERNELS = ("silu", "gelu", "gelu_new", "relu")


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
        if (dtype := self._kernel_dtype(tokens)) is not None:
            return cast(self._in_kernels(cast(tokens, dtype), weights, chosen), weights.dtype)
        return self._run(
            tokens, weights, chosen, ops.download_counts(count_per_expert(chosen, self.count))
        )

    def _kernel_dtype(self, tokens: Tensor) -> Any:
        """The dtype, bf16 or fp16, in which Triton's kernels take these tokens, or else None."""
        dtype = tokens.dtype
        if not (dtype in HALF_TYPES or is_auto_casting()) or is_under_to_static():
            return None
        if not self._has_kernels(tokens) or 0 in tokens.shape:
            return None
        if is_auto_casting():  # whose level and lists decide, as they would for Paddle's matmul
            factors = (launch.allocate([1, 1], each.dtype) for each in (tokens, self.w1))
            dtype = paddle.matmul(*factors).dtype
        elif not dtype == self.w1.dtype == self.w2.dtype:
            return None
        is_covered = dtype in HALF_TYPES and launch.is_available(launch.allocate([1], dtype))
        return dtype if is_covered else None

    def _has_kernels(self, tokens: Tensor) -> bool:
        is_known = first_name_of(ACTIVATIONS[self.activation]) in _IN_KERNELS
        is_aligned = not any(2 * width % launch.ALIGNMENT for width in self.w2.shape[1:])
        return is_known and is_aligned and all(map(launch.is_available, (tokens, self.w1)))

    def _run(
        self, rows: Tensor, weights: Tensor | None, chosen: Tensor, counts: Integers
    ) -> Tensor:
        """Runs Paddle's operators. Without weights, each row has one expert."""
        mixed = self._project(rows, weights, chosen, counts)
        if self.b2 is None:
            return mixed
        # By a matmul, whose gradient is a sum in float32. A look-up's is added atomically on a GPU,
        # in the bias's own type, and bfloat16 stops growing at 256.
        experts = self.b2.shape[0]
        places = chosen + paddle.arange(rows.shape[0]).unsqueeze(1) * experts
        with without_auto_cast():
            b2 = widened(self.b2)
            flat = paddle.ones(chosen.shape, b2.dtype) if weights is None else widened(weights)
            size = [rows.shape[0] * experts]
            shares = paddle.scatter_nd(places.reshape([-1, 1]), flat.flatten(), size)
            biases = paddle.matmul(shares.reshape([-1, experts]), b2)
        return mixed + cast(biases, mixed.dtype)

    def _in_kernels(self, rows: Tensor, weights: Tensor, chosen: Tensor, **sharding: Any) -> Tensor:
        given = {"tokens": rows, "weights": weights, "b1": self.b1, "b2": self.b2}
        activation = str(first_name_of(ACTIVATIONS[self.activation]))
        with without_auto_cast():
            given |= {"w1": cast(self.w1, rows.dtype), "w2": cast(self.w2, rows.dtype)}
            return kernel_autograd.run(given, chosen, activation, self.gated, **sharding)

    def _project(
        self, rows: Tensor, weights: Tensor | None, chosen: Tensor, counts: Integers
    ) -> Tensor:
        is_swiglu = self.gated and self.activation == "silu" and self.b1 is None
        is_float32 = rows.dtype == self.w1.dtype == self.w2.dtype == paddle.float32
        is_float32 = is_float32 and not is_auto_casting()
        if is_swiglu and is_float32 and device_of(rows) == HOST:
            weights = paddle.ones(chosen.shape, rows.dtype) if weights is None else weights
            return ops.swiglu_experts(rows, weights, chosen, self.w1, self.w2)
        permutation = TokenPermutation(chosen)
        wide = by_expert(permutation.spread(rows), counts, self.w1, self.b1)
        results = by_expert(activate(wide, self.activation, self.gated), counts, self.w2)
        if weights is None:
            return cast(permutation.restore(results), rows.dtype)
        return permutation.mix(results, weights)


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
        self._all_have_kernels: bool | None = None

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

    def _has_kernels(self, tokens: Tensor) -> bool:
        """Ranks agree once, as the kernels' messages differ from the fallback's.

        One may lack Triton, or have a shard of a width that the kernels cannot take.
        """
        layout, has_own = self.layout, super()._has_kernels(tokens)
        is_plain_cpu = device_of(tokens) == HOST and not launch.is_interpreting()
        if is_plain_cpu or layout.tp * layout.ep * layout.expert_tp == 1:
            return has_own
        if self._all_have_kernels is None:
            lacking = paddle.full([1], not has_own, "int64")
            for group in (layout.tp_group, layout.expert_tp_group, layout.ep_group):
                lacking = collectives.all_reduce(lacking, group)
            self._all_have_kernels = not ops.download_counts(lacking).any()
        return has_own and self._all_have_kernels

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
        ends = along_rows(paddle.cumsum, counts[:, :, ep.rank].reshape([1, -1])).flatten()
        places = paddle.arange(int(pooled.sum()))
        experts = (paddle.searchsorted(ends, places, right=True) % local).unsqueeze(1)

        def there(rows: Tensor) -> Tensor:
            return dispatch.join_rows(dispatch.exchange(rows, sent, ep), pooled, pool)

        def back(rows: Tensor) -> Tensor:
            return dispatch.exchange(dispatch.split_rows(rows, pooled, pool), sent.T, ep)

        if (dtype := self._kernel_dtype(tokens)) is None:
            outward = TokenPermutation(chosen, fillers)
            rows = self._run(there(outward.spread(tokens)), None, experts, arrived.sum((0, 1)))
            return outward.mix(back(rows), weights)
        # Each row's weight travels with it, so that backward need not keep what comes back.
        sorting = KernelPermutation(chosen, fillers, self.count)
        rows = there(sorting.spread(cast(tokens, dtype)))
        shares = there(sorting.spread_weights(weights))
        rows = self._in_kernels(rows, shares, experts, mixes=False)
        return cast(sorting.mix(back(rows), weights), weights.dtype)

    def _in_kernels(self, rows: Tensor, weights: Tensor, chosen: Tensor, **sharding: Any) -> Tensor:
        shards = self.layout.expert_tp
        run = partial(super()._in_kernels, chosen=chosen, shards=shards, **sharding)
        return self._over_shards(run, rows, weights)

    def _project(
        self, rows: Tensor, weights: Tensor | None, chosen: Tensor, counts: Integers
    ) -> Tensor:
        run = partial(super()._project, chosen=chosen, counts=counts)
        return self._over_shards(run, rows, weights)

    def _over_shards(self, run: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
        group = self.layout.expert_tp_group
        entered = (None if each is None else autograd.enter(each, group) for each in inputs)
        return autograd.add_up(run(*entered), group)
