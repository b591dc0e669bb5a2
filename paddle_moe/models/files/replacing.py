"""Decides what an export may replace in its folder, and puts its draft there.

An export records the checksum of each file that it writes. The record is switched with the files,
so the two agree wherever an export stops. A file that does not match it is the user's.

A folder without that record counts as a download, whose config and safetensors weights are
replaced. An export raises FileExistsError, before anything changes, where the folder has:

- Downloaded weights with tensors that we do not load, such as ERNIE's `mtp`, an adapter, a
  classifier's head, or an `lm_head.weight` that differs from the embedding that the config ties it
  to. Attention masks and rotary tables do not count.
- Any other `config.json`, or one that the user has edited, unless the model has every value that
  the user set, as it does if it was loaded from there.
- Any other weights, or those that the user has overwritten, if the export would overwrite them or a
  loader would take them in place of the new ones.
- A tokenizer of the user's beside another model, while this model brings a different one.
- Tokenizer settings of the user's without a vocabulary, or a stray vocabulary such as a lone
  `vocab.txt`, while this model brings a tokenizer.
- A generation config of the user's beside another model, while this model brings a different
  `eos_token_id`.

"Another model" is one that this model was not loaded from, and that did not come with the same
tokenizer and generation config.

Otherwise a generation config of the user's stays. So does all of a tokenizer in which one file is
the user's, and the export writes no file of the model's own tokenizer. If only chat templates are
the user's, it writes the rest. If this model brings no tokenizer, an earlier export's is deleted,
and the user's chat templates and other vocabularies stay.
"""

import json
import os
import re
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from paddle import nn

from paddle_moe import _shutdown
from paddle_moe.files import tensor_files
from paddle_moe.files.tensor_files import TensorFile
from paddle_moe.models.decoder.families import FAMILIES
from paddle_moe.models.files import source
from paddle_moe.models.files.source import CONFIG, GENERATION, INDEX, WEIGHTS
from paddle_moe.models.files.stored import HEAD

RECORD = ".export.json"
_TIES = "tie_word_embeddings"
_EMBEDDING = re.compile(r"(model\.|transformer\.)?(embed_tokens|wte)\.weight")
_ROWS_AT_A_TIME = 1024
_BLOCK = 4096  # bytes
_UNREADABLE = (OSError, ValueError, TypeError, LookupError, AttributeError)
# The keys that a loader of ours reads, and those of masks and rotary tables, which are not learnt.
_REPLACEABLE_KEY = re.compile(
    r"""(model\.|transformer\.)?(
        (embed_tokens|norm|lm_head|wte|wpe|ln_f)\.(weight|bias)
      | h\.\d+\.((ln_[12]|(attn|mlp)\.c_(attn|fc|proj))\.(weight|bias) | attn\.(masked_)?bias)
      | layers\.\d+\.(
            (input_layernorm|post_attention_layernorm|self_attn\.[qkvo]_(proj|norm))\.(weight|bias)
          | (mlp|block_sparse_moe)\.(experts\.(\d+\.)?|shared_experts\.)?(
                (gate|up|down|gate_up)_proj|w[123]|(in|out)put_linear|gate|router\.layer
              | (gate\.)?moe_statics\.e_score_correction_bias
            )(\.weight|\.bias)?
        )
      | (layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq
    )""",
    re.VERBOSE,
)


class WeightFile(NamedTuple):
    """Describes a safetensors file that an export has written."""

    name: str
    sizes: dict[str, int]  # of its tensors, by key
    checksum: int
    stamp: list[int]


class _Record(NamedTuple):
    """Holds the content of `.export.json`, which tells an export's files from the user's."""

    checksums: dict[str, int]  # of the files that are ours
    stamps: dict[str, list[int]]  # of the weights, which need not be read while these hold
    config: dict[str, Any]
    companions: dict[str, int]  # the checksums of those that the model had, written or not


def write_weights(path: Path, arrays: dict[str, NDArray[Any]]) -> WeightFile:
    with _shutdown.beside(lambda: tensor_files.write(path, arrays)):
        checksum = _checksum(arrays.items())  # which is ready before the disk is
    # The kernel's clock is coarse, so a write just after ours could get the same time.
    os.utime(path, ns=(time.time_ns(),) * 2)
    sizes = {key: each.nbytes for key, each in arrays.items()}
    return WeightFile(path.name, sizes, checksum, source.stamp(path))


