"""Gets and sets the unsharded state of schedulers, gradient clipping, layers and wrappers."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_moe._paddle.declarations import has_own, nested, undeclared_state
from paddle_moe._paddle.optimizers import (
    ClipGradBase,
    has_accumulators,
    option_of,
    param_groups,
    tables_of,
)
from paddle_moe._paddle.tensors import gradient_of, is_freed
from paddle_moe.checkpoint import values, weights
from paddle_moe.checkpoint.weights import ModelTensor
from paddle_moe.clip.base import GlobalNormClipBase
from paddle_moe.interop.paddle_optimizers import initial_rates
from paddle_moe.layout.names import live_entries, named_layers, registered_tensors
from paddle_moe.layout.spec import spec_of
from paddle_moe.reduce.grad_hooks import give_zero_gradient

Tree = dict[Any, Any]
RATE, GRADIENTS = "learning rate of ", "experts' gradients of "
_SETTERS = ("set_state_dict", "load_state_dict")
_SAVED_ELSEWHERE = ("master_weights", "LR_Scheduler")  # keys of Paddle's optimizers


@dataclass(frozen=True)
class Stateful:
    """Gets and sets the state of one object, which a checkpoint stores under `label`."""

    label: str
    owner: Any
    get: Callable[[], Tree]
    put: Callable[[Tree], object]
    may_differ: bool = False  # between ranks, with any rank's state as good as another's
    is_optional: bool = False  # a load without it, or without its state, loses nothing of note
    check: Callable[[], object] = lambda: None  # raises if `put` would not work
    merge: Callable[[Iterable[Tree]], Tree | None] = lambda _: None  # the states of different ranks
    mismatches: Callable[[Tree], Iterable[str]] = lambda _: ()  # about a state that was saved

    def undoer(self) -> Callable[[], None]:
        before = values.copied(self.get(), f"The state of {self.label}")
        fields = dict(vars(self.owner))

        def undo() -> None:
            vars(self.owner).update(fields)  # which may decide what the setter takes
            with suppress(Exception):  # a setter that has just failed may fail again
                self.put(before)
            vars(self.owner).clear()  # since a setter need not unset anything
            vars(self.owner).update(fields)

        return undo


def of_scheduler(label: str, scheduler: Any) -> Iterator[Stateful]:
    for path, each in nested(scheduler, paddle.optimizer.lr.LRScheduler, label).items():
        # An inner one is often in the outer one's state as well.
        yield Stateful(
            path, each, each.state_dict, each.set_state_dict, True, each is not scheduler
        )
        yield from _of_attributes(path, each, may_differ=True)


def of_rate(label: str, optimizer: Any) -> Iterator[Stateful]:
    """A learning rate that is a plain number, which `set_lr` may have changed during the run."""
    if (initial := initial_rates(optimizer)) is None:
        return

    def put(saved: Tree) -> None:
        optimizer.set_lr(initial.resume(saved, optimizer.get_lr()))

    def mismatches(saved: Tree) -> Iterator[str]:
        if not saved["is_certain"] and initial.differs_from(saved):
            yield (
                f"the learning rate was {saved['value']} and is now {optimizer.get_lr()}. If it "
                "came from set_lr, call that again"
            )

    yield Stateful(
        RATE + label,
        initial,
        lambda: initial.state(optimizer.get_lr()),
        put,
        may_differ=True,
        is_optional=True,
        mismatches=mismatches,
    )


def of_idle_experts(label: str, optimizer: Any, stepped: list[ModelTensor]) -> Stateful:
    """Which experts keep a gradient between steps, and so are stepped when they get no token.

    `clear_grad` leaves zeros, but a new process has None until an expert's first token.
    """
    specs = ((each, spec_of(each.tensor)) for each in stepped)
    experts = [each for each, spec in specs if spec.expert and not (spec.stacked or spec.frozen)]

    def get() -> Tree:
        kept = [] if getattr(optimizer, "drops_gradients", False) else experts
        names = [each.name for each in kept if gradient_of(each.tensor) is not None]
        return {"names": names} if names else {}

    def put(saved: Tree) -> None:
        names = set(saved.get("names", ()))
        for each in (each for each in experts if each.name in names):
            give_zero_gradient(each.tensor)

    def merge(states: Iterable[Tree]) -> Tree:
        return {"names": [name for each in states for name in each["names"]]}

    return Stateful(GRADIENTS + label, SimpleNamespace(), get, put, True, True, merge=merge)


def of_counts(label: str, layer: Any) -> Stateful:
    """The experts' token counts since the last `update_balance`, as one sum over all ranks."""

    def merge(states: Iterable[Tree]) -> Tree:
        listed = list(states)
        parts = [listed[0]["of all ranks"], *(each["own"][1] for each in listed if each["own"])]
        return {"of all ranks": list(map(sum, zip(*filter(None, parts), strict=True))), "own": None}

    return Stateful(
        label, layer, layer.pending_counts, layer.set_pending_counts, True, True, merge=merge
    )


