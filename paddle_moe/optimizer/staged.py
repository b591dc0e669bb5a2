"""The way for DistTensors, strided or offloaded tensors, and regularizers of the user's.

Paddle's own pass hands them over one by one. Each gets the copies that it needs, all are updated
in one go, and the copies go back to where they came from.
"""

from typing import Any

from paddle import Tensor

from paddle_moe import _paddle, ops
from paddle_moe._paddle import ParamGroup
from paddle_moe.interop import meshes
from paddle_moe.optimizer import state
from paddle_moe.optimizer.method import Method
from paddle_moe.optimizer.state import State


class StagedUpdate:
    def __init__(self, optimizer: Any, method: Method) -> None:
        self._method = method
        self._updater = ops.Updater(method.rule(optimizer))
        self._items: list[Any] = []
        self._moved: list[tuple[Tensor, Tensor]] = []  # (original, its updated copy)

    def add(self, optimizer: Any, parameter: Tensor, gradient: Tensor, group: ParamGroup) -> None:
        """`gradient` is clipped and regularised already."""
        try:
            is_offloaded = self._add(optimizer, parameter, gradient, group)
        except BaseException:
            self._items, self._moved = [], []  # or the next step would apply these twice
            raise
        # Copies of all that is offloaded may not fit. With last_idx, Paddle is about to gather it.
        if is_offloaded or hasattr(parameter, "last_idx"):
            self.flush(optimizer)

    def flush(self, optimizer: Any) -> None:
        items, moved, self._items, self._moved = self._items, self._moved, [], []
        if items:
            self._updater.load_items(items)
            self._updater.run(float(optimizer.get_lr()), None, None, None)
        for original, updated in moved:
            if original.is_dist():
                updated = meshes.placed(updated, original.process_mesh, original.placements)
            if (target := _paddle.local_shard(original)) is not None:
                _paddle.copy_into(target, _paddle.local_shard(updated))

    def _add(self, optimizer: Any, parameter: Tensor, gradient: Tensor, group: ParamGroup) -> bool:
        self._method.place_state(optimizer, parameter)
        own = state.of(optimizer, parameter)
        if parameter.is_dist():
            own, mesh, placements = _sharded_state(optimizer, parameter, own)
            weight = meshes.placed(parameter, mesh, placements)
            gradient = meshes.placed(gradient, mesh, placements)
        else:
            weight = _paddle.packed(parameter)
        if weight is not parameter:
            self._moved.append((parameter, weight))
        if (local_weight := _paddle.local_shard(weight)) is None:
            return False

        device = _paddle.device_of(local_weight)
        given = [each if each is None else _paddle.local_shard(each) for each in (gradient, *own)]
        beside = [each if each is None else _paddle.on_device(each, device) for each in given]
        copied = [(old, new) for old, new in zip(given, beside, strict=True) if old is not new]
        self._moved += [(old, new) for old, new in copied if old is not given[0]]
        options = state.options_for(optimizer, parameter, State(*beside[1:]), regularizer=None)
        settings = self._method.settings(optimizer, group)
        self._items.append((parameter, local_weight, _paddle.packed(beside[0]), options, settings))
        return bool(copied)


def _sharded_state(optimizer: Any, parameter: Tensor, own: State) -> tuple[State, Any, list[Any]]:
    """The update happens where the state lies, which under ZeRO is finer than the parameter."""
    arrays = {field: each for field, each in list(own._asdict().items())[:4] if each is not None}
    leader = next((each for each in reversed(arrays.values()) if each.is_dist()), parameter)
    mesh, placements = leader.process_mesh, leader.placements
    for field, array in arrays.items():
        if (moved := meshes.placed(array, mesh, placements)) is not array:
            state.replace(optimizer, parameter, field, moved)
    return state.of(optimizer, parameter), mesh, placements
