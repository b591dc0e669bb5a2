"""Measuring: from this rank's gradients to the totals of the whole model."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import _paddle, ops
from paddle_moe.clip import first_step, unmarked_ties
from paddle_moe.clip.adaptive.states import History
from paddle_moe.clip.options import Options
from paddle_moe.clip.ownership import ByMesh, BySlices, Ownership, find_ownership
from paddle_moe.clip.roles import Role, Roles
from paddle_moe.clip.totals import TotalsFormat
from paddle_moe.clip.verify import CopyCheck, Measured
from paddle_moe.comm import collectives, process_groups
from paddle_moe.comm.collectives import Group
from paddle_moe.interop import fleet_ties, meshes
from paddle_moe.layout import agreement
from paddle_moe.reduce import reductions

_Item = tuple[Any, Tensor, Role]


@dataclass
class Gradients:
    """A step's gradients: lists of parameters, or of (parameter, gradient) pairs."""

    lists: list[list[Any]]
    source: ops.Source
    call: _paddle.ClipCall | None = None  # of the optimizer that they are from
    # Dense tensors in the place of sparse and distributed ones. The table points into them.
    stand_ins: list[_Item] = field(default_factory=list)
    summed: dict[int, Tensor] = field(default_factory=dict)  # partial ones, by id of the parameter

    @property
    def stand_in_roles(self) -> list[Role]:
        return [role for _, _, role in self.stand_ins]

    def parameters(self) -> list[Any]:
        are_pairs = self.source == ops.Source.PAIRS
        return [item[0] if are_pairs else item for items in self.lists for item in items]

    def pairs(self) -> Iterator[tuple[Any, Tensor | None]]:
        for items in self.lists:
            yield from items if self.source == ops.Source.PAIRS else _paddle.gradient_pairs(items)


