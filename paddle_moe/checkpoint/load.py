"""Loads a checkpoint. Nothing changes until every rank has read and checked all that it needs."""

import os
import re
from contextlib import ExitStack
from typing import Any

from paddle import nn

from paddle_moe import _warnings
from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe.checkpoint import keepers, manifest, random_state, values, version_1
from paddle_moe.checkpoint.job import OWN_SCHEDULER, Job, find_job
from paddle_moe.checkpoint.pieces import Reader
from paddle_moe.checkpoint.restoring import Restoration
from paddle_moe.comm import collectives
from paddle_moe.layout.layout import Layout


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
    """Loads what `save_checkpoint` saved on any layout, and returns its extras.

    Every rank must call it, with its model sharded already. Without `optimizer`, only the weights
    are loaded, and no random state. If anything is missing or does not fit, all ranks raise and
    nothing has changed. Settings that may have been changed on purpose are warned of.
    """
    job = find_job(path, model, optimizer, layout, scheduler, scaler)
    return manifest.folder_at(job.folder).read(
        lambda: _load(job), job.layout.world, may_repeat=False
    )


def _load(job: Job) -> dict[str, Any]:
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
    own_labels = [each.label for each in job.steppers] + [each.label for each in job.keepers]
    for stepper in job.steppers:
        own_labels += [
            f"{stepper.label}/{n}" for weight, _ in stepper.stepped for n in weight.names
        ]
    names, labels = (
        {name for _, each in collectives.all_gather_distinct(listed, world) for name in each}
        for listed in (own, own_labels)
    )
    labels |= {
        layer for _, each in collectives.all_gather_distinct(job.layers, world) for layer in each
    }
    streams = collectives.all_gather_json(random_state.digests(random_state.current()), world)
    with ExitStack() as undo:
        with collectives.patiently(world):
            if content["version"] == 1:
                version_1.fit_to(job, content, names)
            if OWN_SCHEDULER in content["schedulers"] and not job.is_scheduler_given:
                _take_the_optimizers_scheduler(content)
            reader = Reader(job.folder, content)
            reader.check_files(slice(job.layout.rank, None, job.layout.world_size))
            restoration = Restoration(job, content, reader, undo)
            restoration.prepare(names)
            restoration.prepare_random_state(random_state.pattern(streams, job.layout.grid))
            extras = values.plain(content["extras"])
        doubts = restoration.doubts + _unclaimed(content, labels)
        found = collectives.all_gather_distinct(doubts, world)
        # Before anything changes, since a warning may be an error.
        if doubts := list(dict.fromkeys(doubt for _, each in found for doubt in each)):
            _warnings.warn(
                f"The run will not go on as the one in {job.folder} would have: "
                f"{'; '.join(doubts[:10])}. If that is not on purpose, set it up as it was."
            )
        with collectives.patiently(world):
            restoration.put_states()
        undo.pop_all()
    with collectives.patiently(world):
        restoration.finish()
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
    """What nothing here takes. Without an optimizer, only the model's counts."""
    saved = {
        label: f"the state of {label}"
        for label, variants in content["state"].items()
        # A job may do without a clip that has nothing but its options.
        if variants[0]["value"].keys() - {"skipped_steps", "clip_norm"}
        if not label.startswith(keepers.RATE)  # which goes with an optimizer's other state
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
    doubts = [
        f"nothing here takes {what}"
        for label, what in saved.items()
        if label not in labels and ("optimizer" in labels or label.startswith("model"))
    ]
    return doubts + [
        f"{label} was a {variants[0]['class']} and is gone"
        for label, variants in content["adjustable"].items()
        if label.startswith("model.") and label not in labels and "class" in variants[0]
    ]
