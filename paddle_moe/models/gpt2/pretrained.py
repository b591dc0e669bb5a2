"""Reads and writes GPT-2's folders, in Hugging Face's format."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from paddle_moe import _checks
from paddle_moe.comm import collectives
from paddle_moe.comm.collectives import Group
from paddle_moe.files import tensor_files
from paddle_moe.layout.layout import world_of
from paddle_moe.models.folders import CONFIG, WEIGHTS, locate, weight_files
from paddle_moe.models.gpt2.config import GPT2Config
from paddle_moe.moe.layer import MoELayer
from paddle_moe.sharding.engine import layout_of
from paddle_moe.sharding.gather import gather_state_dict
from paddle_moe.sharding.marked import MarkedLayer

_Self = TypeVar("_Self", bound="Pretrained")
_PREFIX, _HEAD = "transformer.", "lm_head.weight"
_MASK_BUFFER = re.compile(r"h\.\d+\.attn\.(masked_)?bias")


class Pretrained(MarkedLayer):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        _checks.instance("config", config, GPT2Config, "a GPT2Config")
        self.config = config

    @classmethod
    def from_pretrained(
        cls: type[_Self],
        name_or_path: str | os.PathLike[str],
        *,
        revision: str | None = None,
        **changes: Any,
    ) -> _Self:
        """Loads from a folder or the Hugging Face hub, in Paddle's default dtype and eval mode.

        `changes` override fields of the config, as in `resid_pdrop=0.0`.
        """
        folder, config = locate(name_or_path, revision, GPT2Config.from_json_file)
        model = cls(dataclasses.replace(config, **changes))
        _load(folder, model)
        model.eval()
        return model

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that transformers loads. On a sharded model every rank must call it."""
        if any(isinstance(layer, MoELayer) for layer in self.sublayers()):
            raise ValueError("transformers has no GPT-2 with MoE layers. Use save_checkpoint.")
        layout = layout_of(self)
        state = self.state_dict() if layout is None else gather_state_dict(self, layout)
        names = [name for name in state if name != _HEAD or not self.config.tie_word_embeddings]
        arrays = {name: tensor_files.to_array(state[name]) for name in names}
        if layout is not None and layout.pp > 1 and 0 in layout.pp_group.ranks:
            arrays = _of_all_stages(arrays, layout.pp_group)
        with collectives.patiently(world_of(layout)):
            if layout is None or layout.rank == 0:
                self._write(Path(folder).expanduser(), arrays)

    def _write(self, folder: Path, arrays: dict[str, NDArray[Any]]) -> None:
        config = self.config.to_dict() | {"architectures": [type(self).__name__]}
        config |= dict.fromkeys(("dtype", "torch_dtype"), next(iter(arrays.values())).dtype.name)
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".{WEIGHTS}.{os.getpid()}.draft"
        tensor_files.write(draft, arrays)
        draft.replace(folder / WEIGHTS)
        tensor_files.write_json(folder / CONFIG, config)


def _of_all_stages(arrays: dict[str, NDArray[Any]], group: Group) -> dict[str, NDArray[Any]]:
    listing = [(name, each.dtype.name, each.shape) for name, each in arrays.items()]
    contents = collectives.all_gather_bytes(b"".join(e.tobytes() for e in arrays.values()), group)
    found = {}
    for rows, content in zip(collectives.all_gather_json(listing, group), contents, strict=True):
        offset = 0
        for name, dtype, shape in rows:
            found[name] = np.ndarray(shape, dtype, content, offset)
            offset += found[name].nbytes
    return found


def _load(folder: Path, model: Pretrained) -> None:
    wanted = {name.removeprefix(_PREFIX): tensor for name, tensor in model.state_dict().items()}
    is_tied = model.config.tie_word_embeddings
    if is_tied:
        wanted.pop(_HEAD, None)
    unexpected, misshapen, head = [], [], None
    embedding = wanted["wte.weight"]
    for path in weight_files(folder):
        with tensor_files.opened(path) as file:
            for key in file.keys():  # noqa: SIM118
                name = key.removeprefix(_PREFIX)
                if name in wanted:
                    array, tensor = file.get_tensor(key), wanted.pop(name)
                    if list(array.shape) == list(tensor.shape) and "float" in array.dtype.name:
                        tensor_files.assign(tensor, array)
                    else:
                        misshapen.append(
                            f"{key} is {array.dtype} {list(array.shape)}, not {list(tensor.shape)}"
                        )
                elif name == _HEAD:
                    head = file.get_tensor(key) if is_tied else None
                elif not _MASK_BUFFER.fullmatch(name):
                    unexpected.append(key)
    if head is not None and "wte.weight" in wanted and list(head.shape) == list(embedding.shape):
        tensor_files.assign(
            wanted.pop("wte.weight"), head
        )  # some writers keep this name of the two
    if problems := _checks.listing(
        missing=list(wanted), unexpected=unexpected, misshapen=misshapen
    ):
        raise ValueError(f"The weights in {folder} do not fit its {CONFIG}. {problems}")
    if head is not None and not np.array_equal(
        head.astype(tensor_files.dtype_of(embedding)), tensor_files.to_array(embedding)
    ):
        raise ValueError(
            f"{_HEAD} in {folder} differs from the embedding, though its {CONFIG} ties them. "
            "Pass tie_word_embeddings=False."
        )
