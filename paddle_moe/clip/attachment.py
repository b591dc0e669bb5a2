"""Makes an optimizer with parameter groups clip by one norm, and skip as one.

Paddle calls each group's `grad_clip` in turn, and so do fleet's wrappers, which never call the
inner `step`. So the groups get stand-ins. The first that is called hands the gradients of all
groups to the real `grad_clip`, in one call, and the others find their share ready.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from paddle import Tensor

from paddle_moe import _warnings, ops
from paddle_moe._paddle.declarations import nested
from paddle_moe._paddle.optimizers import ClipGradBase, ParamGroup, allow_no_gradients, param_groups
from paddle_moe._paddle.tensors import gradient_pairs, local_shard, stored_rows
from paddle_moe.clip import loss_scaling
from paddle_moe.clip.gradients import ClipCall, Gradients, announcing, current_call
from paddle_moe.clip.judge import Judge
from paddle_moe.clip.readings import Readings
from paddle_moe.clip.verdict import Verdict

Pairs = list[Any]
_ONE_OBJECT = (
    "The optimizer's parameter groups reach one clip through different grad_clip objects, so each "
    "would get a norm of its own. Give them all the same object."
)


class _Share(NamedTuple):
    pairs: Pairs
    # Outside a whole step, backward may run before the group gets its turn, and this shows it.
    squares: float | None


@dataclass(eq=False)
class _Turn:
    """What the stand-ins of one optimizer have in common."""

    groups: list[ParamGroup]
    first: "GroupClip | None" = None
    guard: Verdict | None = None  # of this step, if the groups have different clips

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"guard": None}


class GroupClip(ClipGradBase):
    """A group's stand-in. With `joins`, `clip` gets all its groups at once; others just skip."""

    def __init__(self, clip: Any, turn: _Turn, joins: bool) -> None:
        super().__init__()
        self.clip, self.turn, self.joins = clip, turn, joins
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

    def clip_all_groups(self, own: Pairs, call: ClipCall | None) -> Pairs:
        """Returns this group's share, and leaves the others theirs."""
        main_first = call is not None and call.main_grad_first
        members = {group["grad_clip"]: group for group in attach(self.clip, self.turn.groups)}
        if members.pop(self, None) is None:  # the user has put something around this stand-in
            return list(self.clip(own))
        given = {
            each: gradient_pairs(group["params"], main_first=main_first)
            for each, group in members.items()
        }
        for each in members:
            each.share = None
        ours, *theirs = clip_together(self.clip, [own, *given.values()])
        is_trusted = call is not None and call.in_whole_step
        for each, pairs in zip(members, theirs, strict=True):
            each.share = _Share(pairs, None if is_trusted else _squares(given[each]))
        return ours

    def with_guard(self, call: ClipCall | None, is_new_step: bool) -> ClipCall | None:
        if call is None or not call.in_whole_step or call.guard or call.main_grad_first:
            return call
        if is_new_step:
            groups, self.turn.guard = self.turn.groups, None
            if judge := guard_among(behind(each.get("grad_clip")) for each in groups):
                attach_all(groups)
                every = Gradients([each["params"] for each in groups], ops.Source.PARAMETERS, call)
                self.turn.guard = judge.verdict_for(every)
                loss_scaling.join(call.optimizer, self.turn.guard, judge)
        return replace(call, guard=self.turn.guard)

    def _dygraph_clip(self, params_grads: Pairs) -> Pairs:
        call = self.with_guard(current_call(), is_new_step=self.turn.first is self)
        share, self.share = self.share, None
        if not self.joins:
            is_skipped = call is not None and call.guard is not None and call.guard.outcome.skip
            pairs = [] if is_skipped else self.clip(params_grads) if self.clip else params_grads
        elif call is not None and call.in_whole_step:
            is_ready = share is not None and share.squares is None and not self.leads
            with announcing(call):
                pairs = (
                    share.pairs if share and is_ready else self.clip_all_groups(params_grads, call)
                )
        elif share is not None and share.squares == _squares(params_grads):
            pairs = share.pairs
        else:
            pairs = self.clip_all_groups(params_grads, call)
        if not pairs and call is not None:
            allow_no_gradients(call.optimizer)
        return pairs

    def _pir_clip(self, params_grads: Pairs) -> Pairs:
        raise NotImplementedError(
            "In a static program the clip cannot span parameter groups. Give the optimizer a plain "
            "list of parameters, and use apply_decay_param_fun and lr_ratio."
        )


def clip_together(clip: Callable[[Pairs], Pairs], lists: list[Pairs]) -> list[Pairs]:
    """Calls the clip once, and deals its result out to the lists again."""
    homes = {id(pair[0]): index for index, pairs in enumerate(lists) for pair in pairs}
    shares: list[Pairs] = [[] for _ in lists]
    for pair in clip([pair for pairs in lists for pair in pairs]):
        shares[homes.get(id(pair[0]), 0)].append(pair)
    return shares


