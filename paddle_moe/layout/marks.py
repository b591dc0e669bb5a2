"""The attributes that say how a parameter is spread over ranks. Only this module reads them."""

from typing import Any, NamedTuple

from paddle_moe._paddle import FleetTie

LABELS = ("dense", "expert", "gate", "norm")
_FLEET_TIE = "tied_by_fleet"


class Marks(NamedTuple):
    split: bool  # over tp, or over expert_tp on an expert
    expert: bool
    expert_over_tp: bool  # whole experts on the ranks of tp, which is a dense split in all but name
    expert_group: str
    stacked: bool  # its first axis counts experts
    no_sync: bool
    first_copy: bool  # of a weight that is tied across pipeline stages
    later_copy: bool
    tie_name: str
    fleets_sums: int  # how many all-reduces of fleet's pipeline add up this copy of a tied weight
    on_every_stage: bool  # with the same gradient, so that nothing has to sum it
    sequence_parallel: bool
    gate: bool
    norm: bool
    clipped: bool
    all_experts: bool  # it holds every expert of its layer, so no rank has others
    layout: Any  # the Layout that it was sharded over, or None

    @property
    def enters_norm(self) -> bool:
        return self.clipped and not self.later_copy

    @property
    def label(self) -> str:
        if self.expert or self.expert_over_tp:
            return "expert"
        return "gate" if self.gate else "norm" if self.norm else "dense"


def read(parameter: Any) -> Marks:
    def has(name: str) -> bool:
        return bool(getattr(parameter, name, False))

    color = getattr(parameter, "color", None)
    color = color if isinstance(color, dict) else {}
    tie = getattr(parameter, _FLEET_TIE, None)
    firstly_shared = getattr(parameter, "is_firstly_shared", None) if tie is None else tie.is_first
    tie_name = getattr(parameter, "shared_weight_name", "") if tie is None else tie.name
    need_clip = getattr(parameter, "need_clip", True)
    expert = color.get("color") == "moe_expert" or any(
        map(has, ("is_expert", "no_sync", "expert", "is_moe_param"))
    )
    expert_over_tp = has("mp_moe") and not expert
    return Marks(
        split=has("is_distributed") or expert_over_tp,
        expert=expert,
        expert_over_tp=expert_over_tp,
        expert_group=str(getattr(parameter, "group_name", None) or "expert"),
        stacked=has("is_stacked"),
        no_sync=has("no_sync"),
        first_copy=bool(firstly_shared),
        later_copy=firstly_shared is not None and not firstly_shared,
        tie_name=str(tie_name or color.get("shared_weight_name", "")),
        fleets_sums=0 if tie is None else tie.sums,
        on_every_stage=need_clip == "pp_non_distributed" and firstly_shared is None,
        sequence_parallel=has("sequence_parallel"),
        gate=has("is_gate"),
        norm=has("is_norm"),
        clipped=need_clip is not False,
        all_experts=getattr(parameter, "no_sync", None) is False,
        layout=getattr(parameter, "sharded_over", None),
    )


def set_fleet_tie(parameter: Any, tie: FleetTie | None) -> None:
    """None is for a pipeline's parameter that is known not to be tied."""
    setattr(parameter, _FLEET_TIE, tie)


def is_in_a_seen_pipeline(parameter: Any) -> bool:
    return hasattr(parameter, _FLEET_TIE)


def copy_to(twin: Any, parameter: Any) -> None:
    """Paddle's copy of a parameter drops the attributes that it does not know."""
    of_gradients = {"main_grad", "clear_grad", "clear_gradient"}
    for name in vars(parameter).keys() - vars(twin).keys() - of_gradients:
        setattr(twin, name, getattr(parameter, name))
