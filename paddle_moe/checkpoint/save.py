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

    It needs the `models` extra. Pass `DistributedOptimizer`, `DataParallel` and fleet's wrappers as
    they are. The checkpoint holds:

    - The model's parameters, buffers and ties, the experts' token counts since the last
      `update_balance`, and whatever else a layer has in its `state_dict`.
    - The accumulators, fp32 master weights and remaining `state_dict` of the optimizer, and of
      wrappers such as `LookAhead`. That includes a learning rate from `set_lr`, and state that
      `set_state_dict` has left for the first step.
    - Which experts have a gradient, so that one without tokens after a resume is stepped as in the
      uninterrupted run.
    - The schedulers, the loss scale and its counts, and the clip's `state_dict`. AdaGC's state goes
      by the model's names and the experts' global numbers.
    - Each rank's global random generators of Paddle, fleet, NumPy and Python.

    Classes of your own take part like this:

    - State that is not sharded needs `state_dict` and `set_state_dict`. It may hold numbers,
      strings, lists, tuples, dicts, arrays and tensors. If it differs between ranks, it loads only
      on the same layout.
    - An optimizer's accumulator from Paddle's `_add_accumulator` is sharded like its weight if it
      has that shape, and otherwise counts as unsharded.
    - For an accumulator along some of the weight's axes, give the optimizer
      `checkpoint_axes = {"rows": (0,)}`. The tuple has the weight's axis, or None, for each axis of
      the accumulator. A function of the weight may stand for it.
    - A layer's dict `checkpoint_settings` must match at a load. A change in its dict
      `adjustable_settings` gives only a warning.

    A save is atomic, and the saves of several jobs take turns. It waits for a slow rank, and fails
    after 600 s without a sign of life. The umask decides who may read the files.

    A failed save or export makes the process exit with 1 unless you catch the error, even in an
    `atexit` handler, a thread or a forked worker. An executor catches it for you, so read its
    future, or use `wait=False`.

    Args:
        path: The folder, which all ranks must share.
        model: The model, sharded or not.
        optimizer: The optimizer, whose gradient clipping and scheduler are saved with it.
        layout: The parallel layout: by default the model's, and then fleet's.
        scheduler: A learning rate scheduler that the optimizer does not hold.
        scaler: The `GradScaler` that does the loss scaling.
        extras: Rank 0's own values, of any kind that JSON holds. Tuples come back as lists.
        wait: If false, the state is copied to host memory, and a thread writes it. The next save or
            load, and the end of the process, wait for that, and raise a failure that you have not
            seen.

    Returns:
        None, or with `wait=False` a future whose `result()` waits for the checkpoint, and raises if
        any rank has failed.

    Raises:
        TypeError: The job has state that a checkpoint cannot hold or restore, such as that of
            `LBFGS`, of a wrapper without a `state_dict`, or DistTensors.
        ValueError: Replicas have diverged, or pipeline stages use the same layer names. Or a weight
            was sharded by neither fleet's layers nor ours, or is a declared expert's and is tied to
            a dense layer. Or the optimizer has a parameter that the model lacks, as under fleet's
            `tensor_fusion`.
        OSError: The folder cannot be written, is not shared by all ranks, or has another program's
            `checkpoint.json`.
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
