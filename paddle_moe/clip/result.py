"""Defines the totals that ranks all-reduce, the result of a clip, and the log of skipped steps.

The result also takes the place of a GradScaler's `found_inf`, so that all ranks skip together and
lower their loss scales together.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from paddle import Tensor

from paddle_moe import _warnings, ops
from paddle_moe._paddle.optimizers import set_skip_flag, skip_flag
from paddle_moe._paddle.tensors import local_shard
from paddle_moe.clip.options import ClipOptions
from paddle_moe.comm.collectives import Group
from paddle_moe.comm.deferred_read import FIRST_STEPS, DeferredReads
from paddle_moe.layout import meshes

_DIGITS, _DIGIT_BITS, _LOWEST_EXPONENT = 21, 32, -298  # as in core/exact_sum.h


class TotalsFormat:
    """Says where each number lies in the vector of totals that ranks all-reduce.

    It has the counted totals, the extra ones of core/clip_rule.h, and the two parts each of the
    gradients' and the weights' replica checksums. That is `length` numbers. An exact norm's digits
    follow, and then AdaGC's flag and totals. It does not depend on `verify`, since an all-reduce
    adds in an order that depends on the length.
    """

    def __init__(self, options: ClipOptions, group: Group | None) -> None:
        self._labels, self._order = options.labels, options.order
        # Labels of the user's say nothing of experts, which `stat` needs, so each gets two totals.
        self._is_doubled = options.label_func is not None
        self.counted = len(self._labels) * (2 if self._is_doubled else 1)
        self.watched, self.failed = self.counted, self.counted + 1
        self._first_checksum = self.length = self.own_checksums = self.counted + 3
        if group is not None:
            adds = self._order != ops.Order.MAX  # otherwise each rank needs slots of its own
            self.length += 4 if adds else 4 * group.nranks
            self.own_checksums += 0 if adds else 4 * group.rank
        self._has_digits = options.takes_digits
        self.slots_flag = self.length + self._has_digits * self.counted * _DIGITS

    def subtotal(self, label: str, is_expert: bool) -> int:
        return self._labels.index(label) + (
            len(self._labels) if self._is_doubled and is_expert else 0
        )

    def norms(self, totals: Sequence[float]) -> dict[str, float]:
        subtotals, stride = range(self.counted), len(self._labels)
        labels = enumerate(self._labels)
        return {label: self._norm(totals, subtotals[at::stride]) for at, label in labels}

    def norms_of_dense_and_experts(self, totals: Sequence[float]) -> tuple[float, float]:
        subtotals = range(self.counted)
        experts = (
            subtotals[len(self._labels) :] if self._is_doubled else [self.subtotal("expert", True)]
        )
        dense = [at for at in subtotals if at not in experts]
        return self._norm(totals, dense), self._norm(totals, experts)

    def total(self, totals: Sequence[float]) -> float:
        """The total of all that counts. NaN if the step is not one to compare replicas by."""
        is_sound = (
            all(map(math.isfinite, totals[: self._first_checksum])) and not totals[self.failed]
        )
        return self.combine(totals[: self.counted]) if is_sound else math.nan

    def checksums(self, totals: Sequence[float]) -> list[float]:
        """The positive and negative parts of the gradients' checksum, and then the weights'."""
        return [math.fsum(totals[self._first_checksum + at : self.length : 4]) for at in range(4)]

    def combine(self, totals: Sequence[float]) -> float:
        if self._order != ops.Order.MAX:
            return sum(totals)
        return math.nan if any(map(math.isnan, totals)) else max(totals, default=0.0)

    def _norm(self, totals: Sequence[float], subtotals: Sequence[int]) -> float:
        total = float(self.combine([totals[at] for at in subtotals]))
        if self._has_digits and math.isfinite(total):
            units = sum(
                int(totals[self.length + subtotal * _DIGITS + index]) << index * _DIGIT_BITS
                for subtotal in subtotals
                for index in range(_DIGITS)
            )
            total = math.ldexp(float(units), _LOWEST_EXPONENT)
        return math.sqrt(total) if self._order == ops.Order.L2 else total


class Outcome(NamedTuple):
    """Holds the result of core/clip_rule.h or core/decision.h, read to the host."""

    norm: float
    factor: float
    skip: float
    failed: float
    culprit: float
    limit: float = math.inf
    spike: float = 0.0
    threshold: float = 0.0


@dataclass(eq=False)
class ClipResult:
    """Holds a step's norm, clip coefficient and skip flag. Only `outcome` waits for a GPU."""

    tensor: Tensor
    device_totals: Tensor
    format: TotalsFormat
    table: ops.GradientTable  # which has AdaGC's coefficients
    name_of_tag: Callable[[int], str | None]
    clip_norm: float
    download: ops.Download

    @cached_property
    def outcome(self) -> Outcome:
        return Outcome(*self.download.values())

    @property
    def skip_flag(self) -> Tensor:
        """Whether the step is skipped, as a tensor on the device."""
        return self.tensor[2:3].astype("bool")

    @cached_property
    def totals(self) -> list[float]:
        return ops.Download(self.device_totals).values()


