"""Makes an optimizer with parameter groups clip by one norm.

Paddle calls each group's `grad_clip` in turn, and so do fleet's wrappers, which never call the
inner `step`. So the groups get stand-ins. The first that is called hands the gradients of all
groups to the real `grad_clip`, in one call, and the others find their share ready.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from paddle import Tensor

from paddle_moe import _paddle, _warnings, ops
from paddle_moe._paddle import ClipCall, ParamGroup

Pairs = list[Any]


class _Share(NamedTuple):
    pairs: Pairs
    # Outside a whole step, backward may run before the group gets its turn, and this shows it.
    squares: float | None


class GroupClip(_paddle.ClipGradBase):
    def __init__(self, clip: Any, groups: list[ParamGroup]) -> None:
        super().__init__()
        self.clip = clip
        self._groups = groups
        self._share: _Share | None = None
        self._is_first = False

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
        members = {group["grad_clip"]: group for group in attach(self.clip, self._groups)}
        if members.pop(self, None) is None:  # the user has put something around this stand-in
            return list(self.clip(own))
        others = list(members)
        given = {
            each: _paddle.gradient_pairs(group["params"], main_first=main_first)
            for each, group in members.items()
        }
        shares: dict[GroupClip, Pairs] = {each: [] for each in (self, *others)}
        homes: dict[int, GroupClip] = {
            id(p): each for each, pairs in given.items() for p, _ in pairs
        }
        for each in others:
            each._share = None
        for pair in self.clip([*own, *(pair for pairs in given.values() for pair in pairs)]):
            shares[homes.get(id(pair[0])) or self].append(pair)
        is_trusted = call is not None and call.in_whole_step
        for each in others:
            each._share = _Share(shares[each], None if is_trusted else _squares(given[each]))
        return shares[self]

    def _dygraph_clip(self, params_grads: Pairs) -> Pairs:
        call = _paddle.clip_call()
        share, self._share = self._share, None
        if call is not None and call.in_whole_step:
            is_ready = share is not None and share.squares is None and not self._is_first
        else:
            is_ready = share is not None and share.squares == _squares(params_grads)
        pairs = share.pairs if share and is_ready else self.clip_all_groups(params_grads, call)
        if not pairs and call is not None:
            _paddle.allow_no_gradients(call.optimizer)
        return pairs

    def _pir_clip(self, params_grads: Pairs) -> Pairs:
        raise NotImplementedError(
            "In a static program the clip cannot span parameter groups. Give the optimizer a plain "
            "list of parameters, and use apply_decay_param_fun and lr_ratio."
        )


def _squares(pairs: Pairs) -> float:
    def local(gradient: Tensor) -> Tensor | None:
        is_sparse = gradient.is_selected_rows()
        return _paddle.stored_rows(gradient) if is_sparse else _paddle.local_shard(gradient)

    found = [local(gradient) for _, gradient in pairs if gradient is not None]
    squares = ops.squared_l2_norm([each for each in found if each is not None]).item()
    return squares if squares == squares else -1.0  # a NaN must equal itself


def behind(grad_clip: Any) -> Any:
    """The clip that a group's `grad_clip` stands for."""
    return grad_clip.clip if isinstance(grad_clip, GroupClip) else grad_clip


def attach(clip: Any, groups: list[ParamGroup]) -> list[ParamGroup]:
    """Returns the groups that use the clip, with any that were added since the last call."""
    members = [group for group in groups if behind(group.get("grad_clip")) is clip]
    taken = {id(clip)}
    for group in members:  # a new group may be a copy of another, with that one's stand-in
        if id(group["grad_clip"]) in taken or group["grad_clip"]._groups is not groups:
            group["grad_clip"] = GroupClip(clip, groups)
        taken.add(id(group["grad_clip"]))
        group["grad_clip"]._is_first = group is members[0]
    return members


class LateAttachment:
    """For a clip that finds itself called with one group of several, perhaps through a wrapper.

    The wrapper has seen this group already. So the clip holds the group back, and sends the other
    groups through the wrapper. When they arrive, it clips all together.
    """

    def __init__(self) -> None:
        self._held: Pairs | None = None
        self._released: Pairs = []

    def run(self, pairs: Pairs, call: ClipCall, clip: Callable[[Pairs], Pairs]) -> Pairs:
        if self._held is not None:
            held, self._held = self._held, None
            together, ids = clip([*held, *pairs]), {id(parameter) for parameter, _ in held}
            self._released = [pair for pair in together if id(pair[0]) in ids]
            return [pair for pair in together if id(pair[0]) not in ids]
        if call.grad_clip is None or isinstance(call.grad_clip, GroupClip):
            return clip(pairs)
        groups = _paddle.param_groups(call.optimizer)
        members = [group for group in groups if behind(group.get("grad_clip")) is call.grad_clip]
        if len(members) < 2:
            return clip(pairs)
        if not (own := _group_of(pairs, members, call.grad_clip)):
            _warnings.warn(
                f"{type(call.grad_clip).__name__} calls a clip more than once, or several clips. "
                "In this step, all calls but the first measure only some of the parameter groups. "
                "To have the first step right too, give the optimizer a plain list of parameters."
            )
            return clip(pairs)
        attach(call.grad_clip, groups)
        _warnings.warn(
            "The optimizer calls the clip once for each parameter group, which gives each group "
            f"its own norm. From now on its {type(call.grad_clip).__name__} gets all groups in one "
            "call. To not rely on this, call clip.attach(optimizer) after making the optimizer, "
            "and subclass the clip instead of wrapping it."
        )
        self._held = pairs
        try:
            own["grad_clip"].clip_all_groups([], call)
        finally:
            unclipped, self._held = self._held, None
        released, self._released = self._released, []
        return released if unclipped is None else clip(unclipped)


def _group_of(pairs: Pairs, members: list[ParamGroup], grad_clip: Any) -> ParamGroup:
    """Empty if the groups have been attached since the optimizer made this call."""
    unattached = [group for group in members if group["grad_clip"] is grad_clip]
    ids = {id(parameter) for parameter, _ in pairs}
    owners = (group for group in unattached if not ids.isdisjoint(map(id, group["params"])))
    return next(owners, unattached[0] if unattached else {})


class SplitNormCheck:
    """Warns of a clip that one optimizer reaches by several ways, as through two wrappers."""

    def __init__(self) -> None:
        self._last: tuple[int, int] | None = None
        self._has_warned = False

    def note(self, optimizer: Any, grad_clip: Any) -> None:
        last, self._last = self._last, (id(optimizer), id(behind(grad_clip)))
        if self._has_warned or last is None or last[0] != id(optimizer) or last == self._last:
            return
        if any(
            id(behind(each.get("grad_clip"))) == last[1] for each in _paddle.param_groups(optimizer)
        ):
            self._has_warned = True
            _warnings.warn(
                "The optimizer's parameter groups reach the clip through different grad_clip "
                "objects, so each gets a norm of its own. Give them all the same object."
            )
