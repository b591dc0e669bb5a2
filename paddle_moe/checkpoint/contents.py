"""What saving and loading agree on: names, and which tensors there are."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor, nn

from paddle_moe import _checks, _paddle
from paddle_moe.parallel.layout import Layout, require_layout
from paddle_moe.parallel.parameters import remember_names
from paddle_moe.sharding.engine import layout_of
from paddle_moe.sharding.gather import known_shard
from paddle_moe.sharding.shards import Shard

FORMAT = "paddle_moe checkpoint"
VERSION = 1
MANIFEST = "checkpoint.json"


@dataclass(frozen=True)
class Weight:
    name: str
    tensor: Tensor
    shard: Shard
    group: dict[str, Any] | None  # None unless this rank's optimizer steps it

    @property
    def key(self) -> str:
        return f"model/{self.name}"

    def state_key(self, field: str) -> str:
        return f"optimizer/{self.name}/{field}"


@dataclass(frozen=True)
class Job:
    """The checked arguments of a save or a load."""

    folder: Path
    weights: list[Weight]
    optimizer: Any
    scheduler: Any
    settings: dict[str, Any]  # by layer, what must match beside the shapes

    @classmethod
    def of(
        cls, path: Any, model: nn.Layer, optimizer: Any, scheduler: Any, layout: Layout
    ) -> "Job":
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path must name a folder, but is a {type(path).__name__}.")
        _checks.instance("model", model, nn.Layer, "a paddle.nn.Layer")
        remember_names(model)
        stepped = {}
        if optimizer is not None:
            optimizer = _paddle.innermost(optimizer)
            _checks.instance(
                "optimizer", optimizer, paddle.optimizer.Optimizer, "a Paddle optimizer"
            )
            if any(kind.__name__ in ("ASGD", "LBFGS") for kind in type(optimizer).__mro__):
                raise TypeError(
                    f"The state of {type(optimizer).__name__} is not shaped like the weights, so "
                    "it cannot move between layouts. Leave it out, and save it with paddle.save."
                )
            scheduler = _paddle.scheduler_of(optimizer) if scheduler is None else scheduler
            stepped = {
                id(each): (each, group) for each, group in _paddle.stepped_parameters(optimizer)
            }
        if scheduler is not None:
            _checks.instance(
                "scheduler", scheduler, paddle.optimizer.lr.LRScheduler, "an LRScheduler"
            )
        weights: dict[int, Weight] = {}
        for name, tensor in model.state_dict().items():
            if id(tensor) not in weights:  # a tied weight goes by its first name
                group = stepped.pop(id(tensor), (None, None))[1]
                weights[id(tensor)] = Weight(name, tensor, known_shard(name, tensor, layout), group)
        for stray, _ in stepped.values():
            raise ValueError(
                f"The optimizer steps '{stray.name}', which is not in the model's state_dict. Pass "
                "the layer that holds it, and turn off fleet's split_param and tensor_fusion."
            )
        layers = model.named_sublayers(include_self=True)
        settings = {
            n: each.checkpoint_settings
            for n, each in layers
            if hasattr(each, "checkpoint_settings")
        }
        return cls(Path(path).expanduser(), list(weights.values()), optimizer, scheduler, settings)

    def describe_optimizer(self) -> dict[str, Any] | None:
        if self.optimizer is None:
            return None
        kinds = type(self.optimizer).__mro__
        stock = next(kind for kind in kinds if kind.__module__.startswith("paddle."))
        return {
            "type": stock.__name__,
            "amsgrad": bool(_paddle.option(self.optimizer, {}, "amsgrad")),
        }


def layout_for(model: Any, layout: Layout | None) -> Layout:
    layout = layout_of(model) or Layout() if layout is None else layout
    require_layout(layout)
    return layout


def checksum(array: NDArray[Any]) -> int:
    return crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
