"""Loads a model so that no rank ever holds more of it than its own part."""

import sys
from collections.abc import Callable, Iterator
from itertools import groupby
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import nn

from paddle_moe import _checks
from paddle_moe.comm import collectives
from paddle_moe.comm.collectives import Group
from paddle_moe.files import tensor_files
from paddle_moe.layout.layout import Layout, require_layout, world_of
from paddle_moe.layout.shard import Box
from paddle_moe.models.files import source
from paddle_moe.models.files.stored import HEAD, Stored, copy_block, part_held, stored_tensors
from paddle_moe.models.files.weight_files import FLOATS, WeightFiles
from paddle_moe.sharding import hollow
from paddle_moe.sharding.engine import shard_model

_Model = TypeVar("_Model", bound=nn.Layer)


class Request(NamedTuple):
    name_or_path: Any
    revision: str | None
    read_config: Callable[[Path], Any]
    dtype: Any
    progress: bool


def load(make: Callable[[Any], _Model], request: Request, layout: Layout | None) -> _Model:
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
        folder = source.locate(request.name_or_path, request.revision, request.read_config)
    config, files, companions, origin = source.folder_at(folder).read(
        open_files, world, may_repeat=True
    )
    with collectives.patiently(world):
        model = hollow.build(lambda: make(config), dtype)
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
    """None stands for Paddle's default."""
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
        total=sum(prod(part_held(each).shape) for each in own),
        unit=" weights",
        unit_scale=True,
        file=sys.stderr,
        **{} if shows_progress else {"disable": True},
    ) as bar:
        for _, group in groupby(stored, lambda each: id(each.tensor)):
            parts = list(group)
            with hollow.filling(parts[0].tensor) as local:
                for each, there, block in _blocks(parts, local):
                    values = files.read(each.key, there)
                    copy_block(block, values)
                    if each.key == embedding and model.config.tie_word_embeddings:
                        _require_tie(files, there, values)
                    bar.update(values.size)


def _blocks(parts: list[Stored], local: NDArray[Any]) -> Iterator[tuple[Stored, Box, NDArray[Any]]]:
    for each in parts:
        for rows in each.runs_of_rows():
            for there, here in each.overlaps(part_held(each.tensor), rows):
                yield each, there, each.as_in_file(local[here])


def _require_tie(files: WeightFiles, box: Box, embedding: NDArray[Any]) -> None:
    if HEAD in files.entries and not np.array_equal(files.read(HEAD, box), embedding):
        raise ValueError(
            f"{HEAD} in {files.folder} differs from the embedding, though its {source.CONFIG} "
            "ties them. Pass tie_word_embeddings=False."
        )
