"""Every rank reads and checks all that it needs. Only when all have does anything change."""

import os
from collections import defaultdict
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import nn

from paddle_moe import _checks, _paddle
from paddle_moe.checkpoint import contents
from paddle_moe.checkpoint.contents import Job, Weight
from paddle_moe.parallel import collectives, declared
from paddle_moe.parallel.layout import Layout
from paddle_moe.sharding import tensor_files
from paddle_moe.sharding.shards import Shard

_Arrays = dict[str, NDArray[Any]]


def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Layer,
    optimizer: Any = None,
    layout: Layout | None = None,
    *,
    scheduler: Any = None,
) -> dict[str, Any]:
    """Loads what `save_checkpoint` saved on any layout, and returns its extras.

    Every rank must call it, with its model sharded already. Without `optimizer`, only the weights
    are loaded. If anything is missing or does not fit, all ranks raise and nothing has changed.
    """
    layout = contents.layout_for(model, layout)
    names = list(model.state_dict()) if isinstance(model, nn.Layer) else []
    on_any_stage = {n for own in collectives.all_gather_json(names, layout.pp_group) for n in own}
    with collectives.failing_together(layout.world), ExitStack() as files:
        job = Job.of(path, model, optimizer, scheduler, layout)
        try:
            reader = _Reader(job.folder, files)
            reader.check(job, on_any_stage)
            weights = [reader.weight(each) for each in job.weights]
            states = [reader.state(job, each) for each in job.weights]
            extras = reader.manifest["extras"]
        except (KeyError, TypeError, IndexError, AttributeError) as error:
            raise ValueError(f"{job.folder / contents.MANIFEST} is damaged: {error!r}.") from error

    for weight, array, state in zip(job.weights, weights, states, strict=True):
        tensor_files.assign(weight.tensor, array)
        if weight.group is None:
            continue
        if not state:  # it had not been stepped yet
            _paddle.drop_state(job.optimizer, weight.tensor)
            continue
        _paddle.create_state(job.optimizer, weight.tensor, weight.group)
        for field, piece in declared.optimizer_state(job.optimizer, weight.tensor).items():
            tensor_files.assign(piece.tensor, state[field])
    if job.scheduler is not None:
        job.scheduler.set_state_dict(reader.manifest["scheduler"]["state"])
    return extras


def _nesting(state: dict[str, Any]) -> dict[str, Any]:
    """Which schedulers lie inside a scheduler, by their state."""
    return {key: _nesting(value) for key, value in state.items() if isinstance(value, dict)}


