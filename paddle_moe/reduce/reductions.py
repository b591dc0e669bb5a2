"""Which gradients have been reduced.

A plain mean does no harm when it is taken twice, and DataParallel or fleet can take it for us.
The other reductions are followed through backward, so that they happen exactly once.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe import _paddle, _warnings, ops
from paddle_moe.layout import agreement, marks
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.names import name_of
from paddle_moe.reduce.plan import Mask, Plan, axis_to_sum

_IN_PLACE = 2  # of a GradientRecord's states


@dataclass(eq=False)
class _History:
    parameter: Callable[[], Tensor]
    entry: "tuple[Ledger, int] | None" = None
    is_a_layers: bool = False
    was_ever_synced: bool = False
    weight_squares: Tensor | None = None  # at the last backward, until the first sync
    unsynced_changes: int = 0  # how often the weight has changed after such a backward
    warned: bool = False


_histories: dict[int, _History] = {}
_unsynced: set[int] = set()  # those that backward has added to since their last sync
_summed: dict[int, list[int]] = {}  # the ranks of each parameter's last sum
_doubted: dict[int, str] = {}  # why a gradient is probably spoilt
_ledgers: "weakref.WeakSet[Ledger]" = weakref.WeakSet()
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
        _unsynced.add(id(parameter))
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
    for key in _unsynced:
        _histories[key].warned = True
    _unsynced.clear()
    _warnings.warn(
        f"The gradient of parameter '{name_of(late)}' has not been through sync_gradients since "
        "the last backward, so it is probably wrong. It needs more than the mean that DataParallel "
        "and fleet take. Call paddle_moe.sync_gradients(parameters, layout) before the step."
    )


class Ledger:
    """A plan's gradients that are not plain means, as the last `sync_gradients` has left them."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._positions = [position for position in plan.marks if plan.share(position) != 1]
        self._shares = [plan.share(position) for position in self._positions]
        self._keys = [id(plan.parameters[position]) for position in self._positions]
        self._record = ops.GradientRecord(plan.parameters, self._positions)
        self._is_reduced = np.zeros(len(self._positions), bool)
        self._waiting: deque[tuple[ops.Download, Mask, Mask]] = deque()
        self._shares_on: dict[int, Tensor] = {}
        self.is_current = False  # whether no other plan has reduced any of them since

    def open(self) -> list[str]:
        """Undoes a reduction that no backward has followed. Returns what is to be warned of."""
        if self.is_current:
            self._undo(self._is_reduced.copy())
        else:
            self._take_over()
        _unsynced.difference_update(_unsynced & self._plan.ids)
        doubts = []
        for key in _doubted.keys() & self._plan.ids:
            history, doubt = _histories[key], _doubted.pop(key)
            if not history.warned:
                history.warned = True
                doubts.append(
                    f"The gradient of parameter '{name_of(history.parameter())}' {doubt} since the "
                    "last sync_gradients, and was probably not cleared, so a part of it is reduced "
                    "twice. Call sync_gradients once a step, after the last backward."
                )
        return doubts

    def close(self, has_gradient: Mask, device: int) -> None:
        if not self._positions:
            return
        self._record.remember()
        self._is_reduced, self._step, self._device = has_gradient[self._positions], _steps, device
        self._squares = self._measure()

    def before_backward(self, index: int, gradient: Any, too_late: bool) -> None:
        was_reduced, self._is_reduced[index] = self._is_reduced[index], False
        if not was_reduced or self._record.state(index) != _IN_PLACE:
            return
        if not too_late:
            ops.scale_(
                [gradient], self._shares[index]
            )  # which is right, too, if it has been zeroed
        elif gradient.inplace_version == self._record.version(index) + 1 and self._step == _steps:
            _doubted[self._keys[index]] = "has been added to"

    def _take_over(self) -> None:
        plan, earlier = self._plan, defaultdict(list)
        for other in _ledgers:
            other.is_current &= plan.ids.isdisjoint(other._plan.ids)
        for position, mark in plan.marks.items():
            parameter = plan.parameters[position]
            if id(parameter) not in _summed:
                weakref.finalize(parameter, _summed.pop, id(parameter))
            _summed[id(parameter)] = plan.sums[axis_to_sum(mark)].group.ranks
            if (history := _histories.get(id(parameter))) is not None:
                if history.entry is not None:
                    earlier[history.entry[0]].append(history.entry[1])
                history.entry, history.was_ever_synced, history.weight_squares = None, True, None
        for ledger, indices in earlier.items():
            ledger._undo(np.isin(np.arange(len(ledger._positions)), indices))
        histories = [
            _histories.get(k) or _follow(plan.parameters[s])
            for k, s in zip(self._keys, self._positions, strict=True)
        ]
        for index, history in enumerate(histories):
            history.entry, history.was_ever_synced = (self, index), True
        self._is_a_layers = np.array([each.is_a_layers for each in histories], bool)
        self.is_current = True
        _ledgers.add(self)

    def _measure(self) -> list[Tensor]:
        """The weights' squares change with a step of any optimizer."""
        alive = (
            p for position in self._positions if (p := self._plan.parameters[position]) is not None
        )
        weights = self._record.squares(ops.Part.WEIGHT, _paddle.device_of(next(alive)))
        return [
            self._record.squares(ops.Part.GRADIENT, self._device),
            _paddle.on_device(weights, self._device),
        ]

    def _undo(self, chosen: Mask) -> None:
        """What has not changed since is scaled back. That is decided on the device."""
        stale = self._is_reduced & chosen
        self._is_reduced &= ~chosen
        if not stale.any():
            return
        states = np.frombuffer(self._record.states(), np.uint8)
        in_place = stale & (states == _IN_PLACE)
        # A new tensor is most often a fresh gradient, but our layers get theirs from backward.
        suspect = in_place | (stale & self._is_a_layers & (states > 0))
        if not suspect.any():
            return
        now = self._measure()
        is_same, is_unstepped = (a == b for a, b in zip(now, self._squares, strict=True))
        if self._device not in self._shares_on:
            shares = paddle.to_tensor(self._shares, "float64")
            self._shares_on[self._device] = _paddle.on_device(shares, self._device)
        shares = self._shares_on[self._device]
        factors = paddle.where(is_same & is_unstepped, shares, shares / shares)
        for index in self._record.scale(in_place.tobytes(), factors):
            ops.scale_(
                [_paddle.gradient_of(_histories[self._keys[index]].parameter())],
                factors[index].item(),
            )
        if self._step == _steps:
            facts = paddle.stack([is_same, is_unstepped & (now[0] > 0)]).astype("float64")
            self._waiting.append((ops.Download(facts), suspect, in_place))
        while len(self._waiting) > agreement.delay_on(self._device):
            download, suspect, in_place = self._waiting.popleft()
            same, matters = np.reshape(download.values(), (2, -1)).astype(bool)
            for index in np.flatnonzero(suspect & matters & ~(same & in_place))[:1]:
                if self._keys[index] in _histories:
                    _doubted[self._keys[index]] = "has been changed by hand"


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
    _unsynced.discard(key)
    _doubted.pop(key, None)


def _on_backward(key: int, history: _History, too_late: bool) -> None:
    if (parameter := history.parameter()) is None:  # the graph has outlived it
        return
    if history.entry is not None:
        history.entry[0].before_backward(history.entry[1], _paddle.gradient_of(parameter), too_late)
    if not history.warned:
        _unsynced.add(key)
        if not history.was_ever_synced:
            history.weight_squares = ops.squared_l2_norm([parameter])


def _has_changed(tensor: Tensor, squares: Tensor) -> bool:
    return bool(ops.squared_l2_norm([tensor]).item() != squares.item())
