"""How each kind of gradient is reduced, and which ones have been.

A plain mean does no harm when it is taken twice, and DataParallel or fleet can take it for us.
The other reductions are followed through backward, so that they happen exactly once.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import paddle
from paddle import Tensor

from paddle_moe import _paddle, _warnings, ops
from paddle_moe.parallel import marks
from paddle_moe.parallel.layout import Layout
from paddle_moe.parallel.parameters import name_of

AXES_TO_SUM = ("dp", "stage", "expert_dp", "expert_copies")  # in the order that all ranks follow


def axis_to_sum(mark: marks.Marks) -> str:
    """That sum is then divided by `dp`."""
    partial = mark.sequence_parallel and not mark.split
    if mark.expert:
        return "expert_copies" if partial else "expert_dp"
    return "stage" if partial else "dp"


class _Reduced(NamedTuple):
    """A gradient as `sync_gradients` has left it."""

    storage: ops.StorageIdentity
    version: int
    squares: Tensor
    weight_squares: Tensor  # these change with a step of any optimizer
    step: int
    share: float  # times this, it is a local gradient that would reduce to the same again


@dataclass(eq=False)
class _History:
    parameter: Callable[[], Tensor]
    reduced: _Reduced | None = None
    is_a_layers: bool = False
    was_ever_synced: bool = False
    weight_squares: Tensor | None = None  # at the last backward, until the first sync
    doubt: str = ""  # why the gradient is probably spoilt
    unsynced_changes: int = 0  # how often the weight has changed after such a backward
    warned: bool = False


_histories: dict[int, _History] = {}
_unsynced: dict[int, _History] = {}  # those that backward has added to since their last sync
_summed: dict[int, list[int]] = {}  # the ranks of each parameter's last sum
_steps = 0  # of our clips and optimizers


def expect_sync(parameter: Tensor, layout: Layout, *, in_forward: bool) -> None:
    """For a layer's parameter that nothing but `sync_gradients` may know how to reduce."""
    if (history := _histories.get(id(parameter))) is None:
        mark = marks.read(parameter)
        ranks = list(layout._grid.peers(axis_to_sum(mark), layout.rank))
        is_plain_mean = ranks == layout.dp_group.ranks and (len(ranks) == 1 or not mark.no_sync)
        if is_plain_mean or parameter.stop_gradient:
            return
        history = _follow(parameter)
        history.is_a_layers = True
    if history.was_ever_synced or history.warned or not in_forward:
        return
    if paddle.is_grad_enabled():  # paddle.grad will call no hook
        _unsynced[id(parameter)] = history
    # A stock optimizer with another clip shows only in the weights. Once may be a load of them.
    if history.weight_squares is not None and _has_changed(parameter, history.weight_squares):
        history.weight_squares = None
        history.unsynced_changes += 1
        optimizers = _paddle.living_optimizers() if history.unsynced_changes == 2 else []
        if any(p is parameter for each in optimizers for p, _ in _paddle.stepped_parameters(each)):
            _warn_of_missing_sync(parameter)


def note_step(parameters: Callable[[], Iterable[Tensor]]) -> None:
    """Warns if one of the parameters that are being stepped still needs its reduction."""
    global _steps
    _steps += 1
    if not _unsynced:
        return
    waiting = (p for p in parameters() if id(p) in _unsynced)
    if (late := next((p for p in waiting if _paddle.gradient_of(p) is not None), None)) is None:
        return
    _warn_of_missing_sync(late)


def _warn_of_missing_sync(late: Tensor) -> None:
    for history in _unsynced.values():
        history.warned = True
    _unsynced.clear()
    _warnings.warn(
        f"The gradient of parameter '{name_of(late)}' has not been through sync_gradients since "
        "the last backward, so it is probably wrong. It needs more than the mean that DataParallel "
        "and fleet take. Call paddle_moe.sync_gradients(parameters, layout) before the step."
    )


def before_sync(parameters: list[Tensor]) -> list[str]:
    """Undoes a reduction that no backward has followed. Returns what is to be warned of."""
    doubts = []
    for parameter in parameters:
        if (history := _histories.get(id(parameter))) is None:
            continue
        reduced, is_in_place = history.reduced, _take_reduced(history) is not None
        gradient = _paddle.gradient_of(parameter)
        # A new tensor is most often a fresh gradient, but our layers get theirs from backward.
        may_hold_it = gradient is not None and (is_in_place or history.is_a_layers)
        if reduced and may_hold_it and not _has_changed(parameter, reduced.weight_squares):
            if is_in_place and not _has_changed(gradient, reduced.squares):
                ops.scale_([gradient], reduced.share)
            elif reduced.step == _steps and ops.squared_l2_norm([gradient]).item() > 0:
                history.doubt = "has been changed by hand"
        if history.doubt and not history.warned:
            history.warned = True
            doubts.append(
                f"The gradient of parameter '{name_of(parameter)}' {history.doubt} since the last "
                "sync_gradients, and was probably not cleared, so a part of it is reduced twice. "
                "Call sync_gradients once a step, after the last backward."
            )
        history.doubt, history.was_ever_synced, history.weight_squares = "", True, None
        _unsynced.pop(id(parameter), None)
    return doubts


def after_sync(parameter: Tensor, ranks: list[int], share: float) -> None:
    if id(parameter) not in _summed:
        weakref.finalize(parameter, _summed.pop, id(parameter))
    _summed[id(parameter)] = ranks
    if share == 1 or (gradient := _paddle.gradient_of(parameter)) is None:
        return
    history = _histories.get(id(parameter)) or _follow(parameter)
    history.was_ever_synced = True
    identity = ops.StorageIdentity(gradient), gradient.inplace_version
    squares, weight_squares = (ops.squared_l2_norm([each]) for each in (gradient, parameter))
    history.reduced = _Reduced(*identity, squares, weight_squares, _steps, share)


def ranks_summed(parameter: Tensor) -> list[int]:
    """Empty if `sync_gradients` has not seen the parameter."""
    return _summed.get(id(parameter), [])


def _follow(parameter: Tensor) -> _History:
    key = id(parameter)
    history = _histories[key] = _History(weakref.ref(parameter))
    weakref.finalize(parameter, _forget, key)
    _paddle.before_accumulation(parameter, lambda too_late: _on_backward(key, history, too_late))
    return history


def _forget(key: int) -> None:
    _histories.pop(key, None)
    _unsynced.pop(key, None)


def _on_backward(key: int, history: _History, too_late: bool) -> None:
    if (parameter := history.parameter()) is None:  # the graph has outlived it
        return
    if (found := _take_reduced(history)) is not None:
        gradient, reduced = found
        if not too_late:
            ops.scale_([gradient], reduced.share)  # which is right, too, if it has been zeroed
        elif gradient.inplace_version == reduced.version + 1 and reduced.step == _steps:
            history.doubt = "has been added to"
    if not history.warned:
        _unsynced[key] = history
        if not history.was_ever_synced:
            history.weight_squares = ops.squared_l2_norm([parameter])


def _take_reduced(history: _History) -> tuple[Tensor, _Reduced] | None:
    """The gradient, if it still lies where the last sync has left it."""
    reduced, history.reduced = history.reduced, None
    gradient = _paddle.gradient_of(history.parameter())
    if reduced is None or gradient is None or not reduced.storage.matches(gradient):
        return None
    return gradient, reduced


def _has_changed(tensor: Tensor, squares: Tensor) -> bool:
    return bool(ops.squared_l2_norm([tensor]).item() != squares.item())
