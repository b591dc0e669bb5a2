"""Communicates for a DistributedOptimizer: it reduces gradients, and all-gathers weights."""

import math
import weakref
from functools import partial
from itertools import accumulate, chain, compress
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.optimizers import ParamGroup
from paddle_moe._paddle.tensors import device_of, flat_view, is_float, on_device
from paddle_moe.clip.context import Gradients, Pair
from paddle_moe.clip.result import has_zeroed_gradients
from paddle_moe.comm import collectives, process_groups
from paddle_moe.comm.collectives import Group
from paddle_moe.comm.handshake import Flag
from paddle_moe.layout.layout import Layout, signature
from paddle_moe.layout.spec import spec_of
from paddle_moe.optimizer.state import Fields, State
from paddle_moe.optimizer.step_inputs import StepInputs
from paddle_moe.optimizer.update_rules import Granularity
from paddle_moe.reduce.grad_buffer import GradBuffer
from paddle_moe.reduce.plan import ReducePlan
from paddle_moe.reduce.reducer import Reducer, agreed


class GradSync:
    """Communicates for a step. Every rank makes it, and calls `agree`, `reduce`, `all_gather`."""

    def __init__(
        self, inputs: StepInputs, state: State, layout: Layout, widens: bool, overlaps: bool
    ) -> None:
        self.layout, self._state = layout, state
        self.are_partitions = (
            layout.sharding > 1 and state.rule.granularity is not Granularity.TENSOR
        )
        grid = layout.grid if self.are_partitions else layout.grid.without_zero()
        self._make_storage = partial(GradBuffer, grid=grid, widens=widens, overlaps=overlaps)
        self._zero_groups = {e: process_groups.split(grid.zero_parts(e)) for e in (False, True)}
        self._release: weakref.finalize[Any, Any] | None = None
        self._is_paused = self._is_reduced = False
        self._signature: tuple[object, ...] = ()
        self._plan_anew(inputs)

    @property
    def storage(self) -> GradBuffer:
        return self._reducer.storage

    @property
    def has_changed(self) -> bool:
        """Whether any rank's parameters have changed, so that user functions may be called."""
        return bool(self._reducer.flags & Flag.PARAMS_CHANGED)

    def pause(self, is_paused: bool) -> bool:
        """Holds back overlap, or lets it go on. Returns what it was before."""
        before, self._is_paused = self._is_paused, is_paused
        if self.storage.overlap is not None:
            self.storage.overlap.is_paused = is_paused
        return before

    def fits(self, inputs: StepInputs) -> bool:
        changed = self._reducer.plan.changes(inputs.parameters)
        self._is_new |= bool(changed)
        return changed is not None and not self.storage.is_replaced

    def unplanned(self, inputs: StepInputs) -> list[Tensor]:
        own = [] if self.fits(inputs) else inputs.parameters
        housed = frozenset() if self.storage.is_replaced else self._reducer.plan.ids
        return [each for each in own if id(each) not in housed and not each.stop_gradient]

    def agree(self, inputs: StepInputs, has_changed: bool) -> None:
        known = self._reducer if self.fits(inputs) and self._state.spans is self._spans else None
        if known is None:
            self.storage.flush_buckets(is_replaced=False)
        self._is_new |= (
            has_changed
            or inputs.signature != self._signature
            or not self._has_valid_settings(inputs)
        )
        self._signature = inputs.signature
        agreed(
            known,
            [] if known else inputs.parameters,
            partial(self._plan_anew, inputs),
            Flag.PARAMS_CHANGED * self._is_new
            | Flag.FOUND_INF * has_zeroed_gradients(inputs.optimizer),
            inputs.rate,
        )
        self._is_reduced = False

    def partitions_of(self, inputs: StepInputs, groups: list[ParamGroup]) -> Gradients:
        """This rank's ZeRO partitions of the gradients of some of the groups."""
        every, lists = (list(map(inputs.parameters_of, each)) for each in (inputs.groups, groups))
        ends = zip(every, accumulate(map(len, every)), strict=True)
        places = {id(each): slice(end - len(each), end) for each, end in ends}
        is_stepped = self._reducer.has_gradient & self._is_own
        own = (places[id(each)] for each in lists)
        pairs = [list(compress(self._pairs[at], is_stepped[at].tobytes())) for at in own]
        return Gradients(pairs, ops.Source.PAIRS)

    def reduce(self, error: Exception | None) -> None:
        """Reduces, once a step. After `params_changed`, any rank's error is first raised on all."""
        if self._is_reduced:
            return
        if self.has_changed:
            collectives.raise_together(error, self.layout.world)
        self._is_new, self._is_reduced = False, True
        self._reducer.reduce()

    def all_gather(self) -> None:
        for bucket in self.storage.buckets:
            bucket.gather_weights()

    def _has_valid_settings(self, inputs: StepInputs) -> bool:
        try:
            self._state.rule.settings_of(list(map(inputs.option, inputs.groups)))
        except (TypeError, ValueError):
            return False
        return True

    def _plan_anew(self, inputs: StepInputs) -> Reducer[GradBuffer]:
        state, parameters = self._state, inputs.parameters
        require_whole(state, self.layout.world)
        plan = ReducePlan(parameters, self.layout, "DistributedOptimizer", _require_plain)
        reducer = Reducer(plan, self._make_storage)
        if self._release is not None and self._release.detach():
            self.storage.release(drops_gradients=True)
        self._reducer: Reducer[GradBuffer] = reducer
        self._release = weakref.finalize(self, reducer.storage.release)
        self._release.atexit, self._is_new, self._signature = False, True, inputs.signature
        self.pause(self._is_paused)

        spans: dict[str, range] = {}
        sliced: list[Tensor] = []
        self._pairs: list[Pair | None] = [None] * len(parameters)
        for bucket in reducer.storage.buckets:
            for position, begin, count, offset in bucket.own_elements().values():
                parameter, place = parameters[position], range(offset, offset + count)
                if count < parameter.size:
                    spans[parameter.name] = range(begin, begin + count)
                if count and self.are_partitions:
                    self._pairs[position] = parameter, flat_view(bucket.tensor, place)
                sliced.append(parameter)
        self._is_own = np.array([each is not None for each in self._pairs], bool)
        if any(collectives.all_gather_json(state.spans != spans, self.layout.world)):
            repartition(state, parameters, spans)
        state.zero_groups, state.is_distributed = self._zero_groups, True
        state.owner = f"rank {self.layout.rank} of {signature(self.layout)}"
        state.note_partitioned(sliced)
        self._spans: object = state.spans
        return reducer


