"""Finds a model's files, in a folder or on the Hugging Face hub."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paddle_moe import _checks, _warnings
from paddle_moe.files import tensor_files
from paddle_moe.files.folder import Folder
from paddle_moe.models.files import companions

WEIGHTS, INDEX, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"


def folder_at(path: Path) -> Folder:
    return Folder(path, CONFIG, ".export.lock", ".export-draft-")


def locate(name_or_path: Any, revision: str | None, read_config: Callable[[Path], object]) -> Path:
    """The config is read first, so that a model that is refused is not downloaded."""
    if not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(f"Expected a hub name or a folder, not {type(name_or_path).__name__}.")
    _checks.instance("revision", revision, str | None, "a branch, a tag or a commit")
    path = Path(name_or_path).expanduser()
    if path.is_dir():
        if not (path / CONFIG).is_file():
            raise FileNotFoundError(f"{path} has no {CONFIG}, so it is not a model's folder.")
        if revision is not None:
            _warnings.warn(f"{path} is a folder, so revision='{revision}' has no effect.")
        return path
    if not (isinstance(name_or_path, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name_or_path)):
        raise FileNotFoundError(
            f"{path} is neither a folder nor a name like openai-community/gpt2."
        )
    hub = tensor_files.optional("huggingface_hub")

    def download(function: Callable[..., str], **options: Any) -> Path:
        try:
            return Path(function(name_or_path, revision=revision, **options))
        except Exception as error:  # the hub's errors share no base class across its versions
            at = "" if revision is None else f" at revision '{revision}'"
            raise OSError(
                f"'{name_or_path}' is not a folder, and the hub did not give it{at}: {error}"
            ) from error

    read_config(download(hub.hf_hub_download, filename=CONFIG))
    wanted = {CONFIG, INDEX, "model*.safetensors", *companions.PATTERNS}
    while True:  # a tokenizer's config names its code, which names further files
        folder = download(hub.snapshot_download, allow_patterns=sorted(wanted))
        found = companions.read(folder).items()
        if (needed := {path for each in found for path in companions.needed_by(*each)}) <= wanted:
            return folder
        wanted |= needed


def companions_in(folder: Path) -> dict[str, bytes]:
    found = companions.read(folder)
    for name, content in found.items():
        tensor_files.require_content(folder / name, content)
    return found


def stamp(path: Path) -> list[int]:
    """Changes with every write to the file."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def origin_of(folder: Path) -> list[int] | None:
    """Identifies the weights that a folder holds now, if it has any."""
    return next((stamp(folder / n) for n in (WEIGHTS, INDEX) if (folder / n).is_file()), None)


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / INDEX).exists():
        raise FileNotFoundError(
            f"{folder} has neither {WEIGHTS} nor {INDEX}. Pickled weights are not read: "
            "save them again with transformers, which writes safetensors."
        )
    files = tensor_files.read_json(folder / INDEX).get("weight_map")
    _checks.instance(f"weight_map in {folder / INDEX}", files, dict, "a JSON object")
    return [folder / str(name) for name in dict.fromkeys(dict(files or {}).values())]
