"""What keeps the experts' load even: the router's losses, and the correction bias."""

from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe._paddle.tensors import UncastLayer, share_values
from paddle_moe.comm import autograd, collectives, process_groups
from paddle_moe.comm.collectives import Group
from paddle_moe.interop import data_parallel
from paddle_moe.layout.layout import Layout
from paddle_moe.moe.router import Routing
from paddle_moe.moe.sorting import tally
from paddle_moe.reduce import tracking


@dataclass
class Figures:
    """Apart from the layer, which would take tensors for buffers and try to copy their graph."""

    aux_loss: Tensor | None = None
    tokens_per_expert: Tensor | None = None
    z_loss: Tensor | None = None

    @property
    def losses(self) -> list[Tensor]:
        return [each for each in (self.aux_loss, self.z_loss) if each is not None]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Figures":
        return Figures()


def figures_of(
    routing: Routing, real: Tensor, z_loss: bool, layout: Layout | None
) -> tuple[Figures, Tensor]:
    """Over the tokens of the global batch for which `real`, a column, is true.

    The layer adds the second result, a zero, to what it computes. Backward then enters the losses
    only once it has come to that layer. Otherwise it would begin in all layers at once, and
    `recompute` would bring back the activations of all.
    """

    def summed(rows: Tensor) -> Tensor:
        return paddle.where(real.expand(rows.shape), rows, paddle.zeros_like(rows)).sum(0)

    probabilities, chosen = routing.probabilities, routing.chosen
    experts, top_k, dtype = probabilities.shape[1], chosen.shape[1], probabilities.dtype
    own = [summed(probabilities), tally(chosen, experts, real.astype("int64"))]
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
    return Figures(
        both[0].clone(), loads.astype("int64"), both[1].clone() if z_loss else None
    ), zero


class Correction(UncastLayer):
    """A bias on the choice of experts. In a half type, its small steps would be rounded away."""

    def __init__(self, experts: int) -> None:
        super().__init__()
        self.register_buffer("bias", paddle.zeros([experts], "float32"))
        self._since_update = Figures()

    def count(self, loads: Tensor) -> None:
        earlier = self._since_update.tokens_per_expert
        self._since_update = Figures(None, loads if earlier is None else earlier + loads)

    @paddle.no_grad()
    def update(self, rate: float, group: Group) -> None:
        """Moves the bias. `group` is of the ranks whose counts are still to be added up."""
        loads, self._since_update = self._since_update.tokens_per_expert, Figures()
        loads = paddle.zeros(self.bias.shape, "int64") if loads is None else loads
        loads = collectives.all_reduce(loads.clone(), group)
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
    found = tracking.reductions.get(weight) or data_parallel.wrapped.get(weight)
    ranks = [] if found is None else found.ranks
    if 1 < len(ranks) < size:
        raise ValueError(
            f"The ranks {ranks} train this layer together, but it has no layout to add up their "
            "counts over. Pass the model through paddle_moe.shard_model first."
        )
    return process_groups.world() if len(ranks) > 1 else process_groups.alone()
