"""Makes an optimizer with parameter groups clip by one norm, and skip as one.

Paddle calls each group's `grad_clip` in turn, and so do fleet's wrappers, which never call the
inner `step`. So the groups get proxies. The first that is called hands the gradients of all
groups to the real `grad_clip`, in one call, and the others find their share ready.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from paddle import Tensor

from paddle_moe import _warnings, ops
from paddle_moe._paddle.optimizers import ParamGroup, allow_no_gradients, param_groups
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe._paddle.tensors import gradient_pairs, local_shard, stored_rows
from paddle_moe.clip.base import ClipProxy, behind, clip_together, clips_inside, guard_among
from paddle_moe.clip.context import Gradients, StepContext, passed_on, passing_on
from paddle_moe.clip.result import ClipResult, tell_scaler
from paddle_moe.interop.context import clip_context

Pairs = list[Any]
_ONE_OBJECT = (
    "The optimizer's parameter groups reach one clip through different grad_clip objects, so each "
    "would get a norm of its own. Give them all the same object."
)


class _Share(NamedTuple):
    """Holds one group's clipped gradients until the optimizer asks for them."""

    pairs: Pairs
    # Outside a whole step, backward may run before the group gets its turn, and this shows it.
    squares: float | None


@dataclass(eq=False)
class _SharedState:
    """Holds what the GroupClips of one optimizer have in common."""

    groups: list[ParamGroup]
    first: "GroupClip | None" = None
    guard: ClipResult | None = None  # of this step, if the groups have different clips

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"guard": None}


class GroupClip(ClipProxy):
    """Acts as one group's proxy for `clip`, which with `joins` gets all its groups in one call.

    Without `joins`, it only skips the group when the others are skipped.
    """

    def __init__(self, clip: Any, shared: _SharedState, joins: bool) -> None:
        super().__init__()
        self.clip, self.shared, self.joins = clip, shared, joins
        self.share: _Share | None = None
        self.leads = False  # whether its group is the first of its clip

    def __str__(self) -> str:
        return str(self.clip)

    @property
    def clip_norm(self) -> float:
        return self.clip.clip_norm

    @clip_norm.setter
    def clip_norm(self, value: float) -> None:
        self.clip.clip_norm = value

    def clip_all_groups(self, own: Pairs, context: StepContext) -> Pairs:
        """Returns this group's share, and leaves the others theirs."""
        members = {group["grad_clip"]: group for group in attach(self.clip, self.shared.groups)}
        if members.pop(self, None) is None:  # the user has put something around this proxy
            return list(self.clip(own))
        given = {
            each: gradient_pairs(group["params"], main_first=context.main_grad_first)
            for each, group in members.items()
        }
        for each in members:
            each.share = None
        ours, *theirs = clip_together(self.clip, [own, *given.values()])
        for each, pairs in zip(members, theirs, strict=True):
            each.share = _Share(pairs, None if context.in_whole_step else _squares(given[each]))
        return ours

    @without_auto_cast()
    def with_guard(self, context: StepContext, is_new_step: bool) -> StepContext:
        """Adds the result for all groups, where their clips differ."""
        if not context.in_whole_step or context.guard or context.main_grad_first:
            return context
        if is_new_step:
            groups, self.shared.guard = self.shared.groups, None
            if guard := guard_among(behind(each.get("grad_clip")) for each in groups):
                attach_all(groups)
                every = Gradients([each["params"] for each in groups], ops.Source.PARAMETERS)
                self.shared.guard = guard.compute(every, context)
                tell_scaler(context.optimizer, self.shared.guard, guard)
        return context._replace(guard=self.shared.guard)

    def _dygraph_clip(self, params_grads: Pairs) -> Pairs:
        context = self.with_guard(passed_on.get() or clip_context(), self.shared.first is self)
        share, self.share = self.share, None
        with passing_on(context):
            if not self.joins:
                is_skipped = context.guard is not None and context.guard.outcome.skip
                pairs = [] if is_skipped else self.clip(params_grads) if self.clip else params_grads
            elif share is not None and self._is_fresh(share, params_grads, context):
                pairs = share.pairs
            else:
                pairs = self.clip_all_groups(params_grads, context)
        if not pairs and context.optimizer is not None:
            allow_no_gradients(context.optimizer)
        return pairs

    def _is_fresh(self, share: _Share, pairs: Pairs, context: StepContext) -> bool:
        if context.in_whole_step:
            return share.squares is None and not self.leads
        return share.squares == _squares(pairs)

    def _pir_clip(self, params_grads: Pairs) -> Pairs:
        raise NotImplementedError(
            "In a static program the clip cannot span parameter groups. Give the optimizer a plain "
            "list of parameters, and use apply_decay_param_fun and lr_ratio."
        )


def _squares(pairs: Pairs) -> float:
    def local(gradient: Tensor) -> Tensor | None:
        is_sparse = gradient.is_selected_rows()
        return stored_rows(gradient) if is_sparse else local_shard(gradient)

    found = [local(gradient) for _, gradient in pairs if gradient is not None]
    squares = ops.squared_l2_norm([each for each in found if each is not None]).item()
    return squares if squares == squares else -1.0  # a NaN must equal itself


