"""Finds out which gradient is not what its marks say. Every rank must make the same calls."""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple
from zlib import crc32

from paddle_moe.clip.first_step import differing_option
from paddle_moe.clip.roles import Role, Roles
from paddle_moe.comm import collectives
from paddle_moe.layout import agreement
from paddle_moe.layout.placement import Ranks


class _Row(NamedTuple):
    total: float
    role: Role


class Diagnosis:
    """Names the parameter whose copies differ. Totals are matched by value, as names may differ."""

    def __init__(
        self, roles: Roles, rows: list[float], by_tag: dict[int, Role], total: float
    ) -> None:
        """Takes each tensor's total and then their tags in `rows`, and the model's in `total`."""
        self._ownership, self._combine = roles.ownership, roles.format.combine
        self._group: Any = roles.ownership.group
        self._total = total
        self._rows: dict[tuple[Ranks, ...], list[_Row]] = defaultdict(list)
        count = len(rows) // 2
        for own, tag in zip(rows[:count], rows[count:], strict=True):
            if own > 0 and (role := by_tag.get(int(tag))) is not None and role.copies:
                self._rows[role.copies].append(_Row(own, role))

    def differing_copy(self, clip_norm: float) -> str:
        own = {_key(copies): [row.total for row in rows] for copies, rows in self._rows.items()}
        report_of = self._exchange({"clip_norm": clip_norm, "totals": own})
        found = (self._compare(copies, report_of) for copies in self._rows if len(copies) > 1)
        first, rank = self._group.ranks[0], self._ownership.rank
        if (theirs := report_of(first)["clip_norm"]) != clip_norm:
            return self._first_of_all(
                differing_option("clip_norm", {first: theirs, rank: clip_norm})
            )
        return self._first_of_all(next(filter(None, found), ""))

    def ties_and_slices(self, slices_are_known: bool) -> str:
        """What is wrong with tied weights, or with ZeRO's slices."""
        sliced = {copies: rows for copies, rows in self._rows.items() if self._own(copies)[1:]}
        whole = [row for copies in self._rows.keys() - sliced.keys() for row in self._rows[copies]]
        sums = {
            _key(copies): math.fsum(row.total for row in rows) for copies, rows in sliced.items()
        }
        firsts = [row.total for row in whole if row.role.is_first_copy]
        report_of = self._exchange({"slices": sums, "ties": firsts})

        problem = ""
        firsts = [
            total for rank in self._ownership.peers("pp") for total in report_of(rank)["ties"]
        ]
        for row in whole:
            if firsts and row.role.is_first_copy is False and self._unmatched([row], firsts):
                problem = (
                    f"The gradient of the tied parameter '{row.role.name}' differs between "
                    "pipeline stages. Sum it over them before the step, as sync_gradients does."
                )
        look_whole = sliced and all(
            math.isclose(
                report_of(rank)["slices"].get(_key(copies), 0), sums[_key(copies)], rel_tol=1e-6
            )
            for copies in sliced
            for rank in self._own(copies)
        )
        if look_whole and not slices_are_known:
            problem = (
                "With sharding above 1, the clip adds up the slices that ZeRO has given each rank. "
                "These are the same on all ranks, as whole gradients are. Use sharding=1, or step "
                "with DistributedOptimizer. If they really are slices, pass verify=False."
            )
        return self._first_of_all(problem)

    def _compare(self, copies: tuple[Ranks, ...], report_of: Callable[[int], Any]) -> str:
        """Compares with the next copy. If each is within the next, all around, all are the same."""
        own = self._own(copies)
        other = copies[(copies.index(own) + 1) % len(copies)]
        mine, theirs = (
            [total for rank in ranks for total in report_of(rank)["totals"].get(_key(copies), [])]
            for ranks in (own, other)
        )
        rows = self._rows[copies]
        if own[1:] or other[1:]:  # two copies may be sliced differently
            tolerance = max(row.role.tolerance for row in rows)
            if math.isclose(self._combine(mine), self._combine(theirs), rel_tol=tolerance):
                return ""
        if (culprit := self._unmatched(rows, theirs)) is None:
            return ""
        return (
            f"The gradient of parameter '{culprit.name}' differs between ranks "
            f"{self._ownership.rank} and {other[0]}, which should hold copies of it, so the norm "
            "is wrong. Reduce the gradients, as DistributedOptimizer does. DataParallel leaves "
            "out main_grad, and weights that were frozen when it was made. " + agreement.REMEDY
        )

    def _unmatched(self, rows: list[_Row], totals: list[float]) -> Role | None:
        """Finds the largest row that has no equal of its own among `totals`."""
        left = sorted(totals)
        for total, role in sorted(rows, key=lambda row: -row.total):
            while left and left[-1] * (1 - role.tolerance) > total:
                left.pop()
            if left and left[-1] >= total * (1 - role.tolerance):
                left.pop()
            elif total > agreement.NOISE[role.tolerance] * self._total:
                return role
        return None

    def _own(self, copies: tuple[Ranks, ...]) -> Ranks:
        return next(ranks for ranks in copies if self._ownership.rank in ranks)

    def _exchange(self, report: dict[str, Any]) -> Callable[[int], Any]:
        """A rank needs only a few of the reports, and parses no others."""
        texts = collectives.all_gather_bytes(json.dumps(report).encode(), self._group)
        return cache(lambda rank: json.loads(texts[self._group.ranks.index(rank)]))

    def _first_of_all(self, finding: str) -> str:
        return next(filter(None, collectives.all_gather_json(finding, self._group)), "")


def _key(copies: tuple[Ranks, ...]) -> str:
    return f"{crc32(repr(copies).encode()):x}"
