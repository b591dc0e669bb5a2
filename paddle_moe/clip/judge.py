"""Measures a step's gradients and decides on them: all of a clip but its way in."""

import math
import threading
import weakref
from collections import deque
from functools import cached_property, partial

from paddle_moe import ops
from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe._paddle.optimizers import Optimizer, stepped_parameters
from paddle_moe.clip import loss_scaling
from paddle_moe.clip.adaptive.states import RuleStates
from paddle_moe.clip.gradients import Gradients
from paddle_moe.clip.measure import Meter
from paddle_moe.clip.options import Options
from paddle_moe.clip.roles import Role, roles_by_tag
from paddle_moe.clip.verdict import SkipLog, Verdict
from paddle_moe.interop import calls, data_parallel, fleet_ties


class Judge:
    """A quiet one leaves it to others to count and report the steps that it skips."""

    def __init__(self, options: Options, is_quiet: bool = False) -> None:
        self.options, self.meter, self.lock = options, Meter(options), threading.RLock()
        self.rules = RuleStates(options.adaptive)
        self.skips = SkipLog("propagate" if is_quiet else options.nonfinite)
        self.last: Verdict | None = None
        self._users: deque[weakref.ref[Optimizer]] = deque(maxlen=32)  # of the last steps
        fleet_ties.watch_pipelines()
        data_parallel.watch()

    @cached_property
    def guard(self) -> "Judge":
        """A judge for the same ranks that only looks whether the groups of all clips are finite."""
        own = self.options
        ranks = own.is_expert_param_func, own.moe_group, own.layout
        return Judge(Options(*ranks, verify=own.verify), is_quiet=True)

    def refusal_of(self, gradients: Gradients) -> Exception | None:
        """What `verdict_for` would refuse on this rank. It does not communicate."""
        with self.lock:
            self.meter.follow(self.rules.history)
            return self.meter.prepare(gradients)

    @without_auto_cast()
    def verdict_for(
        self, gradients: Gradients, limit: float = math.inf, scale: bool = False
    ) -> Verdict:
        """Measures and decides, and with `scale` scales the gradients. Every rank must call it."""
        options, meter, call = self.options, self.meter, gradients.call
        with self.lock:
            _refuse_later_zero_stages()
            overflow = guard = None
            if call is not None:
                self._require_one_series(call.optimizer)
                loss_scaling.restore(call.optimizer, self)
                overflow, guard = loss_scaling.overflow(call.optimizer), call.guard
            meter.follow(self.rules.history)
            totals = meter.measure(gradients, limit, overflow if guard is None else guard.skip_flag)
            table, stand_ins = meter.table, meter.take_stand_ins()
            rule, adaptive = (
                (limit, options.order, options.skips_nonfinite),
                self.rules.on(table.device),
            )
            decided = table.decide(totals, meter.format.counted, *rule, scale, adaptive)
            name_of_tag = partial(_name_of_tag, table, [role for *_, role in stand_ins])
            self.last = Verdict(decided, totals, meter.format, table, name_of_tag, limit)
            self.skips.add(self.last, guard, has_other_ranks=meter.ownership.group is not None)
            return self.last

    def _require_one_series(self, optimizer: Optimizer) -> None:
        """A new optimizer may take over, but two with other parameters must not take turns."""
        if not self.options.adaptive:
            return
        recent = [each() for each in self._users]
        if optimizer in recent and recent[-1] not in (optimizer, None):
            own, theirs = (stepped_parameters(each) for each in (optimizer, recent[-1]))
            if {id(p) for p, _ in own} != {id(p) for p, _ in theirs}:
                raise ValueError(
                    "Two optimizers take turns with one clip, whose adaptive rules would take the "
                    "norms of both for one series. Give each optimizer a clip of its own."
                )
        self._users.append(weakref.ref(optimizer))


def _refuse_later_zero_stages() -> None:
    if calls.in_group_sharded_step():
        raise NotImplementedError(
            "The clip does not know how ZeRO stages 2 and 3 (group_sharded_parallel) divide the "
            "gradients, so its norm would be wrong. Use stage 1, by fleet's sharding_degree or "
            "DistributedOptimizer, or paddle.nn.ClipGradByGlobalNorm."
        )


def _name_of_tag(table: ops.GradientTable, stand_in_roles: list[Role], tag: int) -> str | None:
    role = roles_by_tag(table, stand_in_roles).get(tag)
    return None if role is None else role.name
