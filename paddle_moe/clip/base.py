"""Defines the base class of our gradient clip, and finds such clips inside a `grad_clip`."""

from collections.abc import Callable, Iterable
from typing import Any

from paddle import Tensor

from paddle_moe._paddle.declarations import nested
from paddle_moe._paddle.optimizers import ClipGradBase
from paddle_moe.adaptive import AdaptiveRule
from paddle_moe.clip.context import Gradients, StepContext
from paddle_moe.clip.grad_norm import GradNorm
from paddle_moe.clip.options import ClipOptions
from paddle_moe.clip.result import ClipResult
from paddle_moe.clip.static import StaticClip
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.layout import Layout


class GlobalNormClipBase(ClipGradBase):
    """Gives read access to a clip's options, and to the results of its last step."""

    grad_norm: GradNorm
    _options: ClipOptions
    _static: StaticClip

    @property
    def is_expert_param_func(self) -> Callable[[Tensor], bool] | None:
        return self._options.is_expert_param_func

    @property
    def moe_group(self) -> Group | None:
        return self._options.moe_group

    @property
    def layout(self) -> Layout | None:
        """The layout that the clip was given, or else the one that it has found."""
        return self._options.layout or self.grad_norm.topology.layout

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
        """The clip coefficient of the last eager step, or 0 if that step was skipped.

        It leaves out AdaGC's coefficients, which differ by tensor.
        """
        self._catch_up()
        if self._last is None:
            return None
        return 0.0 if self._last.outcome.skip else self._last.outcome.factor

    @property
    def last_limit(self) -> float | None:
        """The lowest max norm that `clip_norm` or an adaptive rule set in the last eager step.

        A rule's max norm applies to the norm that the rules before it have left.
        """
        return None if self._last is None else min(self._last.outcome.limit, self._last.clip_norm)

    @property
    def last_norm(self) -> float | None:
        """The last step's gradient norm before clipping, or None before the first step.

        Reading it waits for a GPU.
        """
        self._catch_up()
        return self._static.last_norm() if self._last is None else self._last.outcome.norm

    @property
    def norms(self) -> dict[str, float]:
        """The last step's gradient norms by label, from the same pass as `last_norm`.

        The labels are "dense", "expert", "gate" (routers) and "norm" (normalization layers), or
        those of `labels`.
        """
        return {} if self._last is None else self._last.format.norms(self._last.totals)

    @property
    def skipped_steps(self) -> int:
        """The number of steps that were skipped for a non-finite gradient or a spike."""
        self._catch_up()
        return self.grad_norm.skips.count + self._static.skipped_steps()

    @property
    def stat(self) -> dict[str, float]:
        """The last step's norms, under the names that ERNIE's logging callback reads.

        "global_grad_norm" is `last_norm`, "moe_grad_norm" is the norm of the experts, and
        "local_grad_norm" is that of all else, whatever `label_func` says.
        """
        if self._last is None:
            return {}
        dense, experts = self._last.format.norms_of_dense_and_experts(self._last.totals)
        norm = self.last_norm or 0.0
        return {"global_grad_norm": norm, "moe_grad_norm": experts, "local_grad_norm": dense}

    def compute(self, gradients: Gradients, context: StepContext, scale: bool) -> ClipResult:
        """Computes the norm and the clip coefficient, for our optimizers. Every rank must call it.

        With `scale`, it also clips the gradients.
        """
        raise NotImplementedError

    def is_plain(self) -> bool:
        """Whether `compute` does all that a call would, which an override may have changed."""
        raise NotImplementedError

    @property
    def _last(self) -> ClipResult | None:
        return self.grad_norm.last

    def _catch_up(self) -> None:
        with self.grad_norm.lock:
            self.grad_norm.skips.catch_up()


class ClipProxy(ClipGradBase):
    """Takes the place of a parameter group's `grad_clip`, and holds the real one as `clip`."""

    clip: Any


def behind(grad_clip: Any) -> Any:
    """Returns the real clip behind a group's `grad_clip`, which may be a proxy."""
    return grad_clip.clip if isinstance(grad_clip, ClipProxy) else grad_clip


def clips_inside(grad_clip: object) -> list[GlobalNormClipBase]:
    """The clips of ours that a `grad_clip` is, or that it holds as a user's wrapper."""
    if isinstance(grad_clip := behind(grad_clip), GlobalNormClipBase):
        return [grad_clip]
    found = nested(grad_clip, ClipGradBase, "").values()
    return [each for each in found if isinstance(each, GlobalNormClipBase)]


def guard_among(clips: Iterable[object]) -> GradNorm | None:
    """Returns the GradNorm that skips all groups together, or None if none is needed.

    One is needed where the groups have different clips, and one of ours skips non-finite steps.
    """
    if len(distinct := {id(each): each for each in clips}) < 2:
        return None
    ours = (clip.grad_norm for each in distinct.values() for clip in clips_inside(each))
    return next((each.guard for each in ours if each.options.skips_nonfinite), None)


def clip_together(
    clip: Callable[[list[Any]], list[Any]], lists: list[list[Any]]
) -> list[list[Any]]:
    """Calls the clip once on the pairs of all lists, and deals its result out to them again."""
    list_of = {id(pair[0]): index for index, pairs in enumerate(lists) for pair in pairs}
    shares: list[list[Any]] = [[] for _ in lists]
    for pair in clip([pair for pairs in lists for pair in pairs]):
        shares[list_of.get(id(pair[0]), 0)].append(pair)
    return shares
