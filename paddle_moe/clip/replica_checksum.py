"""Checks in the norm's all-reduce that replicas have the same gradients, weights and settings.

Each checksum adds two numbers to the all-reduce, or two for each rank under the inf-norm. Only if
they do not cancel do the ranks exchange each gradient's total, to name the parameter. If all totals
then agree, later steps ignore an imbalance of up to twice that size.

Under ZeRO, two replicas may be partitioned differently, so their sums over all partitions are
compared.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, cast
from zlib import crc32

from paddle import Tensor

from paddle_moe import ops
from paddle_moe.clip.context import Gradients, StepContext
from paddle_moe.clip.first_step import differing_option
from paddle_moe.clip.options import ClipOptions
from paddle_moe.clip.param_info import ParamClipInfo, ParamClipInfoMaker, Substitute
from paddle_moe.comm import collectives
from paddle_moe.comm.deferred_read import FIRST_STEPS, DeferredReads
from paddle_moe.layout import records
from paddle_moe.layout.grid import Ranks
from paddle_moe.layout.plan import ParallelPlan
from paddle_moe.layout.replica_check import (
    HALF_TOLERANCE,
    NOISE,
    REMEDY,
    Comparison,
    Samples,
    WeightChecksum,
    differing_rates,
    find_diverged,
)
from paddle_moe.layout.spec import Spec, spec_of
from paddle_moe.layout.topology import Topology

# The least that a replica adds to the checksum when one of its gradients is off by the tolerance.
_UNIT = 64 * HALF_TOLERANCE


class LocalStep(NamedTuple):
    """Holds this rank's values of one step, by which a diverged replica can be named later."""

    rows: Tensor  # each gradient's total, and then their tags
    substitutes: list[ParamClipInfo]
    clip_norm: float
    rate: float
    samples: Samples  # of the weights


