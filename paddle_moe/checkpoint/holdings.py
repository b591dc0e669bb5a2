"""What this rank has to save."""

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe._paddle.tensors import dtype_name
from paddle_moe.checkpoint import manifest, pieces, values
from paddle_moe.checkpoint.job import Job
from paddle_moe.checkpoint.optimizers import Held
from paddle_moe.checkpoint.weights import Weight
from paddle_moe.files import tensor_files
from paddle_moe.layout.shard import Box, Shard
from paddle_moe.layout.spec import spec_of


@dataclass
class _Entry:
    key: str
    source: Tensor | NDArray[Any]
    shard: Shard
    shapes: list[list[int]]  # of the parts that it is made of
    blocks: dict[str, tuple[list[int], Box, int]]  # by the name of the piece, and with its part
    copies: int  # the first of the ranks that should have the same

    def arrays(self) -> Iterator[tuple[str, NDArray[Any]]]:
        source = self.source
        array = tensor_files.view(source) if isinstance(source, Tensor) else source
        ends = list(accumulate(map(prod, self.shapes)))[:-1]
        flat = np.split(array.reshape(-1), ends) if ends else [array]
        parts = [each.reshape(shape) for each, shape in zip(flat, self.shapes, strict=True)]
        return ((name, np.asarray(parts[n][here])) for name, (_, here, n) in self.blocks.items())


class Holdings:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._entries: dict[str, _Entry] = {}
        for weight in job.weights:
            self._add(f"model/{weight.name}", Held(weight.tensor, weight.shard, True), weight)
        for stepper in job.steppers:
            for weight, group in stepper.stepped:
                if stepper.kept.is_distributed and not self._has_first_slices(weight):
                    continue
                stepper.kept.before_saving(weight.tensor, group)
                for field, held in stepper.state(weight).items():
                    self._add(f"{stepper.label}/{weight.name}/{field}", held, weight)
        self._state = {}
        for each in job.keepers:
            if state := each.get():
                each.check()
                name = f"The state of {each.label}"
                self._state[each.label] = values.encode(state, name, self._store)

    def _has_first_slices(self, weight: Weight) -> bool:
        """Whether to save this rank's slices. Another replica's may be cut so as to overlap."""
        layout = self._job.layout
        is_elsewhere = spec_of(weight.tensor).later_copy and weight.is_tied_to_another_stage
        holders, copies, _ = layout.placement(weight.tensor)
        is_first = layout.rank in next(each for each in copies if holders[0] in each)
        return layout.sharding == 1 or (is_first and not is_elsewhere)

    def _add(self, key: str, held: Held, weight: Weight) -> None:
        _checks.has_storage(f"'{key}'", held.tensor)
        by_expert = (
            held.is_by_expert and spec_of(weight.tensor).expert and len(held.shard.ranges) > 1
        )
        copies = self._job.layout.placement(weight.tensor).holders[0]
        self._enter(key, held.tensor, held.shard, list(held.parts()), by_expert, copies)

    def _store(self, array: NDArray[Any]) -> str:
        """Named by its content, so that ranks that have different ones can all write theirs."""
        content = sha256(f"{array.dtype} {array.shape}".encode() + array.tobytes())
        key = f"state/{content.hexdigest()[:32]}"
        shard = Shard.everything(array.shape)
        self._enter(key, array, shard, [(shard, list(array.shape))], False, 0)
        return key

    def _enter(
        self,
        key: str,
        source: Any,
        shard: Shard,
        parts: list[tuple[Shard, list[int]]],
        by_expert: bool,
        copies: int,
    ) -> None:
        blocks = {
            manifest.piece_name(key, start): (start, here, index)
            for index, (part, _) in enumerate(parts)
            for start, here in pieces.blocks(part, by_expert)
        }
        self._entries[key] = _Entry(
            key, source, shard, [shape for _, shape in parts], blocks, copies
        )

    def stepped_weights(self) -> list[tuple[str, int]]:
        stepped = (weight for each in self._job.steppers for weight, _ in each.stepped)
        entries = (self._entries[f"model/{weight.name}"] for weight in stepped)
        return [(each.key, each.copies) for each in entries]

    def leave_to_others(self, stepped_anywhere: set[tuple[str, int]]) -> None:
        """Leaves out weights that other ranks step, since under ZeRO those have the newest."""
        for key, copies in stepped_anywhere - set(self.stepped_weights()):
            if key in self._entries and self._entries[key].copies == copies:
                del self._entries[key]

    def piece_names(self) -> list[str]:
        return [name for entry in self._entries.values() for name in entry.blocks]

    def arrays(self, names: set[str]) -> dict[str, NDArray[Any]]:
        needed = (each for each in self._entries.values() if not names.isdisjoint(each.blocks))
        return {
            name: np.asarray(array, order="C")
            for entry in needed
            for name, array in entry.arrays()
            if name in names
        }

    def report(self, at_hand: dict[str, NDArray[Any]]) -> dict[str, Any]:
        """What this rank holds, with each piece's checksum, so that differing copies are found."""
        job, tensors = self._job, {}
        for key, entry in self._entries.items():
            is_at_hand = at_hand.keys() >= entry.blocks.keys()
            arrays = [(n, at_hand[n]) for n in entry.blocks] if is_at_hand else entry.arrays()
            listed = [
                {"name": name, "start": entry.blocks[name][0], "shape": array.shape}
                | {"crc32": pieces.checksum(array)}
                for name, array in arrays
            ]
            source = entry.source
            dtype = dtype_name(source) if isinstance(source, Tensor) else source.dtype.name
            tensors[key] = {"dtype": dtype, "shape": entry.shard.whole_shape, "pieces": listed}
        return {
            "tensors": tensors,
            "copies": {key: entry.copies for key, entry in self._entries.items()},
            "local": job.running_statistics,
            "tied": [each.names for each in job.weights if len(each.names) > 1],
            "optimizers": {each.label: each.describe() for each in job.steppers},
            "schedulers": {label: type(each).__name__ for label, each in job.schedulers.items()},
            "state": self._state,
            "settings": job.fixed_settings,
            "adjustable": job.adjustable_settings,
        }
