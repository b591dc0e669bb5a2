"""Keeps rounding from driving tensor-parallel copies apart, by averaging their gradients.

Gradients that differ by more than rounding are no copies, and a mean would hide that. Each rank
sees it by comparing its own with the mean, which takes no collective.
"""

from collections import deque

import numpy as np

from paddle_moe import _paddle, ops
from paddle_moe.comm import collectives
from paddle_moe.layout import agreement
from paddle_moe.layout.names import name_of
from paddle_moe.reduce import buckets
from paddle_moe.reduce.plan import Batch, Plan


class Mean:
    def __init__(self, batch: Batch, plan: Plan) -> None:
        self._buckets = [
            _Bucket(each, batch, plan) for each in buckets.buckets_of(batch, plan.parameters)
        ]
        self._ranks, self._parameters = batch.group.ranks, plan.parameters

    def run(self, device: int) -> list[str]:
        """Returns what is to be warned of."""
        differing = [position for each in self._buckets for position in each.average(device)[:1]]
        return [
            f"The gradient of parameter '{name_of(self._parameters[position])}' differs between the "
            f"tensor-parallel ranks {self._ranks}, which should hold copies of it. "
            + agreement.REMEDY
            for position in differing[:1]
        ]


class _Bucket:
    def __init__(self, bucket: buckets.Bucket, batch: Batch, plan: Plan) -> None:
        self._bucket, self._group = bucket, batch.group
        self._positions = np.array([span.position for span in bucket.spans])
        self._tolerances = np.array(
            [agreement.tolerance_for(plan.parameters[s]) for s in self._positions]
        )
        marks = [plan.marks[position] for position in self._positions]
        self._is_always_averaged = np.array([not m.expert and (m.gate or m.norm) for m in marks])
        self._waiting: deque[list[ops.Download]] = deque()
        self._differs: np.ndarray | None = None

    def average(self, device: int) -> list[int]:
        """Returns the positions that differ. After the first step, a GPU's are an earlier step's."""
        own, route = (
            _paddle.uninitialised(self._bucket.size, self._bucket.wire, device),
            self._bucket.route,
        )
        route.pack(own)
        mean = collectives.all_reduce(self._bucket.packed(device), self._group)
        ops.transfer(mean, mean, 1 / self._group.nranks)
        squares = [route.squares(own), route.squares(mean)]
        ops.transfer(mean, own, -1, adds=True)
        self._waiting.append(list(map(ops.Download, [*squares, route.squares(own)])))
        if self._differs is None or len(self._waiting) > agreement.delay_on(device):
            self._differs = self._judge(*(np.array(d.values()) for d in self._waiting.popleft()))
        route.unpack(mean, 1, (self._differs & ~self._is_always_averaged).tobytes())
        return self._positions[self._differs].tolist()

    def _judge(self, own: np.ndarray, mean: np.ndarray, distance: np.ndarray) -> np.ndarray:
        """From sums of squares. The last also shows different values of equal size."""
        sizes = np.maximum(own, mean)
        noise = agreement.NOISE * sizes[np.isfinite(sizes)].sum()
        with np.errstate(invalid="ignore"):  # what is not finite is left to the clip
            gaps = np.maximum(2 * abs(own - mean), distance)
            return gaps > np.maximum(self._tolerances * sizes, noise)
