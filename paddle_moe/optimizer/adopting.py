"""Fuses an optimizer that someone else has made."""

from typing import Any

from paddle_moe.optimizer import SGD, Adam, AdamW

_FUSED = {fused.__bases__[1]: fused for fused in (SGD, Adam, AdamW)}


def fuse_in_place(optimizer: Any) -> None:
    """Whoever holds it keeps it, with all settings and state. A subclass is left as it is."""
    if type(optimizer) in _FUSED:
        optimizer.__class__ = _FUSED[type(optimizer)]
        optimizer._start_fusing()
