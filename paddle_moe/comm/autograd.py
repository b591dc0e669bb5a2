"""Provides the differentiable collectives of tensor and expert parallelism."""

import functools
import weakref
from collections.abc import Callable

import paddle
from paddle import Tensor

from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe.comm import collectives
from paddle_moe.comm.collectives import Group

Transform = Callable[[Tensor], Tensor]


class _Paired(paddle.autograd.PyLayer):
    """Applies one function in forward, and another to the gradient in backward."""

    @staticmethod
    def forward(
        ctx: paddle.autograd.PyLayerContext, x: Tensor, pair: tuple[Transform, Transform]
    ) -> Tensor:
        forward, ctx.backward_transform = pair
        with without_auto_cast():
            return forward(x.detach())

    @staticmethod
    def backward(ctx: paddle.autograd.PyLayerContext, gradient: Tensor) -> Tensor:
        if paddle.is_grad_enabled():  # as under create_graph=True
            return paired(gradient, lambda g: ctx.backward_transform(g).clone(), _refuse_gradient)
        with without_auto_cast():
            return ctx.backward_transform(gradient)


def _refuse_gradient(_: Tensor) -> Tensor:
    raise NotImplementedError(
        "A gradient that has been through a sharded layer's collectives has no gradient of its "
        "own. Detach it, or use the layer unsharded."
    )


def paired(x: Tensor, forward: Transform, backward: Transform) -> Tensor:
    """Gives `forward(x)`, and applies `backward` to its gradient."""
    backward = functools.partial(backward)  # an object that only the layer's context holds
    output = _Paired.apply(x, (forward, backward))
    if not output.stop_gradient:
        output.register_hook(functools.partial(_require_context, weakref.ref(backward)))
    return output


def _require_context(held: Callable[[], object], _gradient: Tensor) -> None:
    """Paddle frees a `PyLayer`'s context even under `retain_graph`, and would then crash."""
    if held() is None:
        raise RuntimeError(
            "backward() has been through this call of a sharded layer already, and cannot go "
            "through it twice. Add the losses up and call it once, or run forward again."
        )


def _summing(group: Group) -> Transform:
    return lambda x: collectives.all_reduce(x.clone(), group)


def enter(x: Tensor, group: Group) -> Tensor:
    """Sums the gradient of a replicated tensor that each rank is about to use in its own way."""
    if group.nranks == 1:
        return x
    # A copy, since Paddle takes a layer that returns its own input for one that overwrote it.
    return paired(x, paddle.clone, _summing(group))


def add_up(x: Tensor, group: Group, *, gradient_scale: int = 1) -> Tensor:
    """The sum of every rank's part, replicated."""
    if group.nranks == 1:
        return x
    return paired(x, _summing(group), lambda g: g if gradient_scale == 1 else g * gradient_scale)


def join_columns(x: Tensor, group: Group) -> Tensor:
    """Every rank's equally wide last dimension side by side, replicated."""
    if group.nranks == 1:
        return x
    return paired(
        x,
        lambda own: paddle.concat(collectives.all_gather(own, group), axis=-1),
        lambda gradient: paddle.split(gradient, group.nranks, axis=-1)[group.rank].contiguous(),
    )
