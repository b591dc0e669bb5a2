"""Defines adaptive gradient clipping rules, which lower the max norm when the loss spikes.

Pass them as the `adaptive` of `ClipGradByGlobalNorm`. Below, n is a step's gradient norm.

A rule holds only its options, so one may serve many clips. Each clip keeps a state of its own.
"""

import math
from dataclasses import dataclass

from paddle_moe import _checks

__all__ = ["AdaGC", "SkipSpikes", "ZClip"]

_LONGEST_WINDOW = 100_000


@dataclass(frozen=True)
class ZClip:
    """Clips a gradient norm that lies far above its moving mean (arXiv 2504.02507).

    The warm-up only collects the mean m and the variance v. Then z = (n - m) / (sqrt(v) + 1e-6),
    and if that is above `z_thresh`, the norm is clipped to c = m + z_thresh^2 sqrt(v) / z. The mean
    and the variance follow the clipped norm.

    Args:
        alpha: The decay of the moving mean and variance, from 0 to 1.
        z_thresh: The z-score above which a norm is clipped.
        warmup_steps: How many steps only collect statistics.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> clip = pm.ClipGradByGlobalNorm(float("inf"), adaptive=ZClip(z_thresh=2, warmup_steps=2))
        >>> for norm in (9.0, 11.0, 18.0):
        ...     [(_, gradient)] = clip([(paddle.zeros([1]), paddle.to_tensor([norm]))])
        >>> round(gradient.item(), 4)  # m = 10, v = 1 and z = 8
        10.5
    """

    alpha: float = 0.97
    z_thresh: float = 2.5
    warmup_steps: int = 25

    def __post_init__(self) -> None:
        _settle(self, "alpha", 0, 1)
        _settle(self, "z_thresh", 0, math.inf, is_open=True)
        _settle_count(self, "warmup_steps", least=1)


@dataclass(frozen=True)
class AdaGC:
    """Clips each whole tensor, and each expert of a stack, by its own past (arXiv 2502.11034).

    In the warm-up, a tensor's history h is the smallest norm that the clip has left it. Then it is
    clipped to c = min(n, ratio h), and h becomes beta h + (1 - beta) c. A zero gradient leaves h
    alone. A tensor that has no h yet is not clipped, and starts it at n.

    Args:
        ratio: How far a tensor's norm may exceed its history.
        beta: The decay of the history, from 0 to 1.
        warmup_steps: How many steps only collect the history.

    Raises:
        ValueError: An argument is out of range.
    """

    ratio: float = 1.04
    beta: float = 0.99
    warmup_steps: int = 100

    def __post_init__(self) -> None:
        _settle(self, "ratio", 0, math.inf, is_open=True)
        _settle(self, "beta", 0, 1)
        _settle_count(self, "warmup_steps", least=0)


@dataclass(frozen=True)
class SkipSpikes:
    """Skips a step whose norm is over `sigmas` sample deviations above the mean of the last ones.

    It acts once half of the `window` is filled. Skipped norms enter it too, so that a lasting
    change does not stop the training.

    Args:
        window: How many of the last norms make the mean and the deviation.
        sigmas: How many deviations above the mean count as a spike.

    Raises:
        ValueError: An argument is out of range.
    """

    window: int = 128
    sigmas: float = 6.0

    def __post_init__(self) -> None:
        _settle_count(self, "window", least=2)
        _checks.at_most("window", self.window, _LONGEST_WINDOW)
        _settle(self, "sigmas", 0, math.inf, is_open=True)


AdaptiveRule = ZClip | AdaGC | SkipSpikes


def _settle(rule: AdaptiveRule, name: str, low: float, high: float, is_open: bool = False) -> None:
    value = _checks.real(name, getattr(rule, name))
    if not (low < value < high if is_open else low <= value <= high):
        wanted = f"a finite number above {low}" if is_open else f"from {low} to {high}"
        raise ValueError(f"{name} is {value}. It must be {wanted}.")
    object.__setattr__(rule, name, value)


def _settle_count(rule: AdaptiveRule, name: str, least: int) -> None:
    object.__setattr__(rule, name, _checks.integer(name, getattr(rule, name), least=least))
