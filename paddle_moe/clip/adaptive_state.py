"""Keeps the state of the adaptive clipping rules: on the device in a step, as numbers outside."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from paddle import Tensor

from paddle_moe import _checks, ops
from paddle_moe._paddle.tensors import float64_on_host, on_device
from paddle_moe.adaptive import AdaGC, AdaptiveRule, SkipSpikes, ZClip
from paddle_moe.comm import collectives
from paddle_moe.layout.plan import ParallelPlan
from paddle_moe.layout.spec import Spec
from paddle_moe.layout.topology import Topology


class Slots(NamedTuple):
    """Says which of AdaGC's per-tensor totals a gradient adds to, as core/slots.h has it."""

    first: int = -1
    size: int = 0
    begin: int = 0
    last: int = 0

    @classmethod
    def of(cls, spec: Spec, first: int, begin: int) -> "Slots":
        if (count := count_of(spec)) < 2:
            return cls(first)
        return cls(first, math.prod(spec.local_shape[1:]), begin, count - 1)


def count_of(spec: Spec) -> int:
    """Returns how many AdaGC slots a parameter takes: one, or one for each stacked expert."""
    return max(spec.local_shape[0], 1) if spec.stacked and spec.local_shape else 1


def require_numberable(specs: Sequence[Spec], names: Sequence[str]) -> None:
    """Raises unless every unsharded tensor and expert can get a slot of its own."""
    for name, times in Counter(names).items():
        if times > 1:
            raise ValueError(
                f"Two parameters have the name '{name}', one of them "
                f"'{specs[names.index(name)].name}'. Ranks tell whole tensors apart by name, so "
                "give each its own."
            )
    for spec in specs:
        is_spread = spec.shard is not None and spec.shard.shape[:1] != spec.shape[:1]
        if spec.stacked and is_spread and not (spec.expert or spec.expert_over_tp):
            raise ValueError(
                f"Parameter '{spec.name}' is_stacked, and its experts are spread over tp. Set "
                "mp_moe=True on it too."
            )


def number_tensors(plan: ParallelPlan) -> dict[str, range]:
    """Gives each whole tensor or expert of all ranks a slot, alike on all. The result is by key."""
    if not plan.is_matched:
        raise ValueError(
            f"Ranks with the same layers list different parameters: {plan.uneven} of them, by "
            "rank. Give them the same parameters, by name or in the same order."
        )
    slots, end = dict[str, range](), 0
    for each in chain.from_iterable(plan.lists().values()):
        span = slots.setdefault(each.key, range(end, end + each.details))
        end = max(end, span.stop)
        if len(span) != each.details:
            raise ValueError(
                f"Parameter '{each.name}' stacks {each.details} expert(s) on one rank, and "
                f"{len(span)} on another that shares it. Give it the same attributes on all ranks."
            )
    return slots


_KINDS = {
    ZClip: ops.RuleKind.Z_CLIP,
    AdaGC: ops.RuleKind.ADA_GC,
    SkipSpikes: ops.RuleKind.SKIP_SPIKES,
}
_FRESH: dict[str, dict[str, Any]] = {
    "ZClip": {"steps": 0, "mean": 0.0, "variance": 0.0},
    "AdaGC": {"steps": 0, "history": {}},
    "SkipSpikes": {"norms": []},
}


def checked(adaptive: Any) -> tuple[AdaptiveRule, ...]:
    """Returns a clip's `adaptive` argument as a tuple of rules, or raises."""
    is_list = isinstance(adaptive, list | tuple)
    rules = tuple(adaptive) if is_list else () if adaptive is None else (adaptive,)
    for rule in rules:
        if type(rule) not in _KINDS:
            raise TypeError(
                f"adaptive has {_checks.shown(rule)}. Give it rules of paddle_moe.adaptive, as in "
                "adaptive=ZClip() or adaptive=[SkipSpikes(), AdaGC()]."
            )
    if len({type(rule) for rule in rules}) < len(rules):
        raise ValueError("adaptive has two rules of one kind. Keep one of them.")
    return rules


