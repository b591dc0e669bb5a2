"""Collects what Paddle's pass hands over tensor by tensor, and updates it in one go."""

from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import _paddle, ops
from paddle_moe.optimizer import state
from paddle_moe.optimizer.state import Group, State
from paddle_moe.parallel import meshes


class Queue:
    def __init__(self, rule: ops.Rule) -> None:
        self._updater = ops.Updater(rule)
        self._items: list[Any] = []
        self._moved: list[tuple[Tensor, Tensor]] = []  # (parameter, its updated copy)

    def add(self, optimizer: Any, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        """`gradient` is clipped and regularised already."""
        try:
            self._add(optimizer, parameter, gradient, group)
        except BaseException:
            self._items, self._moved = [], []  # or the next step would apply these twice
            raise

    def _add(self, optimizer: Any, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        own = state.on_device_of(optimizer, parameter)
        if parameter.is_dist():
            own, mesh, placements = _sharded_state(optimizer, parameter, own)
            weight = meshes.placed(parameter, mesh, placements)
            gradient = meshes.placed(gradient, mesh, placements)
        else:
            weight = parameter if parameter.is_contiguous() else _packed(parameter)
        if weight is not parameter:
            self._moved.append((parameter, weight))
        if (local_weight := _paddle.local_shard(weight)) is None:
            return
        local_state = State(*(each if each is None else _paddle.local_shard(each) for each in own))
        recipe = state.recipe_for(optimizer, parameter, local_state, regularizer=None)
        local_gradient = _packed(_paddle.local_shard(gradient))
        settings = state.settings_of(optimizer, group)
        self._items.append((parameter, local_weight, local_gradient, recipe, settings))

    def flush(self, optimizer: Any) -> None:
        items, moved, self._items, self._moved = self._items, self._moved, [], []
        if items:
            self._updater.load_items(items)
            self._updater.run(float(optimizer.get_lr()), None, None)
        for parameter, weight in moved:
            if parameter.is_dist():
                weight = meshes.placed(weight, parameter.process_mesh, parameter.placements)
            if (target := _paddle.local_shard(parameter)) is not None:
                target.detach()[...] = _paddle.local_shard(weight)


def _packed(tensor: Any) -> Tensor:
    # Not `contiguous`, which in some versions repoints the tensor that it is called on.
    return tensor if tensor.is_contiguous() else paddle.assign(tensor.detach())


def _sharded_state(optimizer: Any, parameter: Tensor, own: State) -> tuple[State, Any, list[Any]]:
    """The update happens where the state lies, which under ZeRO is finer than the parameter."""
    arrays = {field: each for field, each in list(own._asdict().items())[:4] if each is not None}
    leader = next((each for each in reversed(arrays.values()) if each.is_dist()), parameter)
    mesh, placements = leader.process_mesh, leader.placements
    for field, array in arrays.items():
        if (moved := meshes.placed(array, mesh, placements)) is not array:
            state.replace(optimizer, parameter, field, moved)
    return state.of(optimizer, parameter), mesh, placements