class Meter:
    _has_met_others: bool
    _knows_the_ties: bool
    _trusts_main_grads: bool

    def __init__(self, options: Options) -> None:
        self.table = ops.GradientTable()
        self._options = options
        self._history: History | None = None
        self._numbered_for: Ownership | None = None
        self._flags: deque[ops.Download] = deque()  # that say whether a rank has a new tensor
        self._topology: Any = None
        self._adopt(Ownership())
        self._is_settled = False

    @property
    def format(self) -> TotalsFormat:
        return self._roles.format

    def ownership(self) -> Ownership:
        """Follows fleet, which may be initialised after the clip is made."""
        options, topology = self._options, _paddle.fleet_topology()
        is_auto_parallel = isinstance(self._roles.ownership, ByMesh | BySlices)
        if not is_auto_parallel and (not self._is_settled or topology is not self._topology):
            notes = bool(options.verify) or options.always_reduces, options.slices_are_ours
            self._adopt(find_ownership(options.layout, options.moe_group, topology, *notes))
            self._topology, self._is_settled = topology, True
        return self._roles.ownership

    def use_slices_of(self, group: Group) -> None:
        if not isinstance(self._roles.ownership, BySlices):
            self._adopt(BySlices(group))

    def follow(self, history: History | None) -> None:
        """AdaGC's, which is another after `set_state_dict`."""
        if history is not self._history:
            self._history = self._roles.history = history
            self._flags.clear()
            self.table.forget()

    def measure(
        self, gradients: Gradients, clip_norm: float, overflow: Any, refusal: Exception | None
    ) -> Tensor:
        """If this rank refuses its input, it still takes part, since the others are waiting."""
        if len(self.ownership().stages) > 1:
            fleet_ties.mark_running_pipeline()
        refusal = refusal or self._refusal_of(gradients, is_first_load=True)
        ownership, history = self._roles.ownership, self._history
        if ownership.group is not None and not self._has_met_others:
            parameters = [] if refusal else gradients.parameters()
            first_step.compare_set_ups(self._options, clip_norm, ownership, parameters)
            self._has_met_others = True
        is_unchecked = ownership.group is None and self._options.verify is None
        if is_unchecked and not refusal and not self._trusts_main_grads:
            self._trusts_main_grads = first_step.require_reduced_main_grads(gradients.pairs())
        if not self._knows_the_ties:
            self._look_for_ties(() if refusal else gradients.pairs())
        while True:
            is_alone = ownership.group is None
            if history is not None and (history.is_outdated or (is_alone and history.lacks_some)):
                self._agree_on_slots(history, gradients, refusal)
                refusal = self._refusal_of(gradients)
            totals, is_final = self._totals(gradients, clip_norm, overflow, refusal)
            if is_final:
                return totals

    def _look_for_ties(self, pairs: Iterable[tuple[Any, Tensor | None]]) -> None:
        try:
            self._knows_the_ties = unmarked_ties.require_none(self._roles.ownership, pairs)
        except ValueError:
            self.table.forget()  # the slices of split_param would not show the remedy's new marks
            raise

    def _refusal_of(self, gradients: Gradients, is_first_load: bool = False) -> Exception | None:
        try:
            self.load(gradients)
            if is_first_load:
                reductions.note_step(gradients.parameters)
        except Exception as error:
            return error
        return None

    def _totals(
        self, gradients: Gradients, clip_norm: float, overflow: Any, refusal: Exception | None
    ) -> tuple[Tensor, bool]:
        """And whether they stand, or the ranks must first number a tensor that is new."""
        options, history, group = self._options, self._history, self._roles.ownership.group
        slots = (-1, False) if history is None else (history.slots, history.lacks_some)
        try:
            if refusal is not None:
                raise refusal
            if isinstance(overflow, Tensor):  # the gradients may be offloaded
                overflow = _paddle.on_device(overflow, self.table.device)
            arguments = (group is not None, self.format.counted, overflow, options.takes_digits)
            totals = self.table.measure(options.order, *arguments, *slots)
        except Exception:
            if group is not None:
                length = self.format.slots_flag + 1 + slots[0]
                flagged = [float(at == self.format.refused) for at in range(length)]
                self._all_reduce(paddle.to_tensor(flagged, "float64"), None, clip_norm)
            raise
        return (totals, True) if group is None else self._all_reduce(totals, gradients, clip_norm)

    def _agree_on_slots(
        self, history: History, gradients: Gradients, refusal: Exception | None
    ) -> None:
        ownership = self._roles.ownership
        group = ownership.group or process_groups.alone()
        with collectives.failing_together(group):
            if refusal is not None:
                raise refusal
            optimizer = gradients.call and gradients.call.optimizer
            divided = _paddle.fleet_wrappers().divided
            stepped = divided or [p for p, _ in _paddle.stepped_parameters(optimizer)]
            entries = self._roles.entries([*stepped, *gradients.parameters()])
            known = history.matched(entries)
        if history.directory is not None and self._numbered_for is ownership:
            entries = history.directory.entries | entries
        are_parts = ownership.uses_zero and not ownership.zero_is_ours and not divided
        history.agree(entries, known, group, are_parts)
        self._numbered_for = ownership
        self._flags.clear()
        self.table.forget()

    def load(self, gradients: Gradients) -> None:
        def into_table(stand_ins: list[_Item] | None) -> list[_Item]:
            arguments = (self._roles, stand_ins, self.format.length, _paddle.current_device())
            return self.table.load(gradients.lists, gradients.source, *arguments)

        gradients.stand_ins, gradients.summed = [], {}
        self._roles.optimizer = gradients.call and gradients.call.optimizer
        try:
            not_dense = into_table(None)
            if not not_dense:
                return
            if any(gradient.is_dist() for _, gradient, _ in not_dense):
                self._use_meshes(not_dense)
            for parameter, gradient, role in not_dense:
                if gradient.is_dist():
                    gradients.stand_ins += self._local_shard(parameter, gradient, gradients.summed)
                else:
                    gradients.stand_ins += self._sparse_rows(parameter, gradient, role)
            into_table(gradients.stand_ins)
        finally:
            self._roles.end_step()

    def _adopt(self, ownership: Ownership) -> None:
        self._roles = Roles(self._options, ownership)
        self._check = CopyCheck(self._options, self._roles, self.table)
        self._has_met_others = self._knows_the_ties = self._trusts_main_grads = False
        if self._history is not None:
            self._roles.history, self._history.is_outdated = self._history, True
        self.table.forget()

    def _all_reduce(
        self, totals: Tensor, gradients: Gradients | None, clip_norm: float
    ) -> tuple[Tensor, bool]:
        """`gradients` is None on a rank that has refused its own."""
        group: Any = self._roles.ownership.group
        step = Measured(None, [], clip_norm, False)
        if gradients is not None:
            rows = self._check.add_balance(totals, clip_norm)
            step = Measured(rows, gradients.stand_in_roles, clip_norm, gradients.call is not None)
        own = totals.clone() if self._roles.keeps_own_norm else None
        totals = collectives.all_reduce(totals, group, largest=self._options.order == ops.Order.MAX)
        if self._history is not None and self._must_measure_again(self._history, totals, group):
            return totals, False
        self._check.follow(totals, step)
        return totals if own is None else self.format.with_own_norm(own, totals), True

    def _must_measure_again(self, history: History, totals: Tensor, group: Group) -> bool:
        """A GPU's totals are read some steps later. Until then, AdaGC leaves a new tensor alone."""
        self._flags.append(ops.Download(totals))
        delay = agreement.delay_on(collectives.wire_device(group))
        if len(self._flags) <= delay:
            return False
        values = self._flags.popleft().values()
        history.is_outdated = bool(values[self.format.slots_flag])
        return history.is_outdated and delay == 0 and not values[self.format.refused]

    def _use_meshes(self, not_dense: list[_Item]) -> None:
        if isinstance(self._roles.ownership, ByMesh | BySlices):
            return
        if self._options.names_ranks:
            name = next(role.name for _, gradient, role in not_dense if gradient.is_dist())
            raise ValueError(
                f"The gradient of parameter '{name}' is a DistTensor, whose placements say who "
                "holds what. Make the clip without layout and moe_group."
            )
        self._adopt(ByMesh())

    def _local_shard(
        self, parameter: Any, gradient: Tensor, summed: dict[int, Tensor]
    ) -> list[_Item]:
        if id(parameter) in summed:
            return []
        if (whole := meshes.reduced(gradient)) is not gradient:
            summed[id(parameter)] = whole
        by_mesh = isinstance(self._roles.ownership, ByMesh)
        role = self._roles(parameter, placement=meshes.placement_of(whole) if by_mesh else None)
        shard = _paddle.local_shard(whole)
        return [] if shard is None else [(parameter, shard, role)]

    def _sparse_rows(self, parameter: Any, gradient: Tensor, role: Role) -> list[_Item]:
        if not gradient.is_selected_rows():
            return [(parameter, gradient, role)]  # to be refused by name
        if role.slots.size:
            raise NotImplementedError(
                f"Parameter '{role.name}' is_stacked, but its gradient is sparse, so AdaGC cannot "
                "tell its experts apart. Use sparse=False."
            )
        # Repeated rows add up before they are squared, but are scaled where they lie.
        merged, stored = self._roles(parameter), self._roles(parameter)
        stored = stored._replace(subtotal=self.format.watched, weight=0, copies=())
        return [
            (parameter, _paddle.merged_rows(gradient), merged._replace(scaled=False)),
            (parameter, _paddle.stored_rows(gradient), stored),
        ]
