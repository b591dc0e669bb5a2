"""The state of our clip. AdaGC's part is by parameter, and a rank knows only its own experts."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from paddle_moe.checkpoint.weights import Weight
from paddle_moe.layout.spec import spec_of

Tree = dict[Any, Any]


def state_of(clip: Any, weights: list[Weight]) -> Tree:
    """A clip's state, with each history under the model's names and the expert's number."""
    state = clip.state_dict() | {"clip_norm": clip.initial_clip_norms.state(clip.clip_norm)}
    if (rule := _ada_gc(state)) is not None:
        known = [(each, rule["history"].get(each.tensor.name, [])) for each in weights]
        if rule["history"] and not any(values for _, values in known):
            raise ValueError(
                "AdaGC's history is from another model's state_dict, so the checkpoint could not "
                "name it. Take a step before saving."
            )
        rule["history"] = {
            name: dict(zip(_experts(weight), values, strict=False))
            for weight, values in known
            if any(values)
            for name in weight.names
        }
    return state


def merged(states: Iterable[Tree]) -> Tree | None:
    """One state from those of all ranks. None if they differ in more than their histories."""
    variants = list(states)
    rules = list(map(_ada_gc, variants))
    if None in rules:
        return None
    history: Tree = {}
    for rule in filter(None, rules):
        for name, by_expert in rule["history"].items():
            history.setdefault(name, {}).update(by_expert)
        rule["history"] = history
    return variants[0] if all(each == variants[0] for each in variants) else None


def doubts(clip: Any, saved: Tree) -> Iterator[str]:
    own, theirs = {type(rule).__name__ for rule in clip.adaptive}, saved.get("adaptive", {}).keys()
    yield from (f"it has no state for the clip's {name}" for name in sorted(own - theirs))
    yield from (f"the clip had {name}" for name in sorted(theirs - own))


def put(clip: Any, weights: list[Weight], saved: Tree) -> None:
    given = dict(saved.get("adaptive", {}))
    if (rule := _ada_gc(saved)) is not None:
        histories = map(partial(_history_of, rule["history"]), weights)
        pairs = zip(weights, histories, strict=True)
        given["AdaGC"] = rule | {"history": {w.tensor.name: each for w, each in pairs}}
    state = {key: value for key, value in saved.items() if key != "adaptive"}
    if own := clip.state_dict().get("adaptive"):
        state["adaptive"] = {name: given.get(name, each) for name, each in own.items()}
    clip.set_state_dict(state)


def _history_of(saved: Tree, weight: Weight) -> list[float]:
    by_expert: Tree = next((saved[name] for name in weight.names if name in saved), {})
    return [by_expert.get(expert, 0.0) for expert in _experts(weight)]


def _experts(weight: Weight) -> list[str]:
    spec, ranges = spec_of(weight.tensor), weight.shard.ranges
    if not spec.stacked or not ranges:
        is_a_share = spec.expert and not spec.all_experts and ranges
        return [f"from {ranges[0][0][0]}" if is_a_share and ranges[0][0][0] else "all"]
    return [str(expert) for start, stop in weight.shard.ranges[0] for expert in range(start, stop)]


def _ada_gc(state: Tree) -> Tree | None:
    return state.get("adaptive", {}).get("AdaGC")