def _checksum(tensors: Iterable[tuple[str, NDArray[Any]]]) -> int:
    """A CRC of the sums of blocks, since one of all bytes would take longer than the write."""
    total = 0
    for key, each in tensors:
        data = each.reshape(-1).view(np.uint8)
        blocks, rest = np.split(data, [len(data) // _BLOCK * _BLOCK])
        sums = blocks.view(np.uint64).reshape(-1, _BLOCK // 8).sum(axis=1)
        total += crc32(
            sums.data, crc32(rest.data, crc32(f"{key}{each.dtype}{each.shape}".encode()))
        )
    return total


def _checksum_of_weights(path: Path, *_stamp: int) -> int:
    """The stamp is there for a cache to tell two contents apart."""
    file = TensorFile(path)
    return _checksum((k, file.rows(k, slice(0, e.shape[0]))) for k, e in file.entries.items())


class FolderUpdate:
    """Plans and commits one export into a folder. `weights` names its safetensors files."""

    def __init__(
        self, path: Path, model: nn.Layer, config: dict[str, Any], weights: list[str]
    ) -> None:
        self.folder, self._path, self._model = source.folder_at(path), path, model
        self._config, self._names = config, {CONFIG, *weights, *[INDEX] * (len(weights) > 1)}
        self._brought = {name: crc32(each) for name, each in model.companions.items()}
        self._checksum_of_weights = cache(_checksum_of_weights)

    def commit(self, draft: Path, weights: list[WeightFile]) -> None:
        if missing := {each.name for each in weights} - set(os.listdir(draft)):
            raise FileNotFoundError(
                f"{draft / min(missing)} was written, but rank 0 does not see it. Export to a file "
                "system that all ranks share."
            )
        tensor_files.write_json(draft / CONFIG, self._config)
        if INDEX in self._names:
            total = sum(size for each in weights for size in each.sizes.values())
            homes = dict(sorted((key, each.name) for each in weights for key in each.sizes))
            index = {"metadata": {"total_size": total}, "weight_map": homes}
            tensor_files.write_json(draft / INDEX, index)
        # The user may have written a file while the weights were written.
        names, obsolete, checksums = self.plan()
        for name in names & self._brought.keys():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            tensor_files.write_bytes(draft / name, self._model.companions[name])
        checksums |= {each.name: each.checksum for each in weights}
        checksums |= {name: crc32((draft / name).read_bytes()) for name in names - checksums.keys()}
        stamps = {each.name: each.stamp for each in weights}
        record = _Record(checksums, stamps, self._config, self._brought)
        tensor_files.write_json(draft / RECORD, record._asdict())
        self.folder.switch(draft, {*names, RECORD}, obsolete)

    def plan(self) -> tuple[set[str], set[str], dict[str, int]]:
        """The files to write, those that may go, and the checksums of our files that stay.

        Raises:
            FileExistsError: The export would cost the user a file.
        """
        has_record = os.path.lexists(self._path / RECORD)
        record = self._read_record() if has_record else self._record_in_weights()
        ours = {name for name in record.checksums if self._is_unchanged(name, record)}
        kept = self._companions_to_keep(ours, record)
        names = self._names | (self._brought.keys() - kept)
        obsolete = (ours - kept) | (set() if has_record else self._files_of_a_model())
        if CONFIG not in obsolete and (self._path / CONFIG).is_file():
            self._require_config_carried_over(record.config)
            obsolete.add(CONFIG)
        # A loader prefers WEIGHTS to an index, so that file would hide the new model.
        taken = [n for n in {*names, WEIGHTS} - obsolete if os.path.lexists(self._path / n)]
        for parent in {
            parent for name in {*names, *obsolete} for parent in Path(name).parents[:-1]
        }:
            if (self._path / parent).is_symlink() or (self._path / parent).is_file():
                taken.append(str(parent))
        if taken:
            raise self._error(taken, "which no export wrote, or which has changed since")
        return names, obsolete, {name: record.checksums[name] for name in ours & kept}

    def _read_record(self) -> _Record:
        with suppress(*_UNREADABLE):
            fields = tensor_files.read_json(self._path / RECORD)
            return _Record(*(dict(fields[name]) for name in _Record._fields))
        raise self._error([RECORD], "which is not a readable record of an export")

    def _record_in_weights(self) -> _Record:
        """Earlier releases recorded only the companions, in the weights' metadata."""
        with suppress(*_UNREADABLE):
            metadata = TensorFile(source.weight_files(self._path)[0]).metadata
            checksums = dict(json.loads(metadata["companions"]))
            return _Record(checksums, {}, {}, checksums)
        return _Record({}, {}, {}, {})

    def _is_unchanged(self, name: str, record: _Record) -> bool:
        path, checksum = self._path / name, record.checksums[name]
        if not source.is_inside(name) or not path.is_file():
            return False
        if name not in record.stamps:
            return crc32(path.read_bytes()) == checksum
        with suppress(*_UNREADABLE):
            stamp = source.stamp(path)
            return stamp == record.stamps[name] or checksum == self._checksum_of_weights(
                path, *stamp
            )
        return False

    def _files_of_a_model(self) -> set[str]:
        """The config and the weights in a folder without a record, if it holds both."""
        try:
            config = tensor_files.read_json(self._path / CONFIG)
            files = source.weight_files(self._path)
            opened = [TensorFile(each) for each in files if each.exists()]
        except _UNREADABLE:
            return set()
        keys = {key: file for file in opened for key in file.entries}
        if not keys or not config.keys() & {"model_type", "n_embd"}:  # GPT-2's may have no type
            return set()
        names = {each.name for each in files if each.parent == self._path and each.is_file()}
        unread = [key for key in keys if not _REPLACEABLE_KEY.fullmatch(key)]
        if HEAD in keys and self._would_lose_head(config, keys):
            unread.append(HEAD)
        if unread:
            raise self._error(names, f"with tensors that we do not load, such as {min(unread)}")
        return {CONFIG, *names, *[INDEX] * (WEIGHTS not in names)}

    def _would_lose_head(self, config: dict[str, Any], files: dict[str, TensorFile]) -> bool:
        """Whether the folder's `lm_head.weight` has values that a load would not take."""
        model, family = self._model, FAMILIES.get(str(config.get("model_type")))
        has_head, usual = hasattr(model, "lm_head"), family is None or family.defaults[_TIES]
        if not config.get(_TIES, usual):
            return not has_head
        is_untied = has_head and not model.config.tie_word_embeddings
        if is_untied and model.origin == source.origin_of(self._path):  # so it has loaded the head
            return False
        return any(_differs_from_head(key, files) for key in filter(_EMBEDDING.fullmatch, files))

    def _require_config_carried_over(self, written: dict[str, Any]) -> None:
        """A config of the user's may go only if the new one has every value that the user set."""
        fields = source.fields_in((self._path / CONFIG).read_bytes())
        if not fields:
            raise self._error([CONFIG], "which is not a model's config")
        known = [*written.items(), *self._config.items()]
        if lost := [name for name, value in fields.items() if (name, value) not in known]:
            cause = f"where no export set {', '.join(lost[:5])}, and the model does not have that"
            raise self._error([CONFIG], cause)

    def _companions_to_keep(self, ours: set[str], record: _Record) -> set[str]:
        """The names to leave alone. A tokenizer that the user has changed stays whole."""
        brought, found = self._model.companions, source.read_companions(self._path)
        users = found.keys() - ours
        differing = {name for name in users if found[name] != brought.get(name)}
        # Without another model there, the user has put those files there for this one.
        is_of_another = record.companions != self._brought and (
            source.origin_of(self._path) not in (None, self._model.origin)
        )
        if is_of_another and GENERATION in differing & brought.keys():
            theirs, own = (source.fields_in(each[GENERATION]) for each in (found, brought))
            if theirs.get("eos_token_id") != own.get("eos_token_id"):
                raise self._error([GENERATION], "which has another model's eos_token_id")
        if not (changed := differing - {GENERATION}):
            return users
        parts = {name for name in changed if not _all_match([name], source.TEMPLATES)}
        if tokenizer := brought.keys() - {GENERATION}:
            if is_of_another:
                raise self._error(changed, "of a tokenizer that is not this model's")
            if not parts:
                return users
            has_vocabulary = not _all_match(found, (GENERATION, "*.py", *source.SETTINGS))
            # A stray vocabulary is no tokenizer, and cannot take the place of the model's.
            is_replaced = parts & {source.TOKENIZER_CONFIG, "tokenizer.json", *tokenizer}
            if not has_vocabulary or not (is_replaced or tokenizer <= found.keys()):
                raise self._error(changed, "which would mix with this model's tokenizer")
        elif parts.isdisjoint({*record.companions, *source.SETTINGS}):
            return users  # which do not make the last export's tokenizer the user's
        return users | ({*found, *brought, *record.companions} - {GENERATION})

    def _error(self, names: Collection[str], cause: str) -> FileExistsError:
        listed = ", ".join(sorted(names)[:5]) + (" and more" if len(names) > 5 else "")
        return FileExistsError(
            f"{self._path} has {listed}, {cause}. An export loses no file of yours, so nothing was "
            "changed. Export to another folder, or move that away first."
        )


def _differs_from_head(key: str, files: dict[str, TensorFile]) -> bool:
    if (shape := files[HEAD].entries[HEAD].shape) != files[key].entries[key].shape or not shape:
        return True
    starts = range(0, shape[0], _ROWS_AT_A_TIME)
    return not all(
        np.array_equal(files[HEAD].rows(HEAD, rows), files[key].rows(key, rows))
        for rows in (slice(start, min(start + _ROWS_AT_A_TIME, shape[0])) for start in starts)
    )


def _all_match(names: Iterable[str], patterns: Collection[str]) -> bool:
    return all(any(fnmatch(name, each) for each in patterns) for name in names)
