"""Installs listeners where Paddle has no hook, each when it is first needed."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.base.framework import EagerParamBase
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase
from paddle.distributed.fleet.recompute.recompute import RecomputeFunction

from paddle_moe._paddle.tensors import own_gradient


def _before(kind: type, name: str, listener: Callable[..., object]) -> None:
    original = getattr(kind, name)

    @wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        listener(*arguments, **options)
        return original(*arguments, **options)

    setattr(kind, name, method)


@cache
def before_paddles_updates(listener: Callable[[paddle.optimizer.Optimizer, bool], object]) -> None:
    """Calls it before one of Paddle's optimizers clips and updates, and says if for a group."""

    def if_eager(
        optimizer: paddle.optimizer.Optimizer,
        loss: Any = None,
        startup_program: Any = None,
        params_grads: Any = None,
        param_group_idx: int = 0,
    ) -> None:
        if paddle.in_dynamic_mode():
            listener(optimizer, isinstance(params_grads, dict))

    _before(paddle.optimizer.Optimizer, "_apply_optimize", if_eager)


@cache
def before_making_optimizers(listener: Callable[[paddle.optimizer.Optimizer], object]) -> None:
    for kind in (paddle.optimizer.Optimizer, paddle.optimizer.AdamW):  # which skips its base's
        _before(kind, "__init__", lambda self, *_, **__: listener(self))


@cache
def before_setting_rate(listener: Callable[[paddle.optimizer.Optimizer, object], None]) -> None:
    _before(paddle.optimizer.Optimizer, "set_lr", lambda self, value: listener(self, value))


@cache
def before_wrapping_layers(listener: Callable[[paddle.nn.Layer, object], None]) -> None:
    """Calls it with each new DataParallel or wrapper of fleet's, and the model that goes in."""
    for kind in (paddle.DataParallel, MetaParallelBase):
        _before(kind, "__init__", lambda wrapper, layers, *_, **__: listener(wrapper, layers))


@cache
def before_sharding_optimizer(listener: Callable[[paddle.optimizer.Optimizer, bool], None]) -> None:
    """Calls it with what goes into `dist.shard_optimizer`, and says if under a sharding stage."""

    def tell(_: object, optimizer: Any, shard_fn: object = None, *more: Any, **others: Any) -> None:
        listener(optimizer, type(shard_fn).__name__.startswith("ShardingStage"))

    if hasattr(api := paddle.distributed.auto_parallel.api, "_ShardOptimizer"):
        _before(api._ShardOptimizer, "__init__", tell)


@cache
def after_sharding_parameter(listener: Callable[[Tensor, Tensor], None]) -> None:
    """Calls it with each parameter that `dist.shard_tensor` makes, and the one it is made of."""
    original = EagerParamBase.from_tensor.__func__

    def from_tensor(kind: type, /, tensor: Tensor, **options: Any) -> Tensor:
        made = original(kind, tensor, **options)
        if isinstance(tensor, EagerParamBase) and "process_mesh" in options:
            listener(made, tensor)
        return made

    EagerParamBase.from_tensor = classmethod(from_tensor)


@cache
def before_gathering_columns(listener: Callable[[Any], object]) -> None:
    """Calls it before the forward of each of fleet's layers that has `gather_output`."""
    _before(ColumnParallelLinear, "forward", lambda own, x: own.gather_output and listener(own))


@cache
def before_unscaling(listener: Callable[[paddle.optimizer.Optimizer], object]) -> None:
    """Calls it before a GradScaler collects gradients, which it does past the properties below."""
    _before(
        paddle.amp.AmpScaler, "_unscale", lambda s, optimizer: s._enable and listener(optimizer)
    )


@cache
def after_failed_backward(listener: Callable[[], None]) -> None:
    """Calls it when backward raises, in which case Paddle runs none of its final hooks."""
    original = core.eager.run_backward

    def run_backward(*arguments: Any) -> None:
        try:
            original(*arguments)
        except Exception:
            listener()
            raise

    core.eager.run_backward = run_backward


@cache
def around_recompute(wrapper: Callable[..., Any]) -> None:
    """Has the default mode of `recompute` call `wrapper(original, function, *arguments)`."""
    RecomputeFunction.apply = staticmethod(partial(wrapper, RecomputeFunction.apply))


@cache
def around_data_parallel(
    before_wrapping: Callable[[paddle.DataParallel, paddle.nn.Layer], None],
    before_forward: Callable[[paddle.DataParallel], None],
) -> None:
    _before(paddle.DataParallel, "__init__", lambda w, layers, *a, **k: before_wrapping(w, layers))
    _before(paddle.DataParallel, "forward", lambda wrapper, *a, **k: before_forward(wrapper))


@cache
def around_gradients(
    if_missing: Callable[[Tensor], Tensor | None], after_setting: Callable[[Tensor], None]
) -> None:
    """Puts properties in front of the parameters' `grad`, whose setter leaves no other trace."""

    def in_front_of(original: Any) -> property:
        def read(parameter: Tensor) -> Tensor | None:
            own = original.__get__(parameter)
            return if_missing(parameter) if own is None else own

        def write(parameter: Tensor, gradient: Tensor | None) -> None:
            original.__set__(parameter, gradient)
            after_setting(parameter)

        return property(read, write, doc=original.__doc__)

    def for_optimizers(parameter: Tensor) -> Tensor | None:
        own = core.eager.Tensor._grad_ivar(parameter)
        return if_missing(parameter) if own is None else own

    EagerParamBase._grad_ivar = for_optimizers
    for name in ("grad", "grad_"):
        setattr(EagerParamBase, name, in_front_of(getattr(core.eager.Tensor, name)))


@cache
def keep_gradients_when_tracing() -> None:
    """Stops `to_static` from dropping what has accumulated whenever it builds a new program."""

    def set_grad_type(parameter: Tensor, kind: Any) -> None:
        if (own := own_gradient(parameter)) is None or own.type != kind:
            core.eager.Tensor._set_grad_type(parameter, kind)

    EagerParamBase._set_grad_type = set_grad_type
