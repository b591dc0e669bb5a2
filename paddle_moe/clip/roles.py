"""Decides, once for each parameter, what is done with its gradient."""

from collections.abc import Iterable
from typing import Any, NamedTuple
from zlib import crc32

import paddle.distributed as dist
from paddle import Tensor

from paddle_moe import _checks, ops
from paddle_moe._paddle.optimizers import innermost
from paddle_moe._paddle.tensors import gradient_of, is_strided
from paddle_moe.clip.adaptive.slots import Entry, Slots, count_of, entries_of
from paddle_moe.clip.adaptive.states import History
from paddle_moe.clip.gradients import ClipCall
from paddle_moe.clip.options import Options
from paddle_moe.clip.ownership import BySlices, Ownership
from paddle_moe.clip.totals import TotalsFormat
from paddle_moe.interop import calls, data_parallel, marks, paddles_reducers
from paddle_moe.layout import agreement
from paddle_moe.layout.names import name_of
from paddle_moe.layout.placement import Placement, Ranks
from paddle_moe.layout.spec import Spec, spec_of
from paddle_moe.reduce import tracking

_LEFT_OUT = -1
_NO_TAG = 2**31 - 1
# The least that a copy adds to the balance when one of its totals is off by the tolerance.
BALANCE_UNIT = 64 * agreement.HALF_TOLERANCE


class Role(NamedTuple):
    """The extension reads the first five, and keeps it until the parameter changes."""

    subtotal: int
    tag: int
    scaled: bool
    weight: float
    slots: Slots
    name: str
    is_first_copy: bool | None  # of a weight that is tied across stages, else None
    copies: tuple[Ranks, ...]
    tolerance: float


