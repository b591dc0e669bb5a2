"""Saves a checkpoint: ranks write into a new folder, and the manifest's rename switches to it."""

import os
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from paddle import nn

from paddle_moe import _checks, _shutdown
from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe.checkpoint import optimizers, pending, values
from paddle_moe.checkpoint.job import find_job
from paddle_moe.checkpoint.save_plan import Holdings, Snapshot, own_entries
from paddle_moe.checkpoint.writing import Writing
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
    """Saves into the folder `path`, which all ranks must share. Every rank must call it.

    A checkpoint that is there already stays whole until the new one is, and saves of several jobs
    take turns. `layout` defaults to the model's, and then to fleet's. `scheduler` is for one that
    the optimizer does not hold. `extras` are rank 0's, and hold what JSON can: tuples come back as
    lists.

    With `wait=False` it takes a copy, and returns a future while the files are written. The next
    save or load, and the end of the process, wait for that, and raise a failure that was not seen.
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
            for each in job.steppers:
                undo.callback(each.kept.undoer())
                each.create_pending_state()
            holdings = Holdings(job)
        statistics = {f"model/{name}" for name in job.running_statistics}
        own = own_entries(holdings.entries.values(), job.layout, statistics)
        with collectives.patiently(world):
            snapshot = Snapshot.of(own, holdings.description, copies=in_background)
    writing = Writing(job.folder, job.layout, snapshot, encoded)
    if in_background:
        return pending.start(writing.run)
    writing.run()
    return None if wait else pending.finished()
