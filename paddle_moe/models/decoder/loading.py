"""Loads a decoder so that no rank ever holds more of it than its own part."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from math import prod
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
from paddle_moe.models import folders
from paddle_moe.models.decoder.config import CausalLMConfig
from paddle_moe.models.decoder.stored import (
    EMBEDDING,
    HEAD,
    Stored,
    copy_block,
    filling,
    part_held,
    stored_tensors,
)
from paddle_moe.models.decoder.weight_files import WeightFiles
from paddle_moe.sharding import hollow
from paddle_moe.sharding.engine import shard_model

_Model = TypeVar("_Model", bound=nn.Layer)
_DTYPES = ("float32", "bfloat16", "float16", "float64")


class Request(NamedTuple):
    name_or_path: Any
    revision: str | None
    changes: dict[str, Any]
    dtype: Any
    progress: bool


def load(
    make: Callable[[CausalLMConfig], _Model], request: Request, layout: Layout | None
) -> _Model:
    if layout is not None:
        require_layout(layout)
    world = world_of(layout)
    with collectives.patiently(world):
        dtype, progress = name_of_dtype(request.dtype), _checks.flag("progress", request.progress)
        read_config = partial(CausalLMConfig.from_json_file, **request.changes)
        folder, config = folders.locate(request.name_or_path, request.revision, read_config)
        files = WeightFiles(folder)
        files.require_room_for(config)
        model = hollow.build(lambda: make(config), dtype)
        files.require_fit(model)
        identity = [config.to_dict(), dtype, files.fingerprint()]
    require_same(identity, world)
    if layout is not None:
        shard_model(model, layout)
    with collectives.patiently(world):
        _fill(model, files, progress and paddle.distributed.get_rank() == 0)
    model.eval()
    return model


def require_same(identity: object, world: Group) -> None:
    if len(kinds := collectives.all_gather_distinct(identity, world)) > 1:
        raise ValueError(
            f"Ranks {kinds[0][0][0]} and {kinds[1][0][0]} load different models, or with different "
            "options. Give every rank the same files and arguments."
        )


def name_of_dtype(dtype: Any) -> str:
    known = (
        name for name in _DTYPES if not isinstance(dtype, str) and dtype is getattr(paddle, name)
    )
    return _checks.choice("dtype", next(known, dtype), _DTYPES)


def _fill(model: nn.Layer, files: WeightFiles, shows_progress: bool) -> None:
    config, stored = model.config, stored_tensors(model)
    own = {id(each.tensor): each.tensor for each in stored}.values()
    with ExitStack() as stack:
        stack.callback(files.close)
        bar = tensor_files.optional("tqdm").tqdm(
            desc="Loading",
            total=sum(prod(part_held(each).shape) for each in own),
            unit=" weights",
            unit_scale=True,
            file=sys.stderr,
            **{} if shows_progress else {"disable": True},
        )
        stack.enter_context(bar)
        for _, group in groupby(stored, lambda each: id(each.tensor)):
            parts = list(group)
            with filling(parts[0].tensor, config.family) as local:
                for each, there, block in _blocks(parts, local):
                    values = files.read(each.key, there)
                    copy_block(block, values)
                    if each.key == EMBEDDING and config.tie_word_embeddings:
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
            f"{HEAD} in {files.folder} differs from the embedding, though its {folders.CONFIG} "
            "ties them. Pass tie_word_embeddings=False."
        )
