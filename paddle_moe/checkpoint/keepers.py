"""State that is not cut: what schedulers, clips, layers and wrappers give in a `state_dict`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_moe import _paddle
from paddle_moe.checkpoint import weights

Tree = dict[Any, Any]
_SETTERS = ("set_state_dict", "load_state_dict")
_SAVED_ELSEWHERE = ("master_weights", "LR_Scheduler")  # keys of Paddle's optimizers


@dataclass(frozen=True)
class Keeper:
    label: str
    get: Callable[[], Tree]
    put: Callable[[Tree], object]
    may_differ: bool = False  # between ranks, with any rank's state as good as another's
    is_optional: bool = False  # a load without it, or without its state, loses nothing of note


def nested(thing: Any, kind: type, label: str) -> dict[str, Any]:
    """It and all of that kind that it holds, by paths that start with `label`."""
    found: dict[str, Any] = {}
    waiting = [(label, thing)]
    while waiting:
        path, each = waiting.pop(0)
        if isinstance(each, kind) and not any(each is known for known in found.values()):
            found[path] = each
            waiting += [(f"{path}.{name}", member) for name, member in _paddle.members(each)]
    return found


def of_scheduler(label: str, scheduler: Any) -> Iterator[Keeper]:
    yield Keeper(label, scheduler.state_dict, scheduler.set_state_dict, may_differ=True)
    for path, each in nested(scheduler, paddle.optimizer.lr.LRScheduler, label).items():
        yield from _of_attributes(path, each, may_differ=True)


def of_clips(optimizers: list[Any]) -> Iterator[Keeper]:
    """Of those that have a `state_dict`, inside whatever stands in for them or wraps them."""
    given = [
        _paddle.option(each, group, "grad_clip")
        for each in optimizers
        for group in (*_paddle.param_groups(each), {})
    ]
    clips = {
        id(clip): clip
        for outer in given
        for clip in nested(outer, _paddle.ClipGradBase, "").values()
        if _paddle.has_own(clip, "state_dict")
    }
    for index, clip in enumerate(clips.values()):
        label = f"clip{index + 1 if index else ''}"
        is_ours = type(clip).state_dict.__module__.startswith("paddle_moe.")
        yield Keeper(label, clip.state_dict, _setter(label, clip), is_ours, is_ours)


def of_optimizers(parts: list[Any]) -> Iterator[Keeper]:
    """Of what they keep beside accumulators, masters and a scheduler."""

    def accumulators() -> set[int]:
        held = (_paddle.state_dicts(each) for each in parts if _paddle.has_accumulators(each))
        return {id(tensor) for dicts in held for each in dicts for tensor in each.values()}

    labels: list[str] = []
    for each in parts:
        kind = type(each).__name__
        labels.append(kind)
        label = kind if labels.count(kind) == 1 else f"{kind} {labels.count(kind)}"
        yield from _of_attributes(label, each)
        if _paddle.has_own(each, "state_dict"):
            yield _of_the_rest(label, each, accumulators)


def of_layers(model: nn.Layer, saved: list[weights.Weight]) -> Iterator[Keeper]:
    """Of what they keep beside the weights. Paddle itself never asks a sublayer for that."""
    ids, live = {id(each.tensor) for each in saved}, weights.live_entries(model).keys()
    for path, layer in model.named_sublayers(include_self=True):
        if not path:
            yield _of_the_rest("model", layer, lambda: ids, live)
        elif _paddle.has_own(layer, "state_dict"):
            own = weights.registered_tensors(layer)
            names = [name for name, tensor in own.items() if id(tensor) in ids]
            yield _of_the_rest(f"model.{path}", layer, lambda: ids, names)


def _of_attributes(label: str, thing: Any, may_differ: bool = False) -> Iterator[Keeper]:
    if names := _paddle.undeclared_state(thing):
        yield Keeper(
            f"{label} attributes",
            lambda: {name: vars(thing)[name] for name in names},
            lambda state: vars(thing).update({name: state[name] for name in names}),
            may_differ,
        )


def _of_the_rest(
    label: str, thing: Any, known: Callable[[], set[int]], names: Any = _SAVED_ELSEWHERE
) -> Keeper:
    """Of a `state_dict` without the tensors of those ids and the entries of those names."""

    def split(tree: Mapping[Any, Any], ids: set[int]) -> tuple[Tree, Tree]:
        elsewhere, rest = {}, {}
        for key, value in tree.items():
            if key in names or id(value) in ids:
                elsewhere[key] = value
            elif isinstance(value, Mapping):
                elsewhere[key], inner = split(value, ids)
                if inner:
                    rest[key] = inner
            else:
                rest[key] = value
        return elsewhere, rest

    def get() -> Tree:
        rest = split(thing.state_dict(), known())[1]
        if rest and not _lies_in_place(thing, rest):
            _setter(label, thing)
        return rest

    def put(saved: Tree) -> None:
        elsewhere, rest = split(thing.state_dict(), known())
        if _lies_in_place(thing, rest) and rest.keys() == saved.keys():
            for key, tensor in rest.items():
                tensor.set_value(saved[key])
        else:
            _setter(label, thing)(_merged(elsewhere, saved))

    return Keeper(label, get, put)


def _lies_in_place(thing: Any, rest: Tree) -> bool:
    """Whether it has no setter, and needs none, since it gives out its own tensors."""
    if any(_paddle.has_own(thing, name) for name in _SETTERS):
        return False
    again = thing.state_dict()
    return all(isinstance(each, Tensor) and each is again.get(key) for key, each in rest.items())


def _merged(first: Tree, second: Tree) -> Tree:
    both = (key for key in first if isinstance(second.get(key), dict))
    return first | second | {key: _merged(first[key], second[key]) for key in both}


def _setter(label: str, thing: Any) -> Callable[[Tree], object]:
    for name in _SETTERS:
        if _paddle.has_own(thing, name):
            return getattr(thing, name)
    raise TypeError(
        f"The state_dict of {label}, a {type(thing).__name__}, holds state that nothing could put "
        "back. Give the class a set_state_dict."
    )
