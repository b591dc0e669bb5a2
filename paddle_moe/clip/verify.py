"""Checks that ranks hold the copies that the marks promise, from the all-reduce of the norm."""

import math
from typing import NamedTuple
from zlib import crc32

from paddle import Tensor

from paddle_moe import ops
from paddle_moe.clip.diagnosis import Diagnosis
from paddle_moe.clip.options import Options
from paddle_moe.clip.roles import BALANCE_UNIT, Role, Roles, roles_by_tag
from paddle_moe.comm import collectives, process_groups
from paddle_moe.comm.late import FIRST_STEPS, Late


class Measured(NamedTuple):
    """What this rank knows of a step, besides the totals."""

    rows: Tensor | None  # None if it has refused its input
    stand_in_roles: list[Role]
    clip_norm: float
    slices_are_known: bool  # as ZeRO's, and not only by the layout's word


class CopyCheck:
    """The check of copies. All ranks see the same totals, so all know when to talk more."""

    def __init__(self, options: Options, roles: Roles, table: ops.GradientTable) -> None:
        self._options, self._roles, self._table = options, roles, table
        self._group = roles.ownership.group or process_groups.alone()
        self._is_on = options.verify is not False and roles.ownership.group is not None
        self._waiting: Late[tuple[ops.Download, Measured]] = Late()
        self._sound_steps = 0
        self._threshold = BALANCE_UNIT
        self._has_looked_once = False
        if self._is_on:
            self._weight_of_limit = roles.weight(tuple((rank,) for rank in self._group.ranks))

    def add_balance(self, totals: Tensor, clip_norm: float) -> Tensor | None:
        """Adds this rank's balance. Returns each tensor's own total, to find a culprit by."""
        if not self._is_on:
            return None
        # The limit can be set between steps, so it is one more thing that all have a copy of.
        start = self._weight_of_limit * (crc32(repr(clip_norm).encode()) % 2**16)
        slot = self._roles.format.own_balance
        return self._table.balance(totals, self._options.order, slot, start)

    def follow(self, totals: Tensor, step: Measured) -> None:
        """Judges the all-reduced balance, before anything has changed."""
        if not self._is_on:
            return
        at_once = bool(self._options.verify) or self._sound_steps < FIRST_STEPS
        # By the group and not by the tensors, which may be offloaded on some ranks only.
        device = collectives.wire_device(self._group)
        for each in self._waiting.put((ops.Download(totals), step), device, at_once):
            if problem := self._judge(*each):
                self._waiting.clear()
                self._sound_steps = 0
                is_late = each[1] is not step
                raise RuntimeError(
                    f"{problem} "
                    + ("That was some steps ago." if is_late else "Nothing was changed.")
                )

    def _judge(self, download: ops.Download, step: Measured) -> str:
        totals, totals_format = download.values(), self._roles.format
        total, balance = totals_format.total(totals), totals_format.balance(totals)
        if math.isnan(total):
            return ""
        self._sound_steps += total > 0
        ownership = self._roles.ownership
        has_more_to_see = ownership.uses_zero or len(ownership.peers("pp")) > 1
        looks = has_more_to_see and total > 0 and not self._has_looked_once
        if balance <= self._threshold and not looks:
            return ""

        roles = roles_by_tag(self._table, step.stand_in_roles)
        diagnosis = Diagnosis(self._roles, ops.Download(step.rows).values(), roles, total)
        problem = ""
        if balance > self._threshold:
            problem = diagnosis.differing_copy(step.clip_norm)
            # Small differences add up, and ZeRO may cut two copies differently. Unless asked to
            # go on checking, do not let that cost every step its extra collectives.
            if not problem and (not self._options.verify or balance < 100 * BALANCE_UNIT):
                self._threshold = 2 * balance
        if looks and not problem:
            problem = diagnosis.ties_and_slices(step.slices_are_known)
            self._has_looked_once = not problem
        return problem
