"""Defines adaptive gradient clipping rules, which react to spikes of the gradient norm.

Pass one rule, or a list of different ones, as the `adaptive` of `ClipGradByGlobalNorm`. Each rule
sees the norms that the one before has left, so put `SkipSpikes` first. The clip's `clip_norm` comes
last, as a ceiling, and inf turns it off. Below, n is a step's gradient norm.

- A rule holds only its options, so one may serve many clips. The clip keeps the state, so each
  optimizer needs a clip of its own.
- A step that is not finite, or that a `GradScaler` skips, leaves every rule's state as it was.
- The state stays on the device, and costs no further pass or all-reduce. Only `SkipSpikes` in one
  of Paddle's optimizers makes a step wait for a GPU.
- `save_checkpoint` and `load_checkpoint` move the state between layouts, and the load warns if the
  rules have changed.
- Static programs take no adaptive rule.
"""

import math
from dataclasses import dataclass

from paddle_moe import _checks

__all__ = ["AdaGC", "SkipSpikes", "ZClip"]

_LONGEST_WINDOW = 100_000


@dataclass(frozen=True)
class ZClip:
    """Clips a gradient norm that lies far above its moving mean (arXiv 2504.02507).

    The warm-up only collects the mean m and the variance v of the norms. After it, the z-score is
    `z = (n - m) / (sqrt(v) + 1e-6)`. If that is above `z_thresh`, the norm is clipped to
    `m + z_thresh**2 * sqrt(v) / z`. The mean and the variance follow the clipped norm.

    A spike is so clipped to about the usual norm. If a fixed `clip_norm` lies there already, this
    rule changes little.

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
    """Clips each tensor against a moving average of its own gradient norm (arXiv 2502.11034).

    In the warm-up, a tensor's history h is its smallest norm after clipping. After it, a tensor's
    norm n is clipped to `c = min(n, ratio * h)`, and h becomes `beta * h + (1 - beta) * c`. A zero
    gradient leaves h alone. A tensor that has no h yet is not clipped, and starts h at n.

    - The norm is that of the unsharded tensor, and tied weights get one clip coefficient.
      `exact=True` does not make these norms exact.
    - In a parameter with `is_stacked`, such as the experts of `MoELayer`, each index of the first
      axis counts as a tensor. Such a parameter may be a DistTensor in any placement, but may not
      have a sparse gradient.
    - The ranks match their tensors once, by Paddle's names, or by order where the names differ. On
      NCCL, a parameter that joins the optimizer later is left alone for five steps.
    - Auto-parallel's tensor fusion raises an error.

    In `benchmarks/convergence.py spikes` this rule trained worse than a fixed max norm. It fell
    behind as soon as its warm-up ended, before any spike.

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
    """Skips a step whose gradient norm lies far above the mean of the last steps' norms.

    It acts once half of the `window` is filled. Skipped norms enter the window too, so that a
    lasting change does not stop the training. They enter no other rule's state.

    A spike is skipped whatever the clip's `nonfinite` is. It counts in `skipped_steps`, and a
    warning gives its norm and the threshold. It does not lower a `GradScaler`'s loss scale.

    Args:
        window: How many of the last norms make the mean and the sample standard deviation.
        sigmas: How many standard deviations above the mean count as a spike.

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
