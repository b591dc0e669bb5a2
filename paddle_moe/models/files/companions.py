"""The tokenizer and the generation config, which go from a model's source into its export."""

import json
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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


def read(folder: Path) -> dict[str, bytes]:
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
