"""The one step: reduce, measure, decide, apply a rule, gather."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from paddle.distributed import get_world_size

from paddle_moe import ops
from paddle_moe._paddle.optimizers import ClipGradBase, Optimizer, ParamGroup
from paddle_moe.clip import ClipGradByGlobalNorm, attachment, loss_scaling
from paddle_moe.clip.global_norm import gives_verdicts
from paddle_moe.clip.gradients import ClipCall, Gradients, announcing
from paddle_moe.clip.judge import Judge
from paddle_moe.clip.options import Options
from paddle_moe.clip.verdict import Verdict
from paddle_moe.comm.late import FIRST_STEPS
from paddle_moe.interop import calls
from paddle_moe.layout import partial_steps
from paddle_moe.layout.spec import spec_of
from paddle_moe.optimizer.exchange import Exchange
from paddle_moe.optimizer.job import Job
from paddle_moe.optimizer.matrices.step import MatrixStep
from paddle_moe.optimizer.rules.muon import MuonRule
from paddle_moe.optimizer.state import State
from paddle_moe.optimizer.update import Update
from paddle_moe.reduce import tracking


@dataclass
class _Part:
    """The groups that share a clip."""

    clip: ClipGradBase
    groups: list[ParamGroup]
    gradients: Gradients
    update: Update
    judged_by: ClipGradByGlobalNorm | None  # the clip, if the update can take its verdict
    verdict: Verdict | None = field(default=None, init=False)

    @property
    def is_called(self) -> bool:
        """Whether the clip must be handed pairs, and gives others back."""
        return self.clip is not None and self.judged_by is None


class Step:
    def __init__(self, state: State, optimizer: Optimizer) -> None:
        self.state, self._matrices = state, None
        if isinstance(state.rule, MuonRule):
            state.rule.choice.follow(optimizer)
            self._matrices = MatrixStep(state, state.rule.choice)
        self._updates: list[Update] = []
        self._unchecked = FIRST_STEPS if get_world_size() > 1 else 0

    def take(self, job: Job, exchange: Exchange | None = None) -> None:
        """Takes a step. No weight changes until every part has been checked and judged.

        With an `exchange`, whose ranks have agreed on this step, every rank must call it.
        """
        loss_scaling.restore(job.optimizer)
        call = ClipCall(
            job.optimizer, None, job.pairs is None or calls.in_whole_step(), job.pairs is None
        )
        if exchange is not None:
            call = replace(
                call, layout=exchange.layout, are_slices=exchange.are_slices, spans=self.state.spans
            )
        parts = self._parts_of(job, exchange)
        refusal = self._load(
            job, parts, call, thoroughly=exchange is not None and exchange.has_news
        )
        if self._matrices is not None:
            updaters = [part.update.updater for part in parts]
            refusal = self._matrices.agree(job, call, updaters, refusal)
        if exchange is None:
            return self._finish(job, parts, replace(call, refusal=refusal))
        exchange.reduce(refusal)
        try:
            return self._finish(job, parts, replace(call, refusal=refusal))
        finally:  # or a rank that raises would leave the others waiting
            exchange.gather()

    def _parts_of(self, job: Job, exchange: Exchange | None) -> list[_Part]:
        by_clip, parts = job.by_clip(), []
        self._updates += [Update(self.state) for _ in range(len(by_clip) - len(self._updates))]
        for (clip, groups), update in zip(by_clip.items(), self._updates, strict=False):
            if job.pairs is not None:
                gradients = Gradients([job.pairs], ops.Source.PAIRS)
            elif exchange is None:
                gradients = Gradients(list(map(job.parameters_of, groups)), ops.Source.PARAMETERS)
            else:
                gradients = exchange.gradients_of(job, list(map(job.parameters_of, groups)))
            if is_one_of_several := job.pairs is not None and bool(groups[0]):
                clip = groups[0].get("grad_clip", clip)  # whose stand-in brings in the others
            is_direct = gives_verdicts(clip) and not is_one_of_several
            parts.append(_Part(clip, groups, gradients, update, clip if is_direct else None))
        return parts

    def _load(
        self, job: Job, parts: list[_Part], call: ClipCall, thoroughly: bool
    ) -> Exception | None:
        """Returns what this rank refuses, so that the others can be told."""
        try:
            for part in parts:
                if thoroughly or not part.is_called or self._matrices is not None:
                    part.update.load(job, part.groups, part.gradients)
                if thoroughly and isinstance(part.clip, ClipGradByGlobalNorm):
                    gradients = replace(part.gradients, call=call)
                    if (refusal := part.clip.judge.refusal_of(gradients)) is not None:
                        return refusal
            if call.layout is None and not any(attachment.clips_inside(p.clip) for p in parts):
                tracking.require_reduced(job.parameters)
            if any(part.is_called for part in parts):
                partial_steps.require_whole_norms(job.optimizer)
        except Exception as error:
            return error
        return None

    def _finish(self, job: Job, parts: list[_Part], call: ClipCall) -> None:
        if (guard := self._guard_for(parts, call)) is not None:
            lists = [each for part in parts for each in part.gradients.lists]
            verdict = guard.verdict_for(Gradients(lists, parts[0].gradients.source, call))
            loss_scaling.join(job.optimizer, verdict, guard)
            call = replace(call, guard=verdict)
        elif call.refusal is not None and not attachment.clips_inside(parts[0].clip):
            raise call.refusal
        elif self._unchecked and call.layout is None and job.pairs is None:
            self._check_copies(job, parts, call)
        for part in parts:
            self._decide(job, part, call)
        tracking.note_step()
        loaded = []
        for part in parts:
            overflow = None if part.verdict else loss_scaling.overflow(job.optimizer)
            loaded.append(part.update.begin(job, part.verdict, overflow))
        if self._matrices is not None:
            self._matrices.run(loaded)
        for part, each in zip(parts, loaded, strict=True):
            part.update.run(job, part.gradients.summed, each)

    def _check_copies(self, job: Job, parts: list[_Part], call: ClipCall) -> None:
        """Does a clip's check for a sharded model that has no clip of ours to do it."""
        is_watched = any(attachment.clips_inside(part.clip) for part in parts)
        if not is_watched and any(spec_of(each).layout for each in job.parameters()):
            every = Gradients([job.parameters()], ops.Source.PARAMETERS, call)
            Judge(Options(nonfinite="propagate")).verdict_for(every)
        self._unchecked -= 1

    def _guard_for(self, parts: list[_Part], call: ClipCall) -> Judge | None:
        """What skips all groups together, where no single clip of ours has them all."""
        guard = attachment.guard_among(part.clip for part in parts)
        are_ours = all(isinstance(part.clip, ClipGradByGlobalNorm) for part in parts)
        return guard or (None if are_ours or call.layout is None else self._own_guard)

    @cached_property
    def _own_guard(self) -> Judge:
        return Judge(Options(verify=False))

    def _decide(self, job: Job, part: _Part, call: ClipCall) -> None:
        part.verdict = call.guard
        if (clip := part.judged_by) is not None:
            part.gradients.call = call
            part.verdict = clip.verdict_for(
                part.gradients, scale=part.update.needs_scaled_gradients
            )
            loss_scaling.join(job.optimizer, part.verdict, clip.judge)
        elif part.is_called:
            part.gradients = Gradients(self._call_clip(job, part, call), ops.Source.PAIRS)
            if call.refusal is not None:
                raise call.refusal
            part.update.load(job, part.groups, part.gradients)

    def _call_clip(self, job: Job, part: _Part, call: ClipCall) -> list[attachment.Pairs]:
        """Calls a clip: ours with all its groups at once, and any other by group, as in Paddle."""
        lists, clip = part.gradients.pairs(), part.clip
        if job.pairs is None and attachment.clips_inside(clip):
            with announcing(call):
                return attachment.clip_together(clip, lists)
        clipped = []
        for group, pairs in zip(part.groups, lists, strict=True):
            own = job.option(group)("grad_clip")
            with announcing(replace(call, grad_clip=own if group else None)):
                clipped.append(list(own(pairs)))
        return clipped
