"""Decides which tensors this rank writes in a save, and takes a snapshot of them.

Replicas compare fingerprints and then share out the writing. Most have the same fingerprints, which
travel as one digest. So nothing rests on a guess of how a wrapper has partitioned the state.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from hashlib import sha256
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import _checks, ops
from paddle_moe._paddle.tensors import dtype_name, has_float_values, host_bytes
from paddle_moe.checkpoint import manifest, pieces, random_state, values
from paddle_moe.checkpoint.job import CheckpointJob
from paddle_moe.checkpoint.optimizers import LocalTensor
from paddle_moe.checkpoint.weights import ModelTensor
from paddle_moe.comm import collectives
from paddle_moe.files import tensor_files
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.replica_check import fingerprint_of
from paddle_moe.layout.shard import Shard
from paddle_moe.layout.spec import SUM_AXES, spec_of

_BYTES_JOINED = 1 << 24  # of compact master weights in a file, unless a single piece is larger
Fingerprints = dict[str, str]  # fingerprints, by key
GatheredFingerprints = list[
    tuple[list[int], Fingerprints]
]  # each distinct one, after the ranks that make it


@dataclass
class CompactMasterPiece:
    """Holds a piece of a compact master weight, which becomes fp32 only while it is written."""

    weight: NDArray[Any]
    remainder: NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    def __array__(self, *_: Any, **__: Any) -> NDArray[Any]:
        return np.asarray(ops.joined(self.weight.view(np.uint16), self.remainder), np.float32)


@dataclass
class SaveItem:
    """Describes one tensor that this rank could write, and where it lies in the unsharded one."""

    key: str
    source: Tensor | NDArray[Any]
    whole_shape: tuple[int, ...]
    parts: list[tuple[Shard, list[int]]]  # which the source is, flattened and end to end
    by_expert: bool = False
    shared_over: str = ""  # the axis on which other ranks may have the same, if any
    is_newest: bool = True  # or it is a weight that this rank does not step, and another may
    upper_half: Tensor | None = None  # of a master weight, if the source is its remainder

    @property
    def dtype(self) -> str:
        if self.upper_half is not None:
            return "float32"
        return (
            dtype_name(self.source) if isinstance(self.source, Tensor) else self.source.dtype.name
        )

    def fingerprint(self) -> str:
        if has_float_values(self.source):
            return f"{self.dtype} {self.whole_shape} {fingerprint_of(self.source)}"
        return f"{self.dtype} {self.whole_shape} {pieces.checksum(self._array())}"

    def blocks(self, copies: bool) -> Iterator[tuple[list[int], Any]]:
        """Each piece's start and values. With `copies`, no training can change those."""
        if self.upper_half is not None:
            sources = self.upper_half, self.source
            halves = (replace(self, source=e, upper_half=None).blocks(copies) for e in sources)
            for (start, weight), (_, remainder) in zip(*halves, strict=True):
                yield start, CompactMasterPiece(weight, remainder)
            return
        array, at = self._array(), 0
        is_live = copies and isinstance(self.source, Tensor) and host_bytes(self.source) is not None
        flat = array.reshape(-1)
        for shard, shape in self.parts:
            part, at = flat[at : at + prod(shape)].reshape(shape), at + prod(shape)
            for start, here in pieces.blocks(shard, self.by_expert):
                yield start, (np.array if is_live else np.asarray)(part[here], order="C")

    def _array(self) -> NDArray[Any]:
        return tensor_files.view(self.source) if isinstance(self.source, Tensor) else self.source


class Snapshot(NamedTuple):
    """Holds all that a rank writes, with no reference back to the model."""

    arrays: dict[str, Any]  # by the name of the piece
    tensors: dict[str, tuple[str, tuple[int, ...], list[list[int]]]]  # dtype, shape and starts
    description: dict[str, Any]

    @classmethod
    def of(cls, entries: list[SaveItem], description: dict[str, Any], copies: bool) -> "Snapshot":
        snapshot = cls({}, {}, description)
        for entry in entries:
            snapshot.tensors[entry.key] = entry.dtype, entry.whole_shape, (starts := [])
            for start, array in entry.blocks(copies):
                snapshot.arrays[manifest.piece_name(entry.key, start)] = array
                starts.append(start)
        return snapshot

    def files(self) -> list[list[str]]:
        """The names of the pieces in each file. The last has all but compact master weights."""
        compact = {
            n: 4 * prod(each.shape)
            for n, each in self.arrays.items()
            if isinstance(each, CompactMasterPiece)
        }
        files = tensor_files.into_files(compact, compact.__getitem__, _BYTES_JOINED)
        return [*files, [name for name in self.arrays if name not in compact]]

    def report(self) -> dict[str, Any]:
        """What the first rank makes the manifest from."""
        files = self.files()
        homes = {name: number for number, names in enumerate(files) for name in names}

        def row(key: str, start: list[int]) -> list[int]:
            array = self.arrays[name := manifest.piece_name(key, start)]
            return [*start, *array.shape, pieces.checksum(array), homes[name]]

        tensors = {
            key: (dtype, shape, [row(key, start) for start in starts])
            for key, (dtype, shape, starts) in self.tensors.items()
        }
        return self.description | {"tensors": tensors, "files": len(files)}


