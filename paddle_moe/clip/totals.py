"""Where each number lies in the vector that ranks all-reduce."""

import math
from collections.abc import Sequence

import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe.clip.options import Options
from paddle_moe.parallel.collectives import Group


class TotalsFormat:
    """The counted totals, the extra ones of core/clip_rule.h, and the balance of core/balance.h.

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

    def bucket(self, label: str, is_expert: bool) -> int:
        return self._labels.index(label) + (
            len(self._labels) if self._is_doubled and is_expert else 0
        )

    def with_own_norm(self, own: Tensor, reduced: Tensor) -> Tensor:
        """What the other ranks have counted is only watched."""
        watched = reduced[: self.watched + 1].sum(keepdim=True)
        return paddle.concat([own[: self.counted], watched, reduced[self.watched + 1 :]])

    def norms(self, totals: Sequence[float]) -> dict[str, float]:
        counted, stride = totals[: self.counted], len(self._labels)
        return {label: self._norm(counted[at::stride]) for at, label in enumerate(self._labels)}

    def norms_of_dense_and_experts(self, totals: Sequence[float]) -> tuple[float, float]:
        buckets = range(self.counted)
        experts = (
            buckets[len(self._labels) :] if self._is_doubled else [self.bucket("expert", True)]
        )
        dense = [totals[at] for at in buckets if at not in experts]
        return self._norm(dense), self._norm([totals[at] for at in experts])

    def total(self, totals: Sequence[float]) -> float:
        """Of all that counts. NaN if the step is not one to judge copies by."""
        is_sound = all(map(math.isfinite, totals)) and not totals[self.refused]
        return self.combine(totals[: self.counted]) if is_sound else math.nan

    def balance(self, totals: Sequence[float]) -> float:
        parts = totals[self._first_balance :]
        return abs(math.fsum(parts[::2]) - math.fsum(parts[1::2]))

    def combine(self, totals: Sequence[float]) -> float:
        if self._order != ops.Order.MAX:
            return sum(totals)
        return math.nan if any(map(math.isnan, totals)) else max(totals, default=0.0)

    def _norm(self, totals: Sequence[float]) -> float:
        total = float(self.combine(totals))
        return math.sqrt(total) if self._order == ops.Order.L2 else total
