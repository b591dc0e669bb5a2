"""Decides, once for each parameter, what is done with its gradient."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple
from zlib import crc32

from paddle_moe import _checks, _paddle, _warnings, ops
from paddle_moe.clip.options import Options
from paddle_moe.clip.totals import TotalsFormat
from paddle_moe.parallel import agreement, marks, reductions
from paddle_moe.parallel.ownership import Ownership
from paddle_moe.parallel.parameters import name_of
from paddle_moe.parallel.placement import Placement, Ranks

_LEFT_OUT = -1
_NO_TAG = 2**31 - 1
# The least that a copy adds to the balance when one of its totals is off by the tolerance.
BALANCE_UNIT = 64 * agreement.HALF_TOLERANCE


class Role(NamedTuple):
    """The extension reads the first four, and keeps it until the parameter changes."""

    bucket: int
    tag: int
    scaled: bool
    weight: float
    name: str
    is_first_copy: bool | None  # of a weight that is tied across stages, else None
    copies: tuple[Ranks, ...]
    tolerance: float


class Roles:
    def __init__(self, options: Options, ownership: Ownership) -> None:
        self.ownership = ownership
        self.format = TotalsFormat(options, ownership.group)
        # As without the all-reduce, which is then only there to skip together and to check copies.
        self.keeps_own_norm = (
            options.always_reduces and not options.verify and ownership.has_only_copies
        )
        self._options = options
        self._tags = itertools.count()
        self._weights: dict[tuple[Ranks, ...], int] = {}
        self._wrappers: _paddle.Wrappers | None = None  # looked up once a step, if at all
        self._data_parallel: dict[int, list[int]] | None = None  # looked up once, if at all
        self._warned = False

    def __call__(self, parameter: Any, group: int = 0, placement: Placement | None = None) -> Role:
        """`placement` takes the place of what the ownership would say."""
        options, wrappers = self._options, self._wrappers or self._find_wrappers()
        parameter = wrappers.whole.get(getattr(parameter, "name", ""), parameter)
        name, mark = name_of(parameter), marks.read(parameter)
        tag, tolerance = next(self._tags) % _NO_TAG, agreement.tolerance_for(parameter)
        if not mark.clipped and not options.skips_nonfinite:
            return Role(_LEFT_OUT, tag, False, 0, name, None, (), tolerance)
        if options.is_expert_param_func is not None:
            mark = mark._replace(expert=bool(options.is_expert_param_func(parameter)))
        if placement is None:
            placement = self.ownership.placement(mark, name)
            if (mark.expert or mark.split) and self.ownership.group is not None:
                self._check_reducers(parameter, mark, placement, wrappers)
        bucket = self._bucket(parameter, mark) if mark.clipped else self.format.watched
        counts = placement.counts or self.keeps_own_norm
        bucket = bucket if counts and mark.enters_norm else self.format.watched
        weight = self.weight(placement.copies) * round(agreement.HALF_TOLERANCE / tolerance)
        is_first = mark.first_copy if mark.first_copy or mark.later_copy else None
        return Role(bucket, tag, mark.clipped, weight, name, is_first, placement.copies, tolerance)

    def weight(self, copies: tuple[Ranks, ...]) -> int:
        """This rank's, in the balance. Uneven, or two opposite faults could cancel."""
        if copies not in self._weights:
            later = [64 + crc32(repr((each, len(copies))).encode()) % 16 for each in copies[1:]]
            weights = zip(copies, [-sum(later), *later], strict=False)
            self._weights[copies] = sum(w for each, w in weights if self.ownership.rank in each)
        return self._weights[copies]

    def end_step(self) -> None:
        self._wrappers = None

    def _bucket(self, parameter: Any, mark: marks.Marks) -> int:
        label_func, labels = self._options.label_func, self._options.labels
        label = mark.label if label_func is None else label_func(parameter)
        if label not in labels:
            raise ValueError(
                f"label_func gives {_checks.shown(label)} for parameter '{name_of(parameter)}'. "
                f"Add it to labels={labels}."
            )
        return self.format.bucket(label, mark.label == "expert")

    def _find_wrappers(self) -> _paddle.Wrappers:
        self._wrappers = _paddle.fleet_wrappers()
        if self._wrappers.is_group_sharded and not self._warned:
            self._warned = True
            _warnings.warn(
                "The clip does not know how group_sharded_parallel divides the gradients, so its "
                "norm may be wrong. Use fleet's sharding_degree for ZeRO."
            )
        return self._wrappers

    def _check_reducers(
        self, parameter: Any, mark: marks.Marks, placement: Placement, wrappers: _paddle.Wrappers
    ) -> None:
        """Whatever has taken different values for copies has made their gradients agree."""

        def mixing(ranks: Iterable[int]) -> str:
            others = self.ownership.ranks_with_other_values(placement, set(ranks))
            if not others:
                return ""
            what = "other experts" if mark.expert else "another shard"
            return f"Parameter '{name_of(parameter)}' holds {what} on rank {min(others)}, but"

        if mark.expert and (problem := mixing(wrappers.takes_for_copies(parameter))):
            raise ValueError(
                f"{problem} fleet's optimizer takes the two for copies, and mixes them. Step "
                "without fleet.distributed_optimizer and reduce with paddle_moe.sync_gradients, or "
                "use fleet's ep_degree with split_param and a color group on each expert."
            )
        if problem := mixing(reductions.ranks_summed(parameter)):
            raise ValueError(
                f"{problem} sync_gradients has taken the two for copies. Give it the clip's "
                "layout. It goes by marks alone, and not by is_expert_param_func."
            )
        if self._data_parallel is None:
            self._data_parallel = _paddle.data_parallel_ranks()
        if problem := mixing(self._data_parallel.get(id(parameter), ())):
            self._data_parallel = {}
            _warnings.warn(
                f"{problem} DataParallel overwrites it with the first rank's, and averages their "
                "gradients. Mark experts no_sync before wrapping the model, or leave DataParallel "
                "out and call paddle_moe.sync_gradients before the step."
            )


def roles_by_tag(table: ops.GradientTable, stand_in_roles: list[Role]) -> dict[int, Role]:
    return {role.tag: role for role in (*table.roles(), *stand_in_roles)}
