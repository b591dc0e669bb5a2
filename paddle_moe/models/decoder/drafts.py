"""An export is written in a folder of its own, and takes the earlier one's place when whole."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from paddle import nn

from paddle_moe._paddle.tensors import dtype_name
from paddle_moe.files import tensor_files
from paddle_moe.models.folders import CONFIG, INDEX, WEIGHTS

LOCK = ".export.lock"
_DRAFT = ".export-draft-"
_PART = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def new_draft(folder: Path) -> Path:
    return folder / f"{_DRAFT}{uuid4().hex}"


@contextmanager
def drafting(draft: Path) -> Iterator[None]:
    """Exports to one folder take turns, as those of ranks that each have a whole model do."""
    draft.parent.mkdir(parents=True, exist_ok=True)
    with tensor_files.optional("filelock").FileLock(draft.parent / LOCK):
        for abandoned in draft.parent.glob(f"{_DRAFT}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        draft.mkdir()
        try:
            yield
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def commit(model: nn.Layer, written: list[Any], draft: Path, folder: Path) -> None:
    """Replaces the model. In between, the folder has none, and never a mix of the two."""
    homes = {key: name for key, name, _ in sorted(written)}
    parts = sorted(set(homes.values()) - {WEIGHTS})
    config = model.config.to_dict() | {"architectures": [model.config.family.architecture]}
    config |= dict.fromkeys(("dtype", "torch_dtype"), dtype_name(model.parameters()[0]))
    tensor_files.write_json(draft / CONFIG, config)
    if parts:
        total = sum(size for *_, size in written)
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        tensor_files.write_json(draft / INDEX, index)
    names = [*parts, CONFIG, INDEX if parts else WEIGHTS]
    if missing := set(names) - set(os.listdir(draft)):
        raise FileNotFoundError(
            f"{draft / min(missing)} was written, but rank 0 does not see it. Export to a file "
            "system that all ranks share."
        )
    for name in (WEIGHTS, INDEX, *_parts_in(folder)):
        (folder / name).unlink(missing_ok=True)
    for name in names:
        (draft / name).replace(folder / name)
    tensor_files.flush(folder)


def _parts_in(folder: Path) -> set[str]:
    """The files of the model that is in the folder now."""
    with suppress(OSError, ValueError, KeyError, AttributeError, TypeError):
        return set(
            filter(_PART.fullmatch, tensor_files.read_json(folder / INDEX)["weight_map"].values())
        )
    return set()
