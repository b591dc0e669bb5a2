"""Replaces a folder's files atomically, so that a reader finds all the old or all the new.

A writer takes the lock, fills a draft folder, and switches to it by one rename. For several files,
each first becomes a link into `.current`, which leads to the old files and then to the new. So
any program finds one whole set, wherever the writer stops. The links then become plain files.

A draft is deleted only while an empty file `.<its name>.disposable` stands beside it, or if its own
name is hidden.
"""

import errno
import os
import re
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from paddle_moe.comm import collectives
from paddle_moe.files import tensor_files

_CURRENT = ".current"
_ATTEMPTS = 20  # of a reader, while others replace the files under it
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Folder:
    """Locks a checkpoint's or an export's folder, and switches it to a draft atomically."""

    path: Path
    key: str  # the file that every switch renews. A draft that it names is in use
    lock: str
    prefix: str  # of its drafts
    own_files: str = ".*"  # a pattern for what a writer puts into a draft

    def new_draft(self) -> Path:
        return self.path / f"{self.prefix}{uuid.uuid4().hex}"

    @contextmanager
    def drafting(self, draft: Path, check: Callable[[], object] = lambda: None) -> Iterator[None]:
        """Waits for other writers, and makes the draft. The lock ends with the process.

        `check` raises FileExistsError if the folder must not be written.
        """
        lock = tensor_files.optional("filelock").FileLock(self.path / self.lock)
        if not (self.path / self.lock).exists():  # so that such a folder does not even get a lock
            try:
                check()
            except FileExistsError:
                if not (self.path / self.lock).exists():  # or it saw another writer at work
                    raise
        self.path.mkdir(parents=True, exist_ok=True)
        with lock:
            self._tidy()
            check()
            try:
                self.give_up([draft.name])
                draft.mkdir()
                yield
            finally:
                self._tidy()

    def give_up(self, drafts: Collection[str]) -> None:
        """Lets those drafts be deleted once the key no longer names them."""
        for name in set(drafts):
            if re.fullmatch(rf"{self.prefix}[0-9a-f]{{32}}", name) and not name.startswith("."):
                (self.path / f".{name}.disposable").touch()
        tensor_files.flush(self.path)

    def switch(self, draft: Path, names: Collection[str], obsolete: Collection[str] = ()) -> None:
        """Puts the draft's files of those names, with the key, in the place of the folder's."""
        _flush_folders(draft, names)
        every = {*names, *obsolete}
        if len(every) > 1 and self._link_old_files(every, draft):
            self._point(_CURRENT, draft.name, draft)
        else:
            # A hidden file, which may describe the others, is the last to go and the first to come.
            for name in sorted(every - {self.key}, reverse=True):
                (self.path / name).unlink(missing_ok=True)
            for name in sorted(names, key=lambda name: (name == self.key, name)):
                (draft / name).replace(_with_parents(self.path / name))
        _flush_folders(self.path, names)

    def read(
        self, attempt: Callable[[], _Result], world: collectives.Group, may_repeat: bool
    ) -> _Result:
        """Calls `attempt` until no writer has come between. It must end, or fail, on all ranks.

        Without `may_repeat`, an attempt that succeeds is final.
        """
        for left in reversed(range(_ATTEMPTS)):
            key, listing = _stamp(self.path / self.key), _stamp(self.path)
            try:
                result = attempt()
            except (OSError, ValueError):
                has_moved = (key, listing) != (_stamp(self.path / self.key), _stamp(self.path))
                is_switching = (self.path / _CURRENT).is_symlink()
                if (
                    not any(collectives.all_gather_json(has_moved or is_switching, world))
                    or not left
                ):
                    raise
                continue
            has_moved = may_repeat and key != _stamp(self.path / self.key)
            if not any(collectives.all_gather_json(has_moved, world)):
                return result
        raise OSError(f"{self.path} is replaced again and again. Load from a copy of it.")

    def _link_old_files(self, names: set[str], draft: Path) -> bool:
        """False where there are no links, and no old files that would need them."""
        old, present = self.new_draft(), [name for name in names if (self.path / name).exists()]
        try:
            old.mkdir()
            os.link(draft / self.key, draft / ".trial")
            for name in present:
                os.link((self.path / name).resolve(), _with_parents(old / name))
            _flush_folders(old, present)
            self._point(_CURRENT, old.name, draft)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV):
                raise
            if self.key not in present:
                return False
            raise OSError(
                f"The files in {self.path} cannot be replaced all at once, since they cannot be "
                f"linked ({error.strerror}). Write to a new folder."
            ) from error
        tensor_files.flush(self.path)
        for name in names:
            self._point(name, _through_current(name), draft)
        _flush_folders(self.path, names)
        return True

    def _point(self, name: str, target: str, draft: Path) -> None:
        (draft / ".link").symlink_to(target)
        (draft / ".link").replace(_with_parents(self.path / name))

    def _tidy(self) -> None:
        """Finishes what a switch has left, and removes the drafts that are not in use."""
        current = self.path / _CURRENT
        if current.is_symlink() and os.readlink(current).startswith(self.prefix):
            self._make_plain(current)
        key = self.path / self.key
        # Without its NULs, a key that was rewritten in UTF-16 reads like the others.
        named = key.read_bytes().replace(b"\0", b"") if key.exists() else b""
        is_hidden, prefix = self.prefix.startswith("."), re.escape(self.prefix)
        form = f"({prefix}.*)" if is_hidden else rf"\.({prefix}[0-9a-f]{{32}})\.disposable"
        for each in list(self.path.iterdir()):
            if match := re.fullmatch(form, each.name):
                with suppress(OSError):  # then the next writer tries again
                    if match[1].encode() not in named:
                        self._remove(self.path / match[1])
                    each.unlink()

    def _make_plain(self, current: Path) -> None:
        drafts = list(self.path.glob(f"{self.prefix}*"))
        nested = {str(each.relative_to(draft)) for draft in drafts for each in draft.glob("*/**/*")}
        for name in (names := [*os.listdir(self.path), *nested]):
            each = self.path / name
            if not each.is_symlink() or os.readlink(each) != _through_current(name):
                continue
            if each.exists():
                (twin := current / ".twin").unlink(missing_ok=True)
                os.link(current / name, twin)
                twin.replace(each)
            else:
                each.unlink()
        for name in nested:
            with suppress(OSError):  # only subfolders that the switch has emptied go
                os.removedirs((self.path / name).parent)
        _flush_folders(self.path, names)
        current.unlink()

    def _remove(self, draft: Path) -> None:
        """Whatever else has been put there stays."""
        if draft.is_symlink() or not draft.is_dir():
            return
        for file in list(draft.iterdir()):
            if re.fullmatch(self.own_files, file.name):
                self._remove(file) if file.is_dir() and not file.is_symlink() else file.unlink()
        try:
            draft.rmdir()
        except OSError as error:
            # A rank of a killed job may still be writing.
            has_new_files = any(re.fullmatch(self.own_files, each.name) for each in draft.iterdir())
            if error.errno != errno.ENOTEMPTY or has_new_files:
                raise


def _through_current(name: str) -> str:
    return f"{'../' * name.count('/')}{_CURRENT}/{name}"


def _with_parents(path: Path) -> Path:
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True)
    return path


def _flush_folders(root: Path, names: Collection[str]) -> None:
    """Flushes `root`, and its subfolders that hold those files."""
    for folder in {root, *(root / parent for name in names for parent in Path(name).parents)}:
        if folder.is_dir():
            tensor_files.flush(folder)


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
