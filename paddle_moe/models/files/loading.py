"""Loads a model's safetensors files so that no rank ever holds more than its own shards."""

import re
import sys
from collections.abc import Callable, Iterator
from itertools import groupby
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import nn

from paddle_moe import _checks
from paddle_moe.comm import collectives
from paddle_moe.comm.collectives import Group
from paddle_moe.files import tensor_files
from paddle_moe.files.tensor_files import TensorFile
from paddle_moe.layout.layout import Layout, require_layout, world_of
from paddle_moe.layout.shard import Box
from paddle_moe.models.files import source
from paddle_moe.models.files.stored import (
    HEAD,
    StoredTensor,
    copy_block,
    local_shard_of,
    stored_tensors,
)
from paddle_moe.sharding import lazy_init
from paddle_moe.sharding.engine import shard_model

FLOATS = ("float32", "bfloat16", "float16", "float64")
_Model = TypeVar("_Model", bound=nn.Layer)


class _FileTensor(NamedTuple):
    """Says which open file holds a tensor, and under which key."""

    file: TensorFile
    key: str
    dtype: str
    shape: tuple[int, ...]


class WeightFiles:
    """Reads a folder's weights. It keeps the files open, so a later export changes nothing."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.entries = folder, dict[str, _FileTensor]()
        for file in map(TensorFile, source.weight_files(folder)):
            for key, (dtype, shape, _) in file.entries.items():
                if key in self.entries:
                    raise ValueError(
                        f"{key} is in both {self.entries[key].file.path} and {file.path}, so they "
                        "are probably of two models. Copy or download the folder again."
                    )
                self.entries[key] = _FileTensor(file, key, dtype, shape)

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


class LoadRequest(NamedTuple):
    """Holds the arguments of `from_pretrained`."""

    name_or_path: Any
    revision: str | None
    read_config: Callable[[Path], Any]
    dtype: Any
    progress: bool


def load(make: Callable[[Any], _Model], request: LoadRequest, layout: Layout | None) -> _Model:
    def open_files() -> tuple[Any, WeightFiles, dict[str, bytes], list[int] | None]:
        with collectives.patiently(world):
            config = request.read_config(folder / source.CONFIG)
            return (
                config,
                WeightFiles(folder),
                source.companions_in(folder),
                source.origin_of(folder),
            )

    if layout is not None:
        require_layout(layout)
    world = world_of(layout)
    with collectives.patiently(world):
        dtype, progress = name_of_dtype(request.dtype), _checks.flag("progress", request.progress)
        folder = source.locate(
            request.name_or_path, request.revision, request.read_config, progress
        )
    config, files, companions, origin = source.folder_at(folder).read(
        open_files, world, may_repeat=True
    )
    with collectives.patiently(world):
        model = lazy_init.build(lambda: make(config), dtype)
        files.require_fit(model)
        identity = [config.to_dict(), dtype, files.fingerprint()]
    require_same(identity, world)
    if layout is not None:
        shard_model(model, layout)
    with collectives.patiently(world):
        _fill(model, files, progress and paddle.distributed.get_rank() == 0)
    model.companions, model.origin = companions, origin
    model.eval()
    return model


def require_same(identity: object, world: Group) -> None:
    if len(kinds := collectives.all_gather_distinct(identity, world)) > 1:
        raise ValueError(
            f"Ranks {kinds[0][0][0]} and {kinds[1][0][0]} load different models, or with different "
            "options. Give every rank the same files and arguments."
        )


def name_of_dtype(dtype: Any) -> str:
    """The name of a float dtype. None stands for Paddle's default."""
    dtype = paddle.get_default_dtype() if dtype is None else dtype
    known = (
        name for name in FLOATS if not isinstance(dtype, str) and dtype is getattr(paddle, name)
    )
    return _checks.choice("dtype", next(known, dtype), FLOATS)


def _fill(model: nn.Layer, files: WeightFiles, shows_progress: bool) -> None:
    stored, embedding = (
        stored_tensors(model, files.entries),
        model.naming(files.entries).embedding_key,
    )
    own = {id(each.tensor): each.tensor for each in stored}.values()
    with tensor_files.optional("tqdm").tqdm(
        desc="Loading",
        total=sum(prod(local_shard_of(each).shape) for each in own),
        unit=" weights",
        unit_scale=True,
        file=sys.stderr,
        **{} if shows_progress else {"disable": True},
    ) as bar:
        for _, group in groupby(stored, lambda each: id(each.tensor)):
            parts = list(group)
            with lazy_init.filling(parts[0].tensor) as local:
                for each, there, block in _blocks(parts, local):
                    values = files.read(each.key, there)
                    copy_block(block, values)
                    if each.key == embedding and model.config.tie_word_embeddings:
                        _require_tie(files, there, values)
                    bar.update(values.size)


def _blocks(
    parts: list[StoredTensor], local: NDArray[Any]
) -> Iterator[tuple[StoredTensor, Box, NDArray[Any]]]:
    for each in parts:
        for rows in each.runs_of_rows():
            for there, here in each.overlaps(local_shard_of(each.tensor), rows):
                yield each, there, each.as_in_file(local[here])


def _require_tie(files: WeightFiles, box: Box, embedding: NDArray[Any]) -> None:
    if HEAD in files.entries and not np.array_equal(files.read(HEAD, box), embedding):
        raise ValueError(
            f"{HEAD} in {files.folder} differs from the embedding, though its {source.CONFIG} "
            "ties them. Pass tie_word_embeddings=False."
        )