class _Reader:
    def __init__(self, folder: Path, files: ExitStack) -> None:
        tensor_files.optional("ml_dtypes")
        self.path = folder / contents.MANIFEST
        if not self.path.is_file():
            raise FileNotFoundError(f"{self.path} is missing, so {folder} holds no checkpoint.")
        self.manifest = tensor_files.read_json(self.path)
        if self.manifest.get("format") != contents.FORMAT:
            raise ValueError(f"{self.path} is not a paddle_moe checkpoint.")
        if self.manifest["version"] != contents.VERSION:
            raise ValueError(
                f"{self.path} has format version {self.manifest['version']}, and this release "
                f"reads version {contents.VERSION}. Upgrade paddle_moe."
            )
        self.tensors = self.manifest["tensors"]
        self._folder, self._stack = folder, files
        self._files: dict[str, Any] = {}
        self._fields = defaultdict(list)
        for key in self.tensors:
            owner, _, field = key.rpartition("/")
            self._fields[f"{owner}/"].append(field)

    def check(self, job: Job, names: set[str]) -> None:
        for name, size in self.manifest["files"].items():
            file = self._folder / name
            if not file.is_file():
                raise FileNotFoundError(f"{file} is missing. Copy the whole checkpoint folder.")
            if file.stat().st_size != size:
                raise ValueError(
                    f"{file} has {file.stat().st_size} bytes, not {size}: it is truncated, or from "
                    "another checkpoint. Copy it again."
                )
        saved = {key.removeprefix("model/") for key in self.tensors if key.startswith("model/")}
        missing = [each.name for each in job.weights if each.name not in saved]
        if problems := _checks.listing(missing=missing, unexpected=sorted(saved - names)):
            raise ValueError(f"{self.path} is of another model. {problems}")
        for layer, own in job.settings.items():
            if (theirs := self.manifest["settings"].get(layer, own)) != own:
                raise ValueError(
                    f"{self.path} is of another model: {layer} has {theirs}, not {own}."
                )
        kinds = {
            frozenset(v) - {"master"} for k, v in self._fields.items() if k.startswith("optimizer/")
        }
        if len(kinds - {frozenset()}) > 1:
            raise ValueError(f"{self.path} lacks a part of the optimizer's state. It is damaged.")
        if job.optimizer is not None and job.describe_optimizer() != self.manifest["optimizer"]:
            raise ValueError(
                f"{self.path} has the optimizer {self.manifest['optimizer']}, not "
                f"{job.describe_optimizer()}. Load the weights alone, and then make the optimizer."
            )
        kind = (self.manifest["scheduler"] or {}).get("type")
        if job.scheduler is not None and (
            type(job.scheduler).__name__ != kind
            or _nesting(job.scheduler.state_dict()) != _nesting(self.manifest["scheduler"]["state"])
        ):
            raise ValueError(
                f"{self.path} has the scheduler {kind}, which this {type(job.scheduler).__name__} "
                "does not match. Load with the one that was saved, and change it afterwards."
            )

    def weight(self, weight: Weight) -> NDArray[Any]:
        saved, needed = self.tensors[weight.key]["dtype"], _paddle.dtype_name(weight.tensor)
        if saved != needed:
            raise ValueError(
                f"'{weight.name}' is {saved} in {self.path}, but {needed} in the model."
            )
        return self._read(weight.key, weight.shard, weight.tensor.shape)

    def state(self, job: Job, weight: Weight) -> _Arrays:
        fields = [] if weight.group is None else self._fields[weight.state_key("")]
        if fields and ("master" in fields) != _paddle.uses_master(job.optimizer, weight.tensor):
            raise ValueError(
                f"{self.path} was saved with multi_precision={'master' in fields}. "
                "Make the optimizer with the same."
            )
        state = {}
        for field in fields:
            key = weight.state_key(field)
            shape = self.tensors[key]["shape"]
            if declared.is_cut(job.optimizer, field, shape, weight.shard.whole_shape):
                state[field] = self._read(key, weight.shard, weight.tensor.shape)
            else:
                state[field] = self._read(key, Shard.everything(shape), shape)
        return state

    def _read(self, key: str, shard: Shard, local_shape: list[int]) -> NDArray[Any]:
        entry = self.tensors[key]
        if tuple(entry["shape"]) != shard.whole_shape:
            raise ValueError(
                f"'{key}' has the shape {entry['shape']} in {self.path}, "
                f"but {list(shard.whole_shape)} in the model."
            )
        local, filled = np.zeros(local_shape, entry["dtype"]), 0
        for piece in entry["pieces"]:
            block = None
            for there, here in shard.boxes():
                source, target = [], []
                for want, at, start, size in zip(
                    there, here, piece["start"], piece["shape"], strict=True
                ):
                    low, high = max(want.start, start), min(want.stop, start + size)
                    source.append(slice(low - start, max(low, high) - start))
                    target.append(slice(low + at.start - want.start, high + at.start - want.start))
                if count := prod(axis.stop - axis.start for axis in source):
                    block = self._block(piece) if block is None else block
                    local[tuple(target)] = block[tuple(source)]
                    filled += count
        if filled != prod(shard.shape):
            raise ValueError(f"{self.path} does not list all of '{key}'. It is damaged.")
        return local

    def _block(self, piece: dict[str, Any]) -> NDArray[Any]:
        path = self._folder / piece["file"]
        if piece["file"] not in self._files:
            file = self._stack.enter_context(tensor_files.opened(path))
            self._files[piece["file"]] = file, set(file.keys())
        file, names = self._files[piece["file"]]
        block = file.get_tensor(piece["name"]) if piece["name"] in names else None
        if block is None or contents.checksum(block) != piece["crc32"]:
            raise ValueError(
                f"{path} does not hold the '{piece['name']}' that was saved: it is damaged, or "
                "from another checkpoint. Copy it again."
            )
        return block