def attach_all(groups: list[ParamGroup]) -> None:
    clips = {id(clip): clip for clip in (behind(each.get("grad_clip")) for each in groups)}.values()
    inside = [(clip, dict.fromkeys(clips_inside(clip))) for clip in clips]
    if len({id(each) for _, own in inside for each in own}) < sum(len(own) for _, own in inside):
        raise ValueError(_ONE_OBJECT)
    is_guarded = guard_among(clips) is not None
    for clip, own in inside:
        if own or is_guarded:
            attach(clip, groups, joins=bool(own))


def attach(clip: Any, groups: list[ParamGroup], joins: bool = True) -> list[ParamGroup]:
    """Returns the groups that use the clip, with any that were added since the last call."""
    known = (each.get("grad_clip") for each in groups)
    states = (each.shared for each in known if isinstance(each, GroupClip))
    shared = next((each for each in states if each.groups is groups), None) or _SharedState(groups)
    members, taken = [each for each in groups if behind(each.get("grad_clip")) is clip], set()
    for group in members:  # a new group may be a copy of another, with that one's proxy
        own = group.get("grad_clip")
        if not isinstance(own, GroupClip) or own.shared is not shared or id(own) in taken:
            own = group["grad_clip"] = GroupClip(clip, shared, joins)
        own.joins, own.leads = own.joins or joins, group is members[0]
        taken.add(id(own))
    proxies = (each.get("grad_clip") for each in groups)
    shared.first = next((each for each in proxies if isinstance(each, GroupClip)), None)
    return members


class LateAttachment:
    """Attaches a clip that is called with one group of several, perhaps through a wrapper.

    The wrapper has seen this group already. So the clip holds the group back, and sends the other
    groups through the wrapper. When they arrive, it clips all together.
    """

    def __init__(self) -> None:
        self._held: Pairs | None = None
        self._released: Pairs = []
        self._last_way: tuple[int, int] | None = None  # the ids of an optimizer and a grad_clip

    def run(self, pairs: Pairs, context: StepContext, clip_pairs: Callable[..., Pairs]) -> Pairs:
        clip = partial(clip_pairs, context=context)
        if self._held is not None:
            held, self._held = self._held, None
            self._released, others = clip_together(clip, [held, pairs])
            return others
        groups = param_groups(context.optimizer)
        if context.group_clip is not None:
            self._require_one_way(context, groups)
        proxy = context.group_clip
        if len(groups) < 2 or proxy is None or getattr(proxy, "joins", False):
            return clip(pairs)
        members = [each for each in groups if behind(each.get("grad_clip")) is behind(proxy)]
        if not members:
            return clip(pairs)
        own = _group_of(pairs, members, proxy)
        if not own and len(members) > 1:
            raise ValueError(
                f"{type(proxy).__name__} calls a clip more than once, or several clips, so only "
                "the first has seen all parameter groups. Call clip.attach(optimizer) before the "
                "first step, or give the optimizer a plain list of parameters."
            )
        attach_all(groups)
        attach(behind(proxy), groups)
        if len(members) > 1:
            _warnings.warn(
                "The optimizer calls the clip once for each parameter group, which gives each "
                f"group its own norm. From now on its {type(behind(proxy)).__name__} gets all "
                "groups in one call. To not rely on this, call clip.attach(optimizer) after "
                "making the optimizer."
            )
        own = own or members[0]
        guarded = own["grad_clip"].with_guard(context, is_new_step=True)
        if guarded.guard is not None and own is not groups[0] and guarded.guard.outcome.skip:
            raise FloatingPointError(
                "A gradient is not finite, and the groups before this clip's have been stepped "
                "already. Call clip.attach(optimizer) before the first step."
            )
        clip = partial(clip_pairs, context=guarded)
        with passing_on(guarded):
            return self._through_wrapper(pairs, own, guarded, clip) if members[1:] else clip(pairs)

    def _through_wrapper(
        self, pairs: Pairs, own: ParamGroup, context: StepContext, clip: Callable[[Pairs], Pairs]
    ) -> Pairs:
        self._held = pairs
        try:
            own["grad_clip"].clip_all_groups([], context)
        finally:
            unclipped, self._held = self._held, None
        released, self._released = self._released, []
        return released if unclipped is None else clip(unclipped)

    def _require_one_way(self, context: StepContext, groups: list[ParamGroup]) -> None:
        """Raises for a second way to the clip, for wrappers that do not show which they hold."""
        last, self._last_way = (
            self._last_way,
            (id(context.optimizer), id(behind(context.group_clip))),
        )
        is_other = last is not None and last[0] == id(context.optimizer) and last != self._last_way
        if last and is_other and any(id(behind(g.get("grad_clip"))) == last[1] for g in groups):
            raise ValueError(_ONE_OBJECT)


def _group_of(pairs: Pairs, members: list[ParamGroup], grad_clip: Any) -> ParamGroup:
    """Empty if the groups have been attached since the optimizer made this call."""
    unattached = [group for group in members if group["grad_clip"] is grad_clip]
    ids = {id(parameter) for parameter, _ in pairs}
    owners = (group for group in unattached if not ids.isdisjoint(map(id, group["params"])))
    return next(owners, unattached[0] if unattached else {})
