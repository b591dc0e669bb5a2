"""Makes sure that a process in which a save has failed unseen does not end with exit code 0.

Python prints an exception from an `atexit` handler or a thread, and then exits as if all were well.
"""

import atexit
import ctypes
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

_FAILED_SAVE = "is_of_a_failed_save"  # an attribute of the exception
_FIRST_PROCESS = os.getpid()
_saving: set[tuple[int, object]] = set()


def has_begun() -> bool:
    """Whether the program has ended, after which Python may start no thread."""
    return not threading.main_thread().is_alive()


def may_end_abruptly() -> bool:
    """Whether this is the child of a bare `os.fork`, which usually ends by `os._exit`."""
    return os.getpid() != _FIRST_PROCESS and multiprocessing.parent_process() is None


@contextmanager
def beside(work: Callable[[], object]) -> Iterator[None]:
    """Does the work on a thread during the body, or after it if the program has ended."""
    with ThreadPoolExecutor(1) as thread:
        try:
            finish: Callable[[], object] = thread.submit(work).result
        except RuntimeError:
            finish = work
        yield
        finish()


@contextmanager
def saving() -> Iterator[None]:
    """A context whose errors fail the process unless the program catches them."""
    _saving.add(token := (os.getpid(), object()))
    if threading.current_thread().daemon:
        before_exit(_require_none_unfinished)
    try:
        yield
    except BaseException as error:
        setattr(error, _FAILED_SAVE, True)
        _watch_ignored_errors()
        raise
    finally:
        _saving.discard(token)


def before_exit(check: Callable[[], None]) -> None:
    """Has this process call it once at its end. If it raises, the exit code is 1."""
    _register(check, os.getpid())


@cache
def _register(check: Callable[[], None], process: int) -> None:
    def run() -> None:
        try:
            if os.getpid() == process:
                check()
        except (OSError, RuntimeError):
            traceback.print_exc()
            _fail_at_exit()

    if multiprocessing.parent_process() is None:
        atexit.register(run)
    else:  # a worker runs these, and no atexit handlers
        multiprocessing.util.Finalize(None, run, exitpriority=0)


def _require_none_unfinished() -> None:
    if any(process == os.getpid() for process, _ in list(_saving)):
        raise RuntimeError("The program has ended in the middle of a save. Join its thread first.")


@cache
def _watch_ignored_errors() -> None:
    def in_front_of(hook: Callable[[Any], object]) -> Callable[[Any], None]:
        def report(details: Any) -> None:
            hook(details)
            error = details.exc_value
            if any(hasattr(each, _FAILED_SAVE) for each in (error, error and error.__context__)):
                _fail_at_exit()

        return report

    sys.unraisablehook = in_front_of(sys.unraisablehook)
    threading.excepthook = in_front_of(threading.excepthook)


def _fail_at_exit() -> None:
    """Lets the program's other handlers run, and then has the C library exit with 1."""
    if multiprocessing.parent_process() is None:
        library = ctypes.CDLL(None)
        library["__cxa_atexit"](library["_exit"], ctypes.c_void_p(1), None)
    else:  # a worker ends by os._exit, past the C library's handlers
        multiprocessing.util.Finalize(None, _exit_now, exitpriority=-1000)
        if has_begun() or multiprocessing.util.is_exiting():
            _exit_now()


def _exit_now() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
