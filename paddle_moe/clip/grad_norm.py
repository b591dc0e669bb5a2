"""Computes the global gradient norm, the clip coefficient, and whether to skip the step."""

import math
import threading
import weakref
from collections import deque
from functools import cached_property, partial
from itertools import chain
from operator import itemgetter
from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.fleet import fleet_topology
from paddle_moe._paddle.optimizers import Optimizer, skip_flag, stepped_parameters
from paddle_moe._paddle.runtime import current_device
from paddle_moe._paddle.tensors import on_device
from paddle_moe.clip import first_step
from paddle_moe.clip.adaptive_state import History, RuleStates, require_numberable
from paddle_moe.clip.context import Gradients, StepContext
from paddle_moe.clip.options import ClipOptions
from paddle_moe.clip.param_info import ParamClipInfoMaker, Substitute
from paddle_moe.clip.replica_checksum import LocalStep, ReplicaChecksum
from paddle_moe.clip.result import ClipResult, SkipLog, found_inf, restore_found_inf
from paddle_moe.comm import collectives, process_groups
from paddle_moe.comm.collectives import Group
from paddle_moe.comm.deferred_read import DeferredReads
from paddle_moe.layout import records
from paddle_moe.layout.spec import spec_of
from paddle_moe.layout.topology import ByFlatPartitions, ByMesh, Topology, find_topology
from paddle_moe.reduce import grad_hooks


