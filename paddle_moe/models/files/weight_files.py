"""A folder's safetensors files: whether they fit a model, and slices of their tensors."""

import re
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

from numpy.typing import NDArray
from paddle import nn

from paddle_moe import _checks
from paddle_moe.files.reader import TensorFile
from paddle_moe.layout.shard import Box
from paddle_moe.models.files import source
from paddle_moe.models.files.stored import HEAD, stored_tensors

FLOATS = ("float32", "bfloat16", "float16", "float64")


class _Entry(NamedTuple):
    file: TensorFile
    key: str
    dtype: str
    shape: tuple[int, ...]


class WeightFiles:
    """It keeps the files open, so a later export to the folder changes nothing in what it reads."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.entries = folder, dict[str, _Entry]()
        for file in map(TensorFile, source.weight_files(folder)):
            for key, (dtype, shape, _) in file.entries.items():
                if key in self.entries:
                    raise ValueError(
                        f"{key} is in both {self.entries[key].file.path} and {file.path}, so they "
                        "are probably of two models. Copy or download the folder again."
                    )
                self.entries[key] = _Entry(file, key, dtype, shape)

    def require_fit(self, model: nn.Layer) -> None:
        entries, naming = self.entries, model.naming(self.entries)
        wanted = {each.key: each.shape for each in stored_tensors(model, entries)}
        if model.config.tie_word_embeddings and HEAD in entries:
            wanted[HEAD] = wanted[naming.embedding_key]
            entries.setdefault(naming.embedding_key, entries[HEAD])  # some writers keep that one
        is_ignored = re.compile(naming.ignored).fullmatch
        if problems := _checks.listing(
            missing=[key for key in wanted if key not in entries],
            unexpected=[key for key in entries if key not in wanted and not is_ignored(key)],
            misshapen=[
                f"{key} is {each.dtype} {list(each.shape)}, not floats of {list(wanted[key])}"
                for key, each in entries.items()
                if key in wanted and (each.shape != wanted[key] or each.dtype not in FLOATS)
            ],
        ):
            raise ValueError(
                f"The weights in {self.folder} do not fit its {source.CONFIG}. {problems}"
            )

    def fingerprint(self) -> int:
        """A hash of the norms, which every rank reads anyway, and which any training changes."""
        checksum = 0
        for key, entry in sorted(self.entries.items()):
            if re.search(r"(norm|ln_\w)\.weight$", key) and len(entry.shape) == 1:
                checksum = crc32(self.read(key, (slice(0, entry.shape[0]),)).tobytes(), checksum)
        return checksum

    def read(self, key: str, box: Box) -> NDArray[Any]:
        entry = self.entries[key]
        return entry.file.rows(entry.key, box[0])[(slice(None), *box[1:])]
