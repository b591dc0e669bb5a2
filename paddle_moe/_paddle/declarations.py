"""Finds the state and the arguments of Paddle's optimizers, schedulers and layers."""

import inspect
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import paddle

# State that is neither an accumulator nor, as it is, in the class's state_dict.
_UNDECLARED = {
    "CosineAnnealingWarmRestarts": ("T_cur", "T_i"),
    "LookAhead": ("_global_step_var",),
    "ReduceOnPlateau": ("best",),  # whose type decides how later losses are rounded against it
}
# Accumulators that are one number for the whole parameter, even if that has one element too.
_SCALARS = {
    "ASGD": ("m",),
    "Adam": ("beta1_pow_acc", "beta2_pow_acc"),
    "AdamW": ("beta1_pow_acc", "beta2_pow_acc"),
    "Adamax": ("beta1_pow_acc",),
    "Lamb": ("beta1_pow_acc", "beta2_pow_acc"),
    "ModelAverage": ("num_accumulates", "old_num_accumulates", "num_updates"),
}
# Accumulators with one more axis in front of the parameter's.
_STACKS = {"ASGD": ("y",)}
# Accumulators that a later step writes back to the parameter.
_WEIGHT_COPIES = {"LookAhead": ("slow",)}
_KEPT_AS = {"kernel_size": "ksize", "weight_decay": "regularization"}
# Their state_dict holds nothing but registered tensors, accumulators and the scheduler's.
_PLAIN = ("paddle.optimizer.optimizer", "paddle.nn.", "paddle.distributed.", "paddle_moe.optimizer")


def stock_class(thing: Any) -> type | None:
    """The nearest of Paddle's own classes that the object is an instance of, if any."""
    kind: type = type(thing)
    return next(iter(_stock_classes(kind)), None)


@cache
def _stock_classes(kind: type) -> list[type]:
    return [each for each in kind.__mro__ if each.__module__.startswith("paddle.")]


def _listed(table: Mapping[str, tuple[str, ...]], thing: Any) -> list[str]:
    kind: type = type(thing)
    return [name for each in _stock_classes(kind) for name in table.get(each.__name__, ())]


def undeclared_state(thing: Any) -> list[str]:
    """The names of the attributes that hold state which `state_dict` leaves out."""
    return _listed(_UNDECLARED, thing)


def scalar_state(optimizer: Any) -> list[str]:
    return _listed(_SCALARS, optimizer)


def stacked_state(optimizer: Any) -> list[str]:
    return _listed(_STACKS, optimizer)


def copies_of_weight(optimizer: Any) -> list[str]:
    return ["master", *_listed(_WEIGHT_COPIES, optimizer)]


def has_own(thing: Any, method: str) -> bool:
    """Whether its class gives `state_dict` or a setter of it a meaning beyond the usual one."""
    owner = next((kind for kind in type(thing).__mro__ if method in vars(kind)), None)
    return owner is not None and not owner.__module__.startswith(_PLAIN)


def members(thing: Any) -> Iterator[tuple[str, Any]]:
    """An object's attributes, with the items of lists and dicts in their place."""
    for name, value in getattr(thing, "__dict__", {}).items():
        if isinstance(value, dict):
            yield from ((f"{name}.{key}", each) for key, each in value.items())
        elif isinstance(value, list | tuple):
            yield from ((f"{name}.{index}", each) for index, each in enumerate(value))
        else:
            yield name, value


def nested(thing: Any, kind: type, label: str) -> dict[str, Any]:
    """The object and all of that kind that it holds, by paths that start with `label`."""
    found: dict[str, Any] = {}
    waiting = [(label, thing)]
    while waiting:
        path, each = waiting.pop(0)
        if isinstance(each, kind) and not any(each is known for known in found.values()):
            found[path] = each
            waiting += [(f"{path}.{name}", member) for name, member in members(each)]
    return found


@cache
def _argument_names(kind: type) -> list[str]:
    return list(inspect.signature(kind).parameters)


def arguments_of(thing: Any) -> dict[str, Any]:
    """The arguments of an object's Paddle class, as far as it has kept them."""
    fields, kind = vars(thing), stock_class(thing)
    names = [] if kind is None else _argument_names(kind)
    keys = ((name, key) for name in names for key in (_KEPT_AS.get(name), f"_{name}", name))
    return {name: fields[key] for name, key in keys if key in fields}


def scheduler_settings(scheduler: Any) -> dict[str, Any]:
    others = {*scheduler.state_dict(), *undeclared_state(scheduler), "verbose", "keys", "_var_name"}
    found = {name: value for name, value in vars(scheduler).items() if name not in others}
    if type(scheduler) is stock_class(scheduler):
        return found
    # The user's other attributes may be worked out anew in each step.
    given = {
        "base_lr",
        *(n for kind in type(scheduler).__mro__[:-1] for n in _argument_names(kind)),
    }
    return {name: value for name, value in found.items() if name.lstrip("_") in given}


def is_stock_layer(layer: paddle.nn.Layer) -> bool:
    return type(layer).__module__.startswith("paddle.nn.")


def batch_statistics(layer: paddle.nn.Layer) -> list[paddle.Tensor]:
    is_norm = "BatchNorm" in getattr(stock_class(layer), "__name__", "")
    return [layer._mean, layer._variance] if is_norm else []


def wrappers_and_model(model: paddle.nn.Layer) -> list[paddle.nn.Layer]:
    """DataParallel and fleet's wrappers, from the outside in, and last the model inside them."""
    kind, layers = stock_class(model), model._sub_layers
    is_wrapper = kind is not None and kind.__module__.startswith("paddle.distributed.")
    inner = layers.get("_layers", layers.get("_layer")) if is_wrapper else None
    return [model] if inner is None else [model, *wrappers_and_model(inner)]


def every_sublayer(layer: paddle.nn.Layer, path: str = "") -> Iterator[tuple[str, paddle.nn.Layer]]:
    """It and its sublayers, a shared one under each path. Paddle 2.6 gives only the first."""
    yield path, layer
    for key, each in layer._sub_layers.items():
        if each is not None:
            yield from every_sublayer(each, f"{path}.{key}" if path else key)


def own_tensors(layer: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    """Its parameters and buffers under each of their names, without those of sublayers."""
    listed = (*layer._parameters.items(), *layer._buffers.items())
    return {name: each for name, each in listed if each is not None}
