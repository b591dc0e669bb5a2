"""Checks the arguments of a save or a load, and finds all the training state in them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paddle
from paddle import nn

from paddle_moe import _checks
from paddle_moe._paddle.declarations import wrappers_and_model
from paddle_moe._paddle.optimizers import scheduler_of
from paddle_moe.checkpoint import optimizers, pending, settings, stateful, weights
from paddle_moe.comm import collectives, process_groups
from paddle_moe.layout.layout import Layout, common_layout, require_layout
from paddle_moe.layout.names import named_layers, remember_names
from paddle_moe.layout.spec import spec_of
from paddle_moe.sharding.engine import layout_of

OWN_SCHEDULER = "optimizer's scheduler"  # where another is given, and takes the label "scheduler"


@dataclass(frozen=True)
class CheckpointJob:
    """Lists all that one save or load covers: weights, optimizers, schedulers and other state."""

    folder: Path
    layout: Layout
    weights: list[weights.ModelTensor]
    optimizer_views: list[optimizers.OptimizerView]
    schedulers: dict[str, Any]
    stateful: list[stateful.Stateful]
    fixed_settings: settings.Settings
    adjustable_settings: settings.Settings
    running_statistics: list[str]  # names of weights that may differ between replicas
    optimizer_parts: list[Any]
    layers: list[str]  # their labels
    is_scheduler_given: bool


def find_job(
    path: Any, model: nn.Layer, optimizer: Any, layout: Any, scheduler: Any, scaler: Any
) -> CheckpointJob:
    """Finds all that has state in a call's arguments. Every rank must call it."""
    world = process_groups.world()
    with collectives.patiently(world):
        pending.finish()
        _checks.instance("scaler", scaler, paddle.amp.AmpScaler | None, "a GradScaler")
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path must name a folder, but is a {type(path).__name__}.")
        _checks.instance("model", model, nn.Layer, "a paddle.nn.Layer")
        *wrappers, model = wrappers_and_model(model)
        if layout is not None:
            require_layout(layout)
    layout = common_layout(layout or _layout_in(model))
    with collectives.patiently(world):
        remember_names(model)
        held = weights.weights_of(model, layout)
        parts = [] if optimizer is None else optimizers.parts_of(optimizer)
        optimizer_views = list(optimizers.views_of(parts, held))
        stepping = [each.optimizer for each in optimizer_views]
        schedulers = _schedulers(scheduler, list(map(scheduler_of, stepping)))
        # Schedulers come last, since an optimizer's set_state_dict sets its scheduler too.
        kept = [*stateful.of_layers(model, wrappers, held), *stateful.of_optimizers(parts)]
        kept += [
            k for each in optimizer_views for k in stateful.of_rate(each.label, each.optimizer)
        ]
        kept += stateful.of_clips(stepping, held)
        kept += [] if scaler is None else [stateful.of_scaler(scaler)]
        kept += [each for item in schedulers.items() for each in stateful.of_scheduler(*item)]
        kept += [
            stateful.of_idle_experts(each.label, each.optimizer, [w for w, _ in each.stepped])
            for each in optimizer_views
        ]
        job = CheckpointJob(
            Path(path).expanduser(),
            layout,
            held,
            optimizer_views,
            schedulers,
            kept,
            fixed_settings=settings.fixed(model),
            adjustable_settings=settings.adjustable(model, optimizer_views, schedulers),
            running_statistics=weights.running_statistics(model, held),
            optimizer_parts=parts,
            layers=[f"model.{name}" for name, _ in named_layers(model) if name],
            is_scheduler_given=scheduler is not None,
        )
    weights.add_names_on_other_stages(held, layout)
    return job


def _layout_in(model: nn.Layer) -> Layout | None:
    """A pipeline stage may have been put together from layers that were sharded one by one."""
    found = [*map(layout_of, model.sublayers(include_self=True))]
    found += [spec_of(each).layout for each in model.parameters()]
    return next(filter(None, found), None)


def _schedulers(given: Any, of_optimizers: list[Any]) -> dict[str, Any]:
    distinct = {id(each): each for each in (given, *of_optimizers) if each is not None}.values()
    for each in distinct:
        _checks.instance("scheduler", each, paddle.optimizer.lr.LRScheduler, "an LRScheduler")
    labels = ["scheduler", *[OWN_SCHEDULER] * (given is not None)]
    labels += [f"scheduler{n + 1}" for n in range(1, len(distinct))]
    return dict(zip(labels, distinct, strict=False))
