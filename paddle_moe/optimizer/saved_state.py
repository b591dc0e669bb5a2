"""Fits a `state_dict` to an optimizer, whether or not the two agree on having masters.

Paddle names an accumulator after its parameter's master, if any, and loads it by that name.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import _paddle

_MASTER_AND_COUNTER = re.compile(r"_fp32_master_\d+|_\d+$")


def fitted(optimizer: Any, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """With the names and types of the state that exists, and masters that are this one's alone."""
    state, keys = dict(state_dict), _by_plain_name(state_dict)
    masters, *accumulators = _paddle.state_dicts(optimizer)
    for tensor in (each for held in accumulators for each in held.values()):
        key = tensor.name if tensor.name in state else keys.get(_plain(tensor.name))
        if key in state:
            state[tensor.name] = _like(state.pop(key), tensor)
    saved = state.get("master_weights") or {}
    state["master_weights"] = {
        name: _master(name, saved[name], masters.get(name)) for name in saved
    }
    for parameter, _ in _paddle.stepped_parameters(optimizer):
        if parameter.name in masters and parameter.name not in saved:
            state["master_weights"][parameter.name] = _renewed(masters[parameter.name], parameter)
    return state


class Pending:
    """What `set_state_dict` has left for accumulators that the first step will make."""

    def __init__(self) -> None:
        self._keys: dict[str, str] = {}

    def fill(self, optimizer: Any, name: str, make: Callable[[], Tensor]) -> Tensor:
        """Makes an accumulator, whose name is given without its counter."""
        pending, plain = _paddle.pending_state(optimizer), _plain(f"{name}_0")
        if pending and self._keys.get(plain) not in pending:
            self._keys = _by_plain_name(pending)
        if (key := self._keys.get(plain)) not in pending:
            return make()
        with _paddle.hiding_pending_state(optimizer):
            made = make()
        made.set_value(_like(pending.pop(key), made))
        return made


def _plain(name: str) -> str:
    return _MASTER_AND_COUNTER.sub("", name)


def _by_plain_name(state: Mapping[str, Any]) -> dict[str, str]:
    return {_plain(key): key for key in state if isinstance(key, str)}


def _like(value: Any, tensor: Tensor) -> Any:
    """Without masters, moments may have been saved in a half type."""
    if not isinstance(value, Tensor) and getattr(value, "itemsize", 0) != 2:
        return value
    value = value if isinstance(value, Tensor) else paddle.to_tensor(value)
    return _paddle.cast(value, tensor.dtype) if value.dtype in _paddle.HALF_TYPES else value


def _master(name: str, saved: Any, old: Tensor | None) -> Tensor:
    if saved is old:
        return saved
    master = _paddle.copy_of(saved) if isinstance(saved, Tensor) else paddle.to_tensor(saved)
    master.name = f"{name}_fp32_master_0" if old is None else old.name
    return master


def _renewed(master: Tensor, parameter: Tensor) -> Tensor:
    if master.is_dist() or _paddle.is_freed(parameter):
        return master
    return _master(parameter.name, parameter.detach().astype("float32"), master)
