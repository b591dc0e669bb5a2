"""Balances the experts' load, by the router's auxiliary losses and by a correction bias.

The default mode of Paddle's activation recomputation runs forward without gradients, and later
sends backward only through what the function has returned. So we have it return the losses too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import paddle
from paddle import Tensor

from paddle_moe._paddle.patches import around_recompute
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe._paddle.tensors import UncastLayer, share_values
from paddle_moe.comm import autograd, collectives, process_groups
from paddle_moe.comm.collectives import Group
from paddle_moe.layout import records
from paddle_moe.layout.layout import Layout
from paddle_moe.moe.dispatch import count_per_expert
from paddle_moe.moe.router import Routing


@dataclass
class RouterStats:
    """Holds a call's losses and counts, which the layer itself would take for buffers."""

    aux_loss: Tensor | None = None
    tokens_per_expert: Tensor | None = None
    z_loss: Tensor | None = None

    @property
    def losses(self) -> list[Tensor]:
        return [each for each in (self.aux_loss, self.z_loss) if each is not None]

    def __deepcopy__(self, memo: dict[int, Any]) -> "RouterStats":
        return RouterStats()


def router_stats(
    routing: Routing, real: Tensor, z_loss: bool, layout: Layout | None
) -> tuple[RouterStats, Tensor]:
    """Computes the losses and counts over the global batch's tokens where `real` is true.

    The layer adds the second result, a zero, to what it computes. Backward then enters the losses
    only once it has come to that layer. Otherwise it would begin in all layers at once, and
    `recompute` would bring back the activations of all.
    """

    def summed(rows: Tensor) -> Tensor:
        return paddle.where(real.expand(rows.shape), rows, paddle.zeros_like(rows)).sum(0)

    probabilities, chosen = routing.probabilities, routing.chosen
    experts, top_k, dtype = probabilities.shape[1], chosen.shape[1], probabilities.dtype
    own = [summed(probabilities), count_per_expert(chosen, experts, real.astype("int64"))]
    if z_loss:
        own.append(summed(routing.logits.logsumexp(1, keepdim=True).square()))
    sums = paddle.concat([each.astype("float64") for each in own])
    if layout is not None:
        # Times dp, because these losses are whole on every rank and their gradients get averaged.
        sums = autograd.add_up(sums, layout.dp_group, gradient_scale=layout.dp)
    mass, loads = sums[:experts], sums[experts : 2 * experts].detach()
    tokens = paddle.clip(loads.sum() / top_k, min=1.0)
    balance = experts * (mass * loads).sum() / (tokens * tokens * top_k)
    z = sums[2 * experts :].sum() / tokens if z_loss else paddle.zeros_like(balance)
    both = paddle.stack([balance, z]).astype(dtype)
    zero = paddle.where(paddle.zeros([2], "bool"), both, paddle.zeros_like(both)).sum()
    return RouterStats(
        both[0].clone(), loads.astype("int64"), both[1].clone() if z_loss else None
    ), zero


@dataclass(frozen=True)
class _Counts:
    """Holds each expert's tokens since the last update, which a layer would take for buffers."""

    pooled: Tensor | None = None
    own: Tensor | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Counts":
        return _Counts()


class Correction(UncastLayer):
    """Holds the bias on the choice of experts, in fp32, as bf16 would round its steps away."""

    def __init__(self, experts: int) -> None:
        super().__init__()
        self.register_buffer("bias", paddle.zeros([experts], "float32"))
        self._counts = _Counts()

    def count(self, loads: Tensor, are_pooled: bool) -> None:
        """`are_pooled` says that they are of the global batch, and not of this rank's alone."""
        name = "pooled" if are_pooled else "own"
        earlier = getattr(self._counts, name)
        self._counts = replace(
            self._counts, **{name: loads if earlier is None else earlier + loads}
        )

    def pending_counts(self) -> dict[str, Any]:
        """What a checkpoint keeps of the counts since the last update."""
        pooled, own = self._counts.pooled, self._counts.own
        return {
            "of all ranks": [] if pooled is None else pooled.tolist(),
            "own": None if own is None else [paddle.distributed.get_rank(), own.tolist()],
        }

    def set_pending_counts(self, state: dict[str, Any]) -> None:
        listed = state["of all ranks"], state["own"] and state["own"][1]
        self._counts = _Counts(*(paddle.to_tensor(each) if each else None for each in listed))

    @paddle.no_grad()
    def update(self, rate: float, group: Group) -> None:
        """Moves the bias. `group` is of the ranks whose counts are still to be added up."""
        counts, self._counts = self._counts, _Counts()
        loads = paddle.zeros(self.bias.shape, "int64") if counts.own is None else counts.own.clone()
        loads = collectives.all_reduce(loads, group)
        loads = loads if counts.pooled is None else loads + counts.pooled
        with without_auto_cast():
            shortfall = (loads.sum() - loads * loads.shape[0]).astype("float32")
            # The ranks may have moved apart before anything showed that they train together.
            first = collectives.broadcast(self.bias.astype("float32"), group)
            share_values(self.bias, first + rate * shortfall.sign())


def replicas_of(weight: Tensor) -> Group:
    """The ranks that train a weight together, for a layer that has no layout."""
    size = paddle.distributed.get_world_size()
    if size == 1:
        return process_groups.alone()
    found = (record := records.read(weight)).reduction or record.data_parallel
    ranks = [] if found is None else found.ranks
    if 1 < len(ranks) < size:
        raise ValueError(
            f"The ranks {ranks} train this layer together, but it has no layout to add up their "
            "counts over. Pass the model through paddle_moe.shard_model first."
        )
    return process_groups.world() if len(ranks) > 1 else process_groups.alone()


_collectors: list[list[RouterStats]] = []  # from the outside in


def watch_recomputation() -> None:
    around_recompute(_with_losses)


@contextmanager
def collecting_stats() -> Iterator[list[RouterStats]]:
    """Yields the statistics of the MoE calls inside it, which are those of the global batch."""
    _collectors.append(found := list[RouterStats]())
    try:
        yield found
    finally:
        _collectors.pop()


def is_collecting_stats() -> bool:
    return bool(_collectors)


def note_stats(stats: RouterStats) -> None:
    if _collectors:
        _collectors[-1].append(stats)


def _with_losses(
    original: Callable[..., Any], function: Any, *arguments: Any, **options: Any
) -> Any:
    if not paddle.is_grad_enabled():
        return original(function, *arguments, **options)
    first: list[
        tuple[type, list[RouterStats]]
    ] = []  # the form of the result, and the layers' calls

    def extended(*given: Any, **named: Any) -> Any:
        with collecting_stats() as found:
            result = function(*given, **named)
        if not paddle.is_grad_enabled():
            first.append((type(result), found))
        if not found:
            return result
        losses = (loss.clone() for each in found for loss in each.losses)
        return (*result, *losses) if isinstance(result, tuple | list) else (result, *losses)

    results = original(extended, *arguments, **options)
    form, found = first.pop()
    if not found:
        return results
    results = list(results)
    for each in reversed(found):
        each.z_loss = None if each.z_loss is None else results.pop()
        each.aux_loss = results.pop()
    for each in found:
        note_stats(each)
    return tuple(results) if issubclass(form, tuple) else results if form is list else results[0]
