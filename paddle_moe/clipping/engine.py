"""One eager step of a clip: table, norm, all-reduce, verdict."""

import math
import threading
import warnings
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import _paddle, ops
from paddle_moe.clipping.roles import Role, Roles
from paddle_moe.parallel import collectives, meshes
from paddle_moe.parallel.collectives import Group
from paddle_moe.parallel.ownership import ByFleet, ByMesh, BySlices, Ownership

Item = tuple[Any, Tensor, Role]


@dataclass
class Step:
    """What a step leaves on the device. Reading any of it waits for a GPU."""

    totals: Tensor
    verdict: Tensor  # norm, factor, and whether to skip
    missing: int  # how many parameters had no gradient
    reduced: dict[int, Tensor]  # by id of the parameter: the sums of partial gradients
    norm: float | None = None


class Engine:
    def __init__(
        self, roles: Roles, ownership: Ownership | None, order: ops.Order, nonfinite: str
    ) -> None:
        """With no `ownership`, follows fleet's topology whenever there is one."""
        self.roles = roles
        self.order = order
        self.nonfinite = nonfinite
        self.last: Step | None = None
        self._given = ownership
        self._fleet: Any = None
        self._skipped = 0
        self._native = ops.Gradients()
        self._lock = threading.RLock()
        roles.ownership = ownership or Ownership()

    def run(self, groups: list[list[Any]], source: ops.Source, limit: float, scale: bool) -> Step:
        with self._lock:
            self.ownership_now()
            try:
                reduced: dict[int, Tensor] = {}
                stand_ins = self._load(groups, source, reduced)
            except Exception:
                self.tell_others_of_refusal()
                raise
            finally:
                self.roles.end_step()
            group = self.roles.ownership.group
            totals = self._native.measure(self.order, group is not None)
            if group is not None:
                totals = collectives.all_reduce(totals, group, largest=self.order == ops.Order.MAX)
            skip = self.nonfinite != "propagate"
            verdict = self._native.clip(totals, limit, self.order, skip, scale)
            del stand_ins  # the table pointed into them until here
            self.last = step = Step(totals, verdict, self._native.missing, reduced)
            if self.nonfinite == "raise":
                self.norm_of(step)
            self._report_skips()
            return step

    def is_skipped(self, step: Step) -> bool:
        """For an optimizer that cannot skip on the device."""
        return self.nonfinite == "skip" and not math.isfinite(self.norm_of(step))

    def norm_of(self, step: Step) -> float:
        with self._lock:
            if step.norm is None:
                (step.norm,) = self._native.read(step.verdict, 1)
                self._report_skips()
            return step.norm

    def norms(self) -> dict[str, float]:
        if self.last is None:
            return {}
        totals = self._native.read(self.last.totals, len(self.roles.labels))
        root = math.sqrt if self.order == ops.Order.L2 else float
        return dict(zip(self.roles.labels, map(root, totals), strict=True))

    def skipped_steps(self) -> int:
        if self.last is not None:
            self.norm_of(self.last)
        return self._skipped

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.roles, self._given, self.order, self.nonfinite)

    def use_slices_of(self, group: Group) -> None:
        if not isinstance(self.roles.ownership, BySlices):
            self._adopt(BySlices(group))

    def ownership_now(self) -> Ownership:
        is_free = self._given is None and not isinstance(self.roles.ownership, ByMesh | BySlices)
        if is_free and (topology := _paddle.fleet_topology()) is not self._fleet:
            self._adopt(Ownership() if topology is None else ByFleet(topology))
            self._fleet = topology
        return self.roles.ownership

    def _adopt(self, ownership: Ownership) -> None:
        self.roles.ownership = ownership
        self._native.forget()

    def _load(
        self, groups: list[list[Any]], source: ops.Source, reduced: dict[int, Tensor]
    ) -> list[Item]:
        def load(stand_ins: list[Item] | None) -> list[Item]:
            device = _paddle.current_device()
            return self._native.load(
                groups, source, self.roles, stand_ins, self.roles.buckets, device
            )

        not_dense = load(None)
        if not not_dense:
            return []
        stand_ins = []
        for parameter, gradient, role in not_dense:
            if gradient.is_dist():
                stand_ins += self._local_shard(parameter, gradient, reduced)
            else:
                stand_ins += self._sparse_rows(parameter, gradient, role)
        load(stand_ins)
        return stand_ins

    def _local_shard(
        self, parameter: Any, gradient: Tensor, reduced: dict[int, Tensor]
    ) -> list[Item]:
        sliced = isinstance(self.roles.ownership, BySlices)
        if not sliced and not isinstance(self.roles.ownership, ByMesh):
            if self._given is not None:
                raise ValueError(
                    f"The gradient of parameter '{parameter.name}' is a DistTensor, whose "
                    "placements say who holds what. Make the clip without layout and moe_group."
                )
            self._adopt(ByMesh())
        if id(parameter) in reduced:
            return []
        if (whole := meshes.reduced(gradient)) is not gradient:
            reduced[id(parameter)] = whole
        role = self.roles(parameter, owned=sliced or meshes.owns_shard(whole))
        shard = _paddle.local_shard(whole)
        return [] if shard is None else [(parameter, shard, role)]

    def _sparse_rows(self, parameter: Any, gradient: Tensor, role: Role) -> list[Item]:
        bucket, tag, scaled = role
        if gradient.is_selected_rows():
            # Repeated rows add up before they are squared, but are scaled where they lie.
            return [
                (parameter, _paddle.merged_rows(gradient), (bucket, tag, False)),
                (parameter, _paddle.stored_rows(gradient), (self.roles.watched, tag, scaled)),
            ]
        return [(parameter, gradient, role)]  # to be refused by name

    def tell_others_of_refusal(self) -> None:
        """They are about to wait in the all-reduce, so this rank still takes part."""
        if (group := self.ownership_now().group) is not None:
            flagged = paddle.to_tensor([0.0] * (self.roles.buckets - 1) + [1.0], dtype="float64")
            collectives.all_reduce(flagged, group, largest=self.order == ops.Order.MAX)

    def _report_skips(self) -> None:
        count, tag, refused = self._native.take_skips()
        if count == 0:
            return
        if refused:
            raise RuntimeError(
                "Another rank refused its gradients, so this step was not taken. See its error."
            )
        name = self.roles.name_of(tag)
        if name is not None:
            cause = f"The gradient of parameter '{name}' is not finite"
        elif self.roles.ownership.group is not None:
            cause = "A gradient on another rank is not finite"
        else:
            cause = "The gradient norm is not finite in float64"
        if self.nonfinite == "raise":
            raise FloatingPointError(f"{cause}. Nothing was changed; nonfinite='skip' would go on.")
        self._skipped += count
        message = f"{cause}: step skipped ({self._skipped} so far)."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
