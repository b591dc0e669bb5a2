"""The format of the vector that ranks all-reduce."""

import math
from collections.abc import Sequence

from paddle_moe import ops
from paddle_moe.clip.options import Options
from paddle_moe.comm.collectives import Group

_DIGITS, _DIGIT_BITS, _LOWEST_EXPONENT = 21, 32, -298  # as in core/exact_sum.h


class TotalsFormat:
    """The counted totals, the extra ones of core/clip_rule.h, and the balance of core/balance.h.

    That is `length` numbers. An exact norm's digits follow, and then AdaGC's flag and totals.
    It does not depend on `verify`: an all-reduce adds in an order that depends on the length.
    """

    def __init__(self, options: Options, group: Group | None) -> None:
        self._labels, self._order = options.labels, options.order
        # Labels of the user's say nothing of experts, which `stat` needs, so each gets two totals.
        self._is_doubled = options.label_func is not None
        self.counted = len(self._labels) * (2 if self._is_doubled else 1)
        self.watched, self.refused = self.counted, self.counted + 1
        self._first_balance = self.length = self.own_balance = self.counted + 3
        if group is not None:
            adds = self._order != ops.Order.MAX  # otherwise each rank needs slots of its own
            self.length += 2 if adds else 2 * group.nranks
            self.own_balance += 0 if adds else 2 * group.rank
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
        """The total of all that counts. NaN if the step is not one to judge copies by."""
        is_sound = all(map(math.isfinite, totals[: self.length])) and not totals[self.refused]
        return self.combine(totals[: self.counted]) if is_sound else math.nan

    def balance(self, totals: Sequence[float]) -> float:
        parts = totals[self._first_balance : self.length]
        return abs(math.fsum(parts[::2]) - math.fsum(parts[1::2]))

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
