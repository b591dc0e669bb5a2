"""Saves and restores each rank's random generators: Paddle's, fleet's, NumPy's and Python's.

On the layout that saved them, a rank gets its own back. On another, each is seeded from the first
rank's, and from this rank's place on the axes along which it differed. Where such an axis had one
rank, the way that the loading job is seeded decides.
"""

import json
import random
import zlib
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_moe._paddle import generators
from paddle_moe.layout.grid import Grid
from paddle_moe.layout.layout import Layout

_AXES = ("pp", "dp", "tp")
States = dict[str, Any]  # by the name of the stream
Pattern = dict[str, dict[str, bool]]  # by stream and axis, whether its ranks differ


class _Stream(NamedTuple):
    """Gets, sets and seeds the state of one random generator."""

    get: Callable[[], Any]
    put: Callable[[Any], object]
    seed: Callable[[int], object]


def _streams() -> dict[str, _Stream]:
    def inside(context: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        with context():
            return function(*arguments)

    calls = generators.current_state, generators.set_current_state, paddle.seed
    found = {
        name: _Stream(*(partial(inside, context, each) for each in calls))
        for name, context in generators.streams().items()
    }
    return found | {
        "numpy": _Stream(
            partial(np.random.get_state, legacy=False), np.random.set_state, np.random.seed
        ),
        "python": _Stream(
            random.getstate, lambda s: random.setstate((s[0], tuple(s[1]), s[2])), random.seed
        ),
    }


def key_of(rank: int) -> str:
    return f"random/{rank}"


def current() -> States:
    return {name: each.get() for name, each in _streams().items()}


def _text(value: Any) -> bytes:
    return json.dumps(value, default=np.ndarray.tolist).encode()


def as_array(states: States) -> NDArray[np.uint8]:
    return np.frombuffer(zlib.compress(_text(states), 1), np.uint8)


def from_array(array: NDArray[np.uint8]) -> States:
    return json.loads(zlib.decompress(array.tobytes()))


def digests(states: States) -> dict[str, str]:
    return {name: sha256(_text(each)).hexdigest()[:16] for name, each in states.items()}


def pattern(by_rank: list[dict[str, str]], grid: Grid) -> Pattern:
    """Finds on which axes each generator's state differs. Axes of one rank are left out."""
    return {
        name: {
            axis: any(
                len({by_rank[rank].get(name) for rank in part}) > 1 for part in grid.parts(axis)
            )
            for axis in _AXES
            if grid.degree(axis) > 1
        }
        for name in by_rank[0]
    }


def restore(saved: States, differences: Pattern | None, layout: Layout) -> None:
    """`saved` is this rank's own, or with `differences` the first rank's."""
    place = layout.grid.places[layout.rank]._asdict()
    for name, stream in _streams().items():
        if name not in saved:
            continue
        differs = {} if differences is None else differences.get(name, {})
        own = [place[axis] for axis in _AXES if differs.get(axis) and layout.grid.degree(axis) > 1]
        if own or len(saved[name]) != len(stream.get()):  # or it is of another kind of device
            stream.seed(int(sha256(_text([saved[name], own])).hexdigest()[:7], 16))
        else:
            stream.put(saved[name])
