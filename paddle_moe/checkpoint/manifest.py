"""Reads `checkpoint.json` in any format version, and validates it without the model or tensors.

Saves write version 3. `tests/data` has a sample of each version, beside samples of `state_dict`s.
The manifest names the files of one folder `data-<32 hex digits>`: `pieces.safetensors`, a
`rank-00000.safetensors` for each rank, and `rank-00000-<number>.safetensors` for compact master
weights. Its fields are these, with the version that has added each:

- `format` and `version` (1) are "paddle_moe checkpoint" and the number.
- `files` (1) has each file's size in bytes, by relative path.
- `tensors` (1) has, by key, the `dtype`, the unsharded and unpadded `shape`, and the `crc32` of the
  tensor's table of pieces.
- `settings` (1) has, by layer, a list of its distinct `checkpoint_settings`. Version 1 has one dict
  in place of the list. `adjustable` (2) has the same for settings that a load only warns of.
- `extras` (1) is the user's.
- `digest` (2) is the SHA-256 of all other fields, as `json.dumps(..., sort_keys=True)` writes them.
- `layout` (2) has the degrees and the order of the ranks that saved it.
- `tied` (2) has lists of names that stand for one weight.
- `optimizers` (2) has, by label, the Paddle class as `type`, and `amsgrad`. Version 1 has
  `optimizer`, which is one such entry or null.
- `schedulers` (2) has each class by label. Version 1 has `scheduler`, with `type` and `state`, or
  null.
- `state` (2) has, by label, each distinct `value` of unsharded state, with the `ranks` that had it.
- `pieces` (3) names the file with the tables of pieces.
- `unknown_orders` (3) has, by weight, the `tp` at which fleet has sharded it, if nobody has
  declared its fused parts.
- `random` (3) says, by generator and axis, whether the ranks differed.

A tensor's key is `model/<name>`, `<optimizer's label>/<name>/<field>`, `state/<hash>` or
`random/<rank>`. The last holds JSON that zlib has compressed. `<name>` is a weight's first name in
the `state_dict`, and `<field>` is `master` or an accumulator. What fleet leaves untied in a shared
layer is also saved for each later stage, as `<name> on stage <n>`.

A piece is a block of the unsharded tensor, stored as `<key>@<start>`. Each expert is a piece of its
own, and a ZeRO partition is a few pieces. A key's table is int64, with a row for each piece: its
start, its shape, the CRC-32 of its bytes, and the index of its file among the sorted `files`.
Versions 1 and 2 have no tables, and list each tensor's `pieces` in the manifest, with `file`,
`name`, `start`, `shape` and `crc32`.

From version 2 on, a value that JSON lacks, or that a formatter might change, is an object whose "$"
is `float`, `int`, `numpy`, `tuple`, `dict`, `array` or `tensor`. The last two have the `key` of a
tensor.
"""

import json
from hashlib import sha256
from math import prod
from pathlib import Path, PurePosixPath
from typing import Any

from paddle_moe.files import tensor_files
from paddle_moe.files.folder import Folder

FORMAT = "paddle_moe checkpoint"
VERSION = 3
NAME = "checkpoint.json"
Manifest = dict[str, Any]

# A list stands for any number of its item, {str: ...} for any keys, and a tuple for a choice.
_PIECE = {"file": str, "name": str, "start": [int], "shape": [int], "crc32": int}
_OPTIMIZER = {"type": str, "amsgrad": bool}
_COMMON = {
    "extras": dict,
    "files": {str: int},
    "tensors": {str: {"dtype": str, "shape": [int], "pieces": [_PIECE]}},
}
_DATA_FILES = (
    r"rank-\d{5,}(-\d+)?\.(safetensors|json)|pieces\.safetensors|"
    r"checkpoint\.(json|draft)|\.tmp\w{6}"
)
_FIELDS: dict[int, dict[str, Any]] = {
    1: {
        "optimizer": (None, _OPTIMIZER),
        "scheduler": (None, {"type": str, "state": dict}),
        "settings": dict,
    },
    2: {
        "digest": str,
        "layout": str,
        "tied": [[str]],
        "optimizers": {str: _OPTIMIZER},
        "schedulers": {str: str},
        "state": {str: [{"ranks": [int], "value": dict}]},
        "settings": {str: list},
        "adjustable": {str: [dict]},
    },
}
_FIELDS[3] = _FIELDS[2] | {
    "tensors": {str: {"dtype": str, "shape": [int], "crc32": int}},
    "pieces": str,
    "unknown_orders": {str: int},
    "random": {str: {str: bool}},
}


def folder_at(path: Path) -> Folder:
    return Folder(path, NAME, ".checkpoint.lock", "data-", _DATA_FILES)  # .tmp: safetensors' own


def require_ours(path: Path) -> None:
    """Raises if the file exists and is another program's."""
    text = path.read_bytes() if path.exists() else b""
    try:
        content = json.loads(text)
        is_ours = isinstance(content, dict) and content.get("format") == FORMAT
    except (ValueError, RecursionError):  # one that was cut short
        start = text.replace(b"\0", b"").strip()[:100]
        is_ours = FORMAT.encode() in start or json.dumps(
            {"format": FORMAT}, indent=1
        ).encode().startswith(start)
    if not is_ours:
        raise FileExistsError(f"{path} is not a paddle_moe checkpoint. Save to another folder.")