class ReplicaChecksum:
    """Adds checksums to the norm's all-reduce, and raises if their sums show divergence.

    All ranks see the same sums, so all know when to exchange more and look for the cause. The
    gradients' checksum is that of core/replica_checksum.h, and also takes in `clip_norm` and the
    learning rate.
    """

    def __init__(
        self,
        options: ClipOptions,
        topology: Topology,
        info: ParamClipInfoMaker,
        table: ops.GradientTable,
    ) -> None:
        self._options, self._topology, self._table = options, topology, table
        self._format, self._group = info.format, cast(Any, topology.group)
        self._is_on = options.verify is not False and topology.group is not None
        self._weights = WeightChecksum(topology)
        self._unread: DeferredReads[tuple[ops.Download, LocalStep | None]] = DeferredReads()
        self._checked_steps, self._threshold = 0, _UNIT
        self._must_check_set_up = topology.uses_zero or len(topology.peers("pp")) > 1
        self._weights_must_match, self.freed_colors = False, frozenset[object]()
        # All ranks share `clip_norm`, and those of a pipeline stage the learning rate.
        sharing = (
            (getattr(topology.group, "ranks", ()), topology.peers("stage")) if self._is_on else ()
        )
        self._coefficients = [info.coefficient(tuple(zip(ranks))) for ranks in sharing]

    def follow_weights(self, gradients: Gradients, context: StepContext) -> None:
        """Samples the weights that no reducer of ours checks."""
        self.freed_colors = context.callers.fleet.freed_colors()
        if not self._is_on or context.layout is not None or self._topology.is_auto_parallel:
            return
        if context.lists_only_some(self._topology):  # ZeRO gives each rank other weights to list
            return
        known = (p for p in gradients.known_parameters(context) if isinstance(p, Tensor))
        freed = context.callers.fleet.freed_names()  # whose memory holds nothing until the update
        own = [p for p in known if records.read(p).reduction is None and p.name not in freed]
        if not self._weights.follows(own):
            self._weights.follow(own, list(map(self._options.spec_of, own)))
        is_wrapped = any(records.read(each).data_parallel for each in own)
        self._weights_must_match = is_wrapped or context.optimizer is not None

    def add_to(
        self, totals: Tensor, context: StepContext, clip_norm: float, substitutes: list[Substitute]
    ) -> LocalStep | None:
        """Adds this rank's checksums. Returns what `require_equal_replicas` needs later."""
        if not self._is_on:
            return None
        optimizer = context.optimizer if context.layout is None else None  # or the reducer checks
        rate = 0.0 if optimizer is None else float(optimizer.get_lr())
        (of_all, of_stage), slot = self._coefficients, self._format.own_checksums
        start = of_all * (crc32(repr(clip_norm).encode()) % 2**16)
        start += of_stage * (crc32(repr(rate).encode()) % 2**20)
        rows = self._table.replica_checksum(totals, self._options.order, slot, start)
        samples = self._weights.add_to(totals, slot + 2)
        return LocalStep(rows, [each[2] for each in substitutes], clip_norm, rate, samples)

    def require_equal_replicas(
        self, totals: Tensor, step: LocalStep | None, gradients: Gradients, context: StepContext
    ) -> None:
        """Raises if the all-reduced checksums of this step, or on a GPU an earlier one, are off.

        `step` is None on a rank that has failed to measure its gradients.
        """
        if not self._is_on:
            return
        known = partial(gradients.known_parameters, context)
        at_once = bool(self._options.verify) or self._checked_steps < FIRST_STEPS
        # By the group and not by the tensors, which may be offloaded on some ranks only.
        device, own = collectives.wire_device(self._group), ops.Download(totals)
        for download, due in self._unread.put((own, step), device, at_once):
            if problem := self._problem(download.values(), due, known, context):
                self._unread.clear()
                self._checked_steps = 0
                when = "Nothing was changed." if download is own else "That was some steps ago."
                raise RuntimeError(f"{problem} {when}")

    def _problem(
        self,
        totals: list[float],
        step: LocalStep | None,
        known: Callable[[], list[Tensor]],
        context: StepContext,
    ) -> str:
        total = self._format.total(totals)
        positive, negative, *of_weights = self._format.checksums(totals)
        if step is None or math.isnan(total):
            return ""
        self._checked_steps += total > 0
        imbalance, problem = abs(positive - negative), ""
        is_off, checks_set_up = imbalance > self._threshold, self._must_check_set_up and total > 0
        if is_off or checks_set_up:
            specs, comparisons = self._own_totals(step, total, known())
        if is_off:
            plan = ParallelPlan(
                specs, self._topology, are_partial=context.lists_only_some(self._topology)
            )
            problem = self._differing_setting(step) or self._differing_gradient(
                plan, dict(comparisons)
            )
            # Small differences add up, and ZeRO may partition two replicas differently. Unless
            # asked to go on checking, do not let that cost every step its extra collectives.
            if not problem and (not self._options.verify or imbalance < 100 * _UNIT):
                self._threshold = 2 * imbalance
        if checks_set_up and not problem:
            problem = self._unsummed_tie(specs, comparisons) or self._whole_gradients(
                comparisons, context
            )
            self._must_check_set_up = bool(problem)
        return problem or self._weights.find_problem(
            of_weights, step.samples, self._weights_must_match
        )

    def _own_totals(
        self, step: LocalStep, total: float, known: list[Tensor]
    ) -> tuple[list[Spec], dict[int, Comparison]]:
        """The parameters' specs, and by position each one's gradient total on this rank."""
        by_tag = {each.tag: each for each in (*self._table.clip_infos(), *step.substitutes)}
        values = ops.Download(step.rows).values()
        rows = zip(
            values[: len(values) // 2], map(by_tag.get, values[len(values) // 2 :]), strict=True
        )
        measured: dict[str, list[tuple[float, ParamClipInfo]]] = defaultdict(list)
        for own, info in rows:
            if info is not None and info.replicas:
                measured[info.spec.paddle_name].append((own, info))
        specs, comparisons = list(map(spec_of, known)), {}
        for position, spec in enumerate(specs):
            if measured[spec.paddle_name]:
                own, found = measured[spec.paddle_name].pop(0)
                floor, specs[position] = NOISE[found.tolerance] * total, found.spec
                comparisons[position] = Comparison([own], found.replicas, found.tolerance, floor)
        return specs, comparisons

    def _differing_setting(self, step: LocalStep) -> str:
        heard = collectives.all_gather_json([step.clip_norm, step.rate], self._group)
        clip_norms, rates = (
            dict(zip(self._group.ranks, e, strict=True)) for e in zip(*heard, strict=True)
        )
        first = self._group.ranks[0]
        for rank, theirs in clip_norms.items():
            if theirs != clip_norms[first]:
                return differing_option("clip_norm", {first: clip_norms[first], rank: theirs})
        return differing_rates(rates, self._topology)

    def _differing_gradient(self, plan: ParallelPlan, own: dict[int, Comparison]) -> str:
        """Replicas that ZeRO partitions in different ways are compared by their sums alone."""
        sums = self._partition_sums(own)
        for at, each in list(own.items()):
            if any(len(ranks) > 1 for ranks in each.replicas):
                first, *others = (self._format.combine(sums(each, r)) for r in each.replicas)
                if all(math.isclose(first, e, rel_tol=each.tolerance) for e in others):
                    own[at] = each._replace(replicas=())
        for found in find_diverged(plan, own):
            return (
                f"The gradient of parameter '{found.name}' differs between ranks {found.ranks[0]} "
                f"and {found.ranks[1]}, which should hold replicas of it, so the norm is wrong. "
                "Reduce the gradients, as DistributedOptimizer does. DataParallel leaves out "
                f"main_grad, and weights that were frozen when it was made. {REMEDY}"
            )
        return ""

    def _unsummed_tie(self, specs: list[Spec], own: dict[int, Comparison]) -> str:
        """Returns an error message if a tied weight's gradient differs between its stages."""
        whole = [(specs[at], e) for at, e in own.items() if (self._topology.rank,) in e.replicas]
        firsts = [each.values[0] for spec, each in whole if spec.first_copy and each.values[0] > 0]
        heard = dict(
            zip(self._group.ranks, collectives.all_gather_json(firsts, self._group), strict=True)
        )
        firsts = [total for rank in self._topology.peers("pp") for total in heard[rank]]
        problems = (
            f"The gradient of the tied parameter '{spec.name}' differs between pipeline stages. "
            "Sum it over them before the step, as sync_gradients does."
            for spec, ([total], _, tolerance, floor) in whole
            if spec.later_copy and firsts and total > floor
            if not any(math.isclose(total, each, rel_tol=tolerance) for each in firsts)
        )
        return next(filter(None, collectives.all_gather_json(next(problems, ""), self._group)), "")

    def _whole_gradients(self, own: dict[int, Comparison], context: StepContext) -> str:
        """Returns an error message if the supposed ZeRO partitions are whole gradients."""
        sums, rank = self._partition_sums(own), self._topology.rank
        kinds = {each.replicas: each for each in own.values() if each.values[0] > 0}.values()
        alike = [
            math.isclose(min(found := sums(each, ranks)), max(found), rel_tol=1e-6)
            for each in kinds
            for ranks in each.replicas
            if rank in ranks and len(ranks) > 1
        ]
        are_known = self._topology.zero_is_fleets or context.are_partitions
        is_wrong = bool(alike) and all(alike) and not are_known
        if not any(collectives.all_gather_json(is_wrong, self._group)):
            return ""
        return (
            "With sharding above 1, the clip adds up the ranks' ZeRO partitions. These are the "
            "same on all ranks, as whole gradients are. Use sharding=1, or step with "
            "DistributedOptimizer. If they really are partitions, pass verify=False."
        )

    def _partition_sums(
        self, own: dict[int, Comparison]
    ) -> Callable[[Comparison, Ranks], list[float]]:
        """Gives, for some ranks, their totals over all gradients that have the same replicas."""
        key_of = cache(lambda replicas: f"{crc32(repr(replicas).encode()):x}")
        totals: dict[str, list[float]] = defaultdict(list)
        for each in own.values():
            totals[key_of(each.replicas)] += each.values
        sums = {key: self._format.combine(each) for key, each in totals.items()}
        heard = dict(
            zip(self._group.ranks, collectives.all_gather_json(sums, self._group), strict=True)
        )
        return lambda each, ranks: [heard[r].get(key_of(each.replicas), 0.0) for r in ranks]
