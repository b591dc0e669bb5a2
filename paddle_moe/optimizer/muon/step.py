"""Runs Muon's part of a step, by a schedule that ranks agree on once, and again after a change."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor
from paddle.distributed import get_rank, get_world_size

from paddle_moe import ops
from paddle_moe._paddle.runtime import HOST, current_device
from paddle_moe._paddle.tensors import device_of, has_float_values
from paddle_moe.clip.context import StepContext
from paddle_moe.comm import collectives, handshake, process_groups
from paddle_moe.comm.handshake import Flag
from paddle_moe.layout import records
from paddle_moe.layout.plan import ParallelPlan
from paddle_moe.layout.replica_check import TOLERANCE, Comparison, find_diverged, squares_of
from paddle_moe.layout.spec import spec_of
from paddle_moe.optimizer.muon import schedule
from paddle_moe.optimizer.muon.choice import RuleChoice
from paddle_moe.optimizer.muon.pieces import find_matrices
from paddle_moe.optimizer.muon.rounds import Round
from paddle_moe.optimizer.muon.rule import NewtonSchulzOptions
from paddle_moe.optimizer.muon.shards import ScopedShard, WeightShard, WeightSharing, shards_of
from paddle_moe.optimizer.state import State
from paddle_moe.optimizer.step_inputs import StepInputs
from paddle_moe.optimizer.update import UpdateLaunch

# What a rank works out in a round. A CPU is fastest within its cache, and a GPU needs more to fill.
ELEMENTS_ON_HOST, ELEMENTS_ON_GPU = 1 << 22, 1 << 27


class _Schedule:
    """Holds the rounds of a step, made from the shards of the ranks that work together."""

    def __init__(
        self,
        by_weight: list[dict[int, WeightShard]],
        is_shared: bool,
        recipes: dict[int, NewtonSchulzOptions],
        budget: int,
    ) -> None:
        self.number = crc32(repr(by_weight).encode()) % 2**30 + 1
        self.width = max((e.number // 8 + 1 for own in by_weight for e in own.values()), default=0)
        self.weights, matrices = find_matrices(by_weight)
        rank, size, team = get_rank(), get_world_size(), process_groups.alone()
        if is_shared:
            team = process_groups.split(schedule.teams_of(self.weights, size))
        members = set(team.ranks)
        own = [each for each in matrices if next(iter(each.weight.numbers)) in members]
        turns = schedule.rounds_of(schedule.owners_of(own), budget, size)
        self.rounds = [Round(turn, team, rank, recipes) for turn in turns]
        listed = [(w.index, r * is_shared, w.numbers[r]) for w in self.weights for r in w.steppers]
        self._steppers = np.array(listed, np.int64).reshape(-1, 3).T

    def stepped(self, bits: NDArray[np.uint8]) -> NDArray[np.bool_]:
        """Which weights have gradients, from a row of bits for each rank."""
        weights, rows, numbers = self._steppers
        has = bits[rows, numbers // 8] >> (7 - numbers % 8) & 1
        some, lacking = (np.bincount(weights, e, len(self.weights)) > 0 for e in (has, 1 - has))
        for index in np.flatnonzero(some & lacking)[:1]:
            raise ValueError(
                f"'{self.weights[index].name}' has a gradient on only some of the ranks that step "
                "it, and Muon needs whole matrices. Call sync_gradients, or use "
                "DistributedOptimizer."
            )
        return some


class MuonStep:
    """Updates Muon's matrices. A step calls `agree` before the clip, and `run` after it."""

    def __init__(self, state: State, choice: RuleChoice) -> None:
        self._state, self._choice = state, choice
        self._schedule: _Schedule | None = None
        self._parameters = ops.ParameterList([])
        self._known: list[Tensor] = []
        self._signature: tuple[Any, ...] = ()
        self._held: list[ScopedShard] = []
        self._recipes: dict[int, NewtonSchulzOptions] = {}
        self._planned = np.zeros(0, int)  # the numbers of those
        self._compared: set[int] = set()  # with their replicas
        self._is_shared, self._device = False, HOST

    def agree(
        self,
        inputs: StepInputs,
        context: StepContext,
        updaters: list[ops.Updater],
        error: Exception | None,
    ) -> Exception | None:
        """Comes before any change. Ranks that work together raise together.

        A rank that works alone returns its error, which its clip may have to tell others.
        """
        refresh = partial(self._refresh, inputs, context, updaters)
        try:
            refresh()
            if not self._is_shared and error is None:
                if self._schedule is None:
                    self._schedule = self._schedule_for(
                        [{get_rank(): e.weight_shard} for e in self._held]
                    )
                self._is_stepped = self._schedule.stepped(np.packbits(self._loaded(updaters))[None])
        except Exception as own:
            error, self._signature = error or own, ()
        if self._is_shared:
            self._handshake(np.packbits(self._loaded(updaters)).tobytes(), error, refresh)
        return error

    def run(self, loaded: list[UpdateLaunch]) -> None:
        for each in () if self._schedule is None else self._schedule.rounds:
            if self._is_stepped[each.weights].any():
                each.run(loaded, self._is_stepped, self._device)

    def _loaded(self, updaters: list[ops.Updater]) -> NDArray[np.uint8]:
        own = np.zeros(self._choice.count, np.uint8)
        for each in updaters:
            loaded = np.frombuffer(each.loaded_matrices(), np.uint8)
            own[: len(loaded)] |= loaded
        return own

    def _refresh(
        self, inputs: StepInputs, context: StepContext, updaters: list[ops.Updater]
    ) -> None:
        """Drops the schedule if this rank's shards have changed."""
        if context.callers.in_zero_stage_2_or_3:
            raise NotImplementedError(
                "Muon does not know how ZeRO stages 2 and 3 (group_sharded_parallel) divide its "
                "matrices. Use stage 1, by fleet's sharding_degree or DistributedOptimizer."
            )
        whole = StepInputs(inputs.optimizer)
        parameters = whole.parameters + self._known  # of which fleet leaves each rank only some
        if not self._signature:  # first, so that the others hear of this rank's error
            self._sharing(whole, context)
        by_group = [
            (
                NewtonSchulzOptions.of(own),
                own("use_muon"),
                own("muon_exclude_patterns"),
                len(group.get("params", ())),
            )
            for group, own in zip(whole.groups, map(whole.option, whole.groups), strict=True)
        ]
        signature = (id(self._state.spans), records.version, self._choice.switches, by_group)
        is_same = signature == self._signature and self._parameters.changes(parameters) == []
        loaded = self._loaded(updaters)
        if is_same and loaded[self._planned].sum() == loaded.sum():
            return
        sharing = self._sharing(whole, context)
        self._spans = self._state.spans  # kept, so that its id is too
        spans = {**self._spans, **context.callers.fleet.spans()}
        held, self._recipes = shards_of(whole, self._choice, spans, sharing)
        if held != self._held:
            self._held, self._schedule = held, None
        self._planned = np.array(
            [e.weight_shard.number for e in held if e.weight_shard.number >= 0], int
        )
        trained = [e for e in self._choice.known if e.number >= 0 and not e.parameter.stop_gradient]
        self._device = device_of(trained[0].parameter) if trained else current_device()
        self._signature, self._known = signature, [each.parameter for each in self._choice.known]
        self._parameters = ops.ParameterList(whole.parameters + self._known)

    def _sharing(self, inputs: StepInputs, context: StepContext) -> WeightSharing:
        sharing = WeightSharing(inputs, context, [each.parameter for each in self._choice.known])
        self._topology = sharing.topology
        if sharing.is_shared != self._is_shared:
            self._is_shared, self._schedule = sharing.is_shared, None
        return sharing

    def _handshake(self, bits: bytes, error: Exception | None, refresh: Callable[[], None]) -> None:
        world, plan = process_groups.world(), self._schedule
        if plan is None or error is not None:
            answer = handshake.exchange(handshake.NO_PLAN, Flag(0), b"")
        else:
            answer = handshake.exchange(plan.number, Flag(0), bits[: plan.width])
        if plan is not None and answer is not None:
            self._is_stepped = plan.stepped(answer[1])
            return
        collectives.raise_together(error, world)
        self._follow_switches(refresh)
        self._schedule = self._schedule_together()
        handshake.make_room(self._schedule.width)
        self._handshake(bits, None, refresh)

    def _follow_switches(self, refresh: Callable[[], None]) -> None:
        """Under ZeRO, a load shows a weight's saved rule only to the ranks that have its state."""
        state, known, world = self._state, self._choice.known, process_groups.world()

        def has_moments(parameter: Tensor) -> bool:
            return "moment1" in state.of(parameter) or parameter.name in state.waiting

        own = [
            (at, each.number >= 0)
            for at, each in enumerate(known)
            if each.has_switched and has_moments(each.parameter)
        ]
        if not any(by_rank := collectives.all_gather_json(own, world)):
            return
        with collectives.failing_together(world):
            for at, each in enumerate(known):
                peers = self._topology.peers(
                    "expert_dp" if spec_of(each.parameter).expert else "dp"
                )
                differs = any([at, each.number < 0] in by_rank[rank] for rank in peers)
                if differs and not has_moments(each.parameter):
                    self._choice.switch(each.parameter)
                each.has_switched = False
            refresh()

    def _schedule_together(self) -> _Schedule:
        self._schedule, held = None, self._held
        specs = [each.spec for each in held]
        plan = ParallelPlan(specs, self._topology, scope_of=lambda at: held[at].scope)
        if plan.uneven:
            few, many = (pick(plan.uneven, key=plan.uneven.__getitem__) for pick in (min, max))
            raise ValueError(
                f"Ranks {few} and {many} should have shards or replicas of the same weights, but "
                f"Muon takes {plan.uneven[few]} on one and {plan.uneven[many]} on the other. Give "
                "them the same groups and frozen weights, and set is_expert=True on experts."
            )
        by_key: dict[str, dict[int, WeightShard]] = defaultdict(dict)
        for rank, theirs in sorted(
            plan.gather(dict(enumerate(e.weight_shard for e in held))).items()
        ):
            for key, each in theirs.items():
                by_key[key][rank] = WeightShard.decoded(each)
        on_host = collectives.all_gather_json(self._device == HOST, plan.group)
        found = self._schedule_for(list(by_key.values()), any(on_host))
        self._require_equal_replicas(plan, by_key)
        return found

    def _require_equal_replicas(
        self, plan: ParallelPlan, by_key: dict[str, dict[int, WeightShard]]
    ) -> None:
        """Replicas get one update, which would ruin shards whose attributes do not say so."""
        due, own = set(self._planned.tolist()) - self._compared, {}
        weights = {e.number: e.parameter for e in self._choice.known if e.number in due}
        new = {
            at: e.weight_shard
            for at, e in enumerate(self._held)
            if has_float_values(weights.get(e.weight_shard.number))
        }
        squares = squares_of([weights[each.number] for each in new.values()])
        for (at, weight_shard), total in zip(new.items(), squares, strict=True):
            ranks = [
                r for r, each in by_key[plan.keys[at]].items() if each.ranges == weight_shard.ranges
            ]
            own[at] = Comparison([total], tuple(zip(ranks)), TOLERANCE)
        for name, ranks, _ in find_diverged(plan, own, missing_is_zero=False):
            raise ValueError(
                f"'{name}' differs between ranks {ranks[0]} and {ranks[1]}, which should hold "
                "replicas of it. Set is_distributed=True (tensor parallel) or is_expert=True, or "
                "initialize it identically on all ranks."
            )
        self._compared |= due

    def _schedule_for(
        self, by_weight: list[dict[int, WeightShard]], is_on_host: bool = False
    ) -> _Schedule:
        budget = ELEMENTS_ON_HOST if is_on_host or self._device == HOST else ELEMENTS_ON_GPU
        return _Schedule(by_weight, self._is_shared, self._recipes, budget)