class GradNorm:
    """Computes one clip's gradient norm over all ranks, and keeps its state between steps."""

    def __init__(self, options: ClipOptions, reports_skips: bool = True) -> None:
        self.options, self.table, self.lock = options, ops.GradientTable(), threading.RLock()
        self.rules = RuleStates(options.adaptive)
        self.skips = SkipLog(options.nonfinite if reports_skips else "propagate")
        self.last: ClipResult | None = None
        self._optimizers: deque[weakref.ref[Optimizer]] = deque(maxlen=32)  # of the last steps
        self._substitutes: list[Substitute] = []  # which the table points into
        self._numbered_for: Topology | None = None  # the one that AdaGC's slots were made for
        self._slot_flags: DeferredReads[ops.Download] = DeferredReads()
        self._spans: object = None
        self._hints = self._found = tuple[object, ...]()
        self._use(Topology())

    @cached_property
    def guard(self) -> "GradNorm":
        """A second GradNorm, which only finds whether the gradients of all groups are finite."""
        return GradNorm(self.options.of_ranks(), reports_skips=False)

    def compute(
        self,
        gradients: Gradients,
        context: StepContext,
        clip_norm: float = math.inf,
        scale: bool = False,
    ) -> ClipResult:
        """Returns the step's result, and with `scale` also clips the gradients.

        Every rank must call it, outside `auto_cast`.
        """
        options, guard = self.options, context.guard
        with self.lock:
            self._require_supported(context)
            overflow = None
            if context.optimizer is not None and skip_flag(context.optimizer) is not None:
                restore_found_inf(context.optimizer, self)
                overflow = found_inf(context.optimizer)
            error = self.load(gradients, context)
            if self.topology.group is not None and not self._is_set_up:
                error = self._first_step(gradients, context, clip_norm, error)
            overflow = overflow if guard is None else guard.skip_flag
            totals = self._totals(gradients, context, clip_norm, overflow, error)

            table, totals_format = self.table, self._info.format
            rule = clip_norm, options.order, options.skips_nonfinite
            adaptive = self.rules.on(table.device) if options.adaptive else ()
            result = table.decide(totals, totals_format.counted, *rule, scale, adaptive)
            name_of_tag = partial(_name_of_tag, table, list(map(itemgetter(2), self._substitutes)))
            self._substitutes = []
            self.last = ClipResult(
                result, totals, totals_format, table, name_of_tag, clip_norm, ops.Download(result)
            )
            self.skips.add(self.last, guard, has_other_ranks=self.topology.group is not None)
            return self.last

    def load(self, gradients: Gradients, context: StepContext) -> Exception | None:
        """Reads the gradients into the table, with no communication. Returns this rank's error."""
        self._update_topology(gradients, context)
        info, error = self._info, context.error
        if info.history is not self.rules.history or context.spans is not self._spans:
            info.history, self._spans = self.rules.history, context.spans
            self._slot_flags.clear()
            self.table.forget()
        made = info.made
        try:
            if error is None:
                self._fill_table(gradients, context)
            if grad_hooks.awaited and self.options.verify is not False and context.layout is None:
                grad_hooks.require_reduced(gradients.parameters())
            fleet = context.callers.fleet
            frees_others = fleet.optimizers and fleet.freed_colors() != self._checksum.freed_colors
            if self._info.made != made or self._info is not info or frees_others:
                self._checksum.follow_weights(gradients, context)
        except Exception as own:
            error = error or own
        # A parameter that is new to the table may have brought a layout along.
        if info.made != made and self._update_topology(gradients, context):
            return self.load(gradients, context)
        return error

    def use_partitions_of(self, group: Group) -> None:
        """Takes the gradients for this rank's ZeRO partitions of auto-parallel's buffers."""
        if not isinstance(self.topology, ByFlatPartitions):
            self._use(ByFlatPartitions(group))

    def _use(self, topology: Topology) -> None:
        self.topology, self._info = topology, ParamClipInfoMaker(self.options, topology)
        self._checksum = ReplicaChecksum(self.options, topology, self._info, self.table)
        self._is_set_up = self._has_compared_options = False
        self._info.history = history = self.rules.history
        if history is not None:
            history.is_outdated = True
        self.table.forget()

    def _update_topology(self, gradients: Gradients, context: StepContext) -> bool:
        """Finds the topology again if a source of it has changed. Returns whether it is new."""
        options, caller = self.options, (context.layout, context.are_partitions)
        hints = fleet_topology(), id(context.optimizer), caller, records.version, self._info.made
        if hints == self._hints or self.topology.is_auto_parallel:
            return False
        parameters = partial(gradients.known_parameters, context)
        new = find_topology(parameters, options.layout, options.moe_group, options.verify, *caller)
        found = type(new), str(new), new.group and new.group.ranks, new.uses_zero and hints[1:3]
        self._hints, is_new, self._found = hints, found != self._found, found
        if is_new:
            self._use(new)
        return is_new

    def _fill_table(self, gradients: Gradients, context: StepContext) -> None:
        self._substitutes, gradients.summed, self._info.context = [], {}, context
        given, device = (gradients.lists, gradients.source), current_device()
        try:
            try:
                others = self.table.load(*given, self._info, None, self._info.format.length, device)
            except ValueError:  # such as "Pass layout", which does not hold for DistTensors
                if not self._turn_to_meshes(gradients):
                    raise
                return self._fill_table(gradients, context)
            if any(each.is_dist() for _, each, _ in others) and self._turn_to_meshes(gradients):
                return self._fill_table(gradients, context)
            if self.table.missing and context.optimizer is None:
                _require_none_in_main_grad(gradients)
            if others:
                self._substitutes = self._substitutes_for(others, gradients.summed)
                self.table.load(
                    *given, self._info, self._substitutes, self._info.format.length, device
                )
        finally:
            self._info.context = self._info.checks = None

    def _turn_to_meshes(self, gradients: Gradients) -> bool:
        """Goes by placements from the first DistTensor on. Returns whether that is now."""
        if self.topology.is_auto_parallel or (first := gradients.first_dist_tensor()) is None:
            return False
        if self.options.specifies_ranks:
            raise ValueError(
                f"The gradient of parameter '{spec_of(first).name}' is a DistTensor, whose "
                "placements say who holds what. Make the clip without layout and moe_group."
            ) from None
        self._use(ByMesh())
        return True

    def _substitutes_for(
        self, others: list[Substitute], summed: dict[int, Tensor]
    ) -> list[Substitute]:
        """Returns dense tensors to measure in the place of sparse gradients and DistTensors."""
        found = []
        for parameter, gradient, info in others:
            if gradient.is_dist():
                found += self._info.local_shard(parameter, gradient, summed)
            else:
                found += self._info.sparse_rows(parameter, gradient, info)
        return found

    def _first_step(
        self, gradients: Gradients, context: StepContext, clip_norm: float, error: Exception | None
    ) -> Exception | None:
        """Checks the set-up with the other ranks, before the first all-reduce."""
        if not self._has_compared_options:
            first_step.require_same_options(self.options, clip_norm, self.topology)
            if first_step.are_whole(self.topology, gradients, context):
                self._use(self.topology.with_whole_gradients())
                error = self.load(gradients, context)
        pairs = [] if error else list(chain.from_iterable(gradients.pairs()))
        if not self._has_compared_options and self.options.verify is not False:
            first_step.require_true_shards(self.topology, pairs)
        self._has_compared_options = True
        try:
            self._is_set_up = first_step.require_declared_ties(self.topology, pairs, context)
        except ValueError:
            self.table.forget()  # or split_param's partitions would hide the remedy's attributes
            raise
        return error

    def _totals(
        self,
        gradients: Gradients,
        context: StepContext,
        clip_norm: float,
        overflow: Any,
        error: Exception | None,
    ) -> Tensor:
        """The whole model's totals. A rank with an error still takes part, as the others wait."""
        options, history, group = self.options, self.rules.history, self.topology.group
        if history is not None and (history.is_outdated or (group is None and history.lacks_some)):
            self._renumber(history, gradients, context, error)
            error = self.load(gradients, context)
        slots = (-1, False) if history is None else (history.slots, history.lacks_some)
        totals_format = self._info.format
        try:
            if error is not None:
                raise error
            if isinstance(overflow, Tensor):  # the gradients may be offloaded
                overflow = on_device(overflow, self.table.device)
            arguments = group is not None, totals_format.counted, overflow, options.takes_digits
            totals = self.table.measure(options.order, *arguments, *slots)
        except Exception:
            if group is not None:
                length = totals_format.slots_flag + 1 + slots[0]
                flagged = [float(at == totals_format.failed) for at in range(length)]
                self._all_reduce(paddle.to_tensor(flagged, "float64"), None, gradients, context)
            raise
        if group is None:
            return totals
        step = self._checksum.add_to(totals, context, clip_norm, self._substitutes)
        summed = self._all_reduce(totals, step, gradients, context)
        if summed is None:
            return self._totals(gradients, context, clip_norm, overflow, None)
        return summed

    def _all_reduce(
        self, totals: Tensor, step: LocalStep | None, gradients: Gradients, context: StepContext
    ) -> Tensor | None:
        """Returns the sums, or None if AdaGC must number a rank's new tensor and measure again.

        A GPU's totals are read some steps later. Until then, AdaGC leaves a new tensor alone.
        """
        group: Any = self.topology.group
        totals = collectives.all_reduce(totals, group, largest=self.options.order == ops.Order.MAX)
        if (history := self.rules.history) is not None:
            own, totals_format = ops.Download(totals), self._info.format
            for due in self._slot_flags.put(own, collectives.wire_device(group)):
                values = due.values()
                history.is_outdated = bool(values[totals_format.slots_flag])
                if history.is_outdated and due is own and not values[totals_format.failed]:
                    return None
        self._checksum.require_equal_replicas(totals, step, gradients, context)
        return totals

    def _renumber(
        self, history: History, gradients: Gradients, context: StepContext, error: Exception | None
    ) -> None:
        topology = self.topology
        with collectives.failing_together(topology.group or process_groups.alone()):
            if error is not None:
                raise error
            clipped = (p for p in gradients.known_parameters(context) if spec_of(p).clipped)
            listed = list(map(self.options.spec_of, clipped))
            require_numberable(listed, [each.paddle_name for each in listed])
            known = history.matched(specs := {each.paddle_name: each for each in listed})
        if self._numbered_for is topology:
            specs = history.specs | specs
        history.renumber(specs, known, topology, context.lists_only_some(topology))
        self._numbered_for = topology
        self._slot_flags.clear()
        self.table.forget()

    def _require_supported(self, context: StepContext) -> None:
        if context.callers.in_zero_stage_2_or_3:
            raise NotImplementedError(
                "The clip does not know how ZeRO stages 2 and 3 (group_sharded_parallel) "
                "partition the gradients, so its norm would be wrong. Use stage 1, by fleet's "
                "sharding_degree or DistributedOptimizer, or paddle.nn.ClipGradByGlobalNorm."
            )
        if not self.options.adaptive or (optimizer := context.optimizer) is None:
            return
        # A new optimizer may take over, but two with other parameters must not take turns.
        recent = [each() for each in self._optimizers]
        if optimizer in recent and recent[-1] not in (optimizer, None):
            own, theirs = (stepped_parameters(each) for each in (optimizer, recent[-1]))
            if {id(p) for p, _ in own} != {id(p) for p, _ in theirs}:
                raise ValueError(
                    "Two optimizers take turns with one clip, whose adaptive rules would take the "
                    "norms of both for one series. Give each optimizer a clip of its own."
                )
        self._optimizers.append(weakref.ref(optimizer))


def _name_of_tag(table: ops.GradientTable, substitutes: list[Any], tag: int) -> str | None:
    return next((e.spec.name for e in (*substitutes, *table.clip_infos()) if e.tag == tag), None)


def _require_none_in_main_grad(gradients: Gradients) -> None:
    for parameter, gradient in chain.from_iterable(gradients.pairs()):
        if gradient is None and getattr(parameter, "main_grad", None) is not None:
            raise ValueError(
                f"Parameter '{spec_of(parameter).name}' is paired with None, but has a gradient in "
                "main_grad. Pair it with that, or give the clip to the optimizer."
            )
