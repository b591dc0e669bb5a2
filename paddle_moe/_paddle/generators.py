"""Saves, restores and forks Paddle's random generators, and fleet's named ones."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from hashlib import sha256
from typing import Any

import paddle
from paddle.base import core
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from paddle_moe._paddle.runtime import HOST, current_device


def streams() -> dict[str, Callable[[], AbstractContextManager[Any]]]:
    """A context for each, in which it is current. Fleet's come first, as they share the host's."""
    tracker = get_rng_state_tracker()
    named = {f"fleet's {name}": partial(tracker.rng_state, name) for name in tracker.states_}
    return {**named, "paddle": nullcontext}


def _generators() -> list[Any]:
    device = current_device()
    return [
        core.default_cpu_generator(),
        *([] if device == HOST else [core.default_cuda_generator(device)]),
    ]


def current_state() -> list[Any]:
    """That of the host and of this rank's GPU, without the device's number."""
    return [list(each.get_state().__getstate__()[1:]) for each in _generators()]


def set_current_state(saved: list[Any]) -> None:
    for generator, fields in zip(_generators(), saved, strict=True):
        own = generator.get_state()
        state = own.__new__(own.__class__)
        state.__setstate__((own.__getstate__()[0], *fields))
        generator.set_state(state)


@contextmanager
def forked(branch: int) -> Iterator[None]:
    """A context in which the current device draws other numbers for each `branch`.

    They depend only on the generator's state, so activation recomputation draws them again. The
    generator then goes on alike, whatever the branch.
    """
    generator = _generators()[-1]
    state = generator.get_state()
    digest = sha256(repr((state.__getstate__()[1:], branch)).encode()).digest()
    generator.manual_seed(int.from_bytes(digest[:7], "little"))
    try:
        yield
    finally:
        generator.set_state(state)
        paddle.rand([1], "float32")
