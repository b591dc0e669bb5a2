"""The state of a clip's adaptive rules: on the device in a step, and as plain numbers outside."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from paddle import Tensor

from paddle_moe import _checks, ops
from paddle_moe._paddle.tensors import float64_on_host, on_device
from paddle_moe.adaptive import AdaGC, AdaptiveRule, SkipSpikes, ZClip
from paddle_moe.clip.adaptive.slots import Directory, Entry
from paddle_moe.comm import collectives
from paddle_moe.comm.collectives import Group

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
    """AdaGC's. Every rank keeps that of all whole tensors, and can name only its own."""

    def __init__(self, steps: int, waiting: dict[str, list[float]]) -> None:
        self.state = _State([steps])
        self.directory: Directory | None = None
        self.is_outdated = True  # on all ranks together
        self.lacks_some = False  # of this rank's tensors
        self._waiting = waiting  # for parameters that have not been seen yet

    @property
    def slots(self) -> int:
        return 0 if self.directory is None else len(self.directory.values)

    def by_name(self) -> dict[str, list[float]]:
        _, *values = self.state.values()
        spans = {} if self.directory is None else self.directory.spans
        return {name: values[at.start : at.stop] for name, at in spans.items()} | self._waiting

    def rename(self, names: dict[str, str]) -> None:
        """Gives its tensors other names, before its first step."""
        self._waiting = {names.get(name, name): each for name, each in self._waiting.items()}

    def matched(self, entries: dict[str, Entry]) -> dict[str, list[float]]:
        """What is known of these. Paddle names a second model of the same kind in another way."""
        known, counts = self.by_name(), [entry.experts for entry in entries.values()]
        if self.directory is None and known and entries and known.keys().isdisjoint(entries):
            if list(map(len, known.values())) == counts:
                return dict(zip(entries, known.values(), strict=True))
            raise ValueError(
                "AdaGC's state is of other parameters than these. Use save_checkpoint and "
                "load_checkpoint, which go by the model's names, or a new clip to start anew."
            )
        for name in known.keys() & entries.keys():
            if len(known[name]) != entries[name].experts:
                raise ValueError(
                    f"AdaGC's state has {len(known[name])} expert(s) for '{name}', and the "
                    f"parameter {entries[name].experts}. Use save_checkpoint and load_checkpoint, "
                    "which move it between layouts."
                )
        return known

    def agree(
        self,
        entries: dict[str, Entry],
        known: dict[str, list[float]],
        group: Group,
        are_parts: bool,
    ) -> None:
        """Numbers the whole tensors. Every rank must call it."""
        self.directory = Directory(entries, group, known, are_parts)
        steps = max(collectives.all_gather_json(self.state.values()[0], group))
        self.state = _State([steps, *self.directory.values])
        self._waiting = {n: each for n, each in known.items() if n not in entries and any(each)}
        self.is_outdated = self.lacks_some = False


class RuleStates:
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
    """The numbers of a rule in core/adaptive.h."""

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
