"""What can be read off a clip: its options, and the figures of its last step."""

from collections.abc import Callable

from paddle import Tensor

from paddle_moe._paddle.optimizers import ClipGradBase
from paddle_moe.adaptive import AdaptiveRule
from paddle_moe.clip.judge import Judge
from paddle_moe.clip.options import Options
from paddle_moe.clip.static import StaticClip
from paddle_moe.clip.verdict import Verdict
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.layout import Layout


class Readings(ClipGradBase):
    judge: Judge
    _options: Options
    _static: StaticClip

    @property
    def is_expert_param_func(self) -> Callable[[Tensor], bool] | None:
        return self._options.is_expert_param_func

    @property
    def moe_group(self) -> Group | None:
        return self._options.moe_group

    @property
    def layout(self) -> Layout | None:
        """The one that it was given, or else the one that it has found."""
        return self._options.layout or self.judge.meter.ownership.layout

    @property
    def norm_type(self) -> float:
        return self._options.norm_type

    @property
    def nonfinite(self) -> str:
        return self._options.nonfinite

    @property
    def verify(self) -> bool | None:
        return self._options.verify

    @property
    def exact(self) -> bool:
        return self._options.exact

    @property
    def adaptive(self) -> tuple[AdaptiveRule, ...]:
        return self._options.adaptive

    @property
    def last_factor(self) -> float | None:
        """What the last eager step scaled all gradients by, AdaGC aside. 0 if it was skipped."""
        self._catch_up()
        if self._last is None:
            return None
        return 0.0 if self._last.outcome.skip else self._last.outcome.factor

    @property
    def last_limit(self) -> float | None:
        """The last eager step's lowest global limit, on the norm that earlier rules had left."""
        return None if self._last is None else min(self._last.outcome.limit, self._last.clip_norm)

    @property
    def last_norm(self) -> float | None:
        """The norm before the last clip, or None before the first. Reading it waits for a GPU."""
        self._catch_up()
        return self._static.last_norm() if self._last is None else self._last.outcome.norm

    @property
    def norms(self) -> dict[str, float]:
        """`last_norm` by label: dense, expert, gate and norm, or those of `labels`."""
        return {} if self._last is None else self._last.format.norms(self._last.totals)

    @property
    def skipped_steps(self) -> int:
        """How many steps were left out for a non-finite gradient, or for a spike."""
        self._catch_up()
        return self.judge.skips.count + self._static.skipped_steps()

    @property
    def stat(self) -> dict[str, float]:
        """The last norms under the names that ERNIE's logging callback reads."""
        if self._last is None:
            return {}
        dense, experts = self._last.format.norms_of_dense_and_experts(self._last.totals)
        norm = self.last_norm or 0.0
        return {"global_grad_norm": norm, "moe_grad_norm": experts, "local_grad_norm": dense}

    @property
    def _last(self) -> Verdict | None:
        return self.judge.last

    def _catch_up(self) -> None:
        with self.judge.lock:
            self.judge.skips.catch_up()
