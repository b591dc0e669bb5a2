"""Remembers which gradients hold a reduced value, so that more can be added to them.

Before anything is added to such a gradient, or it is reduced again, it is *reopened*: made into a
local one that would reduce to the same. A plain mean is that already, and has no entry here.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.runtime import HOST
from paddle_moe._paddle.tensors import device_of, flat_view, float64_on_host, gradient_of, on_device
from paddle_moe.layout import records
from paddle_moe.reduce import grad_hooks
from paddle_moe.reduce.plan import Mask, ReducePlan

_IN_PLACE = 2  # of a GradientRecord's states
_ONCE_A_STEP = (
    "Reduce once a step, after the last backward, and clear the gradients after the step."
)


class ReductionState:
    """Records which of a plan's gradients are reduced already.

    `partitions` has, by position, the elements of this rank's ZeRO partition and the ZeRO degree.
    """

    def __init__(
        self, plan: ReducePlan, partitions: Mapping[int, tuple[range, int]], is_for_steps: bool
    ) -> None:
        self._plan, self._partitions, self._is_for_steps = plan, partitions, is_for_steps
        self._positions = [at for at in plan.specs if plan.share(at) != 1 or at in partitions]
        self.size = len(self._positions)
        self._shares = [plan.share(at) * partitions.get(at, (None, 1))[1] for at in self._positions]
        self._partitioned = frozenset(id(plan.parameters[at]) for at in partitions)
        self._record = ops.GradientRecord(plan.parameters, self._positions)
        self._is_reduced, self._is_set, self._is_corrupted = np.zeros(
            (3, len(self._positions)), bool
        )
        self._is_of_sharded_layer = self._is_set.copy()
        self._squares: list[Tensor] = []
        self._shares_on: dict[int, Tensor] = {}
        self._step, self._device, self._saw_backward = 0, HOST, False
        self.is_current = False  # whether no other plan has reduced any of its gradients since

    def require_unambiguous(self) -> None:
        """Raises if a gradient may be a local one or a reduced one, and nothing says which."""
        for state, chosen in self._states_of(None):
            state.require_unambiguous_in(chosen, is_own=state is self)

    def reopen(self, positions: list[int] | None = None) -> None:
        """Reopens some or all of the plan's gradients, whichever plan has reduced them."""
        for state, chosen in self._states_of(positions):
            state.reopen_chosen(chosen)

    def open(self) -> None:
        """Makes all gradients local ones, before the sums."""
        self.reopen()
        grad_hooks.are_local = False
        if not self.is_current:
            self._take_over()
        grad_hooks.awaited.difference_update(grad_hooks.awaited & self._plan.ids)

    def close(self, has_gradient: Mask, device: int) -> None:
        """Records the gradients as reduced, after the sums."""
        self._record.remember()
        self._is_reduced, self._device = has_gradient[self._positions], device
        self._is_set[:] = self._is_corrupted[:] = self._saw_backward = False
        self._step = grad_hooks.steps
        self._squares = self._measure() if self._positions and not self._is_for_steps else []
        grad_hooks.awaited.update(self._partitioned)

    def clear(self) -> None:
        self._is_reduced[:] = self._is_corrupted[:] = False
        grad_hooks.awaited.difference_update(grad_hooks.awaited & self._plan.ids)

    def before_backward(self, number: int, too_late: bool) -> None:
        self._saw_backward = True
        if not self._is_reduced[number]:
            return
        self._is_reduced[number] = False
        if self._record.state(number) != _IN_PLACE or (self._is_for_steps and self._is_set[number]):
            return
        gradient = self._gradient(number)
        if too_late:  # unless something else has written to it, which must have cleared it
            self._is_corrupted[number] = (
                gradient.inplace_version == self._record.version(number) + 1
            )
        elif not self._is_set[number] or self._step == grad_hooks.steps:
            ops.scale_([gradient], self._shares[number])
            self._zero_other_partitions(number)

    def after_setting(self, number: int) -> None:
        self._is_set[number], self._is_corrupted[number] = True, False

    def reopen_chosen(self, chosen: Mask) -> None:
        """What has changed since `sync_gradients` is a new gradient. The device decides that."""
        stale = self._in_place(self._is_reduced & chosen)
        self._is_reduced &= ~chosen
        if not stale.any():
            return
        if self._device not in self._shares_on:
            shares = float64_on_host(self._shares)
            self._shares_on[self._device] = on_device(shares, self._device)
        factors = self._shares_on[self._device]
        if self._squares:
            is_same = self._record.squares(ops.Part.GRADIENT, self._device) == self._squares[0]
            factors = paddle.where(is_same, factors, factors / factors)
        for number in self._record.scale(stale.tobytes(), factors):
            ops.scale_([self._gradient(number)], factors[number].item())
        for number in np.flatnonzero(stale).tolist() if self._partitions else ():
            self._zero_other_partitions(number)

    def require_unambiguous_in(self, chosen: Mask, is_own: bool) -> None:
        if not chosen.any():
            return
        in_place = self._in_place(chosen & (self._is_reduced | self._is_corrupted))
        self._raise_for(in_place & self._is_corrupted, "has been added to by a main_grad hook")
        is_stepped = self._step != grad_hooks.steps
        if self._is_for_steps and is_own and is_stepped and not self._saw_backward:
            if in_place.any() and (in_place & (self._read(self._measure()[0]) != 0)).any():
                raise RuntimeError(
                    "These gradients have been through a step. Call optimizer.clear_grad() after "
                    "each step."
                )
        elif self._squares and not is_stepped:
            # Another tensor is a new gradient, but our layers get theirs from backward.
            exists = np.frombuffer(self._record.states(), np.uint8) > 0
            suspect = in_place | (chosen & self._is_reduced & self._is_of_sharded_layer & exists)
            if suspect.any():
                now, then = (
                    list(map(self._read, each)) for each in (self._measure(), self._squares)
                )
                is_edited = ~(in_place & (now[0] == then[0])) & (now[0] > 0) & (now[1] == then[1])
                self._raise_for(
                    suspect & is_edited & np.isfinite(then[0]), "has been changed by hand"
                )

    def _raise_for(self, which: Mask, what: str) -> None:
        for number in np.flatnonzero(which).tolist():
            raise RuntimeError(
                f"The gradient of parameter '{self._plan.specs[self._positions[number]].name}' "
                f"{what} since it was reduced, so a part of it would be reduced twice. "
                + _ONCE_A_STEP
            )

    def _in_place(self, chosen: Mask) -> Mask:
        if not chosen.any():
            return chosen
        return (
            chosen & ~self._is_set & (np.frombuffer(self._record.states(), np.uint8) == _IN_PLACE)
        )

    def _gradient(self, number: int) -> Tensor:
        return gradient_of(self._plan.parameters[self._positions[number]])

    def _zero_other_partitions(self, number: int) -> None:
        if (found := self._partitions.get(self._positions[number])) is not None:
            gradient, own = self._gradient(number), found[0]
            for rest in filter(
                None, (range(own.start), range(own.stop, math.prod(gradient.shape)))
            ):
                ops.copy_scale_add(None, flat_view(gradient, rest))

    def _measure(self) -> list[Tensor]:
        """The weights' squares show a step that no optimizer has taken."""
        alive = (p for at in self._positions if (p := self._plan.parameters[at]) is not None)
        weights = self._record.squares(ops.Part.WEIGHT, device_of(next(alive)))
        return [self._record.squares(ops.Part.GRADIENT, self._device), weights]

    @staticmethod
    def _read(squares: Tensor) -> np.ndarray:
        return np.array(ops.Download(squares).values())

    def _states_of(self, positions: list[int] | None) -> list[tuple["ReductionState", Mask]]:
        """Returns the states that have entries for these positions, each with a mask of them."""
        if self.is_current:
            is_open = self._is_reduced | self._is_corrupted
            if positions is not None and is_open.any():
                is_open &= np.isin(self._positions, positions)
            return [(self, is_open)]
        numbers = defaultdict(list)
        for position in self._plan.specs if positions is None else positions:
            found = grad_hooks.hook_states.get(self._plan.parameters[position])
            if (
                found is not None
                and found.reduction_state
                and isinstance(found.reduction_state[0], ReductionState)
            ):
                numbers[found.reduction_state[0]].append(found.reduction_state[1])
        return [(each, np.isin(np.arange(each.size), own)) for each, own in numbers.items()]

    def _take_over(self) -> None:
        plan = self._plan
        records.note_grid(plan.members(), plan.layout.grid)
        for position, spec in plan.specs.items():
            parameter = plan.parameters[position]
            if (earlier := records.read(parameter).reduction) and (other := earlier.state()):
                other.is_current = False
            ranks, is_whole = plan.sums[spec.sum_axis].group.ranks, position not in self._partitions
            reduction = records.Reduction(plan.layout, ranks, is_whole, weakref.ref(self))
            records.note_reducer(parameter, reduction)
            if (found := grad_hooks.hook_states.get(parameter)) is not None:
                found.reduction_state, found.needs_reduction = None, found.is_of_sharded_layer
        for number, position in enumerate(self._positions):
            found = grad_hooks.hook_state_of(plan.parameters[position])
            found.reduction_state, self._is_of_sharded_layer[number] = (
                (self, number),
                found.is_of_sharded_layer,
            )
            found.needs_reduction |= plan.share(position) != 1
        self.is_current = True
