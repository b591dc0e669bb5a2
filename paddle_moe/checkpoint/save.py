"""Each rank writes what it owns into a new folder. Renaming the manifest then switches to it."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor, nn

from paddle_moe.checkpoint import contents
from paddle_moe.checkpoint.contents import Job
from paddle_moe.parallel import collectives, declared, marks
from paddle_moe.parallel.layout import Layout
from paddle_moe.sharding import tensor_files
from paddle_moe.sharding.shards import Shard

_DATA_FOLDER = re.compile(r"data-[0-9a-f]{32}")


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

    A checkpoint that is there already stays whole until the new one is. `layout` defaults to the
    one that the model was sharded over, and `scheduler` to the optimizer's. `extras` are rank 0's,
    and hold what JSON can: tuples come back as lists.
    """
    layout = contents.layout_for(model, layout)
    world = layout.world
    data = collectives.all_gather_json(f"data-{uuid.uuid4().hex}", world)[0]
    with collectives.failing_together(world):
        job = Job.of(path, model, optimizer, scheduler, layout)
        if extras is not None and not isinstance(extras, Mapping):
            raise TypeError(f"extras must be a dict, not {type(extras).__name__}.")
        manifest = {
            "format": contents.FORMAT,
            "version": contents.VERSION,
            "optimizer": job.describe_optimizer(),
            "scheduler": job.scheduler and _describe_scheduler(job.scheduler),
            "settings": job.settings,
            "extras": _plain(extras or {}, "extras"),
        }
        _refuse_to_replace_other_files(job.folder / contents.MANIFEST)
    with collectives.failing_together(world):
        written = _write_own(job, layout, f"{data}/rank-{layout.rank:05}.safetensors")
    reports = collectives.all_gather_json(written, world)
    with collectives.failing_together(world):
        if layout.rank == 0:
            _commit(job.folder, data, manifest | _merge(reports))


def _describe_scheduler(scheduler: Any) -> dict[str, Any]:
    state = _plain(scheduler.state_dict(), "The scheduler's state")
    return {"type": type(scheduler).__name__, "state": state}


def _plain(value: Any, name: str) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_plain(each, f"{name}[{index}]") for index, each in enumerate(value)]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(each, f"{name}[{key!r}]") for key, each in value.items()}
    raise TypeError(
        f"{name} is a {type(value).__name__} that JSON cannot hold. Use numbers, strings, lists, "
        "and dicts with string keys."
    )


def _refuse_to_replace_other_files(manifest: Path) -> None:
    if manifest.exists() and contents.FORMAT.encode() not in manifest.read_bytes()[:100]:
        raise FileExistsError(f"{manifest} is not a paddle_moe checkpoint. Save to another folder.")


def _owned(job: Job, layout: Layout) -> Iterator[tuple[str, Tensor, Shard, bool]]:
    """Key, tensor, which part it is, and whether its first axis counts experts."""
    for weight in job.weights:
        mark = marks.read(weight.tensor)
        stacked = mark.expert and weight.tensor.ndim > 1
        placement = layout.placement(weight.tensor)
        if placement.holders[0] == layout.rank:
            yield weight.key, weight.tensor, weight.shard, stacked
        if weight.group is None or layout.rank not in placement.copies[0]:
            continue
        for field, (tensor, is_cut) in declared.optimizer_state(
            job.optimizer, weight.tensor
        ).items():
            shard = weight.shard if is_cut else Shard.everything(tensor.shape)
            yield weight.state_key(field), tensor, shard, stacked and is_cut


def _blocks(array: NDArray[Any], shard: Shard, stacked: bool) -> Iterator[tuple[list[int], Any]]:
    """Each expert is a block of its own, so that a loading rank reads only the ones it needs."""
    for there, here in shard.boxes():
        start, block = [axis.start for axis in there], np.asarray(array[here])
        if not stacked:
            yield start, block
            continue
        for index in range(len(block)):
            yield [start[0] + index, *start[1:]], block[index : index + 1]


def _write_own(job: Job, layout: Layout, file: str) -> dict[str, Any]:
    arrays, tensors = {}, {}
    for key, tensor, shard, stacked in _owned(job, layout):
        array, pieces = tensor_files.to_array(tensor), []
        for start, block in _blocks(array, shard, stacked):
            name = f"{key}@{','.join(map(str, start))}"
            arrays[name] = block
            place = {"start": start, "shape": block.shape, "crc32": contents.checksum(block)}
            pieces.append({"file": file, "name": name, **place})
        tensors[key] = {"dtype": array.dtype.name, "shape": shard.whole_shape, "pieces": pieces}
    if not arrays:
        return {"files": {}, "tensors": tensors}
    (job.folder / file).parent.mkdir(parents=True, exist_ok=True)
    tensor_files.write(job.folder / file, arrays)
    return {"files": {file: (job.folder / file).stat().st_size}, "tensors": tensors}


def _merge(reports: list[dict[str, Any]]) -> dict[str, Any]:
    files: dict[str, int] = {}
    tensors: dict[str, Any] = {}
    seen: dict[str, int] = {}
    for report in reports:
        files |= report["files"]
        for key, entry in report["tensors"].items():
            merged = tensors.setdefault(key, {**entry, "pieces": []})
            for piece in entry["pieces"]:
                if piece["name"] not in seen:
                    seen[piece["name"]] = piece["crc32"]
                    merged["pieces"].append(piece)
                elif seen[piece["name"]] != piece["crc32"]:
                    raise ValueError(
                        f"Two ranks hold different values for '{key}'. Give each pipeline stage's "
                        "layers names of their own, and step a split weight on all of its ranks."
                    )
    return {"files": files, "tensors": tensors}


def _commit(folder: Path, data: str, manifest: dict[str, Any]) -> None:
    for file in manifest["files"]:
        if not (folder / file).exists():
            raise FileNotFoundError(
                f"Rank 0 cannot see {folder / file}, which another rank has written. "
                "Save to a folder that all ranks share."
            )
    (folder / data).mkdir(parents=True, exist_ok=True)
    tensor_files.flush(folder / data)
    tensor_files.write_json(folder / contents.MANIFEST, manifest)
    for other in folder.iterdir():  # the last checkpoint's, and those of saves that were cut short
        if _DATA_FOLDER.fullmatch(other.name) and other.name != data:
            shutil.rmtree(other, ignore_errors=True)
