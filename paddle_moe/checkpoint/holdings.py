"""What this rank has to save, and the snapshot of the part that it writes."""

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe._paddle.tensors import dtype_name, has_float_values, host_bytes
from paddle_moe.checkpoint import manifest, pieces, random_state, values
from paddle_moe.checkpoint.job import Job
from paddle_moe.checkpoint.optimizers import Held
from paddle_moe.checkpoint.weights import Weight
from paddle_moe.files import tensor_files
from paddle_moe.layout.replicas import fingerprint_of
from paddle_moe.layout.shard import Shard
from paddle_moe.layout.spec import spec_of


@dataclass
class Entry:
    key: str
    source: Tensor | NDArray[Any]
    whole_shape: tuple[int, ...]
    parts: list[tuple[Shard, list[int]]]  # which the source is, flattened and end to end
    by_expert: bool = False
    shared_over: str = ""  # the axis on which other ranks may have the same, if any
    is_newest: bool = True  # or it is a weight that this rank does not step, and another may

    @property
    def dtype(self) -> str:
        return (
            dtype_name(self.source) if isinstance(self.source, Tensor) else self.source.dtype.name
        )

    def fingerprint(self) -> str:
        if has_float_values(self.source):
            return f"{self.dtype} {self.whole_shape} {fingerprint_of(self.source)}"
        return f"{self.dtype} {self.whole_shape} {pieces.checksum(self._array())}"

    def blocks(self, copies: bool) -> Iterator[tuple[list[int], NDArray[Any]]]:
        """Each piece's start and values. With `copies`, no training can change those."""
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
    """All that a rank writes. Nothing in it leads back to the model."""

    arrays: dict[str, NDArray[Any]]  # by the name of the piece
    tensors: dict[str, tuple[str, tuple[int, ...], list[list[int]]]]  # dtype, shape and starts
    description: dict[str, Any]

    @classmethod
    def of(cls, entries: list[Entry], description: dict[str, Any], copies: bool) -> "Snapshot":
        snapshot = cls({}, {}, description)
        for entry in entries:
            snapshot.tensors[entry.key] = entry.dtype, entry.whole_shape, (starts := [])
            for start, array in entry.blocks(copies):
                snapshot.arrays[manifest.piece_name(entry.key, start)] = array
                starts.append(start)
        return snapshot

    def report(self) -> dict[str, Any]:
        """What the first rank makes the manifest from."""
        tensors = {}
        for key, (dtype, shape, starts) in self.tensors.items():
            own = ((start, self.arrays[manifest.piece_name(key, start)]) for start in starts)
            tensors[key] = dtype, shape, [[*a, *b.shape, pieces.checksum(b)] for a, b in own]
        return self.description | {"tensors": tensors}


class Holdings:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.entries: dict[str, Entry] = {}
        stepped = {id(weight) for each in job.steppers for weight, _ in each.stepped}
        for weight in job.weights:
            self._add(
                key := f"model/{weight.name}", Held(weight.tensor, weight.shard, True), weight
            )
            self.entries[key].is_newest = id(weight) in stepped
        for stepper in job.steppers:
            for weight, group in stepper.stepped:
                if stepper.kept.is_distributed and not self._has_first_slices(weight):
                    continue
                stepper.kept.before_saving(weight.tensor, group)
                for field, held in stepper.state(weight).items():
                    self._add(f"{stepper.label}/{weight.name}/{field}", held, weight)
        state, streams = {}, random_state.current()
        for each in job.keepers:
            if own := each.get():
                each.check()
                state[each.label] = values.encode(own, f"The state of {each.label}", self._store)
        self._enter(random_state.key_of(job.layout.rank), random_state.as_array(streams), "")
        self.description = {
            "tied": [each.names for each in job.weights if len(each.names) > 1],
            "unknown_orders": {w.name: w.unknown_order for w in job.weights if w.unknown_order},
            "optimizers": {each.label: each.describe() for each in job.steppers},
            "schedulers": {label: type(each).__name__ for label, each in job.schedulers.items()},
            "state": state,
            "settings": job.fixed_settings,
            "adjustable": job.adjustable_settings,
            "random": random_state.digests(streams),
        }

    def _has_first_slices(self, weight: Weight) -> bool:
        """Whether to save this rank's slices. Another replica's may be cut so as to overlap."""
        layout = self._job.layout
        is_elsewhere = spec_of(weight.tensor).later_copy and weight.is_tied_to_another_stage
        holders, copies, _ = layout.placement(weight.tensor)
        is_first = layout.rank in next(each for each in copies if holders[0] in each)
        return layout.sharding == 1 or (is_first and not is_elsewhere)

    def _add(self, key: str, held: Held, weight: Weight) -> None:
        _checks.has_storage(f"'{key}'", held.tensor)
        spec, shard = spec_of(weight.tensor), held.shard
        by_expert = held.is_by_expert and spec.expert and len(shard.ranges) > 1
        axis = spec.copies_axis if held.span is None else ""
        self.entries[key] = Entry(
            key, held.tensor, shard.whole_shape, list(held.parts()), by_expert, axis
        )

    def _store(self, array: NDArray[Any]) -> str:
        """Named by its content, so that ranks that have different ones can all write theirs."""
        content = sha256(f"{array.dtype} {array.shape}".encode() + array.tobytes())
        self._enter(key := f"state/{content.hexdigest()[:32]}", array.copy(), "stage")
        return key

    def _enter(self, key: str, array: NDArray[Any], axis: str) -> None:
        parts = [(Shard.everything(array.shape), list(array.shape))]
        self.entries[key] = Entry(key, array, array.shape, parts, shared_over=axis)
