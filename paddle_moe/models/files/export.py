"""Exports a model as transformers' files, from any parallel layout.

The files are shared out among the ranks that hold their tensors. A rank puts one file together at a
time, from its own shards and those of its peers. A file has at most 1 GiB, or a single tensor.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor, nn

from paddle_moe import _checks
from paddle_moe._paddle.tensors import dtype_name
from paddle_moe.comm import collectives, process_groups
from paddle_moe.comm.collectives import Group
from paddle_moe.files import tensor_files
from paddle_moe.layout.layout import Layout, world_of
from paddle_moe.layout.names import live_entries
from paddle_moe.layout.replica_check import check_replicas
from paddle_moe.layout.shard import Box, Shard
from paddle_moe.layout.spec import spec_of
from paddle_moe.models.files import replacing, source
from paddle_moe.models.files.replacing import WeightFile
from paddle_moe.models.files.stored import (
    HEAD,
    StoredTensor,
    copy_block,
    local_shard_of,
    stored_tensors,
)
from paddle_moe.sharding import lazy_init
from paddle_moe.sharding.engine import layout_of
from paddle_moe.sharding.stages import OnOtherStage

FILE_BYTES = 1 << 30
_SMALL = 1 << 26  # bytes, up to which one process writes one file
_FILES_A_RANK = 4  # at least, so that a file adds little to what the rank holds
_TIE = f"the tie of {HEAD}"
File = list[StoredTensor]


class _WriterGroup(NamedTuple):
    """Lists ranks that hold the same tensors, as shards or replicas, and the files they write."""

    ranks: list[int]
    shard_group: Group  # those of them that hold one replica with this rank
    files: list[File]
    first_number: int
    rounds: int  # in each of which a rank writes one file. Every pipeline stage has as many


def save(model: nn.Layer, make_reference: Callable[[], nn.Layer], folder: Path) -> None:
    layout = layout_of(model)
    world = world_of(layout)
    is_first_rank = paddle.distributed.get_rank() == world.ranks[0]
    with collectives.patiently(world):
        _require_as_configured(model, make_reference)
        stored = [each for each in stored_tensors(model) if not spec_of(each.tensor).later_copy]
        config = json.loads(json.dumps(model.config.to_dict()))
    if layout is not None and layout.world_size > 1:
        _require_one_model(model, config, layout)
    writer_groups, count = _writer_groups(stored, layout)
    names = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    names = [source.WEIGHTS] if count == 1 else names
    with ExitStack() as stack:
        with collectives.patiently(world):
            draft = source.folder_at(folder).new_draft()
            if is_first_rank:
                largest = max((each.tensor for each in stored), key=lambda each: prod(each.shape))
                config["architectures"] = [model.naming().architecture]
                config |= dict.fromkeys(("dtype", "torch_dtype"), dtype_name(largest))
                update = replacing.FolderUpdate(folder, model, config, names)
                stack.enter_context(update.folder.drafting(draft, update.plan))
        draft = folder / collectives.all_gather_json(draft.name, world)[0]
        with collectives.failing_together(world):
            if not draft.is_dir():
                raise FileNotFoundError(
                    f"{folder} is not the folder that rank 0 writes to. Give every rank the same "
                    "one, on a file system that they share."
                )
        written = [
            each for writers in writer_groups for each in _write_files(writers, names, draft, world)
        ]
        everyone = collectives.all_gather_json(written, world)
        with collectives.patiently(world), stack:  # no rank returns before the folder is tidy
            if is_first_rank:
                update.commit(draft, [WeightFile(*e) for each in everyone for e in each])


def _require_as_configured(model: nn.Layer, make_reference: Callable[[], nn.Layer]) -> None:
    """Raises if the model differs from what transformers would build from its config."""
    with paddle.utils.unique_name.guard():  # later parameters get the names they would have had
        reference = lazy_init.build(make_reference, "float32")
    layers = reference.named_sublayers(include_self=True)
    described = {path for path, each in layers if hasattr(each, "adjustable_settings")}
    ours, theirs = (_traits(each, described) for each in (model, reference))
    paths = (path for path, each in model.named_sublayers() if isinstance(each, OnOtherStage))
    if elsewhere := tuple(f"{path}." for path in paths):
        theirs = {n: each for n, each in theirs.items() if n in ours or not n.startswith(elsewhere)}
        if not {HEAD, model.naming().embedding_name} & ours.keys():
            ours[_TIE] = theirs[_TIE]
    if problems := _checks.listing(
        missing=[name for name in theirs if name not in ours],
        unexpected=[name for name in ours if name not in theirs],
        changed=[name for name, each in ours.items() if theirs.get(name, each) != each],
    ):
        raise ValueError(
            f"The model is no longer the {model.naming().architecture} that its config describes. "
            f"{problems} Undo that, or use save_checkpoint."
        )


def _require_one_model(model: nn.Layer, config: dict[str, Any], layout: Layout) -> None:
    """Ranks write different files, so replicas that differ would be spliced into one model."""
    configs = collectives.all_gather_distinct(sorted(config.items()), layout.world)
    differing = ["the config"] if len(configs) > 1 else check_replicas(live_entries(model), layout)
    if differing:
        raise ValueError(
            "Ranks that should hold replicas have different values, of which an export would keep "
            f"only one. {_checks.listing(differing=differing)} Seed all ranks alike, and load or "
            "change the model on all of them."
        )


def _traits(model: nn.Layer, paths: set[str]) -> dict[str, Any]:
    state = live_entries(model)
    traits: dict[str, Any] = {
        name: local_shard_of(each).whole_shape for name, each in state.items()
    }
    traits[_TIE] = state.get(HEAD) is state.get(model.naming().embedding_name)
    for path, layer in model.named_sublayers(include_self=True):
        settings = getattr(layer, "adjustable_settings", {}) if path in paths else {}
        traits |= {f"{path}.{name}".lstrip("."): each for name, each in settings.items()}
    return traits


def _writer_groups(
    stored: list[StoredTensor], layout: Layout | None
) -> tuple[list[_WriterGroup], int]:
    """The groups that this rank writes in, and the number of files of all groups."""
    if layout is None or layout.world_size == 1:
        share = max(sum(map(_bytes_of, stored)) // _FILES_A_RANK, _SMALL)
        files, alone = _files_of(stored, share), process_groups.alone()
        return [_WriterGroup(alone.ranks, alone, files, 1, len(files))], len(files)
    writer_groups, stage = [], layout.groups["stage"].ranks
    same_experts, all_experts = (
        layout.groups["expert_replicas"].ranks,
        _one_replica_of_experts(layout),
    )
    kinds = {
        (False, False): (stage, layout.tp_group),
        (True, False): (same_experts, layout.expert_tp_group),
        (True, True): (stage, all_experts),
    }
    for kind, (ranks, shard_group) in kinds.items():
        own = [each for each in stored if (spec_of(each.tensor).expert, each.is_stack) == kind]
        share = sum(map(_bytes_of, own)) // (len(ranks) * _FILES_A_RANK)
        writer_groups.append(_WriterGroup(ranks, shard_group, _files_of(own, share), 0, 0))
    own_counts = [(kind, each.ranks[0], len(each.files)) for kind, each in enumerate(writer_groups)]
    counts = {tuple(c) for e in collectives.all_gather_json(own_counts, layout.world) for c in e}
    numbered = [
        writers._replace(
            first_number=1 + sum(other[2] for other in counts if other < own),
            rounds=max(
                -(-files // len(writers.ranks)) for kind, _, files in counts if kind == own[0]
            ),
        )
        for writers, own in zip(writer_groups, own_counts, strict=True)
    ]
    return numbered, sum(each[2] for each in counts)


def _one_replica_of_experts(layout: Layout) -> Group:
    parts = defaultdict(list)
    for rank, place in enumerate(layout.grid.places):
        parts[place.pp, place.expert_dp].append(rank)
    return process_groups.split(list(map(tuple, parts.values())))


def _bytes_of(stored: StoredTensor) -> int:
    return prod(stored.shape) * stored.tensor.element_size()


def _files_of(stored: list[StoredTensor], share: int) -> list[File]:
    return tensor_files.into_files(stored, _bytes_of, min(share, FILE_BYTES))


def _write_files(
    writers: _WriterGroup, names: list[str], draft: Path, world: Group
) -> list[WeightFile]:
    """Returns the files that this rank has written."""
    gatherer, written = _Gatherer(writers), []
    for start in range(0, writers.rounds * len(writers.ranks), len(writers.ranks)):
        arrays: dict[str, NDArray[Any]] = {}
        for index, writer in zip(range(start, len(writers.files)), writers.ranks, strict=False):
            is_mine = writer == paddle.distributed.get_rank()
            if is_mine:
                name = names[writers.first_number + index - 1]
                arrays = {each.key: gatherer.whole(each) for each in writers.files[index]}
            elif writer in writers.shard_group.ranks:
                for each in writers.files[index]:
                    gatherer.contribute(each)
        with collectives.patiently(world):
            if arrays:
                written.append(replacing.write_weights(draft / name, arrays))
    return written


class _Gatherer:
    """Joins shards. While one rank of a shard group calls `whole`, the rest call `contribute`."""

    def __init__(self, writers: _WriterGroup) -> None:
        tensors = {id(each.tensor): each.tensor for file in writers.files for each in file}
        own = [local_shard_of(each).ranges for each in tensors.values()]
        by_tensor = zip(*collectives.all_gather_json(own, writers.shard_group), strict=True)
        self._ranges = dict(zip(tensors, by_tensor, strict=True))
        self._shard_group = writers.shard_group
        self._last: tuple[Tensor | None, NDArray[Any]] = None, np.empty(0)

    def whole(self, stored: StoredTensor) -> NDArray[Any]:
        is_as_in_file = not stored.is_transposed and tuple(stored.tensor.shape) == stored.shape
        if is_as_in_file and not self._is_sharded(stored):
            return tensor_files.view(stored.tensor)
        array = np.empty(stored.shape, tensor_files.dtype_of(stored.tensor))
        for rows in stored.runs_of_rows():
            if self._is_sharded(stored):
                self._receive(stored, rows, array)
            else:
                for there, block in self._own_blocks(stored, rows):
                    copy_block(array[there], block)
        return array

    def contribute(self, stored: StoredTensor) -> None:
        for rows in stored.runs_of_rows() if self._is_sharded(stored) else ():
            self._exchange(stored, rows)

    def _is_sharded(self, stored: StoredTensor) -> bool:
        return self._shard_group.nranks > 1 and (stored.is_stack or spec_of(stored.tensor).split)

    def _receive(self, stored: StoredTensor, rows: slice, array: NDArray[Any]) -> None:
        whole_shape, contents = (
            local_shard_of(stored.tensor).whole_shape,
            self._exchange(stored, rows),
        )
        for ranges, content in zip(self._ranges[id(stored.tensor)], contents, strict=True):
            values = np.frombuffer(content, array.dtype)
            for there, _ in stored.overlaps(Shard(whole_shape, ranges), rows):
                block = array[there]
                block[...], values = values[: block.size].reshape(block.shape), values[block.size :]

    def _exchange(self, stored: StoredTensor, rows: slice) -> list[bytes]:
        content = b""
        for _, block in self._own_blocks(stored, rows):
            copy_block(packed := np.empty(block.shape, block.dtype), block)
            content += packed.tobytes()
        return collectives.all_gather_bytes(content, self._shard_group)

    def _own_blocks(self, stored: StoredTensor, rows: slice) -> Iterator[tuple[Box, NDArray[Any]]]:
        if self._last[0] is not stored.tensor:  # from a GPU, a stack of experts is fetched once
            self._last = stored.tensor, tensor_files.view(stored.tensor)
        for there, here in stored.overlaps(local_shard_of(stored.tensor), rows):
            yield there, stored.as_in_file(self._last[1][here])
