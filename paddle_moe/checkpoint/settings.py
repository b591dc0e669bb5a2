"""Compares a saved run's hyperparameters with this job's, and applies a scheduler's new ones."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import paddle
from paddle import nn
from paddle.optimizer import lr
from paddle.regularizer import L1Decay, L2Decay

from paddle_moe import _checks
from paddle_moe._paddle.declarations import arguments_of, is_stock_layer, nested, scheduler_settings
from paddle_moe._paddle.fleet import clip_inside
from paddle_moe._paddle.optimizers import coefficient_of, default_options, option_of
from paddle_moe.checkpoint import values
from paddle_moe.checkpoint.optimizers import OptimizerView
from paddle_moe.layout.names import named_layers
from paddle_moe.sharding.engine import unsharded_attributes

Settings = dict[str, dict[str, Any]]
# Arguments that change no result, or that programs set anew from step to step.
_LEFT_OUT = {
    *("name", "dtype", "device", "weight_attr", "bias_attr", "sparse", "inplace", "verbose"),
    *("parameters", "learning_rate", "grad_clip", "multi_precision", "use_multi_tensor"),
    *("apply_decay_param_fun", "lr_ratio", "in_features", "out_features", "data_format"),
    *("num_expert", "world_size"),  # of Paddle's MoE gates, where they follow ep
}


def fixed(model: nn.Layer) -> Settings:
    """The layers' `checkpoint_settings`, which a load requires to match."""
    return {
        path: values.encode(
            layer.checkpoint_settings, f"checkpoint_settings of {path or 'the model'}"
        )
        for path, layer in named_layers(model)
        if hasattr(layer, "checkpoint_settings")
    }


def adjustable(
    model: nn.Layer, optimizer_views: list[OptimizerView], schedulers: dict[str, Any]
) -> Settings:
    """The hyperparameters that a user may change on purpose, and that a load only warns of."""
    found = [*_of_layers(model), *_of_schedulers(schedulers)]
    found += [each for view in optimizer_views for each in _of_optimizer(view)]
    return {label: plain for label, own in found if (plain := _comparable(own))}


def _of_layers(model: nn.Layer) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for path, layer in named_layers(model):
        own = arguments_of(layer)
        own |= {name: old for name, old in unsharded_attributes(layer).items() if name in own}
        if own.get("padding_idx") is not None and "num_embeddings" in own:
            own["padding_idx"] %= own["num_embeddings"]
        is_users = not type(layer).__module__.startswith("paddle")
        is_function = path and is_users and not layer.parameters()
        if (is_stock_layer(layer) or is_function) and not layer.sublayers():
            own["class"] = type(layer).__name__
        given = getattr(layer, "adjustable_settings", {})
        _checks.instance(f"adjustable_settings of {path or 'the model'}", given, Mapping, "a dict")
        yield f"model.{path}".rstrip("."), _without_left_out(own) | dict(given)


def _of_schedulers(schedulers: dict[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for label, outer in schedulers.items():
        for path, each in nested(outer, paddle.optimizer.lr.LRScheduler, label).items():
            yield path, scheduler_settings(each) | {"class": type(each).__name__}


def _of_optimizer(view: OptimizerView) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """An optimizer's settings by weight, so that it does not matter how those are grouped."""
    optimizer = view.optimizer
    arguments = arguments_of(optimizer)
    chooses = arguments.get("apply_decay_param_fun")
    common = arguments | default_options(optimizer)
    for weight, group in view.stepped:
        own = _without_left_out(common | {name: group[name] for name in common.keys() & group})
        decay = own.get("weight_decay") if chooses is None or chooses(weight.tensor.name) else None
        if isinstance(decay, L1Decay | L2Decay):
            decay = coefficient_of(decay) * (-1 if isinstance(decay, L1Decay) else 1)
        derived = {"weight_decay": decay or 0, "rate factor": group.get("learning_rate", 1.0)}
        derived["own rate factor"] = getattr(weight.tensor, "optimize_attr", {}).get(
            "learning_rate"
        )
        clip = clip_inside(option_of(optimizer, group, "grad_clip"))
        if type(clip).__module__.startswith("paddle."):  # ours knows what the run has changed
            derived["clip_norm"] = getattr(clip, "clip_norm", None)
        yield f"{view.label} of {weight.name}", own | derived


def _without_left_out(own: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in own.items() if name not in _LEFT_OUT}


def _comparable(own: Mapping[str, Any]) -> dict[str, Any]:
    """Functions go by their names. Other objects cannot be compared with those of another run."""
    found = {}
    for name, value in own.items():
        with suppress(TypeError, ValueError):
            found[str(name)] = values.encode(_name_of(value) if callable(value) else value, name)
    return found


def _name_of(function: Any) -> Any:
    if isinstance(function, partial):
        options = ", ".join(f"{k}={_checks.shown(v)}" for k, v in function.keywords.items())
        return f"{_name_of(function.func)}({options})"
    return getattr(function, "__name__", function)


def require_same(own: Settings, saved: dict[str, list[Any]], source: object) -> None:
    for path, ours in own.items():
        if values.plain(ours) not in (theirs := values.plain(saved.get(path, [ours]))):
            raise ValueError(
                f"{source} is of another model: {path or 'it'} has {theirs[0]}, not "
                f"{values.plain(ours)}. Build the model as it was saved."
            )


def changes(own: Settings, saved: dict[str, list[Any]]) -> list[str]:
    """The changed settings: each kind once, with the first place that has it."""
    places: dict[tuple[str, str], list[str]] = {}
    for label, ours in own.items():
        for name, value in values.plain(ours).items():
            theirs = [each[name] for each in values.plain(saved.get(label, [])) if name in each]
            if theirs and value not in theirs and repr(value) not in map(repr, theirs):
                places.setdefault((name, f"{theirs[0]!r} and is now {value!r}"), []).append(label)
    return [
        f"{name} of {labels[0]}{f' and {len(labels) - 1} more' if labels[1:] else ''} was {change}"
        for (name, change), labels in places.items()
    ]


def recompute_rate(scheduler: Any, has_changed: bool, saved_base: Any) -> None:
    """Gives a scheduler that has been loaded the rate that its present arguments call for.

    Paddle saves the last rate beside the step, and would use it for one more step, or for ever. A
    function among the arguments may be another, even where nothing seems changed.
    """
    parts = nested(scheduler, lr.LRScheduler, "").values()
    if not has_changed and not all(type(e).get_lr.__module__ == lr.__name__ for e in parts):
        return
    step, saved = scheduler.last_epoch, scheduler.last_lr
    if isinstance(scheduler, lr.ReduceOnPlateau):
        if has_changed and isinstance(saved_base, float) and saved_base:
            scheduler.last_lr = max(saved * scheduler.base_lr / saved_base, scheduler.min_lr)
        return
    if has_changed and isinstance(scheduler, lr.CosineAnnealingWarmRestarts):
        scheduler.step(step)
        return
    before = [each.last_lr for each in parts]
    for each in parts:
        each.last_lr = math.nan  # which shows whether a rate follows from the one before
    scheduler.last_lr = scheduler.get_lr()
    is_recursive = math.isnan(scheduler.last_lr)
    for each, rate in zip(parts, before, strict=True):
        if math.isnan(each.last_lr):
            each.last_lr = each.base_lr if has_changed else rate
    if is_recursive and has_changed:
        for scheduler.last_epoch in range(step + 1):
            scheduler.last_lr = scheduler.get_lr()