def of_scaler(scaler: Any) -> Stateful:
    """Only the scale and its counts are loaded, so that the scaler's present arguments hold."""

    def get() -> Tree:
        state = scaler.state_dict()  # which is empty if it is turned off
        return {name: state[name] for name in ("scale", "incr_count", "decr_count") if state}

    def put(saved: Tree) -> None:
        own = scaler.state_dict() | saved
        for count, every in (
            ("incr_count", "incr_every_n_steps"),
            ("decr_count", "decr_every_n_nan_or_inf"),
        ):
            if every in own:  # Paddle acts only when the two are equal
                own[count] = min(own[count], own[every] - 1)
        scaler.load_state_dict(own)

    return Stateful("scaler", scaler, get, put)


def of_clips(optimizers: list[Any], saved: list[weights.ModelTensor]) -> Iterator[Stateful]:
    """The state of each clip that has a `state_dict`, inside any wrappers."""
    given = [
        option_of(each, group, "grad_clip")
        for each in optimizers
        for group in (*param_groups(each), {})
    ]
    found = {
        id(clip): clip
        for outer in given
        for clip in nested(outer, ClipGradBase, "").values()
        if has_own(clip, "state_dict")
    }
    for index, clip in enumerate(found.values()):
        label = f"clip{index + 1 if index else ''}"
        is_ours = type(clip).state_dict.__module__.startswith("paddle_moe.")
        if not isinstance(clip, GlobalNormClipBase):
            yield Stateful(label, clip, clip.state_dict, _setter(label, clip))
            continue
        yield Stateful(
            label,
            clip,
            partial(_clip_state, clip, saved),
            partial(_set_clip_state, clip, saved),
            may_differ=is_ours,
            is_optional=is_ours and not clip.adaptive,
            merge=_merged_clip_states,
            mismatches=partial(_clip_mismatches, clip),
        )


def of_optimizers(parts: list[Any]) -> Iterator[Stateful]:
    """What optimizers hold beside accumulators, master weights and a scheduler."""

    def accumulators() -> list[Tensor]:
        held = (tables_of(each).dicts() for each in parts if has_accumulators(each))
        return [tensor for dicts in held for each in dicts for tensor in each.values()]

    labels: list[str] = []
    for each in parts:
        kind = type(each).__name__
        labels.append(kind)
        label = kind if labels.count(kind) == 1 else f"{kind} {labels.count(kind)}"
        yield from _of_attributes(label, each)
        if has_own(each, "state_dict"):
            yield _of_the_rest(label, each, accumulators)


def of_layers(
    model: nn.Layer, wrappers: list[nn.Layer], saved: list[weights.ModelTensor]
) -> Iterator[Stateful]:
    """What layers hold beside weights. Paddle never asks a sublayer for that."""
    tensors, live = [each.tensor for each in saved], live_entries(model).keys()
    ids = set(map(id, tensors))
    for path, layer in named_layers(model):
        if hasattr(layer, "pending_counts"):
            yield of_counts(f"counts of model.{path}", layer)
        if not path:
            yield _of_the_rest("model", layer, lambda: tensors, live)
        elif has_own(layer, "state_dict"):
            own = registered_tensors(layer)
            names = [name for name, tensor in own.items() if id(tensor) in ids]
            yield _of_the_rest(f"model.{path}", layer, lambda: tensors, names)
    for each in wrappers:
        if has_own(each, "state_dict"):
            yield _of_the_rest(f"model's {type(each).__name__}", each, lambda: tensors, live)


def _of_attributes(label: str, thing: Any, may_differ: bool = False) -> Iterator[Stateful]:
    if names := undeclared_state(thing):
        yield Stateful(
            f"{label} attributes",
            thing,
            lambda: {name: vars(thing)[name] for name in names},
            lambda state: vars(thing).update({name: state[name] for name in names}),
            may_differ,
        )