class Roles:
    def __init__(self, options: Options, ownership: Ownership) -> None:
        self.ownership = ownership
        self.format = TotalsFormat(options, ownership.group)
        self.history: History | None = None
        self.call: ClipCall | None = None  # during a step
        self.asked = 0
        self._options = options
        self._weights: dict[tuple[Ranks, ...], int] = {}
        self._wrappers: calls.Wrappers | None = None  # looked up once a step, if at all

    def __call__(self, parameter: Any, group: int = 0, placement: Placement | None = None) -> Role:
        """A parameter's role. `placement` takes the place of what the ownership would say."""
        options, wrappers = self._options, self._wrappers or self._find_wrappers()
        given, parameter = parameter, wrappers.whole.get(getattr(parameter, "name", ""), parameter)
        spec, self.asked = spec_of(parameter), self.asked + 1
        name = spec.name
        self._require_reduced(parameter, given, spec)
        if self._leaves_main_grad_scaled and getattr(parameter, "main_grad", None) is not None:
            raise ValueError(
                f"This GradScaler has not unscaled the main_grad of parameter '{name}'. Use "
                "fleet.distributed_scaler or, without fleet's ZeRO, paddle_moe's optimizer."
            )
        tag, tolerance = self.asked % _NO_TAG, agreement.tolerance_for(parameter)
        if not spec.clipped and not options.skips_nonfinite:
            return Role(_LEFT_OUT, tag, False, 0, Slots(), name, None, (), tolerance)
        spec = self._options.with_users_experts(spec, parameter)
        if placement is None:
            placement = self.ownership.placement(spec)
            if self.ownership.group is not None:
                self._check_reducers(parameter, spec, placement, wrappers)
        subtotal = self._subtotal(parameter, spec) if spec.clipped else self.format.watched
        subtotal = subtotal if placement.counts and spec.enters_norm else self.format.watched
        weight = self.weight(placement.copies) * round(agreement.HALF_TOLERANCE / tolerance)
        is_first = spec.first_copy if spec.is_tied else None
        slots = self._slots(parameter, given, spec)
        notes = (name, is_first, placement.copies, tolerance)
        return Role(subtotal, tag, spec.clipped, weight, slots, *notes)

    def entries(self, parameters: list[Any]) -> dict[str, Entry]:
        """The parameters' entries for AdaGC's directory."""
        whole = calls.fleet_wrappers().whole
        distinct = {id(p): p for p in (whole.get(each.name, each) for each in parameters)}
        named = [(p.name, p) for p in distinct.values() if spec_of(p).clipped]
        return entries_of(
            named, lambda p: self.ownership.scope(self._options.with_users_experts(spec_of(p), p))
        )

    def weight(self, copies: tuple[Ranks, ...]) -> int:
        """This rank's weight in the balance. Uneven, or two opposite faults could cancel."""
        if copies not in self._weights:
            later = [64 + crc32(repr((each, len(copies))).encode()) % 16 for each in copies[1:]]
            weights = zip(copies, [-sum(later), *later], strict=False)
            self._weights[copies] = sum(w for each, w in weights if self.ownership.rank in each)
        return self._weights[copies]

    def end_step(self) -> None:
        self._wrappers = self.call = None

    def _slots(self, parameter: Any, given: Any, spec: Spec) -> Slots:
        """AdaGC's slots for `given`, which is the parameter or a slice that fleet has made."""
        if (history := self.history) is None or not spec.clipped:
            return Slots()
        _checks.instance("For AdaGC, each parameter", parameter, Tensor, "a paddle.Tensor")
        if isinstance(self.ownership, BySlices) or (spec.stacked and parameter.is_dist()):
            raise NotImplementedError(
                f"AdaGC cannot tell the tensors or experts in '{name_of(parameter)}' apart, since "
                "auto-parallel has cut or fused it. Turn tensor fusion off, and take is_stacked "
                "off DistTensors, or use ZClip."
            )
        span = None if history.directory is None else history.directory.spans.get(parameter.name)
        if span is None or len(span) != count_of(parameter):
            history.lacks_some = True
            return Slots()
        begin = ((self.call and self.call.spans) or {}).get(parameter.name, range(0)).start
        if given is not parameter and spec.stacked:
            begin = (given.data_ptr() - parameter.data_ptr()) // parameter.element_size()
        return Slots.of(parameter, span.start, begin)

    def _subtotal(self, parameter: Any, spec: Spec) -> int:
        label_func, labels = self._options.label_func, self._options.labels
        label = spec.label if label_func is None else label_func(parameter)
        if label not in labels:
            raise ValueError(
                f"label_func gives {_checks.shown(label)} for parameter '{name_of(parameter)}'. "
                f"Add it to labels={labels}."
            )
        return self.format.subtotal(label, spec.label == "expert")

    def _find_wrappers(self) -> calls.Wrappers:
        self._wrappers = calls.fleet_wrappers()
        stepped = calls.client_of_plain_scaler("step", "minimize")
        is_shown = hasattr(innermost(stepped), "rule_state") and not self._wrappers.zero_over
        self._leaves_main_grad_scaled = stepped is not None and not is_shown
        paddles_reducers.keep_gradients_in_reach(
            self._wrappers.fused or self._wrappers.whole.values()
        )
        for each in self._wrappers.fused:
            spec = self._options.with_users_experts(spec_of(each), each)
            if spec.later_copy or spec.on_every_stage or (spec.expert and not spec.all_experts):
                raise NotImplementedError(
                    f"Fleet's tensor_fusion hides parameter '{name_of(each)}', which is tied or an "
                    "expert's, in a flat buffer, so the norm would be wrong. Set "
                    "sharding_configs.fuse_optimizer to False, or use split_param."
                )
        return self._wrappers

    def _require_reduced(self, parameter: Any, given: Any, spec: Spec) -> None:
        """Refuses an unreduced `given`, which is the parameter or a slice that fleet has made."""
        if spec.fleets_sums > 1:
            raise NotImplementedError(
                f"Parameter '{name_of(parameter)}' is tied across {spec.fleets_sums + 1} stages. "
                "Fleet sums such gradients pair by pair, which leaves a part out of all but the "
                "last pair's. Cut the pipeline so that two stages hold the weight."
            )
        if dist.get_world_size() == 1 or not isinstance(parameter, Tensor):
            return
        if given is not parameter and paddles_reducers.has_left_its_buffer(parameter, given):
            raise ValueError(
                f"The gradient of parameter '{name_of(parameter)}' has left the buffer that "
                "fleet's split_param reduces, as after a clear_grad, so the step would see zeros. "
                "Call clip.attach(optimizer) before the first backward, or use main_grad."
            )
        if spec.expert and self._options.layout and data_parallel.left_out.get(parameter):
            tracking.expect_reduction(parameter, self._options.layout, is_due=True)
        is_left = is_strided(gradient_of(parameter))
        if (
            is_left
            and data_parallel.wrapped.get(parameter)
            and not tracking.reductions.get(parameter)
        ):
            raise ValueError(
                f"The gradient of parameter '{name_of(parameter)}' is strided, as that of a weight "
                "that is used transposed, and DataParallel leaves those unreduced. Call "
                "clip.attach(optimizer) before the first backward, which keeps them contiguous."
            )

    def _check_reducers(
        self, parameter: Any, spec: Spec, placement: Placement, wrappers: calls.Wrappers
    ) -> None:
        """Whatever has taken different values for copies has made their gradients agree."""

        def mixing(ranks: Iterable[int]) -> str:
            others = self.ownership.ranks_with_other_values(placement, set(ranks))
            if not others:
                return ""
            what = (
                "other experts"
                if spec.expert
                else "another shard"
                if spec.split
                else "other layers"
            )
            return f"Parameter '{name_of(parameter)}' holds {what} on rank {min(others)}, but"

        own_group = marks.ranks_of_color(parameter) if wrappers.whole else None
        by_fleet = [
            *wrappers.averages_over,
            *(wrappers.zero_over if own_group is None else own_group),
        ]
        if spec.expert and (problem := mixing(by_fleet)):
            raise ValueError(
                f"{problem} fleet's optimizer takes the two for copies, and mixes them. Step "
                "without fleet.distributed_optimizer and reduce with paddle_moe.sync_gradients, or "
                "use fleet's ep_degree with split_param and a color group on each expert."
            )
        reduction, wrapped = (
            tracking.reductions.get(parameter),
            data_parallel.wrapped.get(parameter),
        )
        if reduction and (spec.expert or spec.split) and (problem := mixing(reduction.ranks)):
            raise ValueError(
                f"{problem} sync_gradients has taken the two for copies. Give it the clip's "
                "layout. It goes by marks alone, and not by is_expert_param_func."
            )
        if wrapped and (problem := mixing(wrapped.ranks)):
            raise ValueError(
                f"{problem} DataParallel overwrites it with the first rank's, and averages their "
                "gradients. Mark experts no_sync before wrapping the model, or leave DataParallel "
                "out and use DistributedOptimizer."
            )


def roles_by_tag(table: ops.GradientTable, stand_in_roles: list[Role]) -> dict[int, Role]:
    return {role.tag: role for role in (*table.roles(), *stand_in_roles)}
