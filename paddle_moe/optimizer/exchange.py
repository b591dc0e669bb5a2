"""The part of a step that is between ranks: it reduces the gradients, and gathers the weights."""

import weakref
from functools import partial
from itertools import accumulate, compress
from typing import Any

import numpy as np
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.tensors import flat_view, is_float
from paddle_moe.clip import loss_scaling
from paddle_moe.clip.gradients import Gradients, Pair
from paddle_moe.comm import collectives, process_groups
from paddle_moe.layout.layout import Layout, signature
from paddle_moe.layout.spec import spec_of
from paddle_moe.optimizer import zero
from paddle_moe.optimizer.job import Job
from paddle_moe.optimizer.rules.rule import Extent
from paddle_moe.optimizer.state import State
from paddle_moe.reduce.flat import Flat
from paddle_moe.reduce.handshake import Flag
from paddle_moe.reduce.plan import Plan
from paddle_moe.reduce.reducer import Reducer, agreed


class Exchange:
    """A step's communication. Every rank makes it, and calls `agree`, `reduce` and `gather`."""

    def __init__(
        self, job: Job, state: State, layout: Layout, widens: bool, overlaps: bool
    ) -> None:
        self.layout, self._state = layout, state
        self.are_slices = layout.sharding > 1 and state.rule.smallest_piece is not Extent.TENSOR
        grid = layout.grid if self.are_slices else layout.grid.without_zero()
        self._make_storage = partial(Flat, grid=grid, widens=widens, overlaps=overlaps)
        self._zero_groups = {e: process_groups.split(grid.zero_parts(e)) for e in (False, True)}
        self._release: weakref.finalize[Any, Any] | None = None
        self._is_paused = self._is_reduced = False
        self._signature: tuple[object, ...] = ()
        self._plan_anew(job)

    @property
    def storage(self) -> Flat:
        return self._reducer.storage

    @property
    def has_news(self) -> bool:
        """Whether this step may ask the user's functions, on any rank."""
        return bool(self._reducer.flags & Flag.NEWS)

    def pause(self, is_paused: bool) -> bool:
        """Holds back overlap, or lets it go on. Returns what it was before."""
        before, self._is_paused = self._is_paused, is_paused
        if self.storage.overlap is not None:
            self.storage.overlap.is_paused = is_paused
        return before

    def fits(self, job: Job) -> bool:
        changed = self._reducer.plan.changes(job.parameters())
        self._is_new |= bool(changed)
        return changed is not None and not self.storage.is_replaced

    def unplanned(self, job: Job) -> list[Tensor]:
        own = [] if self.fits(job) else job.parameters()
        housed = frozenset() if self.storage.is_replaced else self._reducer.plan.ids
        return [each for each in own if id(each) not in housed and not each.stop_gradient]

    def agree(self, job: Job, has_news: bool) -> None:
        known = self._reducer if self.fits(job) and self._state.spans is self._spans else None
        if known is None:
            self.storage.give_way(for_good=False)
        self._is_new |= has_news or job.signature != self._signature or not self._is_sound(job)
        self._signature = job.signature
        agreed(
            known,
            [] if known else job.parameters(),
            partial(self._plan_anew, job),
            Flag.NEWS * self._is_new | Flag.SPOILT * loss_scaling.has_spoilt(job.optimizer),
        )
        self._is_reduced = False

    def gradients_of(self, job: Job, lists: list[list[Tensor]]) -> Gradients:
        """The gradients of some of the job's groups. Under ZeRO, this rank's slices."""
        if not self.are_slices:
            return Gradients(lists, ops.Source.PARAMETERS)
        every = list(map(job.parameters_of, job.groups))
        ends = zip(every, accumulate(map(len, every)), strict=True)
        places = {id(each): slice(end - len(each), end) for each, end in ends}
        is_stepped = self._reducer.has_gradient & self._is_own
        own = (places[id(each)] for each in lists)
        pairs = [list(compress(self._pairs[at], is_stepped[at].tobytes())) for at in own]
        return Gradients(pairs, ops.Source.PAIRS)

    def reduce(self, refusal: Exception | None) -> None:
        """Reduces, once a step. A refusal that is due to news is raised first, on all ranks."""
        if self._is_reduced:
            return
        if self.has_news:
            collectives.raise_together(refusal, self.layout.world)
        self._is_new, self._is_reduced = False, True
        self._reducer.reduce()

    def gather(self) -> None:
        for bucket in self.storage.buckets:
            bucket.gather_weights()

    def _is_sound(self, job: Job) -> bool:
        try:
            self._state.rule.settings_of(list(map(job.option, job.groups)))
        except (TypeError, ValueError):
            return False
        return True

    def _plan_anew(self, job: Job) -> Reducer[Flat]:
        state, parameters = self._state, job.parameters()
        zero.require_whole(state, self.layout.world)
        plan = Plan(parameters, self.layout, "DistributedOptimizer", _require_plain)
        reducer = Reducer(plan, self._make_storage)
        if self._release is not None and self._release.detach():
            self.storage.release(drops_gradients=True)
        self._reducer: Reducer[Flat] = reducer
        self._release = weakref.finalize(self, reducer.storage.release)
        self._release.atexit, self._is_new, self._signature = False, True, job.signature
        self.pause(self._is_paused)

        spans: dict[str, range] = {}
        sliced: list[Tensor] = []
        self._pairs: list[Pair | None] = [None] * len(parameters)
        for bucket in reducer.storage.buckets:
            for position, begin, count, offset in bucket.own_elements().values():
                parameter, place = parameters[position], range(offset, offset + count)
                if count < parameter.size:
                    spans[parameter.name] = range(begin, begin + count)
                if count and self.are_slices:
                    self._pairs[position] = parameter, flat_view(bucket.tensor, place)
                sliced.append(parameter)
        self._is_own = np.array([each is not None for each in self._pairs], bool)
        if any(collectives.all_gather_json(state.spans != spans, self.layout.world)):
            zero.slice_anew(state, parameters, spans)
        state.zero_groups, state.is_distributed = self._zero_groups, True
        state.owner = f"rank {self.layout.rank} of {signature(self.layout)}"
        state.note_sliced(sliced)
        self._spans: object = state.spans
        return reducer


def _require_plain(parameter: Tensor) -> None:
    if parameter.is_dist() or not is_float(parameter) or not parameter.is_contiguous():
        raise TypeError(
            f"Parameter '{spec_of(parameter).name}' must be a contiguous tensor of floats for "
            "DistributedOptimizer. Leave DistTensors to dist.shard_optimizer."
        )
