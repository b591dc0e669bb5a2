"""Saves a checkpoint: ranks write into a new folder, and the manifest's rename switches to it."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from paddle import nn

from paddle_moe import _checks
from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe.checkpoint import folder, manifest, merging, optimizers, values
from paddle_moe.checkpoint.holdings import Holdings
from paddle_moe.checkpoint.job import Job, find_job
from paddle_moe.comm import collectives
from paddle_moe.files import tensor_files
from paddle_moe.layout.layout import Layout, signature


@without_auto_cast()
def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Layer,
    optimizer: Any = None,
    layout: Layout | None = None,
    *,
    scheduler: Any = None,
    extras: Mapping[str, Any] | None = None,
) -> None:
    """Saves into the folder `path`, which all ranks must share. Every rank must call it.

    A checkpoint that is there already stays whole until the new one is, and saves of several jobs
    take turns. `layout` defaults to the model's, and then to fleet's. `scheduler` is for one that
    the optimizer does not hold. `extras` are rank 0's, and hold what JSON can: tuples come back as
    lists.
    """
    job = find_job(path, model, optimizer, layout, scheduler)
    world, leads = job.layout.world, job.layout.rank == 0
    data = collectives.all_gather_json(folder.new_data_name(), world)[0]
    with ExitStack() as until_the_end, ExitStack() as turn:
        with collectives.patiently(world):
            if extras is not None:
                _checks.instance("extras", extras, Mapping, "a dict")
            header = {"format": manifest.FORMAT, "version": manifest.VERSION, "digest": ""}
            header |= {"extras": values.encode(extras or {}, "extras")}
            optimizers.require_declared_state(job.optimizer_parts)
            for each in job.steppers:
                until_the_end.callback(each.kept.undoer())
                each.create_pending_state()
            holdings = Holdings(job)
        with collectives.patiently(world):
            if leads:
                turn.enter_context(folder.turn_to_save(job.folder, data))
        stepped = collectives.all_gather_distinct(holdings.stepped_weights(), world)
        holdings.leave_to_others({tuple(weight) for _, each in stepped for weight in each})
        writers = merging.writers(collectives.all_gather_distinct(holdings.piece_names(), world))
        with collectives.patiently(world):
            own = {name for name, rank in writers.items() if rank == job.layout.rank}
            report, size = _write(job, data, holdings, own)
        reports = collectives.all_gather_distinct(report, world)
        sizes = collectives.all_gather_json(size, world)
        with collectives.patiently(world), turn:
            files = {name: folder.rank_file(data, rank) for name, rank in writers.items()}
            body, differing = merging.merge(reports, files)
            if differing:
                raise ValueError(
                    "Ranks that should hold copies of a tensor have different values, of which a "
                    f"checkpoint would keep only one. {_checks.listing(differing=differing)} Seed "
                    "all ranks alike, and cut weights with shard_model or split_parameter. Make a "
                    "buffer that each rank has for itself persistable=False."
                )
            if leads:
                written = {folder.rank_file(data, r): n for r, n in enumerate(sizes) if n}
                content = header | {"layout": signature(job.layout), "files": written} | body
                content["digest"] = manifest.digest_of(content)
                folder.switch_to(job.folder, data, content)


def _write(job: Job, data: str, holdings: Holdings, own: set[str]) -> tuple[dict[str, Any], int]:
    """Returns this rank's report, and the size of its file."""
    if not (job.folder / data).is_dir():
        raise FileNotFoundError(
            f"{job.folder} is not the folder that rank 0 saves to. Give every rank the same path, "
            "on a file system that they share."
        )
    arrays, file = holdings.arrays(own), job.folder / folder.rank_file(data, job.layout.rank)
    if not arrays and job.layout.rank > 0:
        return holdings.report(arrays), 0
    with ThreadPoolExecutor(1) as thread:  # so that the checksums cost no time
        writing = thread.submit(tensor_files.write, file, arrays)
        report = holdings.report(arrays)
        writing.result()
    return report, file.stat().st_size
