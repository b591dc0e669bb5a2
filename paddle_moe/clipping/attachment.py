"""Makes an optimizer with groups clip by one norm.

Paddle calls each group's `grad_clip` in turn, and so do fleet's wrappers, which never call the
inner `step`. So the groups get stand-ins: the first measures for all, and the rest follow it.
"""

from typing import TYPE_CHECKING, Any

from paddle_moe import _paddle, ops
from paddle_moe.clipping.engine import Step

if TYPE_CHECKING:
    from paddle_moe.clip import ClipGradForMOEByGlobalNorm


class GroupClip(_paddle.ClipGradBase):
    def __init__(self, clip: "ClipGradForMOEByGlobalNorm", groups: list[dict[str, Any]]) -> None:
        super().__init__()
        self.clip = clip
        self._groups = groups
        self._step: Step | None = None

    def __str__(self) -> str:
        return str(self.clip)

    def _shared_step(self) -> Step:
        members = attach(self.clip, self._groups)
        leader: GroupClip = members[0]["grad_clip"]
        if self is leader or leader._step is None:
            parameters = [group["params"] for group in members]
            leader._step = self.clip._run(parameters, ops.Source.PLAIN_GRAD_FIRST, scale=True)
        return leader._step

    def _dygraph_clip(self, params_grads: list[Any]) -> list[Any]:
        return self.clip._pairs_to_apply(params_grads, self._shared_step())

    def _pir_clip(self, params_grads: list[Any]) -> list[Any]:
        raise NotImplementedError(
            "In a static program the clip cannot span parameter groups. Give the optimizer a plain "
            "list of parameters, and use apply_decay_param_fun and lr_ratio."
        )


def behind(grad_clip: Any) -> Any:
    """The clip that a group's `grad_clip` stands for."""
    return grad_clip.clip if isinstance(grad_clip, GroupClip) else grad_clip


def attach(
    clip: "ClipGradForMOEByGlobalNorm", groups: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Returns the groups that use the clip, with any that were added since the last call."""
    members = [group for group in groups if behind(group.get("grad_clip")) is clip]
    for group in members:
        if group["grad_clip"] is clip or group["grad_clip"]._groups is not groups:
            group["grad_clip"] = GroupClip(clip, groups)
    return members
