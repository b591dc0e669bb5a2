"""For PaddleFormers' trainer. This module neither imports nor patches it."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_moe import _checks, _paddle, _warnings
from paddle_moe.clip import ClipGradByGlobalNorm, attachment
from paddle_moe.clip.global_norm import reduce_on_every_layout
from paddle_moe.optimizer.adopting import fuse_in_place
from paddle_moe.parallel import marks, process_groups

__all__ = ["TrainerMixin"]


class TrainerMixin:
    """`class OurTrainer(TrainerMixin, Trainer): pass` trains with our clip and fused optimizer.

    The trainer, or a subclass, makes its optimizer as ever. That very object is then fused, and its
    global-norm clip exchanged for ours, so every setting stays as it was given.

    Attributes:
        clip_options: Keyword arguments for the clip. Its limit is the trainer's.
        global_norm_clip: Our clip, once the trainer has made its optimizer.
    """

    clip_options: Mapping[str, Any] = MappingProxyType({})
    global_norm_clip: ClipGradByGlobalNorm | None = None
    args: Any
    _has_warned = False

    # A property sees the optimizer wherever it is made, and before fleet wraps it.
    @property
    def optimizer(self) -> Any:
        return vars(self).get("optimizer")

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self._adopt(optimizer)
        vars(self)["optimizer"] = optimizer

    def _wrap_model(self, *arguments: Any, **options: Any) -> Any:
        self._adopt(self.optimizer)  # which may have been given a clip since it was set
        trainer: Any = super()
        return trainer._wrap_model(*arguments, **options)

    def _adopt(self, outer: Any) -> None:
        if outer is None:
            return
        stages = {getattr(each, "value", each) for each in self.args.sharding or ()}
        if stages & {"stage2", "stage3"} and not self.args.enable_auto_parallel:
            return self._warn_once(
                "Under sharding stage2 and stage3, TrainerMixin leaves Paddle's clip and optimizer "
                "in place, since ours do not know how those divide the gradients. Use stage1."
            )
        for each in _paddle.optimizers_inside(outer):
            if isinstance(each, paddle.optimizer.Optimizer) and _paddle.has_accumulators(each):
                self._exchange_clips(each)
                # The trainer offloads by patching Paddle's own update.
                if not self.args.tensorwise_offload_optimizer:
                    fuse_in_place(each)
        return None

    def _exchange_clips(self, optimizer: Any) -> None:
        groups = _paddle.param_groups(optimizer)
        given = [_paddle.option(optimizer, group, "grad_clip") for group in ({}, *groups)]
        given = [_paddle.clip_inside(attachment.behind(each)) for each in given]
        has_none = all(each is None for each in given)
        ours = {
            id(old): self._clip_for(old, optimizer)
            for old in {id(each): each for each in given}.values()
            if has_none or _clips_by_global_norm(old)
        }
        if id(given[0]) in ours:
            _paddle.set_option(optimizer, "grad_clip", ours[id(given[0])])
        for group, old in zip(groups, given[1:], strict=True):
            if id(old) in ours:
                group["grad_clip"] = ours[id(old)]
        for clip in ours.values():
            attachment.attach(clip, groups)

        own = (each for each in (*ours.values(), *given) if isinstance(each, ClipGradByGlobalNorm))
        is_known = self.global_norm_clip is not None and self.global_norm_clip in given
        self.global_norm_clip = next(own, None)
        if not ours and not is_known and self.clip_options:
            self._warn_once(
                "clip_options has no effect, since TrainerMixin exchanges only Paddle's "
                "global-norm clips, and the optimizer has another. Give it "
                "paddle.nn.ClipGradByGlobalNorm, or leave out clip_options."
            )

    def _clip_for(self, old: Any, optimizer: Any) -> ClipGradByGlobalNorm:
        """With no limit it only measures, and skips the steps that are not finite."""
        _checks.instance("clip_options", self.clip_options, Mapping, "a dict")
        options = dict(self.clip_options)
        if "clip_norm" in options:
            raise ValueError("clip_options has clip_norm. Set the trainer's max_grad_norm instead.")
        if options.get("layout") is None and options.get("moe_group") is None:
            options = self._expert_options(old, optimizer) | {
                name: value for name, value in options.items() if value is not None
            }
        limit = getattr(old, "clip_norm", 0)
        clip = ClipGradByGlobalNorm(limit if limit > 0 else math.inf, **options)
        if not self.args.enable_auto_parallel:
            reduce_on_every_layout(clip)
        return clip

    def _expert_options(self, old: Any, optimizer: Any) -> dict[str, Any]:
        if (group := getattr(old, "moe_group", None)) is not None and group.nranks > 1:
            return {"moe_group": group, "is_expert_param_func": old.is_expert_param_func}
        is_data_parallel = dist.get_world_size() > 1 and not (
            self.args.use_hybrid_parallel or self.args.enable_auto_parallel
        )
        stepped = (parameter for parameter, _ in _paddle.stepped_parameters(optimizer))
        if is_data_parallel and any(map(_is_unsynced, stepped)):
            return {"moe_group": process_groups.world(), "is_expert_param_func": _is_unsynced}
        return {}

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _warnings.warn(message)


def _is_unsynced(parameter: Any) -> bool:
    return marks.read(parameter).no_sync


def _clips_by_global_norm(clip: Any) -> bool:
    """Paddle's two and ERNIE's, but no subclass, which may do anything."""
    if isinstance(clip, ClipGradByGlobalNorm) or getattr(clip, "local_clip", False):
        return False
    is_moe_clip = type(clip).__name__ == "ClipGradForMOEByGlobalNorm"
    return is_moe_clip or type(clip) is paddle.nn.ClipGradByGlobalNorm
