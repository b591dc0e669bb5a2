"""GPT-2's folders. Their tensors have the model's own names and axes."""

import dataclasses
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

from paddle import Tensor

from paddle_moe import _checks, _shutdown
from paddle_moe.comm import collectives
from paddle_moe.layout.layout import Layout, world_of
from paddle_moe.models.files import export, loading
from paddle_moe.models.files.stored import HEAD, Naming, Stored, part_held
from paddle_moe.models.gpt2.config import GPT2Config
from paddle_moe.moe.layer import MoELayer
from paddle_moe.sharding.engine import layout_of
from paddle_moe.sharding.marked import MarkedLayer

_Self = TypeVar("_Self", bound="Pretrained")
_PREFIX = "transformer."
_IGNORED = r"(transformer\.)?h\.\d+\.attn\.(masked_)?bias|lm_head\.weight"


class Pretrained(MarkedLayer):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        _checks.instance("config", config, GPT2Config, "a GPT2Config")
        self.config = config
        self.companions: dict[str, bytes] = {}  # the small files that it has come with
        self.origin: list[int] | None = None  # identifies the weights that it was loaded from

    @classmethod
    def from_pretrained(
        cls: type[_Self],
        name_or_path: str | os.PathLike[str],
        *,
        layout: Layout | None = None,
        dtype: Any = None,
        revision: str | None = None,
        progress: bool = False,
        **changes: Any,
    ) -> _Self:
        """Loads as `CausalLM.from_pretrained` does, but by default in Paddle's default dtype.

        `changes` override fields of the config, as in `resid_pdrop=0.0`.
        """

        def read_config(path: Path) -> GPT2Config:
            return dataclasses.replace(GPT2Config.from_json_file(path), **changes)

        request = loading.Request(name_or_path, revision, read_config, dtype, progress)
        return loading.load(cls, request, layout)

    @_shutdown.saving()
    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that transformers loads. On a sharded model every rank must call it."""
        with collectives.failing_together(world_of(layout_of(self))):
            if any(isinstance(layer, MoELayer) for layer in self.sublayers()):
                raise ValueError("transformers has no GPT-2 with MoE layers. Use save_checkpoint.")
        export.save(self, lambda: type(self)(self.config), Path(folder).expanduser())

    def naming(self, keys: Collection[str] = ()) -> Naming:
        """Files come with the prefix or without, whichever class has written them."""
        own = _PREFIX if hasattr(self, "transformer") else ""
        prefix = _PREFIX * any(key.startswith(_PREFIX) for key in keys) if keys else own

        def stored_as(name: str, tensor: Tensor) -> list[Stored]:
            shape = part_held(tensor).whole_shape
            key = name if not name.startswith(own) or name == HEAD else prefix + name[len(own) :]
            return [Stored(key, shape, tensor, tuple(slice(0, size) for size in shape), False)]

        return Naming(
            type(self).__name__, stored_as, f"{own}wte.weight", f"{prefix}wte.weight", _IGNORED
        )
