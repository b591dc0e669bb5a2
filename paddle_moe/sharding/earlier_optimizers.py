"""Optimizers that were made before a model's parameters were cut or replaced."""

import weakref
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from paddle import Tensor

from paddle_moe import _paddle, _warnings
from paddle_moe.interop import declared
from paddle_moe.layout.names import name_of
from paddle_moe.sharding.shards import shard_of


def cut_state(successors: Iterable[tuple[Tensor, Tensor]]) -> None:
    """For parameters that are about to become their shards. Paddle would go on with the wholes."""
    shards = {id(old): new for old, new in successors if shard_of(new) and new.shape != old.shape}
    for optimizer in _paddle.living_optimizers() if shards else ():
        for parameter, _ in _paddle.stepped_parameters(optimizer):
            if (new := shards.get(id(parameter))) is None:
                continue
            for tensor, axes, _ in declared.optimizer_state(optimizer, parameter).values():
                sizes = zip(axes, tensor.shape, strict=True)
                shape = [size if axis is None else new.shape[axis] for axis, size in sizes]
                if shape != list(tensor.shape):
                    shard = new.shard_of_whole.along(axes, shape)
                    _paddle.replace_values(tensor, shard.take(tensor.numpy(), shape))


def retire(before: list[Tensor], after: list[Tensor], cause: str) -> None:
    """Takes the parameters of a model from before and after a change.

    To have an optimizer of those that have left is fine, and to step it is not. Every optimizer,
    fleet's included, asks its parameters for `stop_gradient`, so that is where they listen.
    """
    old, new = _only_in(before, after), _only_in(after, before)
    if old and new:
        listener = _Listener(old, new, cause)
        for parameter in old:
            parameter.__class__ = listener.class_for(type(parameter))


def _only_in(first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
    others = set(map(id, second))
    return [each for each in first if id(each) not in others and not each.stop_gradient]


class _Listener:
    def __init__(self, old: list[Tensor], new: list[Tensor], cause: str) -> None:
        self._old, self._new = ([weakref.ref(each) for each in side] for side in (old, new))
        self._cause = cause
        self.class_for: Callable[[type], type] = cache(self._make_class)

    def _make_class(self, original: Any) -> type:
        def read(parameter: Tensor) -> bool:
            self._hear()
            return parameter.stop_gradient

        fields = {"__slots__": (), "stop_gradient": property(read, original.stop_gradient.__set__)}
        return type(original.__name__, (original,), fields)

    def _hear(self) -> None:
        old, new = (
            [p for ref in side if (p := ref()) is not None] for side in (self._old, self._new)
        )
        for parameter in old:
            parameter.__class__ = type(parameter).__base__
        optimizers = _paddle.living_optimizers()
        stepped = {id(p) for each in optimizers for p, _ in _paddle.stepped_parameters(each)}
        if new and stepped.isdisjoint(map(id, new)) and not stepped.isdisjoint(map(id, old)):
            _warnings.warn(
                f"This optimizer was made before {self._cause}, so it holds weights that have left "
                f"the model, and will never train their successors, such as '{name_of(new[0])}'. "
                f"Make the optimizer after {self._cause}."
            )
