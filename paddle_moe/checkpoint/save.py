"""Saves a checkpoint: ranks write into a new folder, and the manifest's rename switches to it."""

import os
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from paddle import nn

from paddle_moe import _checks, _shutdown
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe.checkpoint import optimizers, pending, values
from paddle_moe.checkpoint.job import find_job
from paddle_moe.checkpoint.save_plan import SavePlan, Snapshot, own_entries
from paddle_moe.checkpoint.writing import CheckpointWriter
from paddle_moe.comm import collectives
from paddle_moe.layout.layout import Layout


@_shutdown.saving()
@without_auto_cast()
def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Layer,
    optimizer: Any = None,
    layout: Layout | None = None,
    *,
    scheduler: Any = None,
    scaler: Any = None,
    extras: Mapping[str, Any] | None = None,
    wait: bool = True,
) -> Future[None] | None:
    """Saves the training state so that it loads on any layout. Every rank must call it.

    A checkpoint that is there already stays whole until the new one is, and saves of several jobs
    take turns.

    Args:
        path: The folder, which all ranks must share.
        model: The model, sharded or not.
        optimizer: The optimizer, whose gradient clipping and scheduler are saved with it.
        layout: The parallel layout: by default the model's, and then fleet's.
        scheduler: A learning rate scheduler that the optimizer does not hold.
        scaler: The `GradScaler` that does the loss scaling.
        extras: Rank 0's own values, of any kind that JSON holds. Tuples come back as lists.
        wait: If false, the state is copied, and written in the background. The next save or load,
            and the end of the process, wait for that, and raise a failure that was not seen.

    Returns:
        None, or with `wait=False` a future that is done when the checkpoint is complete.

    Raises:
        TypeError: An optimizer or a layer has state that a checkpoint cannot hold or restore.
        ValueError: Replicas have diverged, or the optimizer has a parameter that the model lacks.
        OSError: The folder cannot be written, or is not shared by all ranks.
    """
    job = find_job(path, model, optimizer, layout, scheduler, scaler)
    world = job.layout.world
    with ExitStack() as undo:
        with collectives.patiently(world):
            # Nothing would wait for a thread in a process that is about to end.
            is_ending = _shutdown.has_begun() or _shutdown.may_end_abruptly()
            in_background = not _checks.flag("wait", wait) and not is_ending
            if extras is not None:
                _checks.instance("extras", extras, Mapping, "a dict")
            encoded = values.encode(extras or {}, "extras")
            optimizers.require_declared_state(job.optimizer_parts)
            for each in job.optimizer_views:
                undo.callback(each.kept.undoer())
                each.create_pending_state()
            plan = SavePlan(job)
        statistics = {f"model/{name}" for name in job.running_statistics}
        own = own_entries(plan.entries.values(), job.layout, statistics)
        with collectives.patiently(world):
            snapshot = Snapshot.of(own, plan.description, copies=in_background)
    writer = CheckpointWriter(job.folder, job.layout, snapshot, encoded)
    if in_background:
        return pending.start(writer.run)
    writer.run()
    return None if wait else pending.finished()
