"""Finds a model's files, in a folder or on the Hugging Face hub.

Its companions are the files that go along into an export: the generation config, vocabularies, chat
templates, the files that `tokenizer_config.json` names, such as the code in its `auto_map`, and
what that code imports or names. No path outside the folder is followed.
"""

import json
import logging
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from paddle_moe import _checks, _warnings
from paddle_moe.files import tensor_files
from paddle_moe.files.folder import Folder

WEIGHTS, INDEX, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
GENERATION, TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
SETTINGS = (TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json", *TEMPLATES)
_VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer.model.v*", "vocab.json", "vocab.txt"),
    *("merges.txt", "bpe.codes", "tekken.json", "tiktoken.model", "*.tiktoken", "*.spm"),
    *("spiece.model", "sentencepiece*.model", "spm*.model", "prophetnet.tokenizer"),
)
# Some of transformers' tokenizers read these. Without a tokenizer's config they could be anything.
_AMBIGUOUS = (
    *("dict.txt", "emoji.json", "normalizer.json", "byte_maps.json", "entity_vocab.json"),
    *("target_vocab.json", "vocab-src.json", "vocab-tgt.json"),
    *("word_shape.json", "word_pronunciation.json"),
)
_USUAL = (GENERATION, *SETTINGS, *_VOCABULARIES)
PATTERNS = (*_USUAL, *_AMBIGUOUS)
_OF_THE_MODEL = re.compile(r"config\.json|.*\.safetensors(\.index\.json)?|pytorch_model.*")
_RELATIVE_IMPORT = re.compile(r"\bfrom\s+\.(\.*)([\w.]*)\s+import\s+(\([^)]*\)|.*)")


def folder_at(path: Path) -> Folder:
    return Folder(path, CONFIG, ".export.lock", ".export-draft-")


def locate(
    name_or_path: Any, revision: str | None, read_config: Callable[[Path], object], progress: bool
) -> Path:
    """Returns the model's folder. It downloads no weights if `read_config` raises."""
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

    # The hub's own switch is global, and would forget what the user has set for its groups of bars.
    class NoBar(tensor_files.optional("huggingface_hub.utils").tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    def is_shown(record: logging.LogRecord) -> bool:
        """Importing Paddle sets the root logger to INFO, where the HTTP client logs requests."""
        return progress or record.levelno > logging.INFO

    def download(patterns: set[str], has_bar: bool) -> Path:
        options = {"allow_patterns": sorted(patterns), "tqdm_class": None if has_bar else NoBar}
        client = logging.getLogger(type(hub.get_session()).__module__.partition(".")[0])
        client.addFilter(is_shown)
        try:
            return Path(hub.snapshot_download(name_or_path, revision=revision, **options))
        except Exception as error:  # the hub's errors share no base class across its versions
            at = "" if revision is None else f" at revision '{revision}'"
            raise OSError(
                f"'{name_or_path}' is not a folder, and the hub did not give it{at}: {error}"
            ) from error
        finally:
            client.removeFilter(is_shown)

    read_config(download({CONFIG}, has_bar=False) / CONFIG)
    wanted = {CONFIG, INDEX, "model*.safetensors", *PATTERNS}
    while True:  # a tokenizer's config names its code, which names further files
        folder = download(wanted, progress)
        found = read_companions(folder).items()
        if (needed := {path for each in found for path in needed_by(*each)}) <= wanted:
            return folder
        wanted |= needed


def companions_in(folder: Path) -> dict[str, bytes]:
    found = read_companions(folder)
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


def read_companions(folder: Path) -> dict[str, bytes]:
    """The contents of a folder's companions, by their paths in it."""
    found: dict[str, bytes] = {}
    names = [str(each.relative_to(folder)) for pattern in _USUAL for each in folder.glob(pattern)]
    while names:
        if (name := names.pop()) not in found and is_inside(name) and (folder / name).is_file():
            found[name] = (folder / name).read_bytes()
            names += needed_by(name, found[name])
    return found


def is_inside(name: str) -> bool:
    """Whether a path is short and relative, with no hidden part, no `..` and no wildcard."""
    is_plain = name.isprintable() and len(name.encode()) < 256
    return is_plain and all(re.fullmatch(r"[^.*?[][^*?[]*", part) for part in name.split("/"))


def needed_by(name: str, content: bytes) -> list[str]:
    """The paths that a tokenizer's config or code may refer to. Not all of them exist."""
    if name == TOKENIZER_CONFIG:
        paths = [*_AMBIGUOUS, *_named_in_config(content)]
    else:
        paths = list(_named_in_code(name, content)) if name.endswith(".py") else []
    paths = list(map(posixpath.normpath, paths))
    return [each for each in paths if is_inside(each) and not _OF_THE_MODEL.fullmatch(each)]


def fields_in(content: bytes) -> dict[str, Any]:
    """Empty unless it is a JSON object."""
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _named_in_config(content: bytes) -> Iterator[str]:
    """It goes by the strings alone, so a stray comma or a comment hides no file."""
    utf8 = content.decode(json.detect_encoding(content), "replace").encode()
    for literal in re.findall(rb'"[^"\n]+\.\w+"', utf8):
        yield (text := fields_in(b'{"": %s}' % literal).get("", ""))
        # `auto_map` has 'module.Class', or 'repository--module.Class'.
        yield f"{text.rpartition('--')[2].rpartition('.')[0].replace('.', '/')}.py"


def _named_in_code(name: str, content: bytes) -> Iterator[str]:
    """Relative imports, and quoted file names such as those in `vocab_files_names`."""
    code = content.decode(errors="replace")
    yield from re.findall(r"""["']([\w./-]+\.\w+)["']""", code)
    for dots, module, members in _RELATIVE_IMPORT.findall(code):
        path = posixpath.join(posixpath.dirname(name), *[".."] * len(dots), *module.split("."))
        yield from (f"{path}.py", posixpath.join(path, "__init__.py"))
        yield from (posixpath.join(path, f"{each}.py") for each in re.findall(r"\w+", members))
