"""A text file as tokens. It is read piece by piece, so the ids are all the memory that it takes."""

import io
import json
import re
from array import array
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import TextIO

import numpy as np
import paddle
from tokenizers import Tokenizer

PIECE = 1 << 15  # characters. The tokenizer needs about 150 bytes for each
_BETWEEN_DOCUMENTS = re.compile(r"(?<=\n\n)(?=[^\n])")


class Vocabulary:
    """The pretrained model's tokens, or else bytes."""

    def __init__(self, folder: Path | None) -> None:
        self.tokenizer, self.size = None, 256
        if folder is not None:
            if not (file := folder / "tokenizer.json").is_file():
                raise FileNotFoundError(f"{file} is missing. Copy in the model's tokenizer.json.")
            if (content := file.read_bytes()).startswith(b"version https://git-lfs"):
                raise ValueError(f"{file} is a Git LFS pointer. Run 'git lfs pull' in its folder.")
            try:
                self.tokenizer = Tokenizer.from_str(json.dumps(json.loads(content)))
            except Exception as error:  # the library raises no narrower class
                raise ValueError(f"{file} is no tokenizer ({error}). Copy it again.") from None
            self.tokenizer.no_truncation()
            self.tokenizer.no_padding()
            self.size = max(self.tokenizer.get_vocab().values()) + 1

    def encode(self, text: str, starts_document: bool) -> list[int]:
        if self.tokenizer is None:
            return list(text.encode())
        return self.tokenizer.encode(text, add_special_tokens=starts_document).ids

    def decode(self, ids: list[int]) -> str:
        if self.tokenizer is None:
            return bytes(each for each in ids if each < 256).decode(errors="replace")
        return self.tokenizer.decode(ids)


class Corpus:
    """Empty lines divide the text into documents. Without a path it is Python's help topics."""

    def __init__(self, path: Path | None, vocabulary: Vocabulary) -> None:
        ids = array("B" if vocabulary.size <= 2**8 else "H" if vocabulary.size <= 2**16 else "I")
        starts, has_text = array("q"), False
        usual = "\n".join(topics.values()) if path is None else ""
        try:
            with io.StringIO(usual) if path is None else path.open(encoding="utf-8-sig") as file:
                for piece, starts_document in _pieces(file):
                    if "\0" in piece:
                        raise ValueError(
                            f"{path} has NUL characters, as UTF-16 or binary files do. Save it as "
                            "UTF-8."
                        )
                    has_text = has_text or bool(piece.strip())
                    starts.extend([len(ids)] if starts_document else [])
                    ids.extend(vocabulary.encode(piece, starts_document))
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 ({error.reason}). Save it as UTF-8.") from None
        if not has_text:
            raise ValueError(f"{path} is empty. Name a file with text in it.")
        self.tokens, self._starts = np.asarray(ids), np.asarray(starts)

    def batch(self, firsts: np.ndarray, length: int, packs: bool) -> dict[str, paddle.Tensor]:
        """A row from each of those places on. With `packs`, its documents are kept apart."""
        places = firsts[:, None] + np.arange(length)
        ids = paddle.to_tensor(self.tokens[places].astype("int64"))
        batch = {"input_ids": ids, "labels": ids}
        if packs:
            own_start = self._starts[np.searchsorted(self._starts, places, "right") - 1]
            batch["position_ids"] = paddle.to_tensor(places - np.maximum(own_start, places[:, :1]))
        return batch


def _pieces(file: TextIO) -> Iterator[tuple[str, bool]]:
    """Each with whether it starts a document. A long document is cut in front of a space."""
    rest, is_start = "", True
    while more := file.read(PIECE):
        *whole, rest = _BETWEEN_DOCUMENTS.split(rest + more)
        for each in whole:
            yield each, is_start
            is_start = True
        if len(rest) > PIECE:
            cut = space if (space := rest.rfind(" ", 0, -2)) > 0 else len(rest) - 2
            yield rest[:cut], is_start
            rest, is_start = rest[cut:], False
    yield rest, is_start
