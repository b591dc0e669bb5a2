"""Finishes an export's draft, and puts it in the place of the model that the folder holds."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from zlib import crc32

from paddle_moe.files import tensor_files
from paddle_moe.files.folder import Folder
from paddle_moe.files.reader import TensorFile
from paddle_moe.models.files import source
from paddle_moe.models.files.source import COMPANIONS, CONFIG, GENERATION, INDEX, WEIGHTS

_PART = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")
_UNREADABLE = (OSError, ValueError, TypeError, LookupError, AttributeError)


def metadata_for(companions: dict[str, bytes]) -> dict[str, str]:
    """Goes into the weights' files, so that the next export can tell these from the user's."""
    return {"companions": json.dumps({name: crc32(each) for name, each in companions.items()})}


def commit(
    folder: Folder,
    draft: Path,
    config: dict[str, Any],
    written: list[Any],
    companions: dict[str, bytes],
) -> None:
    """`written` has the key, the file and the size of each tensor."""
    homes = {key: name for key, name, _ in sorted(written)}
    if missing := set(homes.values()) - set(os.listdir(draft)):
        raise FileNotFoundError(
            f"{draft / min(missing)} was written, but rank 0 does not see it. Export to a file "
            "system that all ranks share."
        )
    names = {*homes.values(), CONFIG}
    tensor_files.write_json(draft / CONFIG, config)
    if WEIGHTS not in names:
        total = sum(size for *_, size in written)
        tensor_files.write_json(
            draft / INDEX, {"metadata": {"total_size": total}, "weight_map": homes}
        )
        names.add(INDEX)
    kept = _users_companions(folder.path, tensor_files.read_json(draft / CONFIG))
    for name in companions.keys() - kept:
        tensor_files.write_bytes(draft / name, companions[name])
        names.add(name)
    earlier = {WEIGHTS, INDEX, *_parts_in(folder.path), *COMPANIONS} - kept
    folder.switch(draft, names, [name for name in earlier if (folder.path / name).is_file()])


def _parts_in(folder: Path) -> set[str]:
    with suppress(*_UNREADABLE):
        return set(
            filter(_PART.fullmatch, tensor_files.read_json(folder / INDEX)["weight_map"].values())
        )
    return set()


def _users_companions(folder: Path, config: dict[str, Any]) -> set[str]:
    """The names to leave alone: of files that the user has put there for this very model.

    That is any in a folder without a model, and any that has been added or edited since an export
    of the same config. A tokenizer's files stay or go together.
    """
    present, brought = [name for name in COMPANIONS if (folder / name).is_file()], None
    if not (folder / WEIGHTS).exists() and not (folder / INDEX).exists():
        brought = {}
    with suppress(*_UNREADABLE):
        if tensor_files.read_json(folder / CONFIG) == config:
            brought = json.loads(TensorFile(source.weight_files(folder)[0]).metadata["companions"])
    if brought is None:
        return set()
    own = {name for name in present if crc32((folder / name).read_bytes()) != brought.get(name)}
    return own | (set(COMPANIONS) - {GENERATION} if own - {GENERATION} else set())
