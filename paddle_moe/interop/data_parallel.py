"""Learns which parameters `paddle.DataParallel` reduces, which they do not show."""

import weakref

import paddle
from paddle import Tensor, nn

from paddle_moe._by_parameter import ByParameter
from paddle_moe._paddle.fleet import group_of_reducer
from paddle_moe._paddle.patches import around_data_parallel
from paddle_moe.comm.collectives import Group
from paddle_moe.interop import marks

wrapped: ByParameter[Group] = ByParameter()  # with the ranks that its gradient is averaged over
left_out: ByParameter[bool] = ByParameter()  # inside a wrapper that does not reduce it
_barred: ByParameter[str] = ByParameter()
_seen: "weakref.WeakSet[paddle.DataParallel]" = weakref.WeakSet()
_living: "weakref.WeakSet[paddle.DataParallel]" = weakref.WeakSet()


def watch() -> None:
    """Notes each wrapper from now on, and refuses one around what it would overwrite."""
    if paddle.distributed.get_world_size() > 1:
        around_data_parallel(_before_wrapping, _note)


def bar(parameter: Tensor, name: str) -> None:
    """Keeps DataParallel away from a shard, which differs between ranks."""
    _barred.put(parameter, name)


def require_unwrapped(parameters: list[Tensor]) -> None:
    """Refuses to cut parameters that a DataParallel averages."""
    inside = {id(p) for each in _living if group_of_reducer(each) for p in each.parameters()}
    if not inside.isdisjoint(map(id, parameters)):
        raise ValueError(
            "The model is inside a DataParallel already, which would go on averaging the weights "
            "that are about to differ between ranks. Shard first, and then wrap."
        )


def _reduced_in(model: nn.Layer) -> list[Tensor]:
    return [each for each in model.parameters() if not marks.read(each)["no_sync"]]


def _before_wrapping(wrapper: paddle.DataParallel, model: nn.Layer) -> None:
    if isinstance(model, nn.Layer):
        _require_no_shards(model)
        _living.add(wrapper)


def _require_no_shards(model: nn.Layer) -> None:
    if name := next(filter(None, map(_barred.get, _reduced_in(model))), None):
        raise ValueError(
            f"Parameter '{name}' is a shard, and DataParallel overwrites every rank's with the "
            "first's, whatever its group. Leave DataParallel out, and use DistributedOptimizer."
        )


def _note(wrapper: paddle.DataParallel) -> None:
    if wrapper in _seen or (group := group_of_reducer(wrapper)) is None:
        return
    _require_no_shards(wrapper)
    for each in wrapper.parameters():
        left_out.put(each, True) if marks.read(each)["no_sync"] else wrapped.put(each, group)
    _seen.add(wrapper)
    _living.add(wrapper)