def _of_the_rest(
    label: str, thing: Any, known: Callable[[], list[Tensor]], names: Container[str] = ()
) -> Stateful:
    """The part of a `state_dict` without the known tensors and the entries of those names."""
    anywhere = () if isinstance(thing, nn.Layer) else _SAVED_ELSEWHERE

    def split(tree: Mapping[Any, Any], places: set[Any], depth: int = 0) -> tuple[Tree, Tree]:
        elsewhere: Tree = {}
        rest: Tree = {}
        for key, value in tree.items():
            is_named = (key in names and depth == 0) or key in anywhere
            if is_named or (isinstance(value, Tensor) and _place(value) in places):
                elsewhere[key] = value
            elif isinstance(value, Mapping) and (inner := split(value, places, depth + 1))[0]:
                elsewhere[key] = inner[0]
                rest |= {key: inner[1]} if inner[1] else {}
            else:
                rest[key] = value
        return elsewhere, rest

    def halves() -> tuple[Tree, Tree]:
        return split(thing.state_dict(), set(map(_place, known())))

    def check() -> None:
        if not _lies_in_place(thing, halves()[1]):
            _setter(label, thing)

    def put(saved: Tree) -> None:
        elsewhere, rest = halves()
        if _lies_in_place(thing, rest) and rest.keys() == saved.keys():
            for key, tensor in rest.items():
                tensor.set_value(saved[key])
        else:
            _setter(label, thing)(_merged(elsewhere, saved))

    return Stateful(label, thing, lambda: halves()[1], put, check=check)


def _place(tensor: Tensor) -> object:
    """The same for a tensor and what `detach` gives of it."""
    has_memory = tensor.is_dense() and not is_freed(tensor) and 0 not in tensor.shape
    return (tensor.data_ptr(), *tensor.shape) if has_memory else id(tensor)


def _lies_in_place(thing: Any, rest: Tree) -> bool:
    """Whether it has no setter, and needs none, since it gives out its own tensors."""
    if any(has_own(thing, name) for name in _SETTERS):
        return False
    again = thing.state_dict()
    return all(isinstance(each, Tensor) and each is again.get(key) for key, each in rest.items())


def _merged(first: Tree, second: Tree) -> Tree:
    both = (key for key in first if isinstance(second.get(key), dict))
    return first | second | {key: _merged(first[key], second[key]) for key in both}


def _setter(label: str, thing: Any) -> Callable[[Tree], object]:
    for name in _SETTERS:
        if has_own(thing, name):
            return getattr(thing, name)
    raise TypeError(
        f"The state_dict of {label}, a {type(thing).__name__}, holds state that nothing could put "
        "back. Give the class a set_state_dict."
    )


def _clip_state(clip: Any, weights: list[ModelTensor]) -> Tree:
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


def _merged_clip_states(states: Iterable[Tree]) -> Tree | None:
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


def _clip_mismatches(clip: Any, saved: Tree) -> Iterator[str]:
    own, theirs = {type(rule).__name__ for rule in clip.adaptive}, saved.get("adaptive", {}).keys()
    yield from (f"it has no state for the clip's {name}" for name in sorted(own - theirs))
    yield from (f"the clip had {name}" for name in sorted(theirs - own))


def _set_clip_state(clip: Any, weights: list[ModelTensor], saved: Tree) -> None:
    given = dict(saved.get("adaptive", {}))
    if (rule := _ada_gc(saved)) is not None:
        histories = map(partial(_history_of, rule["history"]), weights)
        pairs = zip(weights, histories, strict=True)
        given["AdaGC"] = rule | {"history": {w.tensor.name: each for w, each in pairs}}
    state = {key: value for key, value in saved.items() if key != "adaptive"}
    if own := clip.state_dict().get("adaptive"):
        state["adaptive"] = {name: given.get(name, each) for name, each in own.items()}
    clip.set_state_dict(state)


def _history_of(saved: Tree, weight: ModelTensor) -> list[float]:
    by_expert: Tree = next((saved[name] for name in weight.names if name in saved), {})
    return [by_expert.get(expert, 0.0) for expert in _experts(weight)]


def _experts(weight: ModelTensor) -> list[str]:
    spec, ranges = spec_of(weight.tensor), weight.shard.ranges
    if not spec.stacked or not ranges:
        is_a_share = spec.expert and not spec.all_experts and spec.expert_number is None and ranges
        return [f"from {ranges[0][0][0]}" if is_a_share and ranges[0][0][0] else "all"]
    return [str(expert) for start, stop in weight.shard.ranges[0] for expert in range(start, stop)]


def _ada_gc(state: Tree) -> Tree | None:
    return state.get("adaptive", {}).get("AdaGC")
