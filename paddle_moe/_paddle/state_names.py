"""Moves an optimizer's state when the name that Paddle files it under no longer fits.

Accumulators lie under the name of the parameter, or of its master, and have that name as a prefix.
"""

from typing import Any

import paddle

from paddle_moe._paddle.optimizers import created_names, uses_master


def rename_state(optimizer: Any, names: dict[str, str]) -> None:
    """For parameters that have new names, given by their old ones. Their state is a deep copy."""
    masters, keys = optimizer._master_weights, dict(names)
    for old, new in names.items():
        if old in masters:
            masters[new] = masters.pop(old)
            key = _before_copying(masters[new].name)
            masters[new].name = keys[key] = new + key.removeprefix(old)
        if old in (created := created_names(optimizer)):
            created.remove(old)
            created.add(new)
    for old, new in keys.items():
        _move_accumulators(optimizer, old, new)
    pending = optimizer._accumulators_holder
    for name in list(pending):
        prefixes = (name[:end] for end in range(len(name), 0, -1))
        if (prefix := next(filter(names.__contains__, prefixes), None)) is not None:
            pending[names[prefix] + name.removeprefix(prefix)] = pending.pop(name)


def has_outlived_its_dtype(optimizer: Any, parameter: paddle.Tensor) -> bool:
    """Whether it has state, but with a master that it should lack, or the other way round."""
    has_master = parameter.name in optimizer._master_weights
    is_created = parameter.name in created_names(optimizer)
    return is_created and has_master != bool(uses_master(optimizer, parameter))


def drop_master(optimizer: Any, name: str) -> None:
    _move_accumulators(optimizer, optimizer._master_weights.pop(name).name, name)


def add_master(optimizer: Any, name: str, master: paddle.Tensor) -> None:
    master.name = f"{name}_fp32_master_0"  # as a new optimizer would call it
    optimizer._master_weights[name] = master
    _move_accumulators(optimizer, name, master.name)


def _move_accumulators(optimizer: Any, old: str, new: str) -> None:
    for held in optimizer._accumulators.values():
        if old in held:
            held[new] = held.pop(old)
            held[new].name = new + _before_copying(held[new].name).removeprefix(old)


def _before_copying(name: str) -> str:
    """A tensor's deep copy has a suffix, which a parameter's has too, in the middle."""
    start, suffix, number = name.rpartition("_deepcopy_")
    return start if suffix and number.lstrip("_").isdecimal() else name