class SavePlan:
    """Lists the tensors that this rank holds, and describes the rest of the job's state."""

    def __init__(self, job: CheckpointJob) -> None:
        self._job = job
        self.entries: dict[str, SaveItem] = {}
        stepped = {id(weight) for each in job.optimizer_views for weight, _ in each.stepped}
        for weight in job.weights:
            self._add(
                key := f"model/{weight.name}",
                LocalTensor(weight.tensor, weight.shard, True),
                weight,
            )
            self.entries[key].is_newest = id(weight) in stepped
        for view in job.optimizer_views:
            for weight, group in view.stepped:
                if view.kept.is_distributed and not self._saves_its_partition(weight):
                    continue
                view.kept.before_saving(weight.tensor, group)
                for field, held in view.state(weight).items():
                    self._add(f"{view.label}/{weight.name}/{field}", held, weight)
        state, streams = {}, random_state.current()
        for each in job.stateful:
            if own := each.get():
                each.check()
                state[each.label] = values.encode(own, f"The state of {each.label}", self._store)
        self._enter(random_state.key_of(job.layout.rank), random_state.as_array(streams), "")
        self.description = {
            "tied": [each.names for each in job.weights if len(each.names) > 1],
            "unknown_orders": {w.name: w.unknown_order for w in job.weights if w.unknown_order},
            "optimizers": {each.label: each.describe() for each in job.optimizer_views},
            "schedulers": {label: type(each).__name__ for label, each in job.schedulers.items()},
            "state": state,
            "settings": job.fixed_settings,
            "adjustable": job.adjustable_settings,
            "random": random_state.digests(streams),
        }

    def _saves_its_partition(self, weight: ModelTensor) -> bool:
        """Whether to save this rank's ZeRO partition. Another replica's may overlap with it."""
        layout = self._job.layout
        is_elsewhere = spec_of(weight.tensor).later_copy and weight.is_tied_to_another_stage
        holders, copies, _ = layout.placement(weight.tensor)
        is_first = layout.rank in next(each for each in copies if holders[0] in each)
        return layout.sharding == 1 or (is_first and not is_elsewhere)

    def _add(self, key: str, held: LocalTensor, weight: ModelTensor) -> None:
        _checks.has_storage(f"'{key}'", held.tensor)
        spec, shard = spec_of(weight.tensor), held.shard
        by_expert = held.is_by_expert and spec.expert and spec.expert_number is None
        by_expert = by_expert and len(shard.ranges) > 1
        axis = spec.replica_axis if held.span is None else ""
        self.entries[key] = SaveItem(
            key, held.tensor, shard.whole_shape, list(held.parts()), by_expert, axis
        )
        if held.compact is not None:
            self.entries[key].upper_half = held.compact.upper_half()

    def _store(self, array: NDArray[Any]) -> str:
        """Named by its content, so that ranks that have different ones can all write theirs."""
        content = sha256(f"{array.dtype} {array.shape}".encode() + array.tobytes())
        self._enter(key := f"state/{content.hexdigest()[:32]}", array.copy(), "stage")
        return key

    def _enter(self, key: str, array: NDArray[Any], axis: str) -> None:
        parts = [(Shard.everything(array.shape), list(array.shape))]
        self.entries[key] = SaveItem(key, array, array.shape, parts, shared_over=axis)


def own_entries(
    entries: Collection[SaveItem], layout: Layout, may_differ: set[str]
) -> list[SaveItem]:
    """The items that this rank writes. Every rank must call it. Raises if replicas diverge."""
    groups = {axis: layout.groups[axis] for axis in SUM_AXES if layout.groups[axis].nranks > 1}
    with collectives.patiently(layout.world):
        shared = [each for each in entries if each.shared_over in groups]
        fingerprints = {e.key: "" if e.key in may_differ else e.fingerprint() for e in shared}
    writers: dict[str, int] = {}
    differing: list[str] = []
    for axis, group in groups.items():
        own = [each for each in shared if each.shared_over == axis]
        gathered = [
            collectives.all_gather_distinct(each, group) for each in claims_of(own, fingerprints)
        ]
        writers |= assign_writers(own, gathered, may_differ, differing)
    error = ValueError(
        "Ranks that should hold replicas have different values, of which a checkpoint "
        f"would keep only one. {_checks.listing(differing=differing)} Seed all ranks alike, and "
        "shard weights with shard_model or split_parameter. Make a buffer that each rank has for "
        "itself persistable=False."
    )
    collectives.raise_together(error if differing else None, layout.world)
    return [each for each in entries if writers.get(each.key, layout.rank) == layout.rank]


def claims_of(
    entries: list[SaveItem], fingerprints: Fingerprints
) -> tuple[Fingerprints, Fingerprints]:
    """The fingerprints of what this rank updates, and of all weights. ZeRO varies the first."""
    newest = {each.key: fingerprints[each.key] for each in entries if each.is_newest}
    return newest, {
        each.key: fingerprints[each.key] for each in entries if each.key.startswith("model/")
    }


def assign_writers(
    entries: list[SaveItem],
    gathered: Iterable[GatheredFingerprints],
    may_differ: set[str],
    differing: list[str],
) -> dict[str, int]:
    """Each entry's writer, in turns from the largest down. It adds to `differing`."""
    holders: dict[str, tuple[list[int], str]] = {}
    for variants in gathered:
        settled = set(holders)
        for ranks, claims in variants:
            for key in claims.keys() - settled:
                if holders.setdefault(key, (ranks, claims[key]))[1] != claims[key]:
                    differing.append(key)
    differing[:] = sorted(set(differing))
    writers, turns = {}, dict[int, int]()
    for entry in sorted(entries, key=lambda each: (-prod(each.whole_shape), each.key)):
        ranks = holders[entry.key][0]
        turn = turns[id(ranks)] = turns.get(id(ranks), -1) + 1
        writers[entry.key] = ranks[0 if entry.key in may_differ else turn % len(ranks)]
    return writers