def _squares(pairs: Pairs) -> float:
    def local(gradient: Tensor) -> Tensor | None:
        is_sparse = gradient.is_selected_rows()
        return stored_rows(gradient) if is_sparse else local_shard(gradient)

    found = [local(gradient) for _, gradient in pairs if gradient is not None]
    squares = ops.squared_l2_norm([each for each in found if each is not None]).item()
    return squares if squares == squares else -1.0  # a NaN must equal itself


def behind(grad_clip: Any) -> Any:
    """The clip that a group's `grad_clip` stands for."""
    return grad_clip.clip if isinstance(grad_clip, GroupClip) else grad_clip


def clips_inside(grad_clip: object) -> list[Readings]:
    """The clips of ours that a `grad_clip` is, or that it holds as a user's wrapper."""
    if isinstance(grad_clip := behind(grad_clip), Readings):
        return [grad_clip]
    found = nested(grad_clip, ClipGradBase, "").values()
    return [each for each in found if isinstance(each, Readings)]


def guard_among(clips: Iterable[object]) -> Judge | None:
    """The judge that skips all groups, where their clips differ and one of ours would skip."""
    if len(distinct := {id(each): each for each in clips}) < 2:
        return None
    ours = (clip.judge for each in distinct.values() for clip in clips_inside(each))
    return next((each.guard for each in ours if each.options.skips_nonfinite), None)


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
    turns = (each.turn for each in known if isinstance(each, GroupClip))
    turn = next((each for each in turns if each.groups is groups), None) or _Turn(groups)
    members, taken = [each for each in groups if behind(each.get("grad_clip")) is clip], set()
    for group in members:  # a new group may be a copy of another, with that one's stand-in
        own = group.get("grad_clip")
        if not isinstance(own, GroupClip) or own.turn is not turn or id(own) in taken:
            own = group["grad_clip"] = GroupClip(clip, turn, joins)
        own.joins, own.leads = own.joins or joins, group is members[0]
        taken.add(id(own))
    stand_ins = (each.get("grad_clip") for each in groups)
    turn.first = next((each for each in stand_ins if isinstance(each, GroupClip)), None)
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

    def run(self, pairs: Pairs, call: ClipCall, clip: Callable[[Pairs], Pairs]) -> Pairs:
        if self._held is not None:
            held, self._held = self._held, None
            self._released, others = clip_together(clip, [held, pairs])
            return others
        groups = param_groups(call.optimizer)
        if call.grad_clip is not None:
            self._require_one_way(call, groups)
        stand_in = call.grad_clip
        if len(groups) < 2 or stand_in is None or getattr(stand_in, "joins", False):
            return clip(pairs)
        members = [each for each in groups if behind(each.get("grad_clip")) is behind(stand_in)]
        if not members:
            return clip(pairs)
        own = _group_of(pairs, members, stand_in)
        if not own and len(members) > 1:
            raise ValueError(
                f"{type(stand_in).__name__} calls a clip more than once, or several clips, so only "
                "the first has seen all parameter groups. Call clip.attach(optimizer) before the "
                "first step, or give the optimizer a plain list of parameters."
            )
        attach_all(groups)
        attach(behind(stand_in), groups)
        if len(members) > 1:
            _warnings.warn(
                "The optimizer calls the clip once for each parameter group, which gives each "
                f"group its own norm. From now on its {type(behind(stand_in)).__name__} gets all "
                "groups in one call. To not rely on this, call clip.attach(optimizer) after "
                "making the optimizer."
            )
        own = own or members[0]
        guarded = own["grad_clip"].with_guard(call, is_new_step=True)
        if guarded.guard is not None and own is not groups[0] and guarded.guard.outcome.skip:
            raise FloatingPointError(
                "A gradient is not finite, and the groups before this clip's have been stepped "
                "already. Call clip.attach(optimizer) before the first step."
            )
        with announcing(guarded):
            return self._through_wrapper(pairs, own, guarded, clip) if members[1:] else clip(pairs)

    def _through_wrapper(
        self, pairs: Pairs, own: ParamGroup, call: ClipCall, clip: Callable[[Pairs], Pairs]
    ) -> Pairs:
        self._held = pairs
        try:
            own["grad_clip"].clip_all_groups([], call)
        finally:
            unclipped, self._held = self._held, None
        released, self._released = self._released, []
        return released if unclipped is None else clip(unclipped)

    def _require_one_way(self, call: ClipCall, groups: list[ParamGroup]) -> None:
        """Refuses a second way to the clip, for wrappers that do not show which they hold."""
        last, self._last_way = self._last_way, (id(call.optimizer), id(behind(call.grad_clip)))
        is_other = last is not None and last[0] == id(call.optimizer) and last != self._last_way
        if last and is_other and any(id(behind(g.get("grad_clip"))) == last[1] for g in groups):
            raise ValueError(_ONE_OBJECT)


def _group_of(pairs: Pairs, members: list[ParamGroup], grad_clip: Any) -> ParamGroup:
    """Empty if the groups have been attached since the optimizer made this call."""
    unattached = [group for group in members if group["grad_clip"] is grad_clip]
    ids = {id(parameter) for parameter, _ in pairs}
    owners = (group for group in unattached if not ids.isdisjoint(map(id, group["params"])))
    return next(owners, unattached[0] if unattached else {})
