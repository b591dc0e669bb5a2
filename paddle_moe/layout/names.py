"""Finds the tensors of a model, or of a `parameters` argument, and keeps their names."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe._paddle.declarations import every_sublayer
from paddle_moe.layout import expert_lists
from paddle_moe.layout.expert_lists import global_name

on_layer: list[Callable[[Any], None]] = []  # called with each layer of a model that we are given

_LAYER_KINDS: dict[str, tuple[type, ...]] = {
    "linear": (paddle.nn.Linear,),
    "embedding": (paddle.nn.Embedding,),
    "convolution": tuple(
        getattr(paddle.nn, f"Conv{axes}D{way}") for axes in "123" for way in ("", "Transpose")
    ),
}


def named(parameters: Any) -> list[tuple[str, Tensor]]:
    """The global names and parameters of a layer or a collection. A tied parameter comes once."""
    if isinstance(parameters, paddle.nn.Layer):
        _note_layers(parameters)
        parameters = parameters.named_parameters()
    elif isinstance(parameters, Mapping):
        parameters = parameters.items()
    found: dict[int, tuple[str | None, Tensor]] = {}
    for index, item in enumerate(_checks.sequence("parameters", parameters, of="parameters")):
        name, parameter = item if _is_named(item) else (None, item)
        _checks.instance(f"parameters[{index}]", parameter, Tensor, "a parameter")
        _checks.has_storage(f"Parameter '{name or parameter.name}'", parameter)
        found.setdefault(id(parameter), (name, parameter))
    remembered([each if name is None else (name, each) for name, each in found.values()])
    return [(global_name(name, each) if name else each.name, each) for name, each in found.values()]


def remember_names(model: paddle.nn.Layer) -> None:
    """Keeps the model's names for messages: 'h.3.mlp.experts.w1', and not 'experts_1.w_0'."""
    _note_layers(model)
    remembered(list(model.named_parameters()))


def remembered(parameters: list[Any]) -> list[Any]:
    """The items without their names, which are kept."""
    bare = [each[1] if _is_named(each) else each for each in parameters]
    expert_lists.mark_lists_with(bare)
    for name, parameter in filter(_is_named, parameters):
        _remember_name(parameter, name)
    return bare


def named_layers(model: paddle.nn.Layer) -> list[tuple[str, paddle.nn.Layer]]:
    """The model and its sublayers, by their global names."""
    found: dict[object, tuple[str, paddle.nn.Layer]] = {}
    for path, each in every_sublayer(model):
        # Which expert is the first to have a shared layer depends on ep, so it comes under each.
        key = path if expert_lists.is_in_expert(each) else id(each)
        found.setdefault(key, (global_name(path, each), each))
    return list(found.values())


def registered_tensors(layer: paddle.nn.Layer) -> dict[str, Tensor]:
    return {
        f"{path}.{name}".lstrip("."): tensor
        for path, each in layer.named_sublayers(include_self=True)
        for listing in (each.named_parameters, each.named_buffers)
        for name, tensor in listing(include_sublayers=False)
    }


def live_entries(model: paddle.nn.Layer) -> dict[str, Any]:
    """The entries of a model's `state_dict` that are its own tensors, and not made for the call."""
    first, second, registered = model.state_dict(), model.state_dict(), registered_tensors(model)
    # A hook of Paddle's, for one, gives copies in another type.
    found = {n: each if each is second.get(n) else registered.get(n) for n, each in first.items()}
    return {name: each for name, each in found.items() if isinstance(each, Tensor)}


def merged_names(lists: Sequence[Sequence[str]]) -> list[str]:
    """Merges ranks' lists. Names that only some have go where they stand among the common ones."""
    common, places = set(lists[0]).intersection(*lists), dict[str, tuple[int, ...]]()
    for rank, names in enumerate(lists):
        before = accumulate(name in common for name in names)
        for at, (name, count) in enumerate(zip(names, before, strict=True)):
            places.setdefault(name, (count, name not in common, rank, at))
    return sorted(places, key=places.__getitem__)


def layer_kind_of(parameter: Any) -> str | None:
    """One of `_LAYER_KINDS` or "other", by its layer's class. None if we never saw its model."""
    return getattr(parameter, "layer_kind", None)


def _is_named(item: object) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)


def _note_layers(model: paddle.nn.Layer) -> None:
    for layer in model.sublayers(include_self=True):
        expert_lists.mark(layer)
        for listener in on_layer:
            listener(layer)
        if isinstance(layer, paddle.nn.Embedding):
            layer.weight.is_embedding = True
        kind = next((name for name, kinds in _LAYER_KINDS.items() if isinstance(layer, kinds)), "")
        for parameter in layer.parameters(include_sublayers=False):
            # A layer that only borrows a weight says less than the one that computes with it.
            parameter.layer_kind = kind or layer_kind_of(parameter) or "other"
    expert_lists.require_untied(model)


def _remember_name(parameter: Tensor, name: str) -> None:
    name = global_name(name, parameter)
    # The name in a whole model ends in the name in a part of it, and says more.
    if not f".{getattr(parameter, 'name_in_model', '')}".endswith(f".{name}"):
        parameter.name_in_model = name
