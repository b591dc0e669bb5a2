"""Loads a checkpoint, and adapts one of format version 1 to the job.

Nothing changes until every rank has read and checked all that it needs.
"""

import os
import re
from contextlib import ExitStack
from typing import Any

import paddle
from paddle import nn

from paddle_moe import _warnings
from paddle_moe._paddle.declarations import undeclared_state
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe.checkpoint import manifest, random_state, stateful, values
from paddle_moe.checkpoint.job import OWN_SCHEDULER, CheckpointJob, find_job
from paddle_moe.checkpoint.pieces import PieceReader
from paddle_moe.checkpoint.restoring import LoadPlan
from paddle_moe.comm import collectives
from paddle_moe.layout.layout import Layout

_WRAPPER = "_layers."  # what DataParallel and fleet's wrappers call the model


@without_auto_cast()
def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Layer,
    optimizer: Any = None,
    layout: Layout | None = None,
    *,
    scheduler: Any = None,
    scaler: Any = None,
) -> dict[str, Any]:
    """Loads what `save_checkpoint` saved on any parallel layout. Every rank must call it.

    If anything is missing or does not fit, all ranks raise and nothing has changed. If another job
    replaces the checkpoint meanwhile, the load starts again, up to 20 times.

    - A bf16 or fp16 checkpoint with master weights loads into an fp32 model as those master
      weights.
    - After a load without `optimizer`, or of a checkpoint without master weights, an existing
      optimizer goes on from the loaded weights, whatever master weights it had.
    - On another layout, the random generators are seeded anew from the saved ones. Ranks draw
      different numbers along each of `dp`, `tp` and `pp` where they did before, and otherwise the
      same. Along an axis that had one rank, they differ if this job has seeded them differently.

    Where this job's arguments differ from the saved run's, this job's hold:

    - The load warns of a changed `top_k`, activation or dropout rate, or argument of one of
      Paddle's layers, optimizers or schedulers. It also warns of weights that are no longer tied,
      and of state that only the checkpoint or only this job has.
    - A scheduler resumes at its saved step, with its present arguments. With other betas, Adam's
      bias correction goes on from that of the saved moments.
    - A learning rate from `set_lr`, or a `clip_norm` that the run has set, is restored if this job
      starts from the same value as the saved run did. That value is the constructor's argument, or
      the last one set before the first step.
    - `set_lr` on Paddle's own optimizers is seen once the process has made a `Layout`, a clip or an
      optimizer of ours. If it has made none, this job keeps its own rate, and the load warns if
      that differs.

    Args:
        path: The checkpoint's folder.
        model: The model, sharded already.
        optimizer: Without it, only the weights are loaded, and no random state.
        layout: The parallel layout: by default the model's, and then fleet's.
        scheduler: A learning rate scheduler that the optimizer does not hold.
        scaler: The `GradScaler` that does the loss scaling.

    Returns:
        The `extras` that were saved.

    Raises:
        FileNotFoundError: The folder holds no checkpoint, or lacks one of its files.
        ValueError: The checkpoint is damaged, or the ranks find different ones. Or it has other
            names, shapes, dtypes or `checkpoint_settings`, such as `n_head`, or another class of
            optimizer or scheduler. Or it has different values for weights that the model ties, or
            master weights for an optimizer with `multi_precision=False`.
    """
    job = find_job(path, model, optimizer, layout, scheduler, scaler)
    return manifest.folder_at(job.folder).read(
        lambda: _load(job), job.layout.world, may_repeat=False
    )


def _load(job: CheckpointJob) -> dict[str, Any]:
    world, path = job.layout.world, job.folder / manifest.NAME
    with collectives.patiently(world):
        content = manifest.read(path)
    given = collectives.all_gather_json([content["digest"], str(job.folder)], world)
    for rank, (digest, folder) in enumerate(given):
        if digest != given[0][0]:
            raise ValueError(
                f"Rank 0 finds one checkpoint in {given[0][1]}, and rank {rank} a different one "
                f"in {folder}. Give every rank the same."
            )
    own = [name for each in job.weights for name in each.names]
    own_labels = [each.label for each in job.stateful] + job.layers
    for view in job.optimizer_views:
        own_labels.append(view.label)
        own_labels += [f"{view.label}/{n}" for weight, _ in view.stepped for n in weight.names]
    names, labels = (
        {name for _, each in collectives.all_gather_distinct(listed, world) for name in each}
        for listed in (own, own_labels)
    )
    streams = collectives.all_gather_json(random_state.digests(random_state.current()), world)
    with ExitStack() as undo:
        with collectives.patiently(world):
            if content["version"] == 1:
                _adapt_version_1(job, content, names)
            if OWN_SCHEDULER in content["schedulers"] and not job.is_scheduler_given:
                _take_the_optimizers_scheduler(content)
            reader = PieceReader(job.folder, content)
            reader.check_files(slice(job.layout.rank, None, job.layout.world_size))
            plan = LoadPlan(job, content, reader, undo)
            plan.prepare(names)
            plan.prepare_random_state(random_state.pattern(streams, job.layout.grid))
            extras = values.plain(content["extras"])
        mismatches = plan.mismatches + _unclaimed(content, labels)
        found = collectives.all_gather_distinct(mismatches, world)
        # Before anything changes, since a warning may be an error.
        if mismatches := list(dict.fromkeys(mismatch for _, each in found for mismatch in each)):
            _warnings.warn(
                f"The run will not go on as the one in {job.folder} would have: "
                f"{'; '.join(mismatches[:10])}. If that is not on purpose, set it up as it was."
            )
        with collectives.patiently(world):
            plan.put_states()
        undo.pop_all()
    with collectives.patiently(world):
        plan.finish()
    return extras