def piece_name(key: str, start: list[int]) -> str:
    return f"{key}@{','.join(map(str, start))}"


def digest_of(manifest: Manifest) -> str:
    """The hash of a manifest's content, however that is spelt and ordered."""
    content = {name: value for name, value in manifest.items() if name != "digest"}
    return sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def read(path: Path) -> Manifest:
    """The manifest in the current form, with the `version` that it was written in."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing, so {path.parent} holds no checkpoint.")
    manifest = tensor_files.read_json(path)
    if manifest.get("format") != FORMAT:
        raise ValueError(f"{path} is not a paddle_moe checkpoint.")
    version = manifest.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{VERSION}. Upgrade paddle_moe."
        )
    try:
        problem = _problem(manifest)
        upgraded = _from_version_1(manifest) if version == 1 and not problem else manifest
    except RecursionError:
        problem = "it is nested too deeply"
    if problem:
        raise damaged(path, problem)
    return upgraded if version == VERSION else _from_version_2(upgraded)


def damaged(path: Path, problem: str) -> ValueError:
    return ValueError(f"{path} is damaged: {problem}. Copy it again from where it was saved.")


def _problem(manifest: Manifest) -> str:
    version = manifest.get("version")
    if type(version) is not int or version not in _FIELDS:
        return "it has no valid version"
    if problem := _misfit(manifest, _COMMON | _FIELDS[version], ""):
        return problem
    for name in manifest["files"]:
        if (file := PurePosixPath(name)).is_absolute() or ".." in file.parts or "\0" in name:
            return f"it names the file {name!r}, which is outside the checkpoint's folder"
    if version > 2 and manifest["pieces"] not in manifest["files"]:
        return "its table of pieces is not one of its files"
    for key, entry in manifest["tensors"].items() if version < 3 else ():
        for piece in entry["pieces"]:
            if piece["file"] not in manifest["files"]:
                return f"'{key}' names the file {piece['file']!r}, which is not one of its files"
        if not _is_whole(key, entry) or any(not 0 <= e["crc32"] < 2**32 for e in entry["pieces"]):
            return f"it does not list all of '{key}', once"
    if (version > 1 or "digest" in manifest) and manifest["digest"] != digest_of(manifest):
        return "its content has changed since the save"
    return ""


def _is_whole(key: str, entry: dict[str, Any]) -> bool:
    shape, pieces = entry["shape"], entry["pieces"]
    for piece in pieces:
        start, sizes = piece["start"], piece["shape"]
        if piece["name"] != piece_name(key, start) or not len(shape) == len(start) == len(sizes):
            return False
        if not all(0 <= a <= a + b <= c for a, b, c in zip(start, sizes, shape, strict=True)):
            return False
    is_distinct = len({piece["name"] for piece in pieces}) == len(pieces)
    return is_distinct and sum(prod(piece["shape"]) for piece in pieces) == prod(shape)


def _misfit(value: Any, form: Any, where: str) -> str:
    """Says how a JSON value departs from a schema such as `_COMMON`, or returns ""."""
    if isinstance(form, tuple):
        return "" if value is None else _misfit(value, form[1], where)
    kind: Any = form if isinstance(form, type) else type(form)
    if type(value) is not kind:
        return f"{where} is of the type {type(value).__name__}, where {kind.__name__} belongs"
    if isinstance(form, list):
        inner = [(each, form[0], f"{where}[{index}]") for index, each in enumerate(value)]
    elif isinstance(form, dict) and str in form:
        inner = [(each, form[str], f"{where}[{key!r}]") for key, each in value.items()]
    elif isinstance(form, dict):
        if missing := [name for name in form if name not in value]:
            return f"{where or 'it'} lacks '{missing[0]}'"
        inner = [(value[name], each, f"{where}.{name}".lstrip(".")) for name, each in form.items()]
    else:
        return ""
    return next(filter(None, (_misfit(*each) for each in inner)), "")


def _from_version_2(old: Manifest) -> Manifest:
    """Keeps each tensor's pieces in the manifest, as the rows of a table, under its first key."""
    numbers = {name: number for number, name in enumerate(sorted(old["files"]))}
    for key, entry in old["tensors"].items():
        rows = [[*e["start"], *e["shape"], e["crc32"], numbers[e["file"]]] for e in entry["pieces"]]
        entry |= {"rows": rows, "stored_as": key}
    return old | {"unknown_orders": {}, "random": {}}


def _from_version_1(old: Manifest) -> Manifest:
    """Converts a manifest of version 1, whose tensors are listed as in version 2."""
    optimizer, scheduler = old["optimizer"], old["scheduler"]
    state = scheduler and [{"ranks": [0], "value": _escaped(scheduler["state"])}]
    return old | {
        "digest": digest_of(old),
        "layout": "",
        "tied": [],
        "optimizers": {"optimizer": optimizer} if optimizer else {},
        "schedulers": {"scheduler": scheduler["type"]} if scheduler else {},
        "state": {"scheduler": state} if scheduler else {},
        "settings": {path: [_escaped(each)] for path, each in old["settings"].items()},
        "adjustable": {},
        "extras": _escaped(old["extras"]),
    }


def _escaped(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_escaped, value))
    if not isinstance(value, dict):
        return value
    inner = {key: _escaped(each) for key, each in value.items()}
    return {"$": "dict", "items": list(map(list, inner.items()))} if "$" in inner else inner
