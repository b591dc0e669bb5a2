"""Takes one optimizer step, from top to bottom: load, reduce, clip, update and all-gather.

With no clip of ours, the first three steps on a sharded model still make the clip's check of
replicas.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from paddle.distributed import get_world_size

from paddle_moe import ops
from paddle_moe._paddle.optimizers import ClipGradBase, Optimizer, ParamGroup
from paddle_moe.clip.base import GlobalNormClipBase, clip_together, clips_inside, guard_among
from paddle_moe.clip.context import Gradients, Pair, StepContext, passing_on
from paddle_moe.clip.grad_norm import GradNorm
from paddle_moe.clip.options import ClipOptions
from paddle_moe.clip.result import ClipResult, found_inf, restore_found_inf, tell_scaler
from paddle_moe.comm.deferred_read import FIRST_STEPS
from paddle_moe.layout.spec import spec_of
from paddle_moe.optimizer.grad_sync import GradSync
from paddle_moe.optimizer.muon.rule import MuonRule
from paddle_moe.optimizer.muon.step import MuonStep
from paddle_moe.optimizer.state import State
from paddle_moe.optimizer.step_inputs import StepInputs
from paddle_moe.optimizer.update import Update
from paddle_moe.reduce import grad_hooks


@dataclass(slots=True)
class _ClipGroup:
    """Holds the parameter groups that share a `grad_clip`, with their gradients and update."""

    clip: ClipGradBase
    groups: list[ParamGroup]
    gradients: Gradients
    update: Update
    is_fused: bool  # the clip is ours, and the update's kernel can apply its coefficient
    is_called: bool  # the clip must be handed pairs, and gives others back
    result: ClipResult | None = None


class OptimizerStep:
    """Runs an optimizer's steps. `check_other_clips` raises for clips that are wrong on shards."""

    def __init__(
        self, state: State, optimizer: Optimizer, check_other_clips: Callable[[Optimizer], None]
    ) -> None:
        self._state, self._check_other_clips, self._muon = state, check_other_clips, None
        if isinstance(state.rule, MuonRule):
            state.rule.choice.follow(optimizer)
            self._muon = MuonStep(state, state.rule.choice)
        self._updates: list[Update] = []
        self._unchecked_steps = FIRST_STEPS if get_world_size() > 1 else 0

    def run(self, inputs: StepInputs, context: StepContext, sync: GradSync | None) -> None:
        """Takes a step. No weight changes until every group has been checked and clipped.

        With a `sync`, whose ranks have agreed on this step, every rank must call it.
        """
        restore_found_inf(inputs.optimizer)
        clip_groups = self._group_by_clip(inputs, sync)
        error = self._load(inputs, clip_groups, context, sync is not None and sync.has_changed)
        if self._muon is not None:
            error = self._muon.agree(
                inputs, context, [e.update.updater for e in clip_groups], error
            )
        if sync is not None:
            sync.reduce(error)
        try:
            self._clip(inputs, clip_groups, context._replace(error=error))
            self._update(inputs, clip_groups)
        finally:  # or a rank that raises would leave the others waiting
            if sync is not None:
                sync.all_gather()

    def _group_by_clip(self, inputs: StepInputs, sync: GradSync | None) -> list[_ClipGroup]:
        found = []
        while len(self._updates) < len(inputs.by_clip):
            self._updates.append(Update(self._state))
        for (clip, groups), update in zip(inputs.by_clip.items(), self._updates, strict=False):
            if inputs.pairs is not None:
                gradients = Gradients([inputs.pairs], ops.Source.PAIRS)
            elif sync is not None and sync.are_partitions:
                gradients = sync.partitions_of(inputs, groups)
            else:
                gradients = Gradients(
                    list(map(inputs.parameters_of, groups)), ops.Source.PARAMETERS
                )
            if is_one_of_several := inputs.pairs is not None and bool(groups[0]):
                clip = groups[0].get("grad_clip", clip)  # whose proxy brings in the others
            is_fused = (
                isinstance(clip, GlobalNormClipBase) and clip.is_plain() and not is_one_of_several
            )
            is_called = clip is not None and not is_fused
            found.append(_ClipGroup(clip, groups, gradients, update, is_fused, is_called))
        return found

    def _load(
        self,
        inputs: StepInputs,
        clip_groups: list[_ClipGroup],
        context: StepContext,
        has_changed: bool,
    ) -> Exception | None:
        """Reads and checks the tensors. It returns this rank's error, for the others to be told."""
        try:
            for each in clip_groups:
                if has_changed or not each.is_called or self._muon is not None:
                    each.update.load(inputs, each.groups, each.gradients)
                if has_changed and isinstance(each.clip, GlobalNormClipBase):
                    with each.clip.grad_norm.lock:
                        if error := each.clip.grad_norm.load(each.gradients, context):
                            return error
                if each.is_called:
                    self._check_other_clips(inputs.optimizer)
            if grad_hooks.awaited and context.layout is None and not _has_our_clip(clip_groups):
                grad_hooks.require_reduced(inputs.parameters)
        except Exception as error:
            return error
        return None

    def _clip(
        self, inputs: StepInputs, clip_groups: list[_ClipGroup], context: StepContext
    ) -> None:
        """Computes each clip's result. The first collective tells all ranks of any rank's error."""
        guard = guard_among(inputs.by_clip) if len(clip_groups) > 1 else None
        if guard is None and context.layout is not None and not all(map(_is_ours, inputs.by_clip)):
            guard = self._own_guard
        if guard is not None:  # so that all groups skip together
            lists = [listed for each in clip_groups for listed in each.gradients.lists]
            result = guard.compute(Gradients(lists, clip_groups[0].gradients.source), context)
            tell_scaler(inputs.optimizer, result, guard)
            context = context._replace(guard=result)
        elif context.error is not None and not clips_inside(clip_groups[0].clip):
            raise context.error
        elif (self._unchecked_steps > 0 or grad_hooks.are_local) and not context.layout:
            self._check_replicas(inputs, clip_groups, context)
        for each in clip_groups:
            each.result = context.guard
            if each.is_fused:
                each.result = each.clip.compute(each.gradients, context, bool(each.update.left_out))
                tell_scaler(inputs.optimizer, each.result, each.clip.grad_norm)
            elif each.is_called:
                each.gradients = Gradients(_call_clip(inputs, each, context), ops.Source.PAIRS)
                if context.error is not None:
                    raise context.error
                each.update.load(inputs, each.groups, each.gradients)

    def _update(self, inputs: StepInputs, clip_groups: list[_ClipGroup]) -> None:
        grad_hooks.note_step()
        loaded = []
        for each in clip_groups:
            overflow = None if each.result else found_inf(inputs.optimizer)
            loaded.append(each.update.begin(inputs, each.result, overflow))
        if self._muon is not None:
            self._muon.run(loaded)
        for each, own in zip(clip_groups, loaded, strict=True):
            each.update.run(inputs, each.gradients.summed, own)

    def _check_replicas(
        self, inputs: StepInputs, clip_groups: list[_ClipGroup], context: StepContext
    ) -> None:
        """Makes a clip's check of replicas, for a sharded model that has no clip of ours."""
        is_checked = inputs.pairs is not None or _has_our_clip(clip_groups)
        if not is_checked and any(spec_of(each).layout for each in inputs.parameters):
            every = Gradients([inputs.parameters], ops.Source.PARAMETERS)
            GradNorm(ClipOptions(nonfinite="propagate")).compute(every, context)
        self._unchecked_steps -= 1

    @cached_property
    def _own_guard(self) -> GradNorm:
        return GradNorm(ClipOptions(verify=False))


def _is_ours(clip: object) -> bool:
    return isinstance(clip, GlobalNormClipBase)


def _has_our_clip(clip_groups: list[_ClipGroup]) -> bool:
    return any(clips_inside(each.clip) for each in clip_groups)


def _call_clip(inputs: StepInputs, own: _ClipGroup, context: StepContext) -> list[list[Pair]]:
    """Calls a clip: ours with all its groups at once, and any other by group, as Paddle does."""
    lists = own.gradients.pairs()
    if inputs.pairs is None and clips_inside(own.clip):
        with passing_on(context):
            return clip_together(own.clip, lists)
    clipped = []
    for group, pairs in zip(own.groups, lists, strict=True):
        clip = inputs.option(group)("grad_clip")
        with passing_on(context._replace(group_clip=clip if group else None)):
            clipped.append(list(clip(pairs)))
    return clipped
