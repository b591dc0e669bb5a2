"""GradScaler's `found_inf`, which it sets on the optimizer before a step and reads back after it.

Each rank's flag goes into the clip's all-reduce, and the verdict comes back in its place. So all
ranks skip together, and lower their scales together.
"""

import operator
from dataclasses import dataclass
from typing import Any

from paddle import Tensor

from paddle_moe._paddle.optimizers import set_skip_flag, skip_flag
from paddle_moe._paddle.tensors import local_shard
from paddle_moe.clip.verdict import Verdict
from paddle_moe.interop import meshes


@dataclass(eq=False)
class _JoinedFlag:
    verdict: Verdict
    clip: object
    replaced: Any

    def __bool__(self) -> bool:  # only now is the device waited for
        outcome = self.verdict.outcome
        return bool(outcome.skip) and not outcome.spike  # which is no reason to lower the scale

    def __reduce__(self) -> tuple[Any, ...]:  # a copy of the optimizer gets the scaler's own flag
        return operator.getitem, ([self.replaced], 0)


def restore(optimizer: Any, clip: object = None) -> None:
    """Takes away what an earlier step has left, by any clip or by that one."""
    flag = skip_flag(optimizer)
    if isinstance(flag, _JoinedFlag) and clip in (None, flag.clip):
        set_skip_flag(optimizer, flag.replaced)


def overflow(optimizer: Any) -> Tensor | bool | None:
    """The scaler's flag on this rank. None without a scaler."""
    flag = skip_flag(optimizer)
    if isinstance(flag, Tensor):
        return local_shard(meshes.reduced(flag) if flag.is_dist() else flag)
    return None if flag is None else bool(flag)


def has_spoilt(optimizer: Any) -> bool:
    """Whether a scaler has zeroed gradients, as its CPU kernel does after an overflow."""
    flag = skip_flag(optimizer)
    return isinstance(flag, Tensor) and flag.place.is_cpu_place() and bool(overflow(optimizer))


def join(optimizer: Any, verdict: Verdict, clip: object) -> None:
    if (flag := skip_flag(optimizer)) is not None:
        replaced = flag.replaced if isinstance(flag, _JoinedFlag) else flag
        set_skip_flag(optimizer, _JoinedFlag(verdict, clip, replaced))
