"""Runs a save in the background, and makes sure that its failure reaches the user."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from paddle_moe import _shutdown


class PendingSave(Future[None]):
    """The future of a background save, whose `result()` raises if any rank has failed."""

    is_reported = False  # whether its outcome has been handed out

    def result(self, timeout: float | None = None) -> None:
        if (error := self.exception(timeout)) is not None:
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error, self.is_reported = super().exception(timeout), True
        return error


_saves: list[PendingSave] = []
os.register_at_fork(after_in_child=_saves.clear)


def start(write: Callable[[], None]) -> PendingSave:
    def run() -> None:
        try:
            write()
        except BaseException as error:
            save.set_exception(error)
        else:
            save.set_result(None)

    _shutdown.before_exit(finish)
    _saves.append(save := PendingSave())
    save.set_running_or_notify_cancel()
    threading.Thread(target=run, name="save_checkpoint", daemon=False).start()
    return save


def finished() -> PendingSave:
    (save := PendingSave()).set_result(None)
    return save


def finish() -> None:
    """Waits for the last one, and raises its failure unless the user has seen that."""
    wait(_saves)
    for save in [_saves.pop()] if _saves else ():
        if not save.is_reported and (error := save.exception()) is not None:
            kind = OSError if isinstance(error, OSError) else RuntimeError
            raise kind(f"An earlier save_checkpoint(wait=False) has failed: {error}") from error
