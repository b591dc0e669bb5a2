"""Fuses an optimizer that someone else has made."""

from typing import Any

from paddle_moe import _paddle
from paddle_moe.optimizer import SGD, Adam, AdamW, arguments

_FUSED = {fused.__bases__[1]: fused for fused in (SGD, Adam, AdamW)}


def fuse_in_place(optimizer: Any) -> None:
    """Whoever holds it keeps it, with all settings and state.

    A subclass is left as it is, and so is one with a setting that we would not apply.
    """
    if (kind := type(optimizer)) not in _FUSED:
        return
    unknown = arguments.unknown_defaults(kind.__init__)
    kept = {name: _paddle.option(optimizer, {}, name) for name in unknown}
    given = [kept, *_paddle.param_groups(optimizer)]
    if not any(arguments.first_unknown(unknown, each) for each in given):
        optimizer.__class__ = _FUSED[kind]
        optimizer._start_fusing()
