"""Passes micro-batches through the pipeline stages on the 1F1B schedule.

Neither of Paddle's schedules can carry the job. Fleet's needs `fleet.init` and a `PipelineLayer`,
which renames the weights. Auto-parallel's needs a global mesh, fixes all shapes at its first step
and runs an extra forward to find them. Both take a loss from the last stage only, and every stage
here has router losses.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from paddle import Tensor

from paddle_moe._paddle.runtime import current_device, without_auto_cast
from paddle_moe._paddle.tensors import cast, uninitialised
from paddle_moe.comm import collectives, store_barrier
from paddle_moe.layout.layout import Layout
from paddle_moe.sharding.stages import pairs_of_stages, rank_of_stage, stage_of

BEFORE, AFTER = -1, 1
Shape = Sequence[int]


class StageLinks:
    """Sends and receives tensors between neighbouring stages. Every rank must make it.

    A message is a broadcast in a group of two. gloo matches sends by counting all calls of a
    group, and NCCL's would have to be batched where they cross.
    """

    def __init__(self, layout: Layout | None, dtype: Any) -> None:
        stage, self.stages_after = stage_of(layout)
        self._dtype, self._ways, self._layout = dtype, {}, layout
        if layout is None or layout.pp == 1:
            return
        store_barrier.connect()
        pairs = [(each, each + 1) for each in range(layout.pp - 1)]
        groups = [pairs_of_stages(layout, pairs[parity::2]) for parity in (0, 1)]
        for side, group in ((BEFORE, groups[(stage + 1) % 2]), (AFTER, groups[stage % 2])):
            if 0 <= stage + side < layout.pp:
                self._ways[side] = group, layout.rank, rank_of_stage(layout, stage + side)

    @without_auto_cast()
    def send(self, side: int, tensor: Tensor) -> None:
        if side in self._ways:
            group, rank, _ = self._ways[side]
            store_barrier.wait_for(group)
            collectives.broadcast(cast(tensor.detach(), self._dtype), group, rank)

    @without_auto_cast()
    def receive(self, side: int, shape: Shape) -> Tensor | None:
        if side not in self._ways:
            return None
        group, _, peer = self._ways[side]
        inbox = uninitialised(shape, self._dtype, current_device())
        store_barrier.wait_for(group)
        return collectives.broadcast(inbox, group, peer)

    def wait_for_all_stages(self) -> None:
        """Comes before a collective across the stages, which may finish far apart."""
        if self._layout is not None and self._ways:
            store_barrier.wait_for(self._layout.world)


def run(
    links: StageLinks,
    shapes: Sequence[Shape],
    forward: Callable[[Tensor | None], tuple[Tensor, Tensor]],
    backward: Callable[[Tensor, Tensor | None, Tensor, bool], None],
) -> None:
    """Keeps at most one micro-batch alive for each stage from this one on.

    `forward` gives the stage's output and its loss. `backward` takes those, with the output's
    gradient between them, and whether it is the last. Two neighbours make their calls in the same
    order, with a forward message ahead of the backward one that it crosses, so all calls may block.
    """
    count = len(shapes)
    ahead, alive = min(links.stages_after, count), deque[tuple[Any, Tensor, Tensor]]()
    x = links.receive(BEFORE, shapes[0])
    for turn in range(count + ahead):
        if turn < count:
            if x is not None:
                x.stop_gradient = False
            alive.append((x, *forward(x)))
            links.send(AFTER, alive[-1][1])
        entered = None
        if turn >= ahead:
            entered, output, loss = alive.popleft()
            backward(output, links.receive(AFTER, output.shape), loss, turn == count + ahead - 1)
            del output, loss
        x = links.receive(BEFORE, shapes[turn + 1]) if turn + 1 < count else None
        if entered is not None:
            links.send(BEFORE, entered.grad)
