"""Handles optimizers that were made before a model's parameters were sharded or replaced."""

import weakref
from collections.abc import Callable
from functools import partial

from paddle import Tensor

from paddle_moe._paddle.optimizers import Optimizer, has_accumulators, stepped_parameters
from paddle_moe._paddle.patches import before_making_optimizers
from paddle_moe._paddle.tensors import replace_values, to_numpy
from paddle_moe.interop import notices
from paddle_moe.interop.optimizer_state import state_of
from paddle_moe.layout.spec import spec_of

# For each call of `retire_all` whose model lives, the optimizers that have been made since.
_made_since: "weakref.WeakKeyDictionary[Callable[..., None], weakref.WeakSet[Optimizer]]"
_made_since = weakref.WeakKeyDictionary()


def shard_optimizer_state(shards: list[Tensor]) -> None:
    """Has these parameters' optimizer state sharded too, since Paddle would keep the whole."""
    notices.post("cut", shards, _cut)


def _cut(optimizer: Optimizer, parameter: Tensor) -> None:
    spec = spec_of(parameter)
    if spec.shard is None or not has_accumulators(optimizer):
        return
    for tensor, axes, span, _ in state_of(optimizer).tensors(parameter, spec.shape).values():
        sizes = zip(axes, tensor.shape, strict=span is None)
        shape = [size if axis is None else parameter.shape[axis] for axis, size in sizes]
        if span is not None:
            raise ValueError(
                f"ZeRO has partitioned the state of '{spec.name}', which has been sharded since. "
                "Shard the model before the first step."
            )
        if shape != list(tensor.shape):
            replace_values(tensor, spec.shard.along(axes, shape).take(to_numpy(tensor), shape))


def retire(before: list[Tensor], after: list[Tensor], cause: str) -> None:
    """Makes the step raise for an optimizer that has only weights from before a model's change."""
    old, new = _only_in(before, after), _only_in(after, before)
    if new:
        notices.post("retired", old, partial(_raise_if_stale, list(map(weakref.ref, new)), cause))


def retire_all(parameters: list[Tensor], replaced: list[Tensor], cause: str) -> None:
    """Makes the step raise for every optimizer that a model has now, and any with replaced weights.

    So a pipeline stage that has lost no weight raises with the others.
    """

    def notice(optimizer: Optimizer, _: Tensor, is_replaced: bool = False) -> None:
        if is_replaced or optimizer not in later:
            raise RuntimeError(
                f"This optimizer, or its list of parameters, was made before {cause}, which has "
                f"replaced weights of the model. Make both after {cause}."
            )

    later = _made_since[notice] = weakref.WeakSet()
    before_making_optimizers(_note_new)
    notices.post(cause, parameters, notice)
    notices.post(cause, replaced, partial(notice, is_replaced=True))


def _note_new(optimizer: Optimizer) -> None:
    for later in _made_since.values():
        later.add(optimizer)


def _only_in(first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
    others = set(map(id, second))
    return [each for each in first if id(each) not in others and not each.stop_gradient]


def _raise_if_stale(successors: list[Callable[[], Tensor]], cause: str, *_: object) -> None:
    new = [each for ref in successors if (each := ref()) is not None and not each.stop_gradient]
    stepped = {id(p) for each in notices.known_optimizers() for p, _ in stepped_parameters(each)}
    if new and stepped.isdisjoint(map(id, new)):
        raise RuntimeError(
            f"This optimizer was made before {cause}, so it holds weights that have left the "
            f"model, and would never train their successors, such as '{spec_of(new[0]).name}'. "
            f"Make the optimizer after {cause}."
        )