class History:
    """Holds AdaGC's moving averages. Each rank keeps all tensors', and can name only its own."""

    def __init__(self, steps: int, waiting: dict[str, list[float]]) -> None:
        self.state = _State([steps])
        self.specs: dict[str, Spec] = {}  # of this rank's tensors that have slots, by Paddle's name
        self.spans: dict[str, range] = {}  # their slots
        self.slots = 0  # of all ranks
        self.is_outdated = True  # on all ranks together
        self.lacks_some = False  # of this rank's tensors
        self._waiting = waiting  # for parameters that have not been seen yet

    def by_name(self) -> dict[str, list[float]]:
        _, *values = self.state.values()
        return {name: values[at.start : at.stop] for name, at in self.spans.items()} | self._waiting

    def rename(self, names: dict[str, str]) -> None:
        """Gives its tensors other names, before its first step."""
        self._waiting = {names.get(name, name): each for name, each in self._waiting.items()}

    def matched(self, specs: dict[str, Spec]) -> dict[str, list[float]]:
        """Returns the saved averages of these parameters, which Paddle may have named anew."""
        known, counts = self.by_name(), {name: count_of(spec) for name, spec in specs.items()}
        if not self.slots and known and specs and known.keys().isdisjoint(specs):
            if list(map(len, known.values())) == list(counts.values()):
                return dict(zip(specs, known.values(), strict=True))
            raise ValueError(
                "AdaGC's state is of other parameters than these. Use save_checkpoint and "
                "load_checkpoint, which go by the model's names, or a new clip to start anew."
            )
        for name in known.keys() & specs.keys():
            if len(known[name]) != counts[name]:
                raise ValueError(
                    f"AdaGC's state has {len(known[name])} expert(s) for '{name}', and the "
                    f"parameter {counts[name]}. Use save_checkpoint and load_checkpoint, "
                    "which move it between layouts."
                )
        return known

    def renumber(
        self,
        specs: dict[str, Spec],
        known: dict[str, list[float]],
        topology: Topology,
        are_partial: bool,
    ) -> None:
        """Numbers the tensors, and shares any rank's averages. Every rank must call it."""
        listed = list(specs.values())
        counts = list(map(count_of, listed))
        plan = ParallelPlan(listed, topology, are_partial=are_partial, details=counts)
        slots = number_tensors(plan)
        values = [0.0] * sum(map(len, slots.values()))
        own = {at: known[name] for at, name in enumerate(specs) if name in known}
        for theirs in {id(each): each for each in plan.gather(own).values()}.values():
            for key, averages in theirs.items():
                for slot, value in zip(slots[key], averages, strict=False):
                    values[slot] = values[slot] or value
        steps = max(collectives.all_gather_json(self.state.values()[0], plan.group))
        self.state, self.specs, self.slots = _State([steps, *values]), specs, len(values)
        self.spans = {name: slots[key] for name, key in zip(specs, plan.keys, strict=True)}
        self._waiting = {n: each for n, each in known.items() if n not in specs and any(each)}
        self.is_outdated = self.lacks_some = False


class RuleStates:
    """Holds the state of a clip's adaptive rules, in their order."""

    def __init__(self, rules: Sequence[AdaptiveRule], saved: Any = None) -> None:
        """Raises if `saved` is not what `state_dict` gives for such rules."""
        self._rules = {type(rule).__name__: rule for rule in rules}
        self._states: dict[str, _State] = {}
        self.history: History | None = None
        if saved is not None:
            _require_keys("The state of the adaptive rules", saved, self._rules)
        for name, rule in self._rules.items():
            own = _FRESH[name] if saved is None else saved[name]
            _require_keys(f"The state of {name}", own, _FRESH[name])
            if isinstance(rule, SkipSpikes):
                norms = _numbers("norms", own["norms"])[-rule.window :]
                self._states[name] = _State([len(norms), *norms, *[0] * (rule.window - len(norms))])
                continue
            steps = _checks.integer("steps", own["steps"], least=0)
            if isinstance(rule, ZClip):
                moments = _numbers("mean and variance", [own["mean"], own["variance"]])
                self._states[name] = _State([steps, *moments])
            else:
                _checks.instance("history", own["history"], Mapping, "a dict")
                given = {str(k): _numbers("history", v) for k, v in own["history"].items()}
                self.history = History(steps, given)

    def on(self, device: int) -> list[tuple[ops.RuleKind, tuple[float, ...], Tensor]]:
        """The rules' states on that device, as the extension takes them."""
        return [
            (_KINDS[type(rule)], (*vars(rule).values(), 0)[:3], self._state_of(name).on(device))
            for name, rule in self._rules.items()
        ]

    def state_dict(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, rule in self._rules.items():
            count, *numbers = self._state_of(name).values()
            if isinstance(rule, SkipSpikes):
                oldest = int(count) % rule.window if count > rule.window else 0
                found[name] = {"norms": (numbers[oldest:] + numbers[:oldest])[: int(count)]}
            elif isinstance(rule, ZClip):
                found[name] = {"steps": int(count), "mean": numbers[0], "variance": numbers[1]}
            elif self.history is not None:
                found[name] = {"steps": int(count), "history": self.history.by_name()}
        return found

    def _state_of(self, name: str) -> "_State":
        return self.history.state if self.history and name == "AdaGC" else self._states[name]


class _State:
    """Holds one rule's numbers for core/adaptive.h: a list, until a step moves it to a device."""

    def __init__(self, values: list[float]) -> None:
        self._held: list[float] | Tensor = values

    def values(self) -> list[float]:
        return self._held if isinstance(self._held, list) else ops.Download(self._held).values()

    def on(self, device: int) -> Tensor:
        if isinstance(self._held, list):
            self._held = float64_on_host(self._held)
        self._held = on_device(self._held, device)
        return self._held


def _require_keys(what: str, given: Any, wanted: Mapping[str, Any]) -> None:
    _checks.instance(what, given, Mapping, "a dict")
    if given.keys() != wanted.keys():
        raise ValueError(
            f"{what} has {sorted(map(str, given))}, where this clip needs {sorted(wanted)}. Give "
            "the clip the rules that it is from, or take 'adaptive' out of the state to start anew."
        )


def _numbers(name: str, given: Any) -> list[float]:
    numbers = [_checks.real(name, each) for each in _checks.sequence(name, given, of="numbers")]
    if not all(0 <= each < math.inf for each in numbers):
        raise ValueError(f"The state's {name} must be finite, and 0 or more. Load another state.")
    return numbers
