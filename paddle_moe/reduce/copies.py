"""Keeps rounding from driving tensor-parallel copies apart, by averaging their gradients.

Gradients that differ by more than rounding are no copies, and a mean would hide that. Each rank
sees it by comparing its own with the mean, which takes no collective.
"""

import numpy as np

from paddle_moe import ops
from paddle_moe._paddle.tensors import uninitialised
from paddle_moe.comm import collectives
from paddle_moe.comm.late import Late
from paddle_moe.layout import agreement
from paddle_moe.reduce.packed import PackedBucket
from paddle_moe.reduce.plan import Batch, Plan


class Mean:
    """Compares and averages the copies of one bucket."""

    def __init__(self, bucket: PackedBucket, batch: Batch, plan: Plan) -> None:
        self._bucket, self._group = bucket, batch.group
        self._names = [plan.specs[span.position].name for span in bucket.spans]
        own = (plan.parameters[span.position] for span in bucket.spans)
        self._tolerances = np.array(list(map(agreement.tolerance_for, own)))
        self._noise = np.array([agreement.NOISE[each] for each in self._tolerances])
        self._waiting: Late[list[ops.Download]] = Late()

    def run(self, device: int, at_once: bool) -> ValueError | None:
        """Returns the error of a gradient that differs. On a GPU it may be an earlier step's."""
        route = self._bucket.route
        route.pack(own := uninitialised(self._bucket.size, self._bucket.wire, device))
        mean = collectives.all_reduce(self._bucket.packed(device), self._group)
        ops.transfer(mean, mean, 1 / self._group.nranks)
        squares = [route.squares(own), route.squares(mean)]
        ops.transfer(mean, own, -1, adds=True)
        downloads = list(map(ops.Download, [*squares, route.squares(own)]))
        differs = np.zeros(len(self._names), bool)
        for due in self._waiting.put(downloads, device, at_once):
            differs |= self._judge(*(np.array(each.values()) for each in due))
        route.unpack(mean, 1, differs.tobytes())
        if not differs.any():
            return None
        return ValueError(
            f"The gradient of parameter '{self._names[differs.argmax()]}' differs between the "
            f"tensor-parallel ranks {self._group.ranks}, which should hold copies of it. "
            + agreement.REMEDY
        )

    def _judge(self, own: np.ndarray, mean: np.ndarray, distance: np.ndarray) -> np.ndarray:
        """Which copies differ, by sums of squares. The last shows other values of equal size."""
        sizes = np.maximum(own, mean)
        noise = self._noise * sizes[np.isfinite(sizes)].sum()
        with np.errstate(invalid="ignore"):  # what is not finite is left to the clip
            gaps = np.maximum(2 * abs(own - mean), distance)
            return gaps > np.maximum(self._tolerances * sizes, noise)
