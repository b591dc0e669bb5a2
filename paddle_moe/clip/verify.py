"""Checks that ranks hold the copies that the marks promise, from the all-reduce of the norm."""

import math
from collections import deque
from typing import NamedTuple
from zlib import crc32

from paddle import Tensor

from paddle_moe import _warnings, ops
from paddle_moe.clip.diagnosis import Diagnosis
from paddle_moe.clip.options import Options
from paddle_moe.clip.roles import BALANCE_UNIT, Role, Roles, roles_by_tag
from paddle_moe.comm import collectives, process_groups
from paddle_moe.layout import agreement


class Measured(NamedTuple):
    """What this rank knows of a step, besides the totals."""

    rows: Tensor | None  # None if it has refused its input
    stand_in_roles: list[Role]
    clip_norm: float
    by_optimizer: bool


class CopyCheck:
    """Every rank sees the same totals at the same step, so all know when to talk more."""

    def __init__(self, options: Options, roles: Roles, table: ops.GradientTable) -> None:
        self._options, self._roles, self._table = options, roles, table
        self._group = roles.ownership.group or process_groups.alone()
        self._is_on = options.verify is not False and roles.ownership.group is not None
        self._waiting: deque[tuple[ops.Download, Measured]] = deque()
        self._threshold = BALANCE_UNIT
        self._has_looked_once = False
        if self._is_on:
            self._weight_of_limit = roles.weight(tuple((rank,) for rank in self._group.ranks))

    def add_balance(self, totals: Tensor, clip_norm: float) -> Tensor | None:
        """Before the all-reduce. Returns each tensor's own total, to find a culprit by."""
        if not self._is_on:
            return None
        # The limit can be set between steps, so it is one more thing that all have a copy of.
        start = self._weight_of_limit * (crc32(repr(clip_norm).encode()) % 2**16)
        slot = self._roles.format.own_balance
        return self._table.balance(totals, self._options.order, slot, start)

    def follow(self, totals: Tensor, step: Measured) -> None:
        """After the all-reduce, and before anything has changed."""
        if not self._is_on:
            return
        self._waiting.append((ops.Download(totals), step))
        # By the group and not by the tensors, which may be offloaded on some ranks only.
        delay = agreement.delay_on(collectives.wire_device(self._group))
        if len(self._waiting) > (0 if self._options.verify else delay):
            self._judge(*self._waiting.popleft())

    def _judge(self, download: ops.Download, step: Measured) -> None:
        totals, totals_format = download.values(), self._roles.format
        total, balance = totals_format.total(totals), totals_format.balance(totals)
        if math.isnan(total):
            return
        ownership = self._roles.ownership
        has_more_to_see = ownership.uses_zero or len(ownership.stages) > 1
        looks = has_more_to_see and total > 0 and not self._has_looked_once
        if balance <= self._threshold and not looks:
            return

        roles = roles_by_tag(self._table, step.stand_in_roles)
        diagnosis = Diagnosis(self._roles, ops.Download(step.rows).values(), roles, total)
        problem = doubt = ""
        if balance > self._threshold:
            problem = diagnosis.differing_copy(step.clip_norm)
            # Small differences add up, and ZeRO may cut two copies differently. Unless asked to
            # go on checking, do not let that cost every step its extra collectives.
            if not problem and (not self._options.verify or balance < 100 * BALANCE_UNIT):
                self._threshold = 2 * balance
        if looks and not problem:
            problem, doubt = diagnosis.ties_and_slices(step.by_optimizer)
            self._has_looked_once = not problem
        if problem and self._options.verify:
            raise RuntimeError(f"{problem} Nothing was changed.")
        if problem:
            self._is_on = False
            self._waiting.clear()
        if problem or doubt:
            _warnings.warn(problem or doubt)
