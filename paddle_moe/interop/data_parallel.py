"""Learns which parameters `paddle.DataParallel` reduces, and keeps it away from shards."""

import weakref

import paddle
from paddle import Tensor, nn

from paddle_moe._paddle.fleet import group_of_reducer
from paddle_moe._paddle.patches import around_data_parallel
from paddle_moe.layout import expert_lists, records
from paddle_moe.layout.spec import spec_of

# The living wrappers, each with whether its parameters have been noted.
_wrappers: "weakref.WeakKeyDictionary[paddle.DataParallel, bool]" = weakref.WeakKeyDictionary()


def watch() -> None:
    """Notes each DataParallel from now on, and raises for one that would overwrite shards."""
    if paddle.distributed.get_world_size() > 1:
        around_data_parallel(_before_wrapping, _before_forward)


def is_wrapped(parameters: list[Tensor]) -> bool:
    """Whether a DataParallel averages any of the parameters."""
    inside = {id(p) for each in _wrappers if group_of_reducer(each) for p in each.parameters()}
    return not inside.isdisjoint(map(id, parameters))


def require_unwrapped(parameters: list[Tensor]) -> None:
    """Raises if a DataParallel averages parameters that are about to be sharded."""
    if is_wrapped(parameters):
        raise ValueError(
            "The model is inside a DataParallel already, which would go on averaging the weights "
            "that are about to differ between ranks. Shard first, and then wrap."
        )


def _before_wrapping(wrapper: paddle.DataParallel, model: nn.Layer) -> None:
    if isinstance(model, nn.Layer):
        expert_lists.mark_lists_with(model.parameters())
        _require_no_shards(model)
        _wrappers[wrapper] = False


def _before_forward(wrapper: paddle.DataParallel) -> None:
    if _wrappers.get(wrapper) or (group := group_of_reducer(wrapper)) is None:
        return
    _require_no_shards(wrapper)
    for each in wrapper.parameters():
        if spec_of(each).no_sync:
            records.edit(each).is_skipped_by_data_parallel = True
        else:
            records.note_reducer(each, group)
    _wrappers[wrapper] = True


def _require_no_shards(model: nn.Layer) -> None:
    for each in model.parameters():
        if records.read(each).is_our_shard and not (spec := spec_of(each)).no_sync:
            raise ValueError(
                f"Parameter '{spec.name}' is a shard, and DataParallel overwrites every rank's "
                "with the first's, whatever its group. Leave DataParallel out, and use "
                "DistributedOptimizer."
            )
