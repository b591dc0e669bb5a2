"""Muon's part of a step. Ranks agree on a plan once, and again only when it changes."""

from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor
from paddle.distributed import get_rank, get_world_size

from paddle_moe import ops
from paddle_moe._paddle.runtime import HOST, current_device
from paddle_moe._paddle.tensors import device_of, has_float_values
from paddle_moe.clip.gradients import ClipCall
from paddle_moe.comm import collectives, process_groups
from paddle_moe.interop import calls, data_parallel, fleet_ties
from paddle_moe.optimizer.job import Job
from paddle_moe.optimizer.matrices import schedule
from paddle_moe.optimizer.matrices.choice import Choice
from paddle_moe.optimizer.matrices.holdings import Holding, Sharing, holdings_of
from paddle_moe.optimizer.matrices.pieces import find_matrices, require_equal_copies
from paddle_moe.optimizer.matrices.rounds import Round
from paddle_moe.optimizer.rules.muon import Recipe
from paddle_moe.optimizer.state import State
from paddle_moe.optimizer.update import Loaded
from paddle_moe.reduce import handshake, tracking
from paddle_moe.reduce.handshake import Flag

# What a rank works out in a round. A CPU is fastest within its cache, and a GPU needs more to fill.
ELEMENTS_ON_HOST, ELEMENTS_ON_GPU = 1 << 22, 1 << 25


