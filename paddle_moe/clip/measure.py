"""Measuring: from this rank's gradients to the totals of the whole model."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.fleet import fleet_topology
from paddle_moe._paddle.runtime import current_device
from paddle_moe._paddle.tensors import local_shard, merged_rows, on_device, stored_rows
from paddle_moe.clip import first_step, unmarked_ties
from paddle_moe.clip.adaptive.states import History
from paddle_moe.clip.gradients import Gradients
from paddle_moe.clip.options import Options
from paddle_moe.clip.ownership import ByMesh, BySlices, Ownership, find_ownership
from paddle_moe.clip.roles import Role, Roles
from paddle_moe.clip.totals import TotalsFormat
from paddle_moe.clip.verify import CopyCheck, Measured
from paddle_moe.comm import collectives, process_groups
from paddle_moe.comm.collectives import Group
from paddle_moe.comm.late import Late
from paddle_moe.interop import calls, data_parallel, fleet_ties, meshes
from paddle_moe.layout.placement import Placement
from paddle_moe.layout.spec import spec_of
from paddle_moe.reduce import tracking

_Item = tuple[Any, Tensor, Role]


class Meter:
    _has_met_others: bool
    _knows_the_ties: bool

    def __init__(self, options: Options) -> None:
        self.table = ops.GradientTable()
        self._options = options
        self._history: History | None = None
        self._numbered_for: Ownership | None = None
        self._flags: Late[ops.Download] = Late()  # that say whether a rank has a new tensor
        # Dense tensors in the place of sparse and distributed ones. The table points into them.
        self._stand_ins: list[_Item] = []
        self._hints: tuple[object, ...] = ()
        self._found: tuple[object, ...] = ()
        self._spans: object = None
        self._adopt(Ownership())

    @property
    def format(self) -> TotalsFormat:
        return self._roles.format

    @property
    def ownership(self) -> Ownership:
        return self._roles.ownership

    def settle(self, gradients: Gradients) -> bool:
        """Looks anew who holds what, if anything may say so now. Returns whether that changed."""
        call, topology = gradients.call, fleet_topology()
        caller = None if call is None else (id(call.optimizer), call.layout, call.are_slices)
        hints = (
            topology,
            caller,
            len(tracking.reductions),
            len(data_parallel.wrapped),
            self._roles.asked,
        )
        if hints == self._hints or isinstance(self.ownership, ByMesh | BySlices):
            return False
        new = find_ownership(self._options, gradients)
        found = type(new), str(new), new.group and new.group.ranks, new.uses_zero and caller
        self._hints, is_new, self._found = hints, found != self._found, found
        if is_new:
            self._adopt(new)
        return is_new

    def take_stand_ins(self) -> list[_Item]:
        taken, self._stand_ins = self._stand_ins, []
        return taken

    def use_slices_of(self, group: Group) -> None:
        if not isinstance(self.ownership, BySlices):
            self._adopt(BySlices(group))

    def follow(self, history: History | None) -> None:
        """AdaGC's, which is another after `set_state_dict`."""
        if history is not self._history:
            self._history = self._roles.history = history
            self._flags.clear()
            self.table.forget()

    def measure(self, gradients: Gradients, clip_norm: float, overflow: Any) -> Tensor:
        """The whole model's totals. A rank that refuses still takes part, as the others wait."""
        refusal = self.prepare(gradients)
        if self.ownership.group is not None and not self._has_met_others:
            refusal = self._meet_others(gradients, clip_norm, refusal)
        ownership, history = self.ownership, self._history
        if not self._knows_the_ties:
            self._look_for_ties([] if refusal else chain.from_iterable(gradients.pairs()))
        while True:
            is_alone = ownership.group is None
            if history is not None and (history.is_outdated or (is_alone and history.lacks_some)):
                self._agree_on_slots(history, gradients, refusal)
                refusal = self.prepare(gradients)
            totals, is_final = self._totals(gradients, clip_norm, overflow, refusal)
            if is_final:
                return totals

    def _look_for_ties(self, pairs: Iterable[tuple[Any, Tensor | None]]) -> None:
        try:
            self._knows_the_ties = unmarked_ties.require_none(self.ownership, pairs)
        except ValueError:
            self.table.forget()  # the slices of split_param would not show the remedy's new marks
            raise

    def prepare(self, gradients: Gradients) -> Exception | None:
        """Reads the gradients into the table, with no communication. Returns what is refused."""
        call = gradients.call
        self.settle(gradients)
        if len(self.ownership.peers("pp")) > 1:
            fleet_ties.mark_running_pipeline()
        if (spans := call and call.spans) is not self._spans:
            self._spans = spans
            self.table.forget()
        refusal = call.refusal if call else None
        try:
            if refusal is None:
                self._load(gradients)
            if self._options.verify is not False and not (call and call.layout):
                tracking.require_reduced(gradients.parameters)
        except Exception as error:
            refusal = refusal or error
        # A parameter that is new to the table may have brought a layout along.
        return self.prepare(gradients) if self.settle(gradients) else refusal

    def _meet_others(
        self, gradients: Gradients, clip_norm: float, refusal: Exception | None
    ) -> Exception | None:
        first_step.require_same_options(self._options, clip_norm, self.ownership)
        if first_step.are_whole(self.ownership, gradients):
            self._adopt(self.ownership.with_whole_gradients())
            refusal = self.prepare(gradients)
        if self._options.verify is not False:
            sound = Gradients([], ops.Source.PAIRS) if refusal else gradients
            first_step.require_true_shards(self.ownership, sound)
        self._has_met_others = True
        return refusal

    def _totals(
        self, gradients: Gradients, clip_norm: float, overflow: Any, refusal: Exception | None
    ) -> tuple[Tensor, bool]:
        """The totals, and whether they stand or the ranks must first number a new tensor."""
        options, history, group = self._options, self._history, self.ownership.group
        slots = (-1, False) if history is None else (history.slots, history.lacks_some)
        try:
            if refusal is not None:
                raise refusal
            if isinstance(overflow, Tensor):  # the gradients may be offloaded
                overflow = on_device(overflow, self.table.device)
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
        ownership = self.ownership
        group = ownership.group or process_groups.alone()
        with collectives.failing_together(group):
            if refusal is not None:
                raise refusal
            divided = calls.fleet_wrappers().divided
            own = [*divided, *gradients.parameters()] if divided else gradients.known_parameters()
            entries = self._roles.entries(own)
            known = history.matched(entries)
        if history.directory is not None and self._numbered_for is ownership:
            entries = history.directory.entries | entries
        are_parts = (
            ownership.uses_zero and not (gradients.call and gradients.call.layout) and not divided
        )
        history.agree(entries, known, group, are_parts)
        self._numbered_for = ownership
        self._flags.clear()
        self.table.forget()

    def _load(self, gradients: Gradients) -> None:
        def into_table(stand_ins: list[_Item] | None) -> list[_Item]:
            arguments = (self._roles, stand_ins, self.format.length, current_device())
            return self.table.load(gradients.lists, gradients.source, *arguments)

        self._stand_ins, gradients.summed = [], {}
        self._roles.call = gradients.call
        try:
            not_dense = into_table(None)
            if self.table.missing and gradients.call is None:
                _require_none_in_main_grad(gradients)
            if not not_dense:
                return
            if any(gradient.is_dist() for _, gradient, _ in not_dense):
                self._use_meshes(not_dense)
            for parameter, gradient, role in not_dense:
                if gradient.is_dist():
                    self._stand_ins += self._local_shard(parameter, gradient, gradients.summed)
                else:
                    self._stand_ins += self._sparse_rows(parameter, gradient, role)
            into_table(self._stand_ins)
        finally:
            self._roles.end_step()

    def _adopt(self, ownership: Ownership) -> None:
        self._roles = Roles(self._options, ownership)
        self._check = CopyCheck(self._options, self._roles, self.table)
        self._has_met_others = self._knows_the_ties = False
        if self._history is not None:
            self._roles.history, self._history.is_outdated = self._history, True
        self.table.forget()

    def _all_reduce(
        self, totals: Tensor, gradients: Gradients | None, clip_norm: float
    ) -> tuple[Tensor, bool]:
        """Adds up the ranks' totals. `gradients` is None on a rank that has refused its own."""
        group: Any = self.ownership.group
        step = Measured(None, [], clip_norm, False)
        if gradients is not None:
            rows = self._check.add_balance(totals, clip_norm)
            told = gradients.call is not None and gradients.call.are_slices
            stand_ins = [role for *_, role in self._stand_ins]
            step = Measured(rows, stand_ins, clip_norm, told or self.ownership.zero_is_fleets)
        totals = collectives.all_reduce(totals, group, largest=self._options.order == ops.Order.MAX)
        if self._history is not None and self._must_measure_again(self._history, totals, group):
            return totals, False
        self._check.follow(totals, step)
        return totals, True

    def _must_measure_again(self, history: History, totals: Tensor, group: Group) -> bool:
        """A GPU's totals are read some steps later. Until then, AdaGC leaves a new tensor alone."""
        own = ops.Download(totals)
        for due in self._flags.put(own, collectives.wire_device(group)):
            values = due.values()
            history.is_outdated = bool(values[self.format.slots_flag])
            return history.is_outdated and due is own and not values[self.format.refused]
        return False

    def _use_meshes(self, not_dense: list[_Item]) -> None:
        if isinstance(self.ownership, ByMesh | BySlices):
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
        by_mesh = isinstance(self.ownership, ByMesh)
        placement = Placement.of_whole_copies(meshes.holders_of(whole), self.ownership.rank)
        role = self._roles(parameter, placement=placement if by_mesh else None)
        shard = local_shard(whole)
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
            (parameter, merged_rows(gradient), merged._replace(scaled=False)),
            (parameter, stored_rows(gradient), stored),
        ]


def _require_none_in_main_grad(gradients: Gradients) -> None:
    for parameter, gradient in chain.from_iterable(gradients.pairs()):
        if gradient is None and getattr(parameter, "main_grad", None) is not None:
            raise ValueError(
                f"Parameter '{spec_of(parameter).name}' is paired with None, but has a gradient in "
                "main_grad. Pair it with that, or give the clip to the optimizer."
            )
