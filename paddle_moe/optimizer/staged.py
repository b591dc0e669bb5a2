"""The way for DistTensors, strided or offloaded tensors, and regularizers of the user's.

Paddle's own pass hands them over one by one. Each gets the copies that it needs, all are updated
in one go, and the copies go back to where they came from.
"""

from typing import Any

from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.optimizers import ParamGroup
from paddle_moe._paddle.tensors import contiguous, copy_into, device_of, local_shard, on_device
from paddle_moe.interop import meshes
from paddle_moe.optimizer.job import KERNEL_FIELDS, Job
from paddle_moe.optimizer.state import State


class StagedUpdate:
    def __init__(self, state: State) -> None:
        self._state = state
        self._updater = ops.Updater(state.rule.kernel or ops.UpdateRule.SGD)
        self._items: list[Any] = []
        self._moved: list[tuple[Tensor, Tensor]] = []  # (original, its updated copy)

    def add(self, job: Job, parameter: Tensor, gradient: Tensor, group: ParamGroup) -> None:
        """Queues a tensor, whose `gradient` is clipped and regularised already."""
        try:
            is_offloaded = self._add(job, parameter, gradient, group)
        except BaseException:
            self._items, self._moved = [], []  # or the next step would apply these twice
            raise
        # Copies of all that is offloaded may not fit. With last_idx, Paddle is about to gather it.
        if is_offloaded or job.by_paddles_pass or hasattr(parameter, "last_idx"):
            self.flush(job)

    def flush(self, job: Job) -> None:
        items, moved, self._items, self._moved = self._items, self._moved, [], []
        if items:
            self._updater.load_items(items)
            self._updater.run((job.rate, None, None, None))
        for original, updated in moved:
            if original.is_dist():
                updated = meshes.placed(updated, original.process_mesh, original.placements)
            if (target := local_shard(original)) is not None:
                copy_into(target, local_shard(updated))

    def _add(self, job: Job, parameter: Tensor, gradient: Tensor, group: ParamGroup) -> bool:
        if parameter.is_dist():
            mesh, placements = self._align_state(parameter)
            weight = meshes.placed(parameter, mesh, placements)
            gradient = meshes.placed(gradient, mesh, placements)
        else:
            weight = contiguous(parameter)
        if weight is not parameter:
            self._moved.append((parameter, weight))
        if (local_weight := local_shard(weight)) is None:
            return False

        device, own = device_of(local_weight), self._state.of(parameter)
        given = {f: local_shard(each) for f, each in (own | {"": gradient}).items()}
        beside = {field: on_device(each, device) for field, each in given.items()}
        copied = [field for field in given if given[field] is not beside[field]]
        self._moved += [(given[field], beside[field]) for field in copied if field]
        how = job.treatment(parameter, beside, regularizes=False)
        settings = self._state.rule.kernel_settings(job.option(group))
        self._items.append((parameter, local_weight, contiguous(beside[""]), how, settings))
        return bool(copied)

    def _align_state(self, parameter: Tensor) -> tuple[Any, list[Any]]:
        """Puts it all in one placement, which under ZeRO is finer than the parameter's."""
        own = self._state.of(parameter)
        arrays = {field: own[field] for field in KERNEL_FIELDS[:4] if field in own}
        leader = next((each for each in reversed(arrays.values()) if each.is_dist()), parameter)
        mesh, placements = leader.process_mesh, leader.placements
        for field, array in arrays.items():
            self._state.replace(parameter, field, meshes.placed(array, mesh, placements))
        return mesh, placements