class _Plan:
    def __init__(
        self, by_rank: dict[int, list[Holding]], recipes: dict[int, Recipe], budget: int
    ) -> None:
        self.number = crc32(repr(by_rank).encode()) % 2**30 + 1
        self.width = max((e.number // 8 + 1 for own in by_rank.values() for e in own), default=0)
        self.weights, matrices = find_matrices(by_rank)
        rank, size, team = get_rank(), get_world_size(), process_groups.alone()
        if len(by_rank) > 1:
            team = process_groups.split(schedule.teams_of(self.weights, size))
        members = set(team.ranks)
        own = [each for each in matrices if next(iter(each.weight.numbers)) in members]
        turns = schedule.turns_of(schedule.owners_of(own), budget, size)
        self.rounds = [Round(turn, team, rank, recipes) for turn in turns]
        rows = {rank: row for row, rank in enumerate(by_rank)}
        listed = [(w.index, rows[r], w.numbers[r]) for w in self.weights for r in w.steppers]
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


class MatrixStep:
    def __init__(self, state: State, choice: Choice) -> None:
        self._state, self._choice = state, choice
        self._plan: _Plan | None = None
        self._parameters = ops.ParameterList([])
        self._known: list[Tensor] = []
        self._signature: tuple[Any, ...] = ()
        self._holdings: list[Holding] = []
        self._recipes: dict[int, Recipe] = {}
        self._planned = np.zeros(0, int)  # the numbers of those
        self._compared: set[int] = set()  # with their copies
        self._is_shared, self._device = False, HOST
        fleet_ties.watch_pipelines()
        data_parallel.watch()

    def agree(
        self, job: Job, call: ClipCall, updaters: list[ops.Updater], refusal: Exception | None
    ) -> Exception | None:
        """Comes before any change. Ranks that work together raise together.

        A rank that works alone returns what it refuses, which its clip may have to tell others.
        """
        try:
            self._look(job, call, updaters)
            if not self._is_shared and refusal is None:
                self._plan = self._plan or self._plan_for({get_rank(): self._holdings})
                self._is_stepped = self._plan.stepped(np.packbits(self._loaded(updaters))[None])
        except Exception as error:
            refusal, self._signature = refusal or error, ()
        if self._is_shared:
            self._shake_hands(np.packbits(self._loaded(updaters)).tobytes(), refusal)
        return refusal

    def run(self, loaded: list[Loaded]) -> None:
        for each in () if self._plan is None else self._plan.rounds:
            if self._is_stepped[each.weights].any():
                each.run(loaded, self._is_stepped, self._device)

    def _loaded(self, updaters: list[ops.Updater]) -> NDArray[np.uint8]:
        own = np.zeros(self._choice.count, np.uint8)
        for each in updaters:
            loaded = np.frombuffer(each.loaded_matrices(), np.uint8)
            own[: len(loaded)] |= loaded
        return own

    def _look(self, job: Job, call: ClipCall, updaters: list[ops.Updater]) -> None:
        """Drops the plan if this rank's holdings have changed."""
        if calls.in_group_sharded_step():
            raise NotImplementedError(
                "Muon does not know how ZeRO stages 2 and 3 (group_sharded_parallel) divide its "
                "matrices. Use stage 1, by fleet's sharding_degree or DistributedOptimizer."
            )
        whole = Job.of(job.optimizer)
        parameters = whole.parameters() + self._known  # of which fleet leaves each rank only some
        if not self._signature:  # first, so that the others hear of what this rank refuses
            self._sharing(whole, call)
        by_group = [
            (
                Recipe.of(own),
                own("use_muon"),
                own("muon_exclude_patterns"),
                len(group.get("params", ())),
            )
            for group, own in zip(whole.groups, map(whole.option, whole.groups), strict=True)
        ]
        signature = (id(self._state.spans), len(tracking.reductions), by_group)
        is_same = signature == self._signature and self._parameters.changes(parameters) == []
        loaded = self._loaded(updaters)
        if is_same and loaded[self._planned].sum() == loaded.sum():
            return
        sharing = self._sharing(whole, call)
        self._spans = self._state.spans  # kept, so that its id is too
        holdings, self._recipes = holdings_of(whole, self._choice, self._spans, sharing)
        if holdings != self._holdings:
            self._holdings, self._plan = holdings, None
        self._planned = np.array([each.number for each in holdings if each.number >= 0], int)
        trained = [e for e in self._choice.known if e.number >= 0 and not e.parameter.stop_gradient]
        self._device = device_of(trained[0].parameter) if trained else current_device()
        self._signature, self._known = signature, [each.parameter for each in self._choice.known]
        self._parameters = ops.ParameterList(whole.parameters() + self._known)

    def _sharing(self, job: Job, call: ClipCall) -> Sharing:
        sharing = Sharing(job, call, [each.parameter for each in self._choice.known])
        if sharing.is_shared != self._is_shared:
            self._is_shared, self._plan = sharing.is_shared, None
        return sharing

    def _shake_hands(self, bits: bytes, refusal: Exception | None) -> None:
        world, plan = process_groups.world(), self._plan
        if plan is None or refusal is not None:
            answer = handshake.exchange(handshake.NO_PLAN, Flag(0), b"")
        else:
            answer = handshake.exchange(plan.number, Flag(0), bits[: plan.width])
        if plan is not None and answer is not None:
            self._is_stepped = plan.stepped(answer[1])
            return
        collectives.raise_together(refusal, world)
        self._plan = self._plan_together()
        handshake.make_room(self._plan.width)
        self._shake_hands(bits, None)

    def _plan_together(self) -> _Plan:
        self._plan, due = None, set(self._planned.tolist()) - self._compared
        new = {e.number: e.parameter for e in self._choice.known if e.number in due}
        new = {number: each for number, each in new.items() if has_float_values(each)}
        squares = ops.squared_l2_norm(new.values(), per_tensor=True).tolist() if new else []
        own = [self._device == HOST, self._holdings, list(zip(new, squares, strict=True))]
        found = collectives.all_gather_json(own, process_groups.world())
        on_host, holdings, squares = zip(*found, strict=True)
        by_rank = {rank: list(map(Holding.decoded, each)) for rank, each in enumerate(holdings)}
        plan = self._plan_for(by_rank, any(on_host))
        require_equal_copies(plan.weights, dict(enumerate(map(dict, squares))))
        self._compared |= due
        return plan

    def _plan_for(self, by_rank: dict[int, list[Holding]], is_on_host: bool = False) -> _Plan:
        is_on_host |= self._device == HOST
        return _Plan(by_rank, self._recipes, ELEMENTS_ON_HOST if is_on_host else ELEMENTS_ON_GPU)