class SkipLog:
    """Counts and reports skipped steps. A GPU's are looked at a few steps later, or on demand."""

    def __init__(self, nonfinite: str) -> None:
        self.count = 0
        self._nonfinite = nonfinite
        self._unread: DeferredReads[tuple[ClipResult, ClipResult | None, bool]] = DeferredReads()
        self._steps = 0

    def add(self, result: ClipResult, guard: ClipResult | None, has_other_ranks: bool) -> None:
        self._steps, device = self._steps + 1, result.table.device
        at_once = self._nonfinite == "raise" or (has_other_ranks and self._steps <= FIRST_STEPS)
        for each in self._unread.put((result, guard, has_other_ranks), device, at_once):
            self._report(*each)

    def catch_up(self) -> None:
        for each in self._unread.due():
            self._report(*each)

    def _report(self, result: ClipResult, guard: ClipResult | None, has_other_ranks: bool) -> None:
        if guard is not None and not math.isfinite(guard.outcome.norm):
            result = guard  # which has seen every group
        outcome = result.outcome
        if outcome.failed:
            raise RuntimeError(
                "Another rank raised an error for its gradients, so this step was not taken. See "
                "its error."
            )
        if outcome.spike:
            return self._note(
                f"The gradient norm of {outcome.spike:.6g} is a spike, above the threshold of "
                f"{outcome.threshold:.6g}"
            )
        if math.isfinite(outcome.norm) or self._nonfinite == "propagate":
            return None
        if (name := result.name_of_tag(int(outcome.culprit))) is not None:
            cause = f"The gradient of parameter '{name}' is not finite"
        elif has_other_ranks:
            cause = "A gradient on another rank is not finite"
        else:
            cause = "The gradient norm is not finite in float64"
        if self._nonfinite == "raise":
            raise FloatingPointError(f"{cause}. Nothing was changed; nonfinite='skip' would go on.")
        return self._note(cause)

    def _note(self, cause: str) -> None:
        self.count += 1
        _warnings.warn(f"{cause}: step skipped ({self.count} so far).", RuntimeWarning)


@dataclass(eq=False)
class _JoinedFlag:
    """Takes the place of a GradScaler's `found_inf`, and has the same value on all ranks."""

    result: ClipResult
    clip: object
    replaced: Any

    def __bool__(self) -> bool:  # only now is the device waited for
        outcome = self.result.outcome
        return bool(outcome.skip) and not outcome.spike  # which is no reason to lower the scale

    def __reduce__(self) -> tuple[Any, ...]:  # a copy of the optimizer gets the scaler's own flag
        return operator.getitem, ([self.replaced], 0)


def restore_found_inf(optimizer: Any, clip: object = None) -> None:
    """Puts the GradScaler's own flag back, if an earlier step of `clip`, or any, replaced it."""
    flag = skip_flag(optimizer)
    if isinstance(flag, _JoinedFlag) and clip in (None, flag.clip):
        set_skip_flag(optimizer, flag.replaced)


def found_inf(optimizer: Any) -> Tensor | bool | None:
    """The GradScaler's flag on this rank, or None without one."""
    flag = skip_flag(optimizer)
    if isinstance(flag, Tensor):
        return local_shard(meshes.reduced(flag) if flag.is_dist() else flag)
    return None if flag is None else bool(flag)


def has_zeroed_gradients(optimizer: Any) -> bool:
    """Whether a GradScaler has zeroed gradients, as its CPU kernel does after an overflow."""
    flag = skip_flag(optimizer)
    return isinstance(flag, Tensor) and flag.place.is_cpu_place() and bool(found_inf(optimizer))


def tell_scaler(optimizer: Any, result: ClipResult, clip: object) -> None:
    """Puts the result in the place of the GradScaler's flag, which that reads after the step."""
    if (flag := skip_flag(optimizer)) is not None:
        replaced = flag.replaced if isinstance(flag, _JoinedFlag) else flag
        set_skip_flag(optimizer, _JoinedFlag(result, clip, replaced))
