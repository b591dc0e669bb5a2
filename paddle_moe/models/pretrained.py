"""Reads and writes Hugging Face's model folders."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe.models.config import GPT2Config
from paddle_moe.moe.layer import MoELayer
from paddle_moe.parallel import collectives, process_groups
from paddle_moe.sharding import tensor_files
from paddle_moe.sharding.engine import layout_of
from paddle_moe.sharding.gather import gather_state_dict
from paddle_moe.sharding.marked import MarkedLayer

_Self = TypeVar("_Self", bound="Pretrained")
_WEIGHTS, _INDEX, _CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
_PREFIX, _HEAD = "transformer.", "lm_head.weight"
_MASK_BUFFER = re.compile(r"h\.\d+\.attn\.(masked_)?bias")


class Pretrained(MarkedLayer):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        _checks.instance("config", config, GPT2Config, "a GPT2Config")
        self.config = config

    @classmethod
    def from_pretrained(
        cls: type[_Self], name_or_path: str | os.PathLike[str], **changes: Any
    ) -> _Self:
        """Loads from a folder or the Hugging Face hub, in Paddle's default dtype and eval mode.

        `changes` override fields of the config, as in `resid_pdrop=0.0`.
        """
        folder = _locate(name_or_path)
        model = cls(dataclasses.replace(GPT2Config.from_json_file(folder / _CONFIG), **changes))
        _load(folder, model)
        model.eval()
        return model

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that transformers loads. On a sharded model every rank must call it."""
        if any(isinstance(layer, MoELayer) for layer in self.sublayers()):
            raise ValueError("transformers has no GPT-2 with MoE layers. Use save_checkpoint.")
        layout = layout_of(self)
        state = self.state_dict() if layout is None else gather_state_dict(self, layout)
        with collectives.failing_together(
            process_groups.alone() if layout is None else layout.world
        ):
            if layout is None or layout.rank == 0:
                self._write(Path(folder).expanduser(), state)

    def _write(self, folder: Path, state: dict[str, Tensor]) -> None:
        names = [name for name in state if name != _HEAD or not self.config.tie_word_embeddings]
        arrays = {name: tensor_files.to_array(state[name]) for name in names}
        config = self.config.to_dict() | {"architectures": [type(self).__name__]}
        config |= dict.fromkeys(("dtype", "torch_dtype"), arrays[names[0]].dtype.name)
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".{_WEIGHTS}.{os.getpid()}.draft"
        tensor_files.write(draft, arrays)
        draft.replace(folder / _WEIGHTS)
        tensor_files.write_json(folder / _CONFIG, config)


def _locate(name_or_path: Any) -> Path:
    if not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(f"Expected a hub name or a folder, not {type(name_or_path).__name__}.")
    path = Path(name_or_path).expanduser()
    if path.is_dir():
        if not (path / _CONFIG).is_file():
            raise FileNotFoundError(f"{path} has no {_CONFIG}, so it is not a model's folder.")
        return path
    if not (isinstance(name_or_path, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name_or_path)):
        raise FileNotFoundError(
            f"{path} is neither a folder nor a name like openai-community/gpt2."
        )
    hub = tensor_files.optional("huggingface_hub")
    try:
        return Path(
            hub.snapshot_download(
                name_or_path, allow_patterns=[_CONFIG, _INDEX, "model*.safetensors"]
            )
        )
    except Exception as error:  # the hub's errors share no base class across its versions
        raise OSError(
            f"'{name_or_path}' is not a folder, and the hub did not give it: {error}"
        ) from error


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _WEIGHTS).exists():
        return [folder / _WEIGHTS]
    if not (folder / _INDEX).exists():
        raise FileNotFoundError(
            f"{folder} has neither {_WEIGHTS} nor {_INDEX}. Pickled weights are not read: "
            "save them again with transformers, which writes safetensors."
        )
    files = tensor_files.read_json(folder / _INDEX).get("weight_map")
    _checks.instance(f"weight_map in {folder / _INDEX}", files, dict, "a JSON object")
    return [folder / str(name) for name in dict.fromkeys(dict(files or {}).values())]


def _load(folder: Path, model: Pretrained) -> None:
    wanted = {name.removeprefix(_PREFIX): tensor for name, tensor in model.state_dict().items()}
    is_tied = model.config.tie_word_embeddings
    if is_tied:
        wanted.pop(_HEAD, None)
    unexpected, misshapen, head = [], [], None
    embedding = wanted["wte.weight"]
    for path in _weight_files(folder):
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
        raise ValueError(f"The weights in {folder} do not fit its {_CONFIG}. {problems}")
    if head is not None and not np.array_equal(
        head.astype(tensor_files.dtype_of(embedding)), tensor_files.to_array(embedding)
    ):
        raise ValueError(
            f"{_HEAD} in {folder} differs from the embedding, though its {_CONFIG} ties them. "
            "Pass tie_word_embeddings=False."
        )
