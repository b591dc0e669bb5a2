"""A folder's safetensors files: whether they fit a model, and slices of their tensors."""

import re
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

from numpy.typing import NDArray
from paddle import nn

from paddle_moe import _checks
from paddle_moe.files import tensor_files
from paddle_moe.layout.shard import Box
from paddle_moe.models import folders
from paddle_moe.models.decoder.config import CausalLMConfig
from paddle_moe.models.decoder.stored import (
    EMBEDDING,
    HEAD,
    stored_tensors,
)

_FLOAT_CODES = ("F32", "BF16", "F16", "F64")
_VALUES_MAPPED = 1 << 21  # what has been read counts as our memory until its file is closed


class _Entry(NamedTuple):
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str


class WeightFiles:
    def __init__(self, folder: Path) -> None:
        self.folder, self.entries = folder, dict[str, _Entry]()
        for path in folders.weight_files(folder):
            with tensor_files.opened(path) as file:
                for key in file.keys():  # noqa: SIM118
                    if key in self.entries:
                        raise ValueError(
                            f"{key} is in both {self.entries[key].path} and {path}, so they are "
                            "probably of two models. Copy or download the folder again."
                        )
                    part = file.get_slice(key)
                    self.entries[key] = _Entry(path, key, tuple(part.get_shape()), part.get_dtype())
        self._closer, self._path, self._mapped = ExitStack(), Path(), 0

    def require_room_for(self, config: CausalLMConfig) -> None:
        """Refuses far too few tensors, since listing what is missing would take for ever."""
        experts = 0 if config.family.stack_names else config.num_experts
        if max(config.num_hidden_layers, experts) > max(len(self.entries), 256):
            raise self._misfit(f"They are {len(self.entries)}, too few for its layers and experts.")

    def require_fit(self, model: nn.Layer) -> None:
        config, entries = model.config, self.entries
        wanted = {each.key: each.shape for each in stored_tensors(model)}
        if config.tie_word_embeddings and HEAD in entries:
            wanted[HEAD] = wanted[EMBEDDING]
            entries.setdefault(EMBEDDING, entries[HEAD])  # some writers keep this one of the two
        is_ignored = re.compile(config.family.ignored_tensors).fullmatch
        if problems := _checks.listing(
            missing=[key for key in wanted if key not in entries],
            unexpected=[key for key in entries if key not in wanted and not is_ignored(key)],
            misshapen=[
                f"{key} is {each.dtype} {list(each.shape)}, not floats of {list(wanted[key])}"
                for key, each in entries.items()
                if key in wanted and (each.shape != wanted[key] or each.dtype not in _FLOAT_CODES)
            ],
        ):
            raise self._misfit(problems)

    def _misfit(self, problems: str) -> ValueError:
        return ValueError(
            f"The weights in {self.folder} do not fit its {folders.CONFIG}. {problems}"
        )

    def fingerprint(self) -> int:
        """A hash of the norms, which every rank reads anyway, and which any training changes."""
        checksum = 0
        for key, entry in sorted(self.entries.items()):
            if key.endswith("norm.weight") and len(entry.shape) == 1:
                checksum = crc32(self.read(key, (slice(0, entry.shape[0]),)).tobytes(), checksum)
        self.close()
        return checksum

    def read(self, key: str, box: Box) -> NDArray[Any]:
        entry = self.entries[key]
        if entry.path != self._path or self._mapped >= _VALUES_MAPPED:
            self.close()
            self._file = self._closer.enter_context(tensor_files.opened(entry.path))
            self._path = entry.path
        self._mapped += (box[0].stop - box[0].start) * prod(entry.shape[1:])
        return self._file.get_slice(entry.key)[box]

    def close(self) -> None:
        self._closer.close()
        self._path, self._mapped = Path(), 0
