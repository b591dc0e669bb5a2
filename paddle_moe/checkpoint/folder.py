"""A checkpoint's folder: who may write to it, the switch to new data, and what may be deleted.

A data folder is deleted only while an empty file `.<its name>.disposable` stands beside it. A save
puts one there before it makes its own folder, and before it replaces the last save's.
"""

import errno
import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from paddle_moe.checkpoint import manifest
from paddle_moe.files import tensor_files

_LOCK = ".checkpoint.lock"
_DRAFT = "checkpoint.draft"
_DATA = r"data-[0-9a-f]{32}"
_MARKER = re.compile(rf"\.({_DATA})\.disposable")
_OUR_FILE = re.compile(rf"rank-\d{{5,}}\.safetensors|\.tmp\w{{6}}|{_DRAFT}")  # .tmp: safetensors'


def new_data_name() -> str:
    return f"data-{uuid.uuid4().hex}"


def rank_file(data: str, rank: int) -> str:
    return f"{data}/rank-{rank:05}.safetensors"


@contextmanager
def turn_to_save(folder: Path, data: str) -> Iterator[None]:
    """Waits for other jobs' saves, and makes the data folder. The lock ends with the process."""
    lock = tensor_files.optional("filelock").FileLock(folder / _LOCK)
    _require_ours(folder / manifest.NAME)
    folder.mkdir(parents=True, exist_ok=True)
    with lock:
        _sweep(folder)
        try:
            _mark(folder, [data])
            (folder / data).mkdir()
            yield
        finally:
            _sweep(folder)


def switch_to(folder: Path, data: str, content: manifest.Manifest) -> None:
    path = folder / manifest.NAME
    for file, size in content["files"].items():
        if not (folder / file).exists() or (folder / file).stat().st_size != size:
            raise FileNotFoundError(
                f"Rank 0 cannot see all of {folder / file}, which another rank has written. "
                "Save to a folder that all ranks share."
            )
    tensor_files.flush(folder / data)
    with suppress(FileNotFoundError, ValueError):  # a damaged one may name anything
        _mark(folder, [name.partition("/")[0] for name in manifest.read(path)["files"]])
    tensor_files.write_json(path, content, draft=folder / data / _DRAFT)


def _require_ours(path: Path) -> None:
    if not path.exists():
        return
    text = path.read_bytes()
    try:
        content = json.loads(text)
        is_ours = isinstance(content, dict) and content.get("format") == manifest.FORMAT
    except (ValueError, RecursionError):  # one that was cut short
        is_ours = manifest.FORMAT.encode() in text[:100]
    if not is_ours:
        raise FileExistsError(f"{path} is not a paddle_moe checkpoint. Save to another folder.")


def _mark(folder: Path, names: list[str]) -> None:
    for name in set(names):
        if re.fullmatch(_DATA, name):
            (folder / f".{name}.disposable").touch()
    tensor_files.flush(folder)


def _sweep(folder: Path) -> None:
    """Removes the marked data folders that the manifest does not name."""
    path = folder / manifest.NAME
    # Without its NULs, a manifest that was rewritten in UTF-16 reads like the others.
    named = path.read_bytes().replace(b"\0", b"") if path.exists() else b""
    for marker in list(folder.iterdir()):
        if match := _MARKER.fullmatch(marker.name):
            with suppress(OSError):  # then the next save tries again
                if match[1].encode() not in named:
                    _remove(folder / match[1])
                marker.unlink()


def _remove(data: Path) -> None:
    """Whatever else has been put there stays."""
    if data.is_symlink() or not data.is_dir():
        return
    for file in list(data.iterdir()):
        if _OUR_FILE.fullmatch(file.name):
            file.unlink()
    try:
        data.rmdir()
    except OSError as error:
        # A rank of a killed job may still be writing.
        has_new_files = any(_OUR_FILE.fullmatch(each.name) for each in data.iterdir())
        if error.errno != errno.ENOTEMPTY or has_new_files:
            raise