def _require_plain(parameter: Tensor) -> None:
    if parameter.is_dist() or not is_float(parameter) or not parameter.is_contiguous():
        raise TypeError(
            f"Parameter '{spec_of(parameter).name}' must be a contiguous tensor of floats for "
            "DistributedOptimizer. Leave DistTensors to dist.shard_optimizer."
        )


def repartition(state: State, parameters: list[Tensor], spans: dict[str, range]) -> None:
    """Moves the state into new partitions, one parameter at a time. Every rank must call it."""
    left, now = {id(each): each for each in parameters}, dict(state.spans)
    state.spans = now

    def put(parameter: Tensor, whole: Fields) -> None:
        left.pop(id(parameter), None)
        now.pop(name := parameter.name, None)
        now.update({name: spans[name]} if name in spans else {})
        state.assign(parameter, whole)

    for group, own in state.sliced:
        described = [_describe(state, each) for each in own]
        on_ranks = zip(*collectives.all_gather_json(described, group), strict=True)
        for parameter, found in zip(own, on_ranks, strict=True):
            put(parameter, _gathered(state, parameter, max(found, key=len), group))
    for parameter in [each for each in left.values() if each.name in spans]:
        put(parameter, state.whole(parameter) | state.waiting.get(parameter.name, {}))


def require_whole(state: State, world: Group) -> None:
    """Raises unless the ZeRO partitions add up to their parameters. Every rank must call it."""
    problem = None
    for group, own in state.sliced:
        spans = [state.spans.get(each.name, range(int(each.size))) for each in own]
        on_ranks = collectives.all_gather_json([(s.start, s.stop) for s in spans], group)
        for parameter, found in zip(own, zip(*on_ranks, strict=True), strict=True):
            ends = [
                0,
                *chain.from_iterable(sorted(e for e in found if e[0] < e[1])),
                parameter.size,
            ]
            if ends[::2] != ends[1::2]:
                problem = ValueError(
                    f"The ranks' ZeRO partitions of the state of '{spec_of(parameter).name}' do "
                    "not add up. Give each rank the state_dict that it has saved."
                )
    collectives.raise_together(problem, world)


def _describe(state: State, parameter: Tensor) -> dict[str, float | None]:
    """Returns a parameter's state fields, with the value of each scalar one and None for others."""
    own = state.tensors(parameter).items()
    return {field: each.tensor.item() if each.axes == (None,) else None for field, each in own}


def _gathered(
    state: State, parameter: Tensor, described: dict[str, float | None], group: Group
) -> Fields:
    own, size = state.tensors(parameter), math.prod(parameter.shape)
    values = state.whole(parameter)
    wide, fields = "float64" if parameter.dtype == paddle.float64 else "float32", {}
    for field, number in described.items():
        whole = paddle.full([size if number is None else 1], number or 0, wide)
        if number is None and field in own:
            part = on_device(values[field], device_of(whole))
            ops.copy_scale_add(part, flat_view(whole, own[field].span or range(size)))
        fields[field] = collectives.all_reduce(whole, group) if number is None else whole
    return fields