def _take_the_optimizers_scheduler(content: manifest.Manifest) -> None:
    for field in ("schedulers", "state", "adjustable"):
        content[field] = {
            re.sub(r"^scheduler\b", "given scheduler", label).replace(
                OWN_SCHEDULER, "scheduler"
            ): each
            for label, each in content[field].items()
        }


def _unclaimed(content: manifest.Manifest, labels: set[str]) -> list[str]:
    """Describes the saved state that the job does not load. Without an optimizer, the model's."""
    saved = {
        label: f"the state of {label}"
        for label, variants in content["state"].items()
        # A job may do without a clip that has nothing but its options.
        if variants[0]["value"].keys() - {"skipped_steps", "clip_norm"}
        if not label.startswith((stateful.RATE, stateful.GRADIENTS))  # parts of an optimizer's
    }
    ties = {name: names for names in content["tied"] for name in names}
    for key in content["tensors"]:
        label, _, name = key.rpartition("/")[0].partition("/")
        if label not in content["optimizers"]:
            continue
        if label not in labels:
            saved[label] = f"the state of {content['optimizers'][label]['type']}"
        elif labels.isdisjoint(f"{label}/{each}" for each in ties.get(name, [name])):
            saved[f"{label}/{name}"] = f"the optimizer's state for {name}"
    mismatches = [
        f"nothing here takes {what}"
        for label, what in saved.items()
        if label not in labels and ("optimizer" in labels or label.startswith("model"))
    ]
    return mismatches + [
        f"{label} was a {variants[0]['class']} and is gone"
        for label, variants in content["adjustable"].items()
        if label.startswith("model.") and label not in labels and "class" in variants[0]
    ]


def _adapt_version_1(job: CheckpointJob, content: manifest.Manifest, names: set[str]) -> None:
    """Renames and completes a manifest of version 1. `names` are of all stages' weights."""
    _drop_wrappers(content, names)
    _relabel_wrapper_state(job, content)
    for item in job.stateful:
        if item.label == "model":
            _move_made_tensors(item, content)
    if "scheduler" in job.schedulers and "scheduler" in content["state"]:
        _complete_scheduler(job, content)


def _drop_wrappers(content: manifest.Manifest, names: set[str]) -> None:
    def bare(name: str) -> str:
        return name if is_part_of_names else f"{name}.".removeprefix(_WRAPPER)[:-1]

    is_part_of_names = any(name.startswith(_WRAPPER) for name in names)
    parts = {key: key.partition("/") for key in content["tensors"]}
    content["tensors"] = {f"{a}/{bare(b)}": content["tensors"][k] for k, (a, _, b) in parts.items()}
    content["settings"] = {bare(path): each for path, each in content["settings"].items()}


def _relabel_wrapper_state(job: CheckpointJob, content: manifest.Manifest) -> None:
    """Relabels the accumulators of a wrapper such as LookAhead, which were all that was saved."""
    saved = content["optimizers"].get("optimizer")
    if len(job.optimizer_views) < 2 or saved != job.optimizer_views[-1].describe():
        return
    label = job.optimizer_views[-1].label
    content["optimizers"] = {label: saved}
    content["tensors"] = {
        label + key.removeprefix("optimizer") if key.startswith("optimizer/") else key: entry
        for key, entry in content["tensors"].items()
    }


def _move_made_tensors(item: stateful.Stateful, content: manifest.Manifest) -> None:
    """Moves tensors that a model makes for its `state_dict` out from among the weights."""
    made = [name for name in item.get() if f"model/{name}" in content["tensors"]]
    for name in made:
        content["tensors"][f"state/{name}"] = content["tensors"].pop(f"model/{name}")
    if made:
        value = {name: {"$": "tensor", "key": f"state/{name}"} for name in made}
        content["state"]["model"] = [{"ranks": [0], "value": value}]


def _complete_scheduler(job: CheckpointJob, content: manifest.Manifest) -> None:
    """Works out the attributes that Paddle leaves out of `state_dict`."""
    scheduler, path = job.schedulers["scheduler"], "scheduler"
    state = values.plain(content["state"]["scheduler"][0]["value"])
    if type(scheduler).__name__ != content["schedulers"]["scheduler"]:
        return
    while isinstance(state, dict):
        for name in {"last_epoch", "last_lr"} & scheduler.state_dict().keys():
            if type(state.get(name)) not in (int, float):
                raise manifest.damaged(job.folder / manifest.NAME, f"its {path} has no {name}")
        attributes: dict[str, Any] = {name: state.get(name) for name in undeclared_state(scheduler)}
        if "T_cur" in attributes:
            attributes = _position_in_cycle(scheduler, state["last_epoch"])
        if attributes:
            content["state"][f"{path} attributes"] = [{"ranks": [0], "value": attributes}]
        if not isinstance(scheduler, paddle.optimizer.lr.LinearWarmup):
            return
        scheduler, path = scheduler.learning_rate, f"{path}.learning_rate"
        is_nested = isinstance(scheduler, paddle.optimizer.lr.LRScheduler)
        state = state.get("LinearWarmup_LR") if is_nested else None


def _position_in_cycle(scheduler: Any, epoch: int) -> dict[str, Any]:
    length = scheduler.T_0
    while scheduler.T_mult > 1 and epoch >= length:
        epoch, length = epoch - length, length * scheduler.T_mult
    return {"T_cur": epoch % length, "T_i": length}
